#include "kernels/check.h"
#include "kernels/check/families.h"
#include "kernels/check/refuse.h"
#include "kernels/check/tensor.h"
#include "kernels/status_macros.h"

namespace attnd {
namespace {

// Checks a tensor that goes with an output, which the operator may not have.
absl::Status CheckLikeOutput(const Operator& op, const char* name,
                             const std::optional<TensorView>& tensor, const char* output,
                             const std::optional<TensorType>& type) {
  if (!tensor) return absl::OkStatus();
  if (!type) return Refuse(name, " came, but ", KindName(op), " has no ", output, ".");
  return CheckType(name, tensor, *type, absl::StrCat("what Forward returns as ", output).c_str());
}

}  // namespace

absl::Status CheckWanted(const Operator& op, bool return_lse, bool return_state) {
  if (return_lse && !HasLse(op)) {
    return Refuse("return_lse is set, but ", KindName(op), " has no lse.");
  }
  if (return_state && !IsRecurrent(op)) {
    return Refuse("return_state is set, but ", KindName(op), " has no state.");
  }
  return absl::OkStatus();
}

absl::Status CheckNoneUnused(const Operator& op, const ForwardInputs& inputs) {
  struct Use {
    const char* name;
    const std::optional<TensorView>& tensor;
    bool is_used;
    const char* users;
  };
  const bool sparse = std::holds_alternative<BlockSparse>(op.kind);
  const bool video = std::holds_alternative<VideoSparse>(op.kind);
  const bool recurrent = IsRecurrent(op);
  const bool modifies = TakesModifiers(op);
  const Use uses[] = {
      {"cu_seqlens_k", inputs.cu_seqlens_k, !recurrent, "softmax operators"},
      {"key_ranges", inputs.key_ranges, std::holds_alternative<Dense>(op.kind), "dense"},
      {"block_map", inputs.block_map, sparse, "block_sparse"},
      {"block_sizes", inputs.block_sizes, sparse || video, "block_sparse and video_sparse"},
      {"query_block_sizes", inputs.query_block_sizes, video, "video_sparse"},
      {"gate", inputs.gate, video, "video_sparse"},
      {"g", inputs.g, recurrent, "recurrent operators"},
      {"beta", inputs.beta, std::holds_alternative<DeltaRule>(op.kind), "delta_rule"},
      {"initial_state", inputs.initial_state, recurrent, "recurrent operators"},
      {"bias", inputs.bias, modifies, kKindsWithModifiers},
      {"alibi_slopes", inputs.alibi_slopes, modifies, kKindsWithModifiers},
      {"dropout_seed", inputs.dropout_seed, modifies, kKindsWithModifiers},
  };
  for (const Use& use : uses) {
    if (use.tensor && !use.is_used) {
      return Refuse(use.name, " is for ", use.users, ", not ", KindName(op), ".");
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<CheckedCall> CheckForward(const Operator& op, const ForwardInputs& inputs) {
  ATTND_RETURN_IF_ERROR(CheckOperator(op));
  ATTND_RETURN_IF_ERROR(CheckNoneUnused(op, inputs));
  for (const auto& [id, member, name] : kForwardFields) {
    if (!IsIndices(id)) continue;
    const std::optional<TensorView>& indices = inputs.*member;
    if (indices && (indices->buffer || !indices->pieces.empty())) {
      return Refuse(name, " must be in one piece of host memory.");
    }
  }
  return IsRecurrent(op) ? CheckScan(op, inputs) : CheckSoftmax(op, inputs);
}

absl::Status CheckBackward(const Operator& op, const OutputTypes& outputs,
                           const BackwardInputs& inputs) {
  if (!inputs.d_out) {
    return Refuse(
        "d_out is missing. Send the gradient of out, in zeros if the loss doesn't use it.");
  }
  ATTND_RETURN_IF_ERROR(CheckLikeOutput(op, "d_out", inputs.d_out, "out", outputs.out));
  ATTND_RETURN_IF_ERROR(CheckLikeOutput(op, "d_lse", inputs.d_lse, "lse", outputs.lse));
  ATTND_RETURN_IF_ERROR(CheckLikeOutput(op, "d_state", inputs.d_state, "state", outputs.state));
  ATTND_RETURN_IF_ERROR(CheckLikeOutput(op, "out", inputs.out, "out", outputs.out));
  return CheckLikeOutput(op, "lse", inputs.lse, "lse", outputs.lse);
}

}  // namespace attnd
