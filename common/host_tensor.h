// Tensors that own their bytes, and the results that are made of them.

#ifndef ATTND_COMMON_HOST_TENSOR_H_
#define ATTND_COMMON_HOST_TENSOR_H_

#include <array>
#include <cstddef>
#include <optional>
#include <string>

#include "absl/types/span.h"
#include "kernels/inputs.h"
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
  // Absent from a step that only stores, and from a backward call that doesn't ask for it.
  std::optional<HostTensor> out;
  // Only on request.
  std::optional<HostTensor> lse;
  std::optional<HostTensor> state;

  // From a backward call, for each such input that it had.
  std::optional<HostTensor> d_q;
  std::optional<HostTensor> d_k;
  std::optional<HostTensor> d_v;
  std::optional<HostTensor> d_gate;
  std::optional<HostTensor> d_g;
  std::optional<HostTensor> d_beta;
  std::optional<HostTensor> d_initial_state;

  StageTimes times;
};

using ResultField = TensorField<AttentionResult, HostTensor>;

inline constexpr std::array<ResultField, 3> kOutputFields = {{
    {"out", &AttentionResult::out},
    {"lse", &AttentionResult::lse},
    {"state", &AttentionResult::state},
}};

inline constexpr std::array<ResultField, 7> kGradientFields = {{
    {"d_q", &AttentionResult::d_q},
    {"d_k", &AttentionResult::d_k},
    {"d_v", &AttentionResult::d_v},
    {"d_gate", &AttentionResult::d_gate},
    {"d_g", &AttentionResult::d_g},
    {"d_beta", &AttentionResult::d_beta},
    {"d_initial_state", &AttentionResult::d_initial_state},
}};

}  // namespace attnd

#endif  // ATTND_COMMON_HOST_TENSOR_H_
