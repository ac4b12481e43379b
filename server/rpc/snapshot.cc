#include "server/rpc/snapshot.h"

#include <xxhash.h>

#include <cstdint>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "common/bytes.h"
#include "common/error_info.h"
#include "common/safetensors_types.h"
#include "common/text.h"
#include "google/protobuf/struct.pb.h"
#include "google/protobuf/util/json_util.h"
#include "google/protobuf/util/message_differencer.h"
#include "google/protobuf/wrappers.pb.h"
#include "kernels/host_device.h"
#include "kernels/status_macros.h"
#include "server/rpc/convert.h"

namespace attnd::rpc {
namespace {

using google::protobuf::Struct;

constexpr char kSnapshotFormat[] = "attnd-session";
constexpr char kSnapshotVersion[] = "1";
constexpr char kMetadata[] = "__metadata__";
// Several times that of a session with every layer that it may have.
constexpr uint64_t kLongestHeader = 4 * kMiB;
constexpr int64_t kChecksumBytes = sizeof(XXH128_canonical_t);

template <typename... Pieces>
absl::Status BadSnapshot(const Pieces&... pieces) {
  return WithErrorInfo(
      absl::InvalidArgumentError(absl::StrCat("The snapshot cannot be loaded: ", pieces...)),
      {.reason = "BAD_SNAPSHOT"});
}

class Checksum {
 public:
  Checksum() : state_(XXH3_createState(), XXH3_freeState) { XXH3_128bits_reset(state_.get()); }

  void Add(const absl::Cord& bytes) {
    for (const absl::string_view piece : bytes.Chunks()) {
      XXH3_128bits_update(state_.get(), piece.data(), piece.size());
    }
  }

  std::string Digest() const {
    XXH128_canonical_t digest;
    XXH128_canonicalFromHash(&digest, XXH3_128bits_digest(state_.get()));
    return {reinterpret_cast<const char*>(digest.digest), sizeof(digest.digest)};
  }

 private:
  std::unique_ptr<XXH3_state_t, decltype(&XXH3_freeState)> state_;
};

class SnapshotReader {
 public:
  explicit SnapshotReader(ByteSource source) : source_(source) {}

  absl::StatusOr<absl::Cord> Take(int64_t size) {
    while (std::ssize(unread_) < size) {
      ATTND_ASSIGN_OR_RETURN(const absl::Cord more, source_());
      if (more.empty())
        return BadSnapshot("it is cut short, at ", taken_ + unread_.size(), " bytes.");
      unread_.Append(more);
    }
    absl::Cord bytes = unread_.Subcord(0, size);
    unread_.RemovePrefix(size);
    checksum_.Add(bytes);
    taken_ += size;
    return bytes;
  }

  absl::Status Finish() {
    const std::string digest = checksum_.Digest();
    ATTND_ASSIGN_OR_RETURN(const absl::Cord stated, Take(kChecksumBytes));
    if (stated != digest) return BadSnapshot("its checksum is wrong, so it has been damaged.");
    if (unread_.empty()) {
      ATTND_ASSIGN_OR_RETURN(unread_, source_());
    }
    return unread_.empty() ? absl::OkStatus() : BadSnapshot("there are bytes after its end.");
  }

