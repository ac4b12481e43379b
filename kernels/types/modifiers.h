// What a softmax call may do to its scores and weights besides masking them: add a bias, add
// ALiBi's penalty, and drop some. Shared by the CPU and the GPU.

#ifndef ATTND_KERNELS_TYPES_MODIFIERS_H_
#define ATTND_KERNELS_TYPES_MODIFIERS_H_

#include <cstddef>
#include <cstdint>

#include "kernels/types/dropout.h"
#include "kernels/types/dtype.h"
#include "kernels/types/host_device.h"

namespace attnd {

// A tensor of [sequences, heads, queries, keys]. Any of the first three is broadcast if it is 1.
// Shorter sequences use the first queries and keys.
struct Bias {
  bool present = false;
  DType dtype = DType::kFloat32;
  int32_t sequences = 0;
  int32_t heads = 0;
  int32_t queries = 0;
  int32_t keys = 0;
  const std::byte* data = nullptr;

  ATTND_HOST_DEVICE int64_t bytes() const {
    return int64_t{SizeOf(dtype)} * sequences * heads * queries * keys;
  }

  // The index of a row's first element, in the bias and in its gradient.
  ATTND_HOST_DEVICE int64_t RowAt(int32_t sequence, int32_t head, int32_t query) const {
    const int64_t plane = int64_t{sequences == 1 ? 0 : sequence} * heads + (heads == 1 ? 0 : head);
    return (plane * queries + (queries == 1 ? 0 : query)) * keys;
  }
};

// A score loses its head's slope times the distance between its query and its key.
struct Alibi {
  bool present = false;
  int32_t sequence_stride = 0;  // Zero if all the sequences have the same slopes.
  const float* slopes = nullptr;

  ATTND_HOST_DEVICE float SlopeOf(int32_t sequence, int32_t head) const {
    return present ? slopes[sequence * sequence_stride + head] : 0;
  }
};

struct Modifiers {
  Bias bias;
  Alibi alibi;
  Dropout dropout;

  ATTND_HOST_DEVICE bool adds() const { return bias.present || alibi.present; }
  ATTND_HOST_DEVICE bool any() const { return adds() || dropout.drops(); }
};

}  // namespace attnd

#endif  // ATTND_KERNELS_TYPES_MODIFIERS_H_
