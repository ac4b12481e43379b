// What `linear` needs beyond the other rules: its features, and their range in fp16.
//
// Its normaliser grows with every token, and fp16 has little room on either side. Wherever that
// type would lose accuracy these give a NaN, so that the fp32 kernel does the work again.

#ifndef ATTND_KERNELS_CUDA_RECURRENT_CHUNKED_LINEAR_CUH_
#define ATTND_KERNELS_CUDA_RECURRENT_CHUNKED_LINEAR_CUH_

#include <numbers>
#include <type_traits>

#include "kernels/cuda/recurrent/chunked/block.cuh"

namespace attnd::cuda::chunked {

template <typename T>
__device__ Left<T> EluPlusOne(const Left<T>& inputs) {
  constexpr float kLeastInput = -9.7F;  // Its feature is about fp16's least normal number.
  const Block x = Unpack(inputs);
  return Pack<T>(Block::Of([&](int e) {
    const float feature =
        x.x[e] > 0 ? x.x[e] + 1 : ptx::Exp2(x.x[e] * std::numbers::log2e_v<float>);
    return std::is_same_v<T, __half> && x.x[e] < kLeastInput ? NAN : feature;
  }));
}

// What a token's row of O is multiplied by.
template <typename T>
__device__ float InverseNormaliser(float total) {
  if (std::is_same_v<T, __half> && (total < 0.25F || total > 0x1p26F)) return NAN;
  return ptx::Reciprocal(fmaxf(total, recurrent::kLeastNormaliser));
}

// Gradients are divided by the normaliser, which would leave them too small for fp16. So a backward
// pass carries them this many times larger, and scales each result back in fp32.
template <typename T>
__device__ float GradientScale(const recurrent::Rule& rule) {
  return std::is_same_v<T, __half> && rule.normalises() ? 0x1p12F : 1;
}
template <typename T>
__device__ float GradientUnscale(const recurrent::Rule& rule) {
  return std::is_same_v<T, __half> && rule.normalises() ? 0x1p-12F : 1;
}

}  // namespace attnd::cuda::chunked

#endif  // ATTND_KERNELS_CUDA_RECURRENT_CHUNKED_LINEAR_CUH_
