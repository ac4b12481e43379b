// Element types and non-owning views of dense, row-major tensors.

#ifndef ATTND_KERNELS_TYPES_TENSOR_H_
#define ATTND_KERNELS_TYPES_TENSOR_H_

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "absl/container/inlined_vector.h"
#include "absl/status/statusor.h"
#include "absl/strings/cord.h"
#include "absl/types/span.h"
#include "kernels/types/dtype.h"

namespace attnd {

using Shape = absl::InlinedVector<int64_t, 4>;

// "bfloat16", "int32" and so on.
std::string DTypeName(DType dtype);

// "[1, 128, 12, 64]".
std::string ShapeString(absl::Span<const int64_t> shape);

// The size of the tensor called `name`, or InvalidArgument if a dimension is negative or the
// product of those that aren't zero overflows.
absl::StatusOr<int64_t> TensorBytes(std::string_view name, DType dtype,
                                    absl::Span<const int64_t> shape);

// A place in one of a server's buffers.
struct BufferRange {
  std::string buffer_id;
  int64_t offset = 0;

  bool operator==(const BufferRange&) const = default;
};

// A tensor that someone else owns. Its bytes need no alignment, and are in one of three places.
struct TensorView {
  DType dtype = DType::kFloat32;
  Shape shape;
  absl::Span<const std::byte> bytes;
  absl::Cord pieces;  // As they came from a network.
  std::optional<BufferRange> buffer;
};

// InvalidArgument unless the tensor's bytes are exactly those that its type and shape call for.
// Whether they fit in a buffer is for its owner to check.
absl::Status CheckBytes(std::string_view name, const TensorView& tensor);

}  // namespace attnd

#endif  // ATTND_KERNELS_TYPES_TENSOR_H_
