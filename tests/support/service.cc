#include "tests/support/service.h"

#include <netdb.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <array>
#include <memory>
#include <string>
#include <utility>

#include "absl/strings/strip.h"
#include "common/text.h"
#include "google/protobuf/util/json_util.h"
#include "google/protobuf/wrappers.pb.h"
#include "proto/wire/tensor.h"
#include "server/peer_user.h"
#include "tests/support/lazy_gpu.h"
#include "tests/support/status.h"

namespace attnd::test {
namespace {

// Hands out memory that is NaN in every float type, so that reading what was never written shows.
class Poisoned : public Backend {
 public:
  explicit Poisoned(std::unique_ptr<Backend> real) : real_(std::move(real)) {}

  absl::StatusOr<Memory> Allocate(MemoryKind kind, int64_t bytes) override {
    ATTND_ASSIGN_OR_RETURN(Memory memory, real_->Allocate(kind, bytes));
    if (kind == MemoryKind::kPinnedHost) {
      std::fill_n(memory.get(), bytes, std::byte{0xFF});
      return memory;
    }
    ATTND_ASSIGN_OR_RETURN(const std::unique_ptr<Event> filled, real_->NewEvent());
    ATTND_RETURN_IF_ERROR(real_->Fill(Lane::kCompute, memory.get(), 0xFF, bytes));
    ATTND_RETURN_IF_ERROR(real_->Record(Lane::kCompute, *filled));
    ATTND_RETURN_IF_ERROR(filled->Wait());
    return memory;
  }

  absl::StatusOr<SharedMemory> AllocateShared(MemoryKind kind, int64_t bytes) override {
    return real_->AllocateShared(kind, bytes);
  }
  const DeviceInfo& info() const override { return real_->info(); }
  absl::StatusOr<int64_t> FreeBytes() const override { return real_->FreeBytes(); }
  absl::StatusOr<std::unique_ptr<GrowingMemory>> AllocateGrowing(int64_t bytes) override {
    return real_->AllocateGrowing(bytes);
  }
  absl::StatusOr<std::unique_ptr<Event>> NewEvent() override { return real_->NewEvent(); }
  absl::Status Record(Lane lane, Event& event) override { return real_->Record(lane, event); }
  absl::Status Copy(Lane lane, std::byte* to, const std::byte* from, int64_t bytes) override {
    return real_->Copy(lane, to, from, bytes);
  }
  absl::Status Fill(Lane lane, std::byte* to, uint8_t value, int64_t bytes) override {
    return real_->Fill(lane, to, value, bytes);
  }
  absl::Status Admit(const ForwardCall& call) const override { return real_->Admit(call); }
  absl::Status Admit(const StepCall& call) const override { return real_->Admit(call); }
  absl::Status Admit(const ScanCall& call) const override { return real_->Admit(call); }
  absl::StatusOr<int64_t> WorkspaceBytes(const BackwardCall& call) const override {
    return real_->WorkspaceBytes(call);
  }
  absl::StatusOr<int64_t> WorkspaceBytes(const ScanBackwardCall& call) const override {
    return real_->WorkspaceBytes(call);
  }
  absl::Status Forward(const ForwardCall& call) override { return real_->Forward(call); }
  absl::Status Step(const StepCall& call) override { return real_->Step(call); }
  absl::Status Scan(const ScanCall& call) override { return real_->Scan(call); }
  absl::Status Backward(const BackwardCall& call) override { return real_->Backward(call); }
  absl::Status Backward(const ScanBackwardCall& call) override { return real_->Backward(call); }