 private:
  const ByteSource source_;
  absl::Cord unread_;
  size_t taken_ = 0;
  Checksum checksum_;
};

absl::StatusOr<std::string> JsonOf(const google::protobuf::Message& message) {
  google::protobuf::util::JsonPrintOptions options;
  options.preserve_proto_field_names = true;
  std::string json;
  if (google::protobuf::util::MessageToJsonString(message, &json, options).ok()) return json;
  return absl::UnknownError("A session cannot be written as JSON.");
}

bool ParseJson(const std::string& json, google::protobuf::Message& message) {
  return google::protobuf::util::JsonStringToMessage(json, &message).ok();
}

// The members of the header's object, but for its metadata.
std::string TensorTable(const std::vector<SessionTensor>& tensors, int64_t client_state_bytes) {
  std::vector<std::string> members;
  int64_t end = 0;
  const auto add = [&](const std::string& name, const char* dtype, const Shape& shape,
                       int64_t bytes) {
    members.push_back(absl::StrFormat(R"("%s":{"dtype":"%s","shape":[%s],"data_offsets":[%d,%d]})",
                                      name, dtype, absl::StrJoin(shape, ","), end, end + bytes));
    end += bytes;
  };
  for (const SessionTensor& tensor : tensors) {
    add(tensor.name, SafetensorsName(tensor.type.dtype), tensor.type.shape, BytesOf(tensor.type));
  }
  add("client_state", "U8", {client_state_bytes}, client_state_bytes);
  add("checksum", "U8", {kChecksumBytes}, kChecksumBytes);
  return absl::StrJoin(members, ",");
}

absl::StatusOr<absl::Cord> HeaderOf(const SessionInfo& described,
                                    const std::vector<SessionTensor>& tensors) {
  v1::Session proto = ToProto(described);
  proto.clear_idle();
  google::protobuf::StringValue text;
  ATTND_ASSIGN_OR_RETURN(*text.mutable_value(), JsonOf(proto));
  ATTND_ASSIGN_OR_RETURN(const std::string quoted, JsonOf(text));

  std::string json = absl::StrFormat(R"({"%s":{"format":"%s","version":"%s","session":%s},%s})",
                                     kMetadata, kSnapshotFormat, kSnapshotVersion, quoted,
                                     TensorTable(tensors, std::ssize(described.client_state)));
  json.resize(RoundUp(json.size(), sizeof(uint64_t)), ' ');
  const uint64_t size = json.size();
  return absl::Cord(std::string(reinterpret_cast<const char*>(&size), sizeof(size)) + json);
}

// Null if there is no such member.
const google::protobuf::Value& MemberOf(const Struct& object, const std::string& name) {
  const auto found = object.fields().find(name);
  return found != object.fields().end() ? found->second
                                        : google::protobuf::Value::default_instance();
}

absl::StatusOr<Struct> ReadHeader(SnapshotReader& reader) {
  uint64_t size = 0;
  ATTND_ASSIGN_OR_RETURN(const absl::Cord size_bytes, reader.Take(sizeof(size)));
  CopyBytes(size_bytes, reinterpret_cast<std::byte*>(&size));
  if (size <= kLongestHeader) {
    ATTND_ASSIGN_OR_RETURN(const absl::Cord json, reader.Take(static_cast<int64_t>(size)));
    if (Struct header; ParseJson(std::string(json), header)) return header;
  }
  return BadSnapshot("it doesn't begin as a safetensors file does.");
}

absl::StatusOr<SessionInfo> SessionIn(const Struct& metadata) {
  if (MemberOf(metadata, "format").string_value() != kSnapshotFormat) {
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

}  // namespace

absl::Status WriteSnapshot(Engine& engine, const std::string& session_id, ByteSink sink) {
  ATTND_ASSIGN_OR_RETURN(const DetachedSession session, engine.Freeze(session_id));
  SessionInfo described{.client_state = session->client_state, .ttl = session->ttl};
  for (const Layer& layer : session->layers)
    described.layers.push_back({layer.spec(), layer.progress()});
  const std::vector<SessionTensor> tensors = TensorsOf(described.layers);
  Checksum checksum;
  const auto write = [&](const absl::Cord& bytes) {
    checksum.Add(bytes);
    return sink(bytes);
  };
  ATTND_ASSIGN_OR_RETURN(const absl::Cord header, HeaderOf(described, tensors));
  ATTND_RETURN_IF_ERROR(write(header));
  for (const SessionTensor& tensor : tensors)
    ATTND_RETURN_IF_ERROR(engine.Read(tensor, *session, write));
  ATTND_RETURN_IF_ERROR(write(session->client_state));
  return sink(absl::Cord(checksum.Digest()));
}

absl::StatusOr<SessionInfo> ReadSnapshot(Engine& engine, ByteSource source, const std::string& id) {
  SnapshotReader reader(source);
  ATTND_ASSIGN_OR_RETURN(Struct header, ReadHeader(reader));
  ATTND_ASSIGN_OR_RETURN(const SessionInfo described,
                         SessionIn(MemberOf(header, kMetadata).struct_value()));
  header.mutable_fields()->erase(kMetadata);
  const auto& state_shape =
      MemberOf(MemberOf(header, "client_state").struct_value(), "shape").list_value();
  const double stated_bytes =
      state_shape.values_size() == 1 ? state_shape.values(0).number_value() : 0;
  const auto state_bytes = static_cast<int64_t>(
      stated_bytes > 0 && stated_bytes <= kMaxClientStateBytes ? stated_bytes : 0);

  // The description decides every size and offset, and the header has only to agree with it. That
  // is seen to before any page is taken, so that a damaged length isn't mistaken for a full pool.
  const std::vector<SessionTensor> tensors = TensorsOf(described.layers);
  if (Struct table; !ParseJson(absl::StrCat("{", TensorTable(tensors, state_bytes), "}"), table) ||
                    !google::protobuf::util::MessageDifferencer::Equals(header, table)) {
    return BadSnapshot("its tensors are not those of the session that it describes.");
  }

  ATTND_ASSIGN_OR_RETURN(const DetachedSession session, engine.Reserve(described));
  for (const SessionTensor& tensor : tensors) {
    ATTND_RETURN_IF_ERROR(
        engine.Write(tensor, *session, [&reader](int64_t size) { return reader.Take(size); }));
  }
  ATTND_ASSIGN_OR_RETURN(const absl::Cord client_state, reader.Take(state_bytes));
  ATTND_RETURN_IF_ERROR(reader.Finish());
  session->client_state = std::string(client_state);
  return engine.sessions().Adopt(*session, id);
}

}  // namespace attnd::rpc
