// All that the kernels of one scan are told. Shared by the CPU and the GPU.
//
// For each token, with S a head's [key_dim, columns] state:
//
//   S <- exp(g) S      S <- S + k w'      out = scale S'q
//
// where w is v, or under the delta rule beta (v - S'k).

#ifndef ATTND_KERNELS_PLAN_RECURRENT_WORK_H_
#define ATTND_KERNELS_PLAN_RECURRENT_WORK_H_

#include <cstdint>

#include "kernels/types/host_device.h"
#include "kernels/types/scan_geometry.h"

namespace attnd::recurrent {

// Sequences are cut into chunks of this many tokens, each from its own start.
inline constexpr int32_t kChunkTokens = 64;

// What q and k pass through first.
enum class Features : uint8_t {
  kIdentity,
  // x + 1 if x > 0, and else exp(x). Values then gain a column of ones, and `out` is divided by
  // that column of the result, or by kLeastNormaliser if that is more.
  kEluPlusOne,
  // x / sqrt(|x|^2 + kNormEpsilon).
  kUnitLength,
};

inline constexpr float kLeastNormaliser = 1e-6F;
inline constexpr float kNormEpsilon = 1e-6F;

struct Rule {
  Features features = Features::kIdentity;
  bool delta = false;
  float scale = 1;

  ATTND_HOST_DEVICE bool normalises() const { return features == Features::kEluPlusOne; }
  // What turns S'q into `out`. `normaliser` is its last column, and counts only if there is one.
  ATTND_HOST_DEVICE float OutFactor(float normaliser) const {
    if (!normalises()) return scale;
    return 1 / (normaliser < kLeastNormaliser ? kLeastNormaliser : normaliser);
  }
};

struct Sequence {
  int32_t first_token = 0;  // In the call's tensors.
  int32_t tokens = 0;
  int32_t first_chunk = 0;  // Among the chunks of its launch.
  int32_t index = 0;        // Among the call's sequences, for the gradients of states.
  const float* initial_state = nullptr;
  float* final_state = nullptr;

  ATTND_HOST_DEVICE int32_t chunks() const { return CeilDiv(tokens, kChunkTokens); }
};

// What the 16-bit kernels report of the numbers that they have met.
enum RangeFlag : int32_t {
  kOverflowed = 1,  // A result is not finite.
  // fp16 rounds small numbers away, so each of these must be raised. It says that some element was
  // at least kLeastScale: of the state after any chunk or after the last, or of its gradient.
  kStateInRange = 2,
  kLastStateInRange = 4,
  kGradientInRange = 8,
  kLastGradientInRange = 16,
};

// Beside this, the spacing of fp16's least numbers is no worse than its rounding.
inline constexpr float kLeastScale = 0x1p-12F;

struct Work {
  ScanGeometry geometry;
  Rule rule;
  ScanTensors tensors;
  ScanGradients gradients;  // For a backward pass.

  const Sequence* sequences = nullptr;
  int32_t sequence_count = 0;
  int32_t chunk_count = 0;  // Of those sequences together.

  // Null, or RangeFlags, by which an fp32 kernel knows whether to do the work again: a word for
  // each sequence, or for a whole backward call.
  int32_t* overflows = nullptr;

  bool deterministic = false;  // Whether a backward pass must add in a fixed order.

  ATTND_HOST_DEVICE int32_t* OverflowOf(int64_t sequence) const {
    return overflows == nullptr || gradients.d_out != nullptr ? overflows : overflows + sequence;
  }
  ATTND_HOST_DEVICE bool IsDone(int64_t sequence) const {
    int32_t wanted = kStateInRange | kLastStateInRange;
    if (gradients.d_out != nullptr) wanted |= kGradientInRange | kLastGradientInRange;
    if (geometry.dtype != DType::kFloat16) wanted = 0;
    return overflows != nullptr && *OverflowOf(sequence) == wanted;
  }

  ATTND_HOST_DEVICE int32_t state_columns() const {
    return geometry.value_dim + (rule.normalises() ? 1 : 0);
  }
  // Of one head's state.
  ATTND_HOST_DEVICE int64_t state_floats() const {
    return int64_t{geometry.key_dim} * state_columns();
  }
};

}  // namespace attnd::recurrent

#endif  // ATTND_KERNELS_PLAN_RECURRENT_WORK_H_
