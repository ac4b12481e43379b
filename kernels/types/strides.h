// How q, k or v lies in memory. Safe to include from device code.

#ifndef ATTND_KERNELS_TYPES_STRIDES_H_
#define ATTND_KERNELS_TYPES_STRIDES_H_

#include <cstdint>

#include "kernels/types/host_device.h"

namespace attnd {

// So that kernels may reach any of 128 tokens by a 32-bit offset.
inline constexpr int32_t kMaxTokenStride = 1 << 24;

// Of a [batch, tokens, heads, dim] tensor whose dim is contiguous. Kernels number a call's tokens
// as if its sequences lay back to back. The default stands for a packed tensor. Any other strides
// are multiples of kTensorAlignment.
struct Strides {
  int64_t head = 0;  // In bytes, as is the next.
  int32_t token = 0;
  // So many tokens' strides are skipped after each sequence, as in a head-major tensor. It may be
  // negative. Unless it is zero, every sequence has `sequence_tokens`.
  int32_t gap = 0;
  int32_t sequence_tokens = 0;

  ATTND_HOST_DEVICE static Strides Packed(int32_t heads, int64_t row_bytes) {
    return {.head = row_bytes, .token = static_cast<int32_t>(heads * row_bytes)};
  }
  ATTND_HOST_DEVICE bool is_default() const { return token == 0; }
  ATTND_HOST_DEVICE Strides OrPacked(int32_t heads, int64_t row_bytes) const {
    return is_default() ? Packed(heads, row_bytes) : *this;
  }

  // The sum of the gaps before a token.
  ATTND_HOST_DEVICE int32_t Skipped(int32_t index) const {
    return gap == 0 ? 0 : static_cast<uint32_t>(index) / sequence_tokens * gap;
  }
  ATTND_HOST_DEVICE int64_t Offset(int32_t index, int32_t head_index) const {
    return (int64_t{index} + Skipped(index)) * token + head_index * head;
  }
};

struct InputStrides {
  Strides q;
  Strides k;
  Strides v;
};

}  // namespace attnd

#endif  // ATTND_KERNELS_TYPES_STRIDES_H_
