#include "kernels/check/tensor.h"

#include <numeric>

#include "kernels/check/refuse.h"
#include "kernels/status_macros.h"

namespace attnd {
namespace {

absl::Status CheckPerToken(const char* name, const std::optional<TensorView>& tensor,
                           int32_t max_dim) {
  if (!tensor) return Refuse(name, " is missing. Attention needs q, k and v.");
  ATTND_RETURN_IF_ERROR(CheckBytes(name, *tensor));
  const Shape& shape = tensor->shape;
  if (!IsFloat(tensor->dtype) || shape.size() != 4) {
    return Refuse(name, " is ", Describe(*tensor),
                  ", but must be float32, float16 or bfloat16 [batch, tokens, heads, dim].");
  }
  if (shape[kHeadAxis] < 1 || shape[kHeadAxis] > kMaxHeads) {
    return Refuse(name, " has ", shape[kHeadAxis], " heads, but must have 1 to ", kMaxHeads, ".",
                  kLayoutHint);
  }
  if (shape[kDimAxis] < 1 || shape[kDimAxis] > max_dim) {
    return Refuse(name, " has dim ", shape[kDimAxis], ", but must have 1 to ", max_dim, ".");
  }
  if (shape[kBatchAxis] > kMaxSequences) {
    return Refuse(name, " has a batch of ", shape[kBatchAxis], ", over the limit of ",
                  kMaxSequences, ".");
  }
  if (shape[kTokenAxis] > kMaxTokens / std::max<int64_t>(shape[kBatchAxis], 1)) {
    return Refuse(name, " is ", Describe(*tensor), ", over the limit of ", kMaxTokens, " tokens.");
  }
  return absl::OkStatus();
}

}  // namespace

std::string Describe(const TensorView& tensor) {
  return absl::StrCat(DTypeName(tensor.dtype), " ", ShapeString(tensor.shape));
}

absl::Status CheckFloat(DType dtype) {
  if (IsFloat(dtype)) return absl::OkStatus();
  return Refuse("dtype is ", DTypeName(dtype), ", but must be float32, float16 or bfloat16.");
}

absl::Status CheckExtent(const char* field, int32_t value, int32_t most) {
  if (value >= 1 && value <= most) return absl::OkStatus();
  return Refuse(field, " is ", value, ", but must be from 1 to ", most, ".");
}

absl::Status CheckQkv(const ForwardInputs& inputs, int32_t max_dim) {
  ATTND_RETURN_IF_ERROR(CheckPerToken("q", inputs.q, max_dim));
  ATTND_RETURN_IF_ERROR(CheckPerToken("k", inputs.k, max_dim));
  ATTND_RETURN_IF_ERROR(CheckPerToken("v", inputs.v, max_dim));
  const TensorView& q = *inputs.q;
  const TensorView& k = *inputs.k;
  const TensorView& v = *inputs.v;
  if (k.dtype != q.dtype || v.dtype != q.dtype) {
    return Refuse("q, k and v must have one type, but q is ", DTypeName(q.dtype), ", k is ",
                  DTypeName(k.dtype), " and v is ", DTypeName(v.dtype), ".");
  }
  if (k.shape[kBatchAxis] != q.shape[kBatchAxis] || k.shape[kDimAxis] != q.shape[kDimAxis]) {
    return Refuse("k has shape ", ShapeString(k.shape), ", but must have the batch and dim of q, ",
                  ShapeString(q.shape), ".");
  }
  return absl::OkStatus();
}

absl::Status CheckType(const char* name, const std::optional<TensorView>& tensor,
                       const TensorType& type, const char* meaning) {
  if (!tensor) return absl::OkStatus();
  ATTND_RETURN_IF_ERROR(CheckBytes(name, *tensor));
  if (tensor->dtype == type.dtype && tensor->shape == type.shape) return absl::OkStatus();
  return Refuse(name, " is ", Describe(*tensor), ", but must be ", DTypeName(type.dtype), " ",
                ShapeString(type.shape), ", which is ", meaning, ".");
}

absl::StatusOr<std::vector<int32_t>> ReadLengths(const char* name, const TensorView& offsets,
                                                 const char* packed_name,
                                                 const TensorView& packed) {
  if (packed.shape[kBatchAxis] != 1) {
    return Refuse(name, " packs sequences into a batch of 1, but ", packed_name, " has ",
                  packed.shape[kBatchAxis], ".");
  }
  ATTND_RETURN_IF_ERROR(CheckBytes(name, offsets));
  if (offsets.dtype != DType::kInt32 || offsets.shape.size() != 1 || offsets.shape[0] < 1 ||
      offsets.shape[0] > kMaxSequences + 1) {
    return Refuse(name, " is ", Describe(offsets),
                  ", but must be int32 [sequences + 1], for at most ", kMaxSequences,
                  " sequences.");
  }
  std::vector<int32_t> values = CopyElements<int32_t>(offsets);
  if (const int64_t tokens = packed.shape[kTokenAxis];
      values.front() != 0 || values.back() != tokens) {
    return Refuse(name, " runs from ", values.front(), " to ", values.back(),
                  ", but must run from 0 to the ", tokens, " tokens of ", packed_name, ".");
  }
  if (const auto fall = std::is_sorted_until(values.begin(), values.end()); fall != values.end()) {
    return Refuse(name, " must not decrease, but falls from ", *(fall - 1), " to ", *fall,
                  " at index ", fall - values.begin(), ".");
  }
  std::adjacent_difference(values.begin(), values.end(), values.begin());
  values.erase(values.begin());
  return values;
}

absl::StatusOr<std::vector<int32_t>> ReadQueryLengths(const ForwardInputs& inputs) {
  if (inputs.cu_seqlens) return ReadLengths("cu_seqlens", *inputs.cu_seqlens, "q", *inputs.q);
  const Shape& q = inputs.q->shape;
  return std::vector<int32_t>(q[kBatchAxis], static_cast<int32_t>(q[kTokenAxis]));
}

}  // namespace attnd
