// What policies answer in. Shared by the CPU and the GPU.

#ifndef ATTND_KERNELS_PLAN_SOFTMAX_KEY_MASK_H_
#define ATTND_KERNELS_PLAN_SOFTMAX_KEY_MASK_H_

#include <cstdint>

#include "kernels/types/geometry.h"
#include "kernels/types/host_device.h"

namespace attnd::softmax {

// Bit j stands for key j of a block.
using KeyMask = uint64_t;
inline constexpr KeyMask kAllKeys = ~KeyMask{0};

// The keys of `block` that come before `end`.
ATTND_HOST_DEVICE KeyMask KeysBefore(int32_t end, int32_t block) {
  const int32_t count = end - block * kPageTokens;
  if (count <= 0) return 0;
  return count >= kPageTokens ? kAllKeys : (KeyMask{1} << count) - 1;
}

ATTND_HOST_DEVICE KeyMask KeysIn(KeyRange range, int32_t block) {
  return KeysBefore(range.end, block) & ~KeysBefore(range.start, block);
}

// How some queries see a block. Both may err on the safe side: `some` true, `whole` false.
struct Coverage {
  bool some = false;   // A query sees one of its keys.
  bool whole = false;  // Every query sees all 64.
};

}  // namespace attnd::softmax

#endif  // ATTND_KERNELS_PLAN_SOFTMAX_KEY_MASK_H_
