// The checks of a recurrent operator's tensors.

#include <utility>
#include <vector>

#include "kernels/check.h"
#include "kernels/check/families.h"
#include "kernels/check/refuse.h"
#include "kernels/check/tensor.h"
#include "kernels/status_macros.h"

namespace attnd {
namespace {

absl::StatusOr<ScanGeometry> ScanGeometryOf(const TensorView& q, const TensorView& k,
                                            const TensorView& v) {
  for (const auto& [name, tensor] : {std::pair("k", &k), std::pair("v", &v)}) {
    if (tensor->shape[kBatchAxis] != q.shape[kBatchAxis] ||
        tensor->shape[kTokenAxis] != q.shape[kTokenAxis]) {
      return Refuse(name, " has shape ", ShapeString(tensor->shape),
                    ", but a recurrent operator needs the batch and tokens of q, ",
                    ShapeString(q.shape), ".");
    }
  }
  for (const auto& [name, tensor] : {std::pair("q", &q), std::pair("k", &k)}) {
    if (v.shape[kHeadAxis] % tensor->shape[kHeadAxis] != 0) {
      return Refuse(name, " has ", tensor->shape[kHeadAxis], " heads, which does not divide v's ",
                    v.shape[kHeadAxis], ". A recurrent operator has a state for each head of v.",
                    tensor->shape[kHeadAxis] % v.shape[kHeadAxis] == 0
                        ? " For grouped queries, repeat the heads of v."
                        : kLayoutHint);
    }
  }
  return ScanGeometry{.dtype = q.dtype,
                      .query_heads = static_cast<int32_t>(q.shape[kHeadAxis]),
                      .key_heads = static_cast<int32_t>(k.shape[kHeadAxis]),
                      .value_heads = static_cast<int32_t>(v.shape[kHeadAxis]),
                      .key_dim = static_cast<int32_t>(q.shape[kDimAxis]),
                      .value_dim = static_cast<int32_t>(v.shape[kDimAxis])};
}

// `per_head` is [batch, tokens, value heads].
absl::Status ReadDecay(const TensorView& g, const Shape& per_head, ScanGeometry& geometry) {
  ATTND_RETURN_IF_ERROR(CheckBytes("g", g));
  const Shape broadcast = {per_head[0], per_head[1], per_head[2], 1};
  const Shape per_channel = {per_head[0], per_head[1], per_head[2], geometry.key_dim};
  const bool is_per_head = g.shape == per_head || g.shape == broadcast;
  if (!IsFloat(g.dtype) || (!is_per_head && g.shape != per_channel)) {
    return Refuse("g is ", Describe(g), ", but must be floats: ", ShapeString(per_head),
                  " for each head of v, or ", ShapeString(per_channel),
                  " for each channel of k too.");
  }
  geometry.gate = is_per_head ? Gate::kPerHead : Gate::kPerChannel;
  geometry.g_dtype = g.dtype;
  return absl::OkStatus();
}

absl::Status ReadBeta(const std::optional<TensorView>& beta, const Shape& per_head,
                      ScanGeometry& geometry) {
  if (!beta && per_head[kTokenAxis] == 0) return absl::OkStatus();
  if (!beta) return Refuse("beta is missing, and delta_rule needs it.");
  ATTND_RETURN_IF_ERROR(CheckBytes("beta", *beta));
  if (!IsFloat(beta->dtype) || beta->shape != per_head) {
    return Refuse("beta is ", Describe(*beta), ", but must be floats: ", ShapeString(per_head),
                  ", for each head of v.");
  }
  geometry.beta_dtype = beta->dtype;
  return absl::OkStatus();
}

}  // namespace

absl::Status CheckGeometry(const ScanGeometry& geometry) {
  ATTND_RETURN_IF_ERROR(CheckFloat(geometry.dtype));
  ATTND_RETURN_IF_ERROR(CheckExtent("query_heads", geometry.query_heads, kMaxHeads));
  ATTND_RETURN_IF_ERROR(CheckExtent("kv_heads", geometry.key_heads, kMaxHeads));
  ATTND_RETURN_IF_ERROR(CheckExtent("value_heads", geometry.value_heads, kMaxHeads));
  ATTND_RETURN_IF_ERROR(CheckExtent("key_dim", geometry.key_dim, kMaxScanDim));
  ATTND_RETURN_IF_ERROR(CheckExtent("value_dim", geometry.value_dim, kMaxScanDim));
  if (geometry.value_heads % geometry.query_heads != 0 ||
      geometry.value_heads % geometry.key_heads != 0) {
    return Refuse("query_heads and kv_heads are ", geometry.query_heads, " and ",
                  geometry.key_heads, ", but each must divide value_heads, ", geometry.value_heads,
                  ".");
  }
  return absl::OkStatus();
}

OutputTypes OutputsOf(const Operator& op, const ScanGeometry& geometry, int64_t batch,
                      int64_t tokens, int64_t sequences) {
  return {.out = {geometry.dtype, {batch, tokens, geometry.value_heads, geometry.value_dim}},
          .state = TensorType{
              DType::kFloat32,
              {sequences, geometry.value_heads, geometry.key_dim, StateColumns(op, geometry)}}};
}

absl::Status CheckScanExtras(const Operator& op, const ForwardInputs& inputs,
                             const OutputTypes& outputs, ScanGeometry& geometry) {
  const Shape per_head(outputs.out.shape.begin(), outputs.out.shape.begin() + kDimAxis);
  if (inputs.g) ATTND_RETURN_IF_ERROR(ReadDecay(*inputs.g, per_head, geometry));
  if (std::holds_alternative<DeltaRule>(op.kind)) {
    ATTND_RETURN_IF_ERROR(ReadBeta(inputs.beta, per_head, geometry));
  }
  return CheckType("initial_state", inputs.initial_state, *outputs.state,
                   std::holds_alternative<Linear>(op.kind)
                       ? "[sequences, value heads, dim, value dim + 1]"
                       : "[sequences, value heads, dim, value dim]");
}

absl::StatusOr<CheckedCall> CheckScan(const Operator& op, const ForwardInputs& inputs) {
  ATTND_RETURN_IF_ERROR(CheckQkv(inputs, kMaxScanDim));
  ScanCall call{.op = op};
  ATTND_ASSIGN_OR_RETURN(call.geometry, ScanGeometryOf(*inputs.q, *inputs.k, *inputs.v));
  ATTND_ASSIGN_OR_RETURN(const std::vector<int32_t> lengths, ReadQueryLengths(inputs));
  call.sequences.reserve(lengths.size());
  for (const int32_t tokens : lengths) call.sequences.push_back({.tokens = tokens});

  const Shape& q = inputs.q->shape;
  const OutputTypes outputs =
      OutputsOf(op, call.geometry, q[kBatchAxis], q[kTokenAxis], std::ssize(lengths));
  ATTND_RETURN_IF_ERROR(CheckScanExtras(op, inputs, outputs, call.geometry));
  return CheckedCall{std::move(call), outputs};
}

}  // namespace attnd
