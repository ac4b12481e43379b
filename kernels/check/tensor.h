// Checks of one tensor or one number, which the checks of whole calls are made of.

#ifndef ATTND_KERNELS_CHECK_TENSOR_H_
#define ATTND_KERNELS_CHECK_TENSOR_H_

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "kernels/check.h"
#include "kernels/types/tensor.h"

namespace attnd {

inline constexpr const char* kLayoutHint =
    " Tensors are [batch, tokens, heads, dim]; is this one head-major?";

// The axes of q, k and v.
enum QkvAxis : uint8_t { kBatchAxis, kTokenAxis, kHeadAxis, kDimAxis };

// "bfloat16 [1, 128, 12, 64]".
std::string Describe(const TensorView& tensor);

absl::Status CheckFloat(DType dtype);
// Unless it is from 1 to `most`.
absl::Status CheckExtent(const char* field, int32_t value, int32_t most);

// That q, k and v are all there and within the limits, with one type, and that k has the batch and
// dim of q.
absl::Status CheckQkv(const ForwardInputs& inputs, int32_t max_dim);

// That the tensor is absent or of exactly this type. `meaning` names the type or its axes.
absl::Status CheckType(const char* name, const std::optional<TensorView>& tensor,
                       const TensorType& type, const char* meaning);

// The lengths into which the offsets called `name` cut `packed`, a tensor of tokens.
absl::StatusOr<std::vector<int32_t>> ReadLengths(const char* name, const TensorView& offsets,
                                                 const char* packed_name, const TensorView& packed);
// The queries in each sequence, whether the call is packed or not.
absl::StatusOr<std::vector<int32_t>> ReadQueryLengths(const ForwardInputs& inputs);

template <typename Element>
std::vector<Element> CopyElements(const TensorView& tensor) {
  std::vector<Element> elements(tensor.bytes.size() / sizeof(Element));
  std::copy(tensor.bytes.begin(), tensor.bytes.end(),
            reinterpret_cast<std::byte*>(elements.data()));
  return elements;
}

}  // namespace attnd

#endif  // ATTND_KERNELS_CHECK_TENSOR_H_
