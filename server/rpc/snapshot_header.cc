#include "server/rpc/snapshot_header.h"

#include <algorithm>
#include <array>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "common/safetensors_header.h"
#include "common/text.h"
#include "google/protobuf/struct.pb.h"
#include "google/protobuf/util/json_util.h"
#include "google/protobuf/util/message_differencer.h"
#include "kernels/status_macros.h"
#include "server/engine/session_tensors.h"
#include "server/rpc/convert.h"
#include "server/state/session_store.h"

namespace attnd::rpc {
namespace {

using google::protobuf::Struct;

constexpr char kSnapshotFormat[] = "attnd-session";
constexpr char kForkFormat[] = "attnd-fork";
constexpr char kSnapshotVersion[] = "1";
constexpr char kLabelPrefix[] = "label.";
constexpr double kLargestExactNumber = 0x1p53;

// The numbers that the metadata's `versions` and `sink_stamps` have for each layer. They are kept
// out of `session`, in which a server that is rolled back to would refuse them.
constexpr std::array kVersionFields = {&LastChange::version, &LastChange::writer,
                                       &LastChange::base_version, &LastChange::kept_tokens,
                                       &LastChange::sink_stamp};

constexpr std::array kSinkStampField = {&LastChange::sink_stamp};

// Reads these numbers for each layer. An empty text leaves them as they are.
bool ParseNumbers(const std::string& text, absl::Span<uint64_t LastChange::*const> fields,
                  std::vector<LayerInfo>& layers) {
  if (text.empty()) return true;
  const auto words = absl::StrSplit(text, ' ');
  auto word = words.begin();
  for (LayerInfo& layer : layers) {
    for (const auto field : fields) {
      if (word == words.end() || !absl::SimpleAtoi(*word, &(layer.last_change.*field)))
        return false;
      ++word;
    }
  }
  return word == words.end();
}

absl::StatusOr<std::string> JsonOf(const google::protobuf::Message& message) {
  google::protobuf::util::JsonPrintOptions options;
  options.preserve_proto_field_names = true;
  std::string json;
  if (google::protobuf::util::MessageToJsonString(message, &json, options).ok()) return json;
  return absl::UnknownError("A session cannot be written as JSON.");
}

// Protobuf takes quadratic time over nested lists, and far more memory than the text of an item.
// Both limits are several times what a session with every layer that it may have needs.
bool IsModest(const std::string& json) {
  constexpr int kDeepest = 32;
  constexpr int kMostItems = 200'000;
  int depth = 0;
  int items = 0;
  char quote = 0;  // Protobuf takes either kind.
  for (size_t i = 0; i < json.size(); ++i) {
    const char c = json[i];
    if (quote != 0) {
      if (c == quote) quote = 0;
      if (c == '\\') ++i;
      continue;
    }
    if (c == '"' || c == '\'') quote = c;
    if (c == ']' || c == '}') --depth;
    const bool opens = c == '[' || c == '{';
    if ((opens && ++depth > kDeepest) || ((opens || c == ',') && ++items > kMostItems))
      return false;
  }
  return true;
}

bool ParseJson(const std::string& json, google::protobuf::Message& message) {
  return IsModest(json) && google::protobuf::util::JsonStringToMessage(json, &message).ok();
}

// The header's tensors, with no metadata yet.
SafetensorsWriter TensorTable(const SnapshotHeader& header) {
  SafetensorsWriter table;
  if (const int64_t marks = header.PageMarkCount(); marks > 0) {
    table.AddTensor("page_marks", "I64", {marks}, marks * int64_t{sizeof(int64_t)});
  }
  if (header.own_bytes) {
    const int64_t places = header.PartPlaceCount();
    table.AddTensor("part_places", "I64", {places, 3}, places * int64_t{sizeof(PartPlace)});
    table.AddTensor("own_parts", "U8", {*header.own_bytes}, *header.own_bytes);
  } else {
    for (const SessionTensor& tensor : TensorsOf(header.layers)) {
      table.AddTensor(tensor.name, tensor.dtype, tensor.shape, tensor.bytes());
    }
  }
  table.AddTensor("client_state", "U8", {header.client_state_bytes}, header.client_state_bytes);
  table.AddTensor("checksum", "U8", {kChecksumBytes}, kChecksumBytes);
  return table;
}

// Null if there is no such member.
const google::protobuf::Value& MemberOf(const Struct& object, const std::string& name) {
  const auto found = object.fields().find(name);
  return found != object.fields().end() ? found->second
                                        : google::protobuf::Value::default_instance();
}

bool IsFork(const Struct& metadata) {
  return MemberOf(metadata, "format").string_value() == kForkFormat;
}

absl::StatusOr<SessionInfo> SessionIn(const Struct& metadata) {
  if (MemberOf(metadata, "format").string_value() != kSnapshotFormat && !IsFork(metadata)) {
    return BadSnapshot("it is a safetensors file, but not one that ExportSession wrote.");
  }
  if (const std::string& version = MemberOf(metadata, "version").string_value();
      version != kSnapshotVersion) {
    return BadSnapshot("its format is version ", Quoted(version),
                       ", and this server reads version ", kSnapshotVersion,
                       ". Is it from a newer server?");
  }
  v1::Session proto;
  if (!ParseJson(MemberOf(metadata, "session").string_value(), proto)) {
    return BadSnapshot("it describes its session in a way that this server doesn't know.");
  }
  absl::StatusOr<SessionInfo> session = FromProto(proto);
  return session.ok() ? session : BadSnapshot(session.status().message());
}

// The size of a tensor of bytes. Zero if it is negative, or over `most`.
int64_t BytesIn(const Struct& table, const std::string& tensor, double most) {
  const auto& shape = MemberOf(MemberOf(table, tensor).struct_value(), "shape").list_value();
  const double bytes = shape.values_size() == 1 ? shape.values(0).number_value() : 0;
  return static_cast<int64_t>(bytes > 0 && bytes <= most ? bytes : 0);
}

}  // namespace

int64_t SnapshotHeader::PageMarkCount() const {
  if (save.empty()) return 0;
  int64_t pages = 0;
  for (const LayerInfo& layer : layers) pages += HeldPages(layer.spec, layer.progress);
  return pages;
}

int64_t SnapshotHeader::PartPlaceCount() const {
  if (!own_bytes) return 0;
  size_t parts = 0;
  for (const SessionTensor& tensor : TensorsOf(layers)) parts += tensor.pages;
  return static_cast<int64_t>(parts);
}

absl::StatusOr<std::string> EncodeSnapshotHeader(const SnapshotHeader& header) {
  SessionInfo described{.layers = header.layers, .ttl = header.ttl};
  for (LayerInfo& layer : described.layers) layer.last_change = {};
  v1::Session proto = ToProto(described);
  proto.clear_idle();
  ATTND_ASSIGN_OR_RETURN(const std::string session, JsonOf(proto));
  SafetensorsWriter writer = TensorTable(header);
  writer.AddMetadata("format", kSnapshotFormat);
  writer.AddMetadata("version", kSnapshotVersion);
  writer.AddMetadata("session", session);
  if (!header.renewable) writer.AddMetadata("fixed_ttl", "true");
  for (const auto& [name, value] : header.labels) writer.AddMetadata(kLabelPrefix + name, value);
  std::vector<uint64_t> stamps;
  stamps.reserve(header.layers.size());
  for (const LayerInfo& layer : header.layers) stamps.push_back(layer.last_change.sink_stamp);
  if (std::ranges::count(stamps, 0) < std::ssize(stamps)) {
    writer.AddMetadata("sink_stamps", absl::StrJoin(stamps, " "));
  }
  return writer.Header();
}

absl::StatusOr<SnapshotHeader> ParseSnapshotHeader(const std::string& json) {
  Struct stated;
  if (!ParseJson(json, stated)) return NotSafetensors();
  const Struct& metadata = MemberOf(stated, kSafetensorsMetadata).struct_value();
  ATTND_ASSIGN_OR_RETURN(SessionInfo session, SessionIn(metadata));
  SnapshotHeader header{std::move(session.layers), session.ttl,
                        BytesIn(stated, "client_state", kMaxClientStateBytes),
                        MemberOf(metadata, "save").string_value(),
                        MemberOf(metadata, "fixed_ttl").string_value() != "true"};
  if (IsFork(metadata)) header.own_bytes = BytesIn(stated, "own_parts", kLargestExactNumber);
  if (!ParseNumbers(MemberOf(metadata, "versions").string_value(), kVersionFields, header.layers) ||
      !ParseNumbers(MemberOf(metadata, "sink_stamps").string_value(), kSinkStampField,
                    header.layers)) {
    return BadSnapshot("its versions are not those of its layers.");
  }
  for (const auto& [key, value] : metadata.fields()) {
    if (absl::string_view name = key; absl::ConsumePrefix(&name, kLabelPrefix)) {
      header.labels.emplace(name, value.string_value());
    }
  }
  if (const absl::Status fit = CheckLabels(header.labels); !fit.ok())
    return BadSnapshot(fit.message());
  stated.mutable_fields()->erase(kSafetensorsMetadata);
  if (Struct table; !ParseJson(TensorTable(header).Json(), table) ||
                    !google::protobuf::util::MessageDifferencer::Equals(stated, table)) {
    return BadSnapshot("its tensors are not those of the session that it describes.");
  }
  return header;
}

}  // namespace attnd::rpc
