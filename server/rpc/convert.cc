#include "server/rpc/convert.h"

#include <algorithm>
#include <optional>
#include <string>

#include "absl/strings/str_cat.h"
#include "kernels/check/refuse.h"
#include "kernels/status_macros.h"
#include "proto/wire/tensor.h"
#include "server/rpc/operators.h"
#include "server/state/session_store.h"

namespace attnd::rpc {
namespace {

void PutSpec(const LayerSpec& spec, v1::LayerSpec& proto) {
  *proto.mutable_op() = rpc::ToProto(spec.op);
  proto.set_rollback_tokens(spec.rollback_tokens);
  std::visit([&proto](const auto& geometry) { wire::PutGeometry(geometry, proto); }, spec.geometry);
}

absl::StatusOr<PageFormat> FormatOf(const v1::LayerSpec& proto, const Operator& op) {
  if (!v1::CacheType_IsValid(proto.cache_dtype())) {
    return Refuse("cache_dtype is ", static_cast<int>(proto.cache_dtype()),
                  ", but must be CACHE_TYPE_INT8 or unset.");
  }
  const bool is_int8 = proto.cache_dtype() == v1::CACHE_TYPE_INT8;
  if (!is_int8 && !proto.latent()) return PageFormat::kExact;
  if (IsRecurrent(op)) {
    return Refuse(is_int8 ? "cache_dtype" : "latent", " is for softmax layers. A ", KindName(op),
                  " layer keeps a float32 state, and no keys.");
  }
  if (is_int8 && proto.latent()) return Refuse("a latent layer can't have cache_dtype int8.");
  return is_int8 ? PageFormat::kInt8 : PageFormat::kLatent;
}

template <typename Tensors, size_t N>
absl::Status ReadTensors(const std::array<TensorField<Tensors>, N>& fields,
                         const google::protobuf::Message& message, const wire::Payloads& payloads,
                         Tensors& tensors) {
  for (const auto& [id, member, name] : fields) {
    const auto* proto = wire::FieldNamed<v1::Tensor>(message, name);
    if (proto == nullptr) continue;
    ATTND_ASSIGN_OR_RETURN(tensors.*member, wire::ViewOf(name, *proto, payloads));
  }
  return absl::OkStatus();
}

template <typename Proto, typename Request>
void ReadDestinations(const Proto& proto, Request& request) {
  if (!proto.has_into()) return;
  request.call_id = proto.into().call_id();
  for (const ResultField& field : kResultFields) {
    const auto* range = wire::FieldNamed<v1::BufferRange>(proto.into(), field.name);
    if (range != nullptr) request.into.*field.destination = wire::FromProto(*range);
  }
}

// Fills in what the two stateless calls have in common.
template <typename Proto, typename Request>
absl::Status ReadCall(const Proto& proto, const wire::Payloads& payloads, Request& request) {
  ATTND_ASSIGN_OR_RETURN(request.op, OperatorOf(proto.op()));
  ReadDestinations(proto, request);
  return ReadTensors(kForwardFields, proto.inputs(), payloads, request.inputs);
}

}  // namespace

absl::StatusOr<ForwardRequest> FromProto(const v1::ForwardRequest& proto,
                                         const wire::Payloads& payloads) {
  ForwardRequest request{.return_lse = proto.return_lse(), .return_state = proto.return_state()};
  ATTND_RETURN_IF_ERROR(ReadCall(proto, payloads, request));
  return request;
}

absl::StatusOr<BackwardRequest> FromProto(const v1::BackwardRequest& proto,
                                          const wire::Payloads& payloads) {
  BackwardRequest request{.return_outputs = proto.return_outputs(),
                          .return_d_bias = proto.return_d_bias()};
  ATTND_RETURN_IF_ERROR(ReadCall(proto, payloads, request));
  ATTND_RETURN_IF_ERROR(ReadTensors(kBackwardFields, proto, payloads, request.backward));
  return request;
}

absl::StatusOr<StepRequest> FromProto(const v1::StepRequest& proto,
                                      const wire::Payloads& payloads) {
  StepRequest request{.layer = proto.layer(),
                      .return_lse = proto.return_lse(),
                      .return_state = proto.return_state()};
  ATTND_RETURN_IF_ERROR(ReadTensors(kStepFields<StepRequest>, proto, payloads, request));
  ReadDestinations(proto, request);
  if (proto.has_op()) {
    ATTND_ASSIGN_OR_RETURN(request.op, OperatorOf(proto.op()));
  }
  for (const v1::StepEntry& entry : proto.entries()) {
    request.entries.push_back(
        {.session_id = entry.session_id(),
         .position = entry.position(),
         .tokens = entry.has_tokens() ? std::optional(entry.tokens()) : std::nullopt,
         .author = {entry.serial(), entry.version(), entry.writer(), entry.client_state_serial()}});
  }
  return request;
}

absl::StatusOr<LayerSpec> FromProto(const v1::LayerSpec& proto) {
  ATTND_ASSIGN_OR_RETURN(const Operator op, OperatorOf(proto.op()));
  ATTND_ASSIGN_OR_RETURN(const DType dtype, wire::FromProto("the spec", proto.dtype()));
  const auto or_default = [](int32_t value, int32_t other) { return value != 0 ? value : other; };
  const int32_t query_heads = proto.query_heads();
  const int32_t kv_heads = or_default(proto.kv_heads(), query_heads);
  const int32_t value_dim = or_default(proto.value_dim(), proto.key_dim());
  ATTND_ASSIGN_OR_RETURN(const PageFormat format, FormatOf(proto, op));
  if (IsRecurrent(op)) {
    const int32_t value_heads = or_default(proto.value_heads(), std::max(query_heads, kv_heads));
    return LayerSpec{
        op, ScanGeometry{dtype, query_heads, kv_heads, value_heads, proto.key_dim(), value_dim},
        proto.rollback_tokens()};
  }
  if (proto.value_heads() != 0) {
    return Refuse("value_heads is for recurrent operators. In ", KindName(op), ", v has kv_heads.");
  }
  return LayerSpec{op, Geometry{dtype, query_heads, kv_heads, proto.key_dim(), value_dim, format},
                   proto.rollback_tokens()};
}

Versions FromProto(const v1::Versions& proto) {
  return {proto.layers().begin(), proto.layers().end()};
}

absl::StatusOr<MemoryKind> FromProto(v1::Location location) {
  if (!v1::Location_IsValid(location)) {
    return Refuse("location is ", static_cast<int>(location),
                  ", but must be LOCATION_DEVICE or LOCATION_HOST.");
  }
  return location == v1::LOCATION_HOST ? MemoryKind::kPinnedHost : MemoryKind::kDevice;
}

absl::StatusOr<std::optional<absl::Duration>> TtlOf(bool present,
                                                    const google::protobuf::Duration& ttl) {
  if (!present) return std::optional<absl::Duration>();
  constexpr int64_t kLongestSeconds = 315'576'000'000;  // What google.protobuf.Duration allows.
  const absl::Duration duration = absl::Seconds(ttl.seconds()) + absl::Nanoseconds(ttl.nanos());
  if (duration > absl::Seconds(kLongestSeconds)) {
    return Refuse("ttl is ", ttl.seconds(), " seconds, but must be at most ", kLongestSeconds, ".");
  }
  return std::optional(duration);
}

v1::Session ToProto(const SessionInfo& session) {
  v1::Session proto;
  proto.set_id(session.id);
  for (const auto& [spec, progress, last_change] : session.layers) {
    v1::Layer& layer = *proto.add_layers();
    PutSpec(spec, *layer.mutable_spec());
    layer.set_length(progress.length);
    layer.set_previous_start(progress.previous_start);
    layer.set_earliest(progress.earliest);
    layer.set_serial(progress.serial);
    layer.set_version(last_change.version);
    layer.set_writer(last_change.writer);
    layer.set_sink_stamp(last_change.sink_stamp);
    layer.set_recovered(last_change.is_recovered);
  }
  proto.set_layer_count(session.layer_count);
  proto.set_renewable(session.renewable);
  proto.set_tokens(session.tokens);
  proto.set_pool_bytes(session.pool_bytes);
  proto.set_unclaimed(session.is_unclaimed);
  proto.set_host_bytes(session.host_bytes);
  proto.set_disk_bytes(session.disk_bytes);
  proto.set_unshared_bytes(session.unshared_bytes);
  proto.mutable_labels()->insert(session.labels.begin(), session.labels.end());
  proto.set_owner(session.owner);
  proto.set_revoked(session.is_revoked);
  proto.set_client_state_serial(session.client_state_serial);
  wire::PutDuration(session.ttl, *proto.mutable_ttl());
  wire::PutDuration(session.idle, *proto.mutable_idle());
  return proto;
}

absl::StatusOr<SessionInfo> FromProto(const v1::Session& proto) {
  ATTND_ASSIGN_OR_RETURN(const std::optional<absl::Duration> ttl,
                         TtlOf(/*present=*/true, proto.ttl()));
  if (proto.layers().empty() || proto.layers_size() > kMaxLayers || *ttl <= absl::ZeroDuration()) {
    return Refuse("no session has ", proto.layers_size(), " layers and a ttl of ",
                  absl::FormatDuration(*ttl), ".");
  }
  // What is out of range stays so.
  const auto narrow = [](int64_t tokens) {
    return static_cast<int32_t>(std::clamp<int64_t>(tokens, -1, kMaxTokens + 1));
  };
  SessionInfo session{.ttl = *ttl, .labels = {proto.labels().begin(), proto.labels().end()}};
  ATTND_RETURN_IF_ERROR(CheckLabels(session.labels));
  for (const v1::Layer& layer : proto.layers()) {
    ATTND_ASSIGN_OR_RETURN(const LayerSpec spec, FromProto(layer.spec()));
    LayerProgress progress{narrow(layer.length()), narrow(layer.previous_start()), layer.serial(),
                           narrow(layer.earliest())};
    ATTND_RETURN_IF_ERROR(CheckLayer(spec));
    ATTND_RETURN_IF_ERROR(CheckProgress(spec, progress));
    session.layers.push_back({spec, progress});
  }
  return session;
}

v1::Session ToProtoWithState(const SessionInfo& session, wire::Payloads& payloads) {
  v1::Session proto = ToProto(session);
  if (!session.client_state.empty()) proto.set_client_state(payloads.Add(session.client_state));
  return proto;
}

v1::Buffer ToProto(const BufferState& buffer) {
  v1::Buffer proto;
  proto.set_id(buffer.id);
  proto.set_size(buffer.size);
  proto.set_location(buffer.kind == MemoryKind::kDevice ? v1::LOCATION_DEVICE : v1::LOCATION_HOST);
  wire::PutDuration(buffer.ttl, *proto.mutable_ttl());
  proto.set_reserved_bytes(buffer.reserved_bytes);
  return proto;
}

}  // namespace attnd::rpc
