// Turns the bytes of int8 pages into bfloat16, at a small part of the cost of a conversion.

#ifndef ATTND_KERNELS_CUDA_SOFTMAX_INT8_WIDEN_CUH_
#define ATTND_KERNELS_CUDA_SOFTMAX_INT8_WIDEN_CUH_

#include <cstdint>
#include <initializer_list>

#include "kernels/plan/softmax/int8.h"

namespace attnd::cuda::int8 {

// Under a top byte of zero, a byte u is the bfloat16 u 2^-133, subnormal or not. So one operation
// turns two of a word's bytes into (u - 128) scale, rounded once, if the scale is under
// kScaleLimit.
class Widener {
 public:
  static constexpr float kScaleLimit = 0x1p-5F;

  // The scale is a bfloat16.
  __device__ explicit Widener(float scale)
      : slope_(Twice(scale * 0x1p67F * 0x1p66F)), offset_(Twice(scale * -128)) {}

  template <int kFirst, int kSecond>
  __device__ uint32_t Widen(uint32_t word) const {
    uint32_t pair = __byte_perm(word, 0, 0x4040 | kFirst | kSecond << 8);
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(slope_), "r"(offset_));
    return pair;
  }

  __device__ uint4 Widen(uint32_t first, uint32_t second) const {
    return {Widen<0, 1>(first), Widen<2, 3>(first), Widen<0, 1>(second), Widen<2, 3>(second)};
  }

  // Multiplies eight elements by a factor that is a bfloat16.
  __device__ static uint4 Multiply(uint4 x, float factor) {
    constexpr uint32_t kMinusZero = 0x80008000;
    for (uint32_t* pair : {&x.x, &x.y, &x.z, &x.w}) {
      asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(*pair) : "r"(Twice(factor)), "r"(kMinusZero));
    }
    return x;
  }

 private:
  __device__ static uint32_t Twice(float x) { return __byte_perm(__float_as_uint(x), 0, 0x3232); }

  uint32_t slope_;
  uint32_t offset_;
};

// Serves a row of any scale. What it gives is then multiplied by that scale over this one.
inline constexpr float kStandInScale = 0x1p-7F;

// Widens eight bytes at any scale, which takes a further operation.
__device__ inline uint4 Widen(uint32_t first, uint32_t second, uint16_t scale) {
  return Widener::Multiply(Widener(kStandInScale).Widen(first, second),
                           softmax::int8::ValueOfScale(scale) / kStandInScale);
}

}  // namespace attnd::cuda::int8

#endif  // ATTND_KERNELS_CUDA_SOFTMAX_INT8_WIDEN_CUH_
