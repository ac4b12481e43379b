// Turns the bytes of int8 pages into bfloat16, at a small part of the cost of a conversion.

#ifndef ATTND_KERNELS_CUDA_SOFTMAX_INT8_WIDEN_CUH_
#define ATTND_KERNELS_CUDA_SOFTMAX_INT8_WIDEN_CUH_

#include <cuda_bf16.h>

#include <bit>
#include <cstdint>

namespace attnd::cuda::int8 {

// Under a top byte of 0x43, a byte u is the bfloat16 y = 128 + u if u < 128, and otherwise y = 2 u.
// So (u - 128) scale is the lesser of (y - 256) scale and (y / 2 - 128) scale, rounded once.
class Widener {
 public:
  static constexpr uint16_t kOne = 0x3f80;

  __device__ explicit Widener(uint16_t scale = kOne)
      : scale_(Pair(scale * 0x10001U)),
        half_scale_(scale_ * __float2bfloat162_rn(0.5F)),
        low_offset_(scale_ * __float2bfloat162_rn(-256)),
        high_offset_(scale_ * __float2bfloat162_rn(-128)) {}

  // Two of a word's bytes, as a pair.
  template <int kFirst, int kSecond>
  __device__ uint32_t Widen(uint32_t word) const {
    const __nv_bfloat162 y = Pair(__byte_perm(word, 0x43, 0x4040 | kFirst | kSecond << 8));
    const __nv_bfloat162_raw x =
        __hmin2(__hfma2(y, scale_, low_offset_), __hfma2(y, half_scale_, high_offset_));
    return reinterpret_cast<const uint32_t&>(x);
  }

  __device__ uint4 Widen(uint32_t first, uint32_t second) const {
    return {Widen<0, 1>(first), Widen<2, 3>(first), Widen<0, 1>(second), Widen<2, 3>(second)};
  }

 private:
  __device__ static __nv_bfloat162 Pair(uint32_t bits) {
    return std::bit_cast<__nv_bfloat162_raw>(bits);
  }

  __nv_bfloat162 scale_;
  __nv_bfloat162 half_scale_;
  __nv_bfloat162 low_offset_;
  __nv_bfloat162 high_offset_;
};

}  // namespace attnd::cuda::int8

#endif  // ATTND_KERNELS_CUDA_SOFTMAX_INT8_WIDEN_CUH_