 private:
  const std::unique_ptr<Backend> real_;
};

}  // namespace

v1::Operator Op(const std::string& json) {
  v1::Operator op;
  EXPECT_TRUE(google::protobuf::util::JsonStringToMessage(json, &op).ok()) << json;
  return op;
}

v1::LayerSpec LayerOf(const v1::Operator& op, const LayerGeometry& geometry) {
  v1::LayerSpec layer;
  *layer.mutable_op() = op;
  std::visit([&layer](const auto& either) { wire::PutGeometry(either, layer); }, geometry);
  return layer;
}

StepInputs InputsOf(const Tokens& tokens) {
  return {.q = tokens.q.view(), .k = tokens.k.view(), .v = tokens.v.view(), .return_lse = true};
}

v1::StepRequest StepOf(const std::string& id, int64_t position, const Tokens& tokens) {
  v1::StepRequest step;
  step.add_entries()->set_session_id(id);
  step.mutable_entries(0)->set_position(position);
  *step.mutable_q() = wire::ToProto(tokens.q.view());
  *step.mutable_k() = wire::ToProto(tokens.k.view());
  *step.mutable_v() = wire::ToProto(tokens.v.view());
  if (tokens.g) *step.mutable_g() = wire::ToProto(tokens.g->view());
  if (tokens.beta) *step.mutable_beta() = wire::ToProto(tokens.beta->view());
  return step;
}

absl::Status Exchange(MessageStream& stream, const google::protobuf::Message& request,
                      google::protobuf::Message& response) {
  ATTND_ASSIGN_OR_RETURN(const absl::Cord reply,
                         stream.Exchange(absl::Cord(request.SerializeAsString())));
  return wire::Decode(reply, response);
}

std::string Export(const Client& client, const std::string& id) {
  std::string snapshot;
  EXPECT_OK(client.ExportSession(id, [&snapshot](const absl::Cord& some) {
    snapshot += std::string(some);
    return absl::OkStatus();
  }));
  return snapshot;
}

absl::StatusOr<Session> Import(const Client& client, const std::string& snapshot) {
  absl::Cord unsent(snapshot);
  return client.ImportSession([&unsent] { return std::exchange(unsent, {}); });
}

// The health protocol's two messages have the wire format of these two.
std::string Health(const Connection& connection, const std::string& service) {
  google::protobuf::StringValue request;
  request.set_value(service);
  google::protobuf::Int32Value reply;
  const absl::Status status = connection.Call("/grpc.health.v1.Health/Check", request, reply);
  if (!status.ok()) return status.ToString();
  return std::array{"UNKNOWN", "SERVING", "NOT_SERVING"}.at(reply.value());
}

FileDescriptor Dial(const Address& address) {
  if (address.is_unix()) {
    sockaddr_un name{.sun_family = AF_UNIX};
    address.path.copy(name.sun_path, sizeof(name.sun_path) - 1);
    FileDescriptor connection(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0));
    EXPECT_EQ(connect(connection.get(), reinterpret_cast<sockaddr*>(&name), sizeof(name)), 0);
    return connection;
  }
  const std::string host(absl::StripSuffix(absl::StripPrefix(address.host, "["), "]"));
  const addrinfo hints{.ai_flags = AI_NUMERICHOST, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  EXPECT_EQ(getaddrinfo(host.c_str(), std::to_string(address.port).c_str(), &hints, &found), 0);
  FileDescriptor connection(socket(found->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
  EXPECT_EQ(connect(connection.get(), found->ai_addr, found->ai_addrlen), 0);
  freeaddrinfo(found);
  return connection;
}

std::string Scrape(int port) {
  const FileDescriptor connection = Dial({"127.0.0.1", port});
  const std::string request = "GET /metrics HTTP/1.0\r\n\r\n";
  std::string reply;
  if (send(connection.get(), request.data(), request.size(), MSG_NOSIGNAL) > 0) {
    std::array<char, 4096> block{};
    for (ssize_t got = 0; (got = read(connection.get(), block.data(), block.size())) > 0;) {
      reply.append(block.data(), got);
    }
  }
  return reply;
}

ServerOptions SmallServer() {
  return {.listen = {{.host = "127.0.0.1"}},
          .security = {.allow_unauthenticated = !CheckKernelNamesPeers().ok()},
          .engine = {.sessions = {.replica = "test"},
                     .pool_bytes = 32 * kMiB,
                     .host_cache_bytes = 0,
                     .batch_bytes = 2 * kMiB,
                     .max_call_bytes = 24 * kMiB}};
}

ServiceFixture::ServiceFixture() {
  options_.engine.clock = options_.engine.idle_clock = clock_.AsClock();
}

void ServiceFixture::Start(std::unique_ptr<Backend> backend) {
  raw_ = nullptr;
  client_ = nullptr;
  server_ = nullptr;
  ASSERT_OK_AND_ASSIGN(server_,
                       Server::Start(std::make_unique<Poisoned>(std::move(backend)), options_));
  ASSERT_OK_AND_ASSIGN(Client client, Client::Connect(address(), client_options_));
  client_ = std::make_unique<Client>(std::move(client));
  raw_ = std::make_unique<Connection>(address());
}

void ServiceFixture::Start(const std::string& device) {
  if (device == "lazy") return Start(std::make_unique<LazyGpu>());
  absl::StatusOr<std::unique_ptr<Backend>> backend =
      OpenBackend(device, {.scratch_bytes = 64 * kMiB});
  if (device == "cuda" && absl::IsFailedPrecondition(backend.status())) {
    GTEST_SKIP() << backend.status().message();
  }
  ASSERT_OK(backend);
  Start(*std::move(backend));
}

int64_t ServiceFixture::UsedBytes() const {
  const v1::GetServerInfoResponse info = client_->GetServerInfo().value();
  return info.pool_bytes() - info.pool_free_bytes();
}

AttentionResult ServiceFixture::Oracle(const v1::Operator& op, const HostTensor& queries,
                                       const Tokens& history) const {
  return client_
      ->Forward(op, {.q = queries.view(), .k = history.k.view(), .v = history.v.view()},
                {.return_lse = true})
      .value();
}

}  // namespace attnd::test

// gRPC's resolver, c-ares 1.18, leaks a few bytes when it resolves localhost.
// NOLINTNEXTLINE(readability-identifier-naming): LeakSanitizer looks for this name.
extern "C" const char* __lsan_default_suppressions() { return "leak:libcares.so\n"; }
