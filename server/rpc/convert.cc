#include "server/rpc/convert.h"

#include <algorithm>
#include <optional>
#include <string>

#include "absl/strings/str_cat.h"
#include "kernels/refuse.h"
#include "kernels/status_macros.h"
#include "proto/wire/tensor.h"
#include "server/rpc/known_fields.h"
#include "server/rpc/operators.h"

namespace attnd::rpc {
namespace {

void ToProto(const LayerSpec& spec, v1::LayerSpec& proto) {
  *proto.mutable_op() = rpc::ToProto(spec.op);
  std::visit([&proto](const auto& geometry) { wire::PutGeometry(geometry, proto); }, spec.geometry);
}

void ToProto(absl::Duration duration, google::protobuf::Duration& proto) {
  proto.set_seconds(absl::IDivDuration(duration, absl::Seconds(1), &duration));
  proto.set_nanos(static_cast<int32_t>(absl::ToInt64Nanoseconds(duration)));
}

// Reads a message's optional tensors, and keeps the first error.
class TensorReader {
 public:
  std::optional<TensorView> Read(const char* name, bool present, const v1::Tensor& proto) {
    if (!present) return std::nullopt;
    absl::StatusOr<TensorView> view = wire::ViewOf(name, proto);
    status_.Update(CheckKnown(name, proto));
    status_.Update(view.status());
    if (!view.ok()) return std::nullopt;
    return *std::move(view);
  }

  template <typename Inputs, size_t N>
  Inputs ReadAll(const std::array<TensorField<Inputs>, N>& fields,
                 const google::protobuf::Message& message) {
    Inputs inputs;
    for (const auto& [name, member] : fields) {
      const v1::Tensor* proto = wire::TensorNamed(message, name);
      if (proto != nullptr) inputs.*member = Read(name, /*present=*/true, *proto);
    }
    return inputs;
  }

  const absl::Status& status() const { return status_; }

 private:
  absl::Status status_;
};

// Fills in what the two stateless calls have in common.
template <typename Proto, typename Request>
absl::Status ReadCall(const Proto& proto, Request& request) {
  ATTND_RETURN_IF_ERROR(CheckKnown("The request", proto));
  ATTND_RETURN_IF_ERROR(CheckKnown("inputs", proto.inputs()));
  ATTND_ASSIGN_OR_RETURN(request.op, OperatorOf(proto.op()));
  TensorReader tensors;
  request.inputs = tensors.ReadAll(kForwardFields, proto.inputs());
  return tensors.status();
}

}  // namespace

absl::StatusOr<ForwardRequest> FromProto(const v1::ForwardRequest& proto) {
  ForwardRequest request{.return_lse = proto.return_lse(), .return_state = proto.return_state()};
  ATTND_RETURN_IF_ERROR(ReadCall(proto, request));
  return request;
}

absl::StatusOr<BackwardRequest> FromProto(const v1::BackwardRequest& proto) {
  TensorReader tensors;
  BackwardRequest request{.backward = tensors.ReadAll(kBackwardFields, proto),
                          .return_outputs = proto.return_outputs()};
  ATTND_RETURN_IF_ERROR(ReadCall(proto, request));
  ATTND_RETURN_IF_ERROR(tensors.status());
  return request;
}

absl::StatusOr<StepRequest> FromProto(const v1::StepRequest& proto) {
  ATTND_RETURN_IF_ERROR(CheckKnown("The step", proto));
  TensorReader tensors;
  StepRequest request{.layer = proto.layer(),
                      .q = tensors.Read("q", proto.has_q(), proto.q()),
                      .k = tensors.Read("k", proto.has_k(), proto.k()),
                      .v = tensors.Read("v", proto.has_v(), proto.v()),
                      .g = tensors.Read("g", proto.has_g(), proto.g()),
                      .beta = tensors.Read("beta", proto.has_beta(), proto.beta()),
                      .initial_state = tensors.Read("initial_state", proto.has_initial_state(),
                                                    proto.initial_state()),
                      .sink_k = tensors.Read("sink_k", proto.has_sink_k(), proto.sink_k()),
                      .return_lse = proto.return_lse(),
                      .return_state = proto.return_state()};
  ATTND_RETURN_IF_ERROR(tensors.status());
  if (proto.has_op()) {
    ATTND_ASSIGN_OR_RETURN(request.op, OperatorOf(proto.op()));
  }
  for (const v1::StepEntry& entry : proto.entries()) {
    ATTND_RETURN_IF_ERROR(CheckKnown("An entry", entry));
    request.entries.push_back(
        {.session_id = entry.session_id(),
         .position = entry.position(),
         .tokens = entry.has_tokens() ? std::optional(entry.tokens()) : std::nullopt,
         .serial = entry.serial()});
  }
  return request;
}

absl::StatusOr<LayerSpec> FromProto(const v1::LayerSpec& proto) {
  ATTND_RETURN_IF_ERROR(CheckKnown("the spec", proto));
  ATTND_ASSIGN_OR_RETURN(const Operator op, OperatorOf(proto.op()));
  ATTND_ASSIGN_OR_RETURN(const DType dtype, wire::FromProto("the spec", proto.dtype()));
  const auto or_default = [](int32_t value, int32_t other) { return value != 0 ? value : other; };
  const int32_t query_heads = proto.query_heads();
  const int32_t kv_heads = or_default(proto.kv_heads(), query_heads);
  const int32_t value_dim = or_default(proto.value_dim(), proto.key_dim());
  if (IsRecurrent(op)) {
    const int32_t value_heads = or_default(proto.value_heads(), std::max(query_heads, kv_heads));
    return LayerSpec{
        op, ScanGeometry{dtype, query_heads, kv_heads, value_heads, proto.key_dim(), value_dim}};
  }
  if (proto.value_heads() != 0) {
    return Refuse("value_heads is for recurrent operators. In ", KindName(op), ", v has kv_heads.");
  }
  return LayerSpec{op, Geometry{dtype, query_heads, kv_heads, proto.key_dim(), value_dim}};
}

absl::StatusOr<std::optional<absl::Duration>> TtlOf(const v1::CreateSessionRequest& proto) {
  if (!proto.has_ttl()) return std::optional<absl::Duration>();
  constexpr int64_t kLongestSeconds = 315'576'000'000;  // What google.protobuf.Duration allows.
  const absl::Duration ttl =
      absl::Seconds(proto.ttl().seconds()) + absl::Nanoseconds(proto.ttl().nanos());
  if (ttl > absl::Seconds(kLongestSeconds)) {
    return Refuse("ttl is ", proto.ttl().seconds(), " seconds, but must be at most ",
                  kLongestSeconds, ".");
  }
  return std::optional(ttl);
}

v1::Session ToProto(const SessionInfo& session) {
  v1::Session proto;
  proto.set_id(session.id);
  for (const auto& [spec, progress] : session.layers) {
    v1::Layer& layer = *proto.add_layers();
    ToProto(spec, *layer.mutable_spec());
    layer.set_length(progress.length);
    layer.set_previous_start(progress.previous_start);
    layer.set_serial(progress.serial);
  }
  proto.set_layer_count(session.layer_count);
  proto.set_tokens(session.tokens);
  proto.set_pool_bytes(session.pool_bytes);
  ToProto(session.ttl, *proto.mutable_ttl());
  ToProto(session.idle, *proto.mutable_idle());
  return proto;
}

}  // namespace attnd::rpc
