// The checks of a bias, of ALiBi's slopes and of dropout's seed.

#include <vector>

#include "kernels/check.h"
#include "kernels/check/refuse.h"
#include "kernels/check/tensor.h"
#include "kernels/status_macros.h"

namespace attnd {
namespace {

absl::StatusOr<Bias> ReadBias(const TensorView& bias, int64_t sequences, int32_t heads) {
  ATTND_RETURN_IF_ERROR(CheckBytes("bias", bias));
  const Shape& shape = bias.shape;
  if (!IsFloat(bias.dtype) || shape.size() != 4 || (shape[0] != 1 && shape[0] != sequences) ||
      (shape[1] != 1 && shape[1] != heads) || shape[2] > kMaxTokens || shape[3] > kMaxTokens) {
    return Refuse("bias is ", Describe(bias), ", but must be float32, float16 or bfloat16 [",
                  sequences, " or 1, ", heads,
                  " or 1, queries or 1, keys]. Unlike in q, its heads come before its queries.");
  }
  return Bias{.present = true,
              .dtype = bias.dtype,
              .sequences = static_cast<int32_t>(shape[0]),
              .heads = static_cast<int32_t>(shape[1]),
              .queries = static_cast<int32_t>(shape[2]),
              .keys = static_cast<int32_t>(shape[3])};
}

absl::StatusOr<Alibi> ReadAlibi(const TensorView& slopes, int64_t sequences, int32_t heads) {
  ATTND_RETURN_IF_ERROR(CheckBytes("alibi_slopes", slopes));
  const bool shared = slopes.shape == Shape{heads} || slopes.shape == Shape{1, heads};
  if (slopes.dtype != DType::kFloat32 || (!shared && slopes.shape != Shape{sequences, heads})) {
    return Refuse("alibi_slopes is ", Describe(slopes), ", but must be float32 [", heads, "] or [",
                  sequences, ", ", heads, "]: one for each head of q.");
  }
  return Alibi{.present = true, .sequence_stride = shared && sequences != 1 ? 0 : heads};
}

absl::StatusOr<Dropout> ReadDropout(double rate, const std::optional<TensorView>& seed) {
  if (!seed) {
    if (rate == 0) return Dropout();
    return Refuse(
        "dropout_seed is missing, and dropout needs it. Send two random int32s, and the same two "
        "to Forward and to Backward.");
  }
  ATTND_RETURN_IF_ERROR(CheckType("dropout_seed", seed, {DType::kInt32, {2}}, "64 bits"));
  const std::vector<uint32_t> words = CopyElements<uint32_t>(*seed);
  return Dropout(rate, uint64_t{words[1]} << 32 | words[0]);
}

}  // namespace

absl::StatusOr<Modifiers> ReadModifiers(const Operator& op, const ForwardInputs& inputs,
                                        int64_t sequences, int32_t heads) {
  Modifiers modifiers;
  if (inputs.bias) {
    ATTND_ASSIGN_OR_RETURN(modifiers.bias, ReadBias(*inputs.bias, sequences, heads));
  }
  if (inputs.alibi_slopes) {
    ATTND_ASSIGN_OR_RETURN(modifiers.alibi, ReadAlibi(*inputs.alibi_slopes, sequences, heads));
  }
  ATTND_ASSIGN_OR_RETURN(modifiers.dropout, ReadDropout(op.dropout, inputs.dropout_seed));
  return modifiers;
}

absl::Status CheckBiasCovers(const Bias& bias, SequenceLengths most) {
  if (!bias.present) return absl::OkStatus();
  if ((bias.queries == 1 || bias.queries == most.queries) && bias.keys == most.keys) {
    return absl::OkStatus();
  }
  return Refuse("bias has ", bias.queries, " queries and ", bias.keys, " keys, but must have ",
                most.queries, " or 1, and ", most.keys,
                ": the most that any sequence has. A step's keys are all those of its layer, with "
                "its own.");
}

}  // namespace attnd
