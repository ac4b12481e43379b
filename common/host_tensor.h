// Tensors that own their bytes, and the results that are made of them.

#ifndef ATTND_COMMON_HOST_TENSOR_H_
#define ATTND_COMMON_HOST_TENSOR_H_

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/types/span.h"
#include "common/bytes.h"
#include "common/path.h"
#include "kernels/types/inputs.h"
#include "kernels/types/tensor.h"

namespace attnd {

// The bytes of a tensor that is not in a buffer, with no copy.
inline absl::Cord CordOf(const TensorView& tensor, std::shared_ptr<void> owner = nullptr) {
  return tensor.pieces.empty() ? Borrow(tensor.bytes, std::move(owner)) : tensor.pieces;
}

struct HostTensor {
  DType dtype = DType::kFloat32;
  Shape shape;
  std::string bytes;                  // A string, so that it moves into a message with no copy.
  std::optional<BufferRange> buffer;  // Where the bytes are instead, if they were sent there.

  TensorView view() const {
    return {.dtype = dtype, .shape = shape, .bytes = AsBytes(bytes), .buffer = buffer};
  }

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

inline constexpr std::array<std::pair<const char*, double StageTimes::*>, 6> kStages = {{
    {"receive", &StageTimes::receive},
    {"queue", &StageTimes::queue},
    {"copy_in", &StageTimes::copy_in},
    {"kernel", &StageTimes::kernel},
    {"copy_out", &StageTimes::copy_out},
    {"total", &StageTimes::total},
}};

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
  std::optional<HostTensor> d_bias;  // Only on request.

  std::vector<uint64_t> versions;  // From a step: that of each session's layer after it.
  StageTimes times;
  Path path = Path::kInline;  // How a client's tensors travelled.
};

// Where results go in place of host memory, as `Destinations` in buffer.proto describes it.
struct Destinations {
  std::optional<BufferRange> out;
  std::optional<BufferRange> lse;
  std::optional<BufferRange> state;
  std::optional<BufferRange> d_q;
  std::optional<BufferRange> d_k;
  std::optional<BufferRange> d_v;
  std::optional<BufferRange> d_gate;
  std::optional<BufferRange> d_g;
  std::optional<BufferRange> d_beta;
  std::optional<BufferRange> d_initial_state;
  std::optional<BufferRange> d_bias;
};

// Which tensor of the table a member of each of those two structs is for.
struct ResultField {
  TensorId id;
  std::optional<HostTensor> AttentionResult::*member;
  std::optional<BufferRange> Destinations::*destination;
  const char* name = NameOf(id);
};

inline constexpr std::array<ResultField, 11> kResultFields = {{
    {TensorId::kOut, &AttentionResult::out, &Destinations::out},
    {TensorId::kLse, &AttentionResult::lse, &Destinations::lse},
    {TensorId::kState, &AttentionResult::state, &Destinations::state},
    {TensorId::kDQ, &AttentionResult::d_q, &Destinations::d_q},
    {TensorId::kDK, &AttentionResult::d_k, &Destinations::d_k},
    {TensorId::kDV, &AttentionResult::d_v, &Destinations::d_v},
    {TensorId::kDGate, &AttentionResult::d_gate, &Destinations::d_gate},
    {TensorId::kDG, &AttentionResult::d_g, &Destinations::d_g},
    {TensorId::kDBeta, &AttentionResult::d_beta, &Destinations::d_beta},
    {TensorId::kDInitialState, &AttentionResult::d_initial_state, &Destinations::d_initial_state},
    {TensorId::kDBias, &AttentionResult::d_bias, &Destinations::d_bias},
}};
inline constexpr absl::Span<const ResultField> kOutputFields = {kResultFields.data(), 3};
inline constexpr absl::Span<const ResultField> kGradientFields = {kResultFields.data() + 3, 8};

constexpr const ResultField& ResultFieldOf(TensorId id) {
  return kResultFields[IndexOf(id) - IndexOf(TensorId::kOut)];
}

static_assert(std::ranges::all_of(kResultFields,
                                  [](const ResultField& field) {
                                    return &ResultFieldOf(field.id) == &field;
                                  }),
              "Results must be in the table's order.");

}  // namespace attnd

#endif  // ATTND_COMMON_HOST_TENSOR_H_
