#include "server/rpc/convert.h"

#include <optional>
#include <string>
#include <variant>

#include "absl/strings/str_cat.h"
#include "google/protobuf/unknown_field_set.h"
#include "kernels/refuse.h"
#include "kernels/status_macros.h"
#include "proto/wire/tensor.h"

namespace attnd::rpc {
namespace {

// A newer client's field could change the result, so to ignore it would give a wrong one.
absl::Status CheckKnown(const char* name, const google::protobuf::Message& proto) {
  const google::protobuf::UnknownFieldSet& unknown = proto.GetReflection()->GetUnknownFields(proto);
  if (unknown.empty()) return absl::OkStatus();
  return Refuse(name, " has field number ", unknown.field(0).number(),
                ", which this server doesn't know. Is the client newer than the server?");
}

absl::StatusOr<Dense> FromProto(const v1::Dense& proto) {
  ATTND_RETURN_IF_ERROR(CheckKnown("dense", proto));
  return Dense{.causal = proto.causal(),
               .window = {proto.window(), proto.sink_tokens()},
               .softcap = proto.softcap()};
}

absl::StatusOr<BlockSparse> FromProto(const v1::BlockSparse& proto) {
  ATTND_RETURN_IF_ERROR(CheckKnown("block_sparse", proto));
  BlockSparse op;
  if (proto.has_block_size()) op.block_size = proto.block_size();
  return op;
}

absl::StatusOr<Hierarchical> FromProto(const v1::Hierarchical& proto) {
  ATTND_RETURN_IF_ERROR(CheckKnown("hierarchical", proto));
  if (!proto.has_keep_ratio()) {
    return Refuse("hierarchical.keep_ratio is missing. Set the share of blocks to keep, 0 to 1.");
  }
  Hierarchical op{.keep_ratio = proto.keep_ratio(),
                  .sink_frames = proto.sink_frames(),
                  .near_frames = proto.near_frames(),
                  .window = {proto.window(), proto.sink_tokens()}};
  if (proto.has_block_size()) op.block_size = proto.block_size();
  if (proto.has_frame_tokens()) op.frame_tokens = proto.frame_tokens();
  if (proto.has_keep_frames()) op.keep_frames = proto.keep_frames();
  return op;
}

absl::StatusOr<Operator> FromProto(const v1::Operator& proto) {
  Operator op;
  if (proto.has_scale()) op.scale = proto.scale();
  if (proto.has_dense()) {
    ATTND_ASSIGN_OR_RETURN(op.kind, FromProto(proto.dense()));
  } else if (proto.has_block_sparse()) {
    ATTND_ASSIGN_OR_RETURN(op.kind, FromProto(proto.block_sparse()));
  } else if (proto.has_hierarchical()) {
    ATTND_ASSIGN_OR_RETURN(op.kind, FromProto(proto.hierarchical()));
  } else {
    return Refuse(CheckKnown("op", proto).ok() ? "op has no kind" : "op is of an unknown kind",
                  ". This server has dense, block_sparse and hierarchical.");
  }
  ATTND_RETURN_IF_ERROR(CheckKnown("op", proto));
  return op;
}

void ToProto(const Dense& op, v1::Operator& proto) {
  v1::Dense& dense = *proto.mutable_dense();
  dense.set_causal(op.causal);
  dense.set_window(op.window.tokens);
  dense.set_sink_tokens(op.window.sink_tokens);
  dense.set_softcap(op.softcap);
}

void ToProto(const BlockSparse& op, v1::Operator& proto) {
  proto.mutable_block_sparse()->set_block_size(op.block_size);
}

void ToProto(const Hierarchical& op, v1::Operator& proto) {
  v1::Hierarchical& frames = *proto.mutable_hierarchical();
  frames.set_keep_ratio(op.keep_ratio);
  frames.set_block_size(op.block_size);
  frames.set_frame_tokens(op.frame_tokens);
  frames.set_keep_frames(op.keep_frames);
  frames.set_sink_frames(op.sink_frames);
  frames.set_near_frames(op.near_frames);
  frames.set_window(op.window.tokens);
  frames.set_sink_tokens(op.window.sink_tokens);
}

void ToProto(const LayerSpec& spec, v1::LayerSpec& proto) {
  std::visit([&proto](const auto& kind) { ToProto(kind, *proto.mutable_op()); }, spec.op.kind);
  if (spec.op.scale) proto.mutable_op()->set_scale(*spec.op.scale);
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
  ATTND_ASSIGN_OR_RETURN(request.op, FromProto(proto.op()));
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
    ATTND_ASSIGN_OR_RETURN(request.op, FromProto(proto.op()));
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
  ATTND_ASSIGN_OR_RETURN(spec.op, FromProto(proto.op()));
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
