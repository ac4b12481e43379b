// Whatever calls a client makes, none faults, a refused one takes no memory, and all memory comes
// back.
//
// An input is a script, with a method's name and its request in Protobuf's text format on each
// line. Text survives mutations that would spoil the lengths of the binary format. $0 to $9 are the
// ids of what the script has made. A tensor's `data` is some numbers, which repeat to fill its
// shape. A script that begins with "Disk" has a state folder.

#include <array>
#include <bit>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <map>
#include <random>
#include <string>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "google/protobuf/stubs/logging.h"
#include "google/protobuf/text_format.h"
#include "proto/wire/tensor.h"
#include "server/rpc/answer.h"
#include "server/state_dir.h"
#include "tests/fuzz/small_engine.h"

namespace attnd::test {
namespace {

using google::protobuf::Message;

std::string ElementOf(v1::DataType dtype, double value) {
  const auto whole = static_cast<int32_t>(value >= INT32_MIN && value <= INT32_MAX ? value : -1);
  if (dtype == v1::DATA_TYPE_BOOL) return {static_cast<char>(whole)};
  const auto bytes = std::bit_cast<std::array<char, 4>>(
      dtype == v1::DATA_TYPE_INT32 ? whole : std::bit_cast<int32_t>(static_cast<float>(value)));
  const bool is_half = dtype == v1::DATA_TYPE_FLOAT16 || dtype == v1::DATA_TYPE_BFLOAT16;
  return {bytes.begin() + (is_half ? 2 : 0), bytes.end()};
}

// One whose shape is absurd keeps its text, and so has the wrong size.
void FillTensor(v1::Tensor& tensor) {
  double count = 1;
  for (const int64_t size : tensor.shape()) count *= static_cast<double>(size);
  if (tensor.has_buffer() || !(count >= 0 && count <= 1 << 15)) return;
  std::vector<std::string> elements;
  for (const absl::string_view text : absl::StrSplit(tensor.data(), ' ')) {
    double value = 0;
    elements.push_back(ElementOf(tensor.dtype(), absl::SimpleAtod(text, &value) ? value : 0.5));
  }
  tensor.clear_data();
  for (size_t i = 0; i < count; ++i) tensor.mutable_data()->append(elements[i % elements.size()]);
}

void FillTensors(Message& message) {
  if (auto* tensor = dynamic_cast<v1::Tensor*>(&message)) return FillTensor(*tensor);
  std::vector<const google::protobuf::FieldDescriptor*> fields;
  message.GetReflection()->ListFields(message, &fields);
  for (const auto* field : fields) {
    if (field->message_type() == nullptr || field->is_repeated()) continue;
    FillTensors(*message.GetReflection()->MutableMessage(&message, field));
  }
}

// Its state folder holds a few times the pool and the host cache.
Engine& NewEngineWithDisk() {
  static std::string folder = std::filesystem::temp_directory_path() / "attnd-fuzz-XXXXXX";
  Require(mkdtemp(folder.data()) != nullptr, "A folder can be made.");
  std::atexit([] { std::filesystem::remove_all(folder); });
  const auto report = [](const absl::Status& loss) { Require(false, loss.message()); };
  static auto* const state = new StateDir(StateDir::Open(folder, false, report).value());
  Engine& engine = *NewSmallEngine();
  Require(state->Restore(engine, 3 * kMiB, absl::OkStatus).ok(), "An empty folder opens.");
  return engine;
}

const rpc::Host& SmallHost(bool has_disk) {
  const auto make = [](Engine& engine) {
    return new rpc::Host{engine, *new Metrics(), rpc::Keyring::Load("").value()};
  };
  static const std::array hosts = {make(SmallEngine()), make(NewEngineWithDisk())};
  return *hosts[has_disk ? 1 : 0];
}

// Empty if there is no reply.
template <typename Request>
std::string Call(const std::string& text, const rpc::Host& host) {
  Request request;
  if (!google::protobuf::TextFormat::ParseFromString(text, &request)) return "";
  FillTensors(request);
  const int64_t page_bytes = host.engine.sessions().Usage().page_bytes;
  const absl::StatusOr<absl::Cord> reply =
      rpc::Answer<Request>(absl::Cord(request.SerializeAsString()), host, {}, {});
  if (reply.ok()) return std::string(*reply);
  Require(!absl::IsInternal(reply.status()), reply.status().message());
  Require(host.engine.sessions().Usage().page_bytes <= page_bytes,
          "A refused call takes no memory.");
  return "";
}

const std::map<std::string, std::string (*)(const std::string&, const rpc::Host&)> kMethods = {
    {"Forward", Call<v1::ForwardRequest>},
    {"Backward", Call<v1::BackwardRequest>},
    {"Step", Call<v1::StepRequest>},
    {"CreateSession", Call<v1::CreateSessionRequest>},
    {"GetSession", Call<v1::GetSessionRequest>},
    {"ListSessions", Call<v1::ListSessionsRequest>},
    {"UpdateSession", Call<v1::UpdateSessionRequest>},
    {"SyncSession", Call<v1::SyncSessionRequest>},
    {"ForkSession", Call<v1::ForkSessionRequest>},
    {"KeepPrefix", Call<v1::KeepPrefixRequest>},
    {"FindPrefix", Call<v1::FindPrefixRequest>},
    {"ForgetPrefixes", Call<v1::ForgetPrefixesRequest>},
    {"TruncateSession", Call<v1::TruncateSessionRequest>},
    {"DeleteSession", Call<v1::DeleteSessionRequest>},
    {"CreateBuffer", Call<v1::CreateBufferRequest>},
    {"WriteBuffer", Call<v1::WriteBufferRequest>},
    {"ReadBuffer", Call<v1::ReadBufferRequest>},
    {"WithdrawCall", Call<v1::WithdrawCallRequest>},
    {"Renew", Call<v1::RenewRequest>},
    {"DeleteBuffer", Call<v1::DeleteBufferRequest>}};

using Names = std::vector<std::pair<std::string, std::string>>;

void NameNewIds(const std::string& reply, Names& names) {
  const std::string prefix = IdPrefix(SmallEngine().sessions().options().replica, "");
  for (size_t at = 0; (at = reply.find(prefix, at)) != std::string::npos; ++at) {
    names.emplace_back(absl::StrCat("$", names.size()), reply.substr(at, prefix.size() + 32));
  }
}

}  // namespace

void Fuzz(absl::string_view input) {
  const google::protobuf::LogSilencer of_syntax_errors;
  const rpc::Host& host = SmallHost(absl::StartsWith(input, "Disk"));
  Names names;
  for (const absl::string_view line : absl::StrSplit(input, '\n')) {
    const std::pair<std::string, std::string> call = absl::StrSplit(line, absl::MaxSplits(' ', 1));
    const auto method = kMethods.find(call.first);
    if (method == kMethods.end()) continue;
    const std::string reply = method->second(absl::StrReplaceAll(call.second, names), host);
    if (call.first.starts_with("Create") || call.first == "ForkSession" ||
        call.first == "FindPrefix") {
      NameNewIds(reply, names);
    }
  }
  for (const auto& [name, id] : names) {
    host.engine.sessions().Delete({id}).IgnoreError();
    host.engine.buffers().Delete({id}).IgnoreError();
  }
  host.engine.sessions().ForgetPrefixes();
  RequireAllFree(host.engine);
}

}  // namespace attnd::test

extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t max_size);

// Mostly changes a number, to one at some edge. Half of those changes are made to each number like
// it, so that shapes still agree.
extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t max_size,
                                          unsigned seed) {
  static const std::vector<std::string> edges = absl::StrSplit(
      "0 1 2 3 4 7 8 16 63 64 65 127 128 129 192 256 257 512 513 1024 1025 65536 1000000000 "
      "1073741824 2147483584 2147483647 4294967296 9223372036854775807 -1 -64 -2147483648 "
      "-9223372036854775808 0.5 1e30 1e300 inf -inf nan",
      ' ');
  std::minstd_rand random(seed);
  const std::string script(data, data + size);
  std::vector<absl::string_view> numbers;
  for (const absl::string_view word : absl::StrSplit(script, absl::ByAnyChar(" :,[]{}'\n"))) {
    if (double value = 0; absl::SimpleAtod(word, &value)) numbers.push_back(word);
  }
  if (numbers.empty() || random() % 4 == 0) return LLVMFuzzerMutate(data, size, max_size);

  const absl::string_view chosen = numbers[random() % numbers.size()];
  const std::string& edge = edges[random() % edges.size()];
  const bool all_alike = random() % 2 == 0;
  std::string changed = script;
  for (auto number = numbers.rbegin(); number != numbers.rend(); ++number) {
    if (all_alike ? *number == chosen : number->data() == chosen.data()) {
      changed.replace(number->data() - script.data(), number->size(), edge);
    }
  }
  return changed.copy(reinterpret_cast<char*>(data), max_size);
}
