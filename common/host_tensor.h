// Tensors that own their bytes, and the results that are made of them.

#ifndef ATTND_COMMON_HOST_TENSOR_H_
#define ATTND_COMMON_HOST_TENSOR_H_

#include <cstddef>
#include <optional>
#include <string>

#include "absl/types/span.h"
#include "kernels/tensor.h"

namespace attnd {

inline absl::Span<const std::byte> AsBytes(const std::string& bytes) {
  return {reinterpret_cast<const std::byte*>(bytes.data()), bytes.size()};
}

struct HostTensor {
  DType dtype = DType::kFloat32;
  Shape shape;
  std::string bytes;  // A string, so that it moves in and out of a message with no copy.

  TensorView view() const { return {.dtype = dtype, .shape = shape, .bytes = AsBytes(bytes)}; }

  bool operator==(const HostTensor&) const = default;
};

// Seconds, as `StageTimes` in attention_service.proto describes them.
struct StageTimes {
  double receive = 0;
  double queue = 0;
  double copy_in = 0;
  double kernel = 0;
  double copy_out = 0;
  double total = 0;
};

struct AttentionResult {
  std::optional<HostTensor> out;  // Absent from a step that only stores.
  std::optional<HostTensor> lse;  // Only on request.
  StageTimes times;
};

}  // namespace attnd

#endif  // ATTND_COMMON_HOST_TENSOR_H_
