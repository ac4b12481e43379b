// All that the kernels of one scan are told. Shared by the CPU and the GPU.
//
// For each token, with S a head's [key_dim, columns] state:
//
//   S <- exp(g) S      S <- S + k w'      out = scale S'q
//
// where w is v, or under the delta rule beta (v - S'k).

#ifndef ATTND_KERNELS_RECURRENT_WORK_H_
#define ATTND_KERNELS_RECURRENT_WORK_H_

#include <cstdint>

#include "kernels/host_device.h"
#include "kernels/scan_geometry.h"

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

struct Work {
  ScanGeometry geometry;
  Rule rule;
  ScanTensors tensors;
  ScanGradients gradients;  // For a backward pass.

  const Sequence* sequences = nullptr;
  int32_t sequence_count = 0;
  int32_t chunk_count = 0;  // Of those sequences together.

  // Null, or flags that a 16-bit kernel raises when a result is not finite, and for which an fp32
  // kernel then does the work again: one for each sequence, or for a whole backward call.
  int32_t* overflows = nullptr;

  ATTND_HOST_DEVICE int32_t* OverflowOf(int64_t sequence) const {
    return overflows == nullptr || gradients.d_out != nullptr ? overflows : overflows + sequence;
  }
  ATTND_HOST_DEVICE bool IsDone(int64_t sequence) const {
    return overflows != nullptr && *OverflowOf(sequence) == 0;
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

#endif  // ATTND_KERNELS_RECURRENT_WORK_H_
