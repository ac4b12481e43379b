#include "server/rpc/convert.h"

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
  proto.set_dtype(wire::ToProto(spec.geometry.dtype));
  proto.set_query_heads(spec.geometry.query_heads);
  proto.set_kv_heads(spec.geometry.kv_heads);
  proto.set_key_dim(spec.geometry.key_dim);
  proto.set_value_dim(spec.geometry.value_dim);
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

  const absl::Status& status() const { return status_; }

 private:
  absl::Status status_;
};

}  // namespace

absl::StatusOr<ForwardRequest> FromProto(const v1::ForwardRequest& proto) {
  const v1::Inputs& in = proto.inputs();
  ATTND_RETURN_IF_ERROR(CheckKnown("The request", proto));
  ATTND_RETURN_IF_ERROR(CheckKnown("inputs", in));
  ForwardRequest request{.return_lse = proto.return_lse()};
  ATTND_ASSIGN_OR_RETURN(request.op, OperatorOf(proto.op()));
  TensorReader tensors;
  request.inputs = {
      .q = tensors.Read("q", in.has_q(), in.q()),
      .k = tensors.Read("k", in.has_k(), in.k()),
      .v = tensors.Read("v", in.has_v(), in.v()),
      .cu_seqlens = tensors.Read("cu_seqlens", in.has_cu_seqlens(), in.cu_seqlens()),
      .cu_seqlens_k = tensors.Read("cu_seqlens_k", in.has_cu_seqlens_k(), in.cu_seqlens_k()),
      .key_ranges = tensors.Read("key_ranges", in.has_key_ranges(), in.key_ranges()),
      .block_map = tensors.Read("block_map", in.has_block_map(), in.block_map()),
      .block_sizes = tensors.Read("block_sizes", in.has_block_sizes(), in.block_sizes())};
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
                      .sink_k = tensors.Read("sink_k", proto.has_sink_k(), proto.sink_k()),
                      .return_lse = proto.return_lse()};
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
  LayerSpec spec{
      .geometry = {.query_heads = proto.query_heads(),
                   .kv_heads = proto.kv_heads() != 0 ? proto.kv_heads() : proto.query_heads(),
                   .key_dim = proto.key_dim(),
                   .value_dim = proto.value_dim() != 0 ? proto.value_dim() : proto.key_dim()}};
  ATTND_ASSIGN_OR_RETURN(spec.op, OperatorOf(proto.op()));
  ATTND_ASSIGN_OR_RETURN(spec.geometry.dtype, wire::FromProto("the spec", proto.dtype()));
  return spec;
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
