// The three float types on the device.

#ifndef ATTND_KERNELS_CUDA_ELEMENT_CUH_
#define ATTND_KERNELS_CUDA_ELEMENT_CUH_

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "kernels/types/dtype.h"

namespace attnd::cuda {

// Calls `f` with a value of the type that `dtype` names.
template <typename F>
auto WithElement(DType dtype, F f) {
  if (dtype == DType::kBFloat16) return f(__nv_bfloat16{});
  if (dtype == DType::kFloat16) return f(__half{});
  return f(float{});
}

// The same for the tensor cores' kernels, whose type has 16 bits.
template <typename F>
auto WithTunedElement(DType dtype, F f) {
  return dtype == DType::kFloat16 ? f(__half{}) : f(__nv_bfloat16{});
}

// Calls `f` with that value too, and with the first of 64, 128 and 256 that holds `dim`, as a type.
template <typename F>
auto WithTunedShape(DType dtype, int dim, F f) {
  return WithTunedElement(dtype, [&](auto element) {
    if (dim <= 64) return f(element, std::integral_constant<int, 64>{});
    if (dim <= 128) return f(element, std::integral_constant<int, 128>{});
    return f(element, std::integral_constant<int, 256>{});
  });
}

// As WithElement, on the device.
template <typename F>
__device__ auto OnElement(DType dtype, F f) {
  if (dtype == DType::kBFloat16) return f(__nv_bfloat16{});
  if (dtype == DType::kFloat16) return f(__half{});
  return f(float{});
}

template <typename T>
__device__ float LoadElement(const std::byte* row, int64_t index) {
  return static_cast<float>(reinterpret_cast<const T*>(row)[index]);
}

template <typename T>
__device__ void StoreElement(std::byte* row, int64_t index, float x) {
  reinterpret_cast<T*>(row)[index] = static_cast<T>(x);
}

__device__ inline float LoadFloat(DType dtype, const std::byte* tensor, int64_t index) {
  return OnElement(dtype, [&]<typename T>(T) { return LoadElement<T>(tensor, index); });
}

__device__ inline void StoreFloat(DType dtype, std::byte* tensor, int64_t index, float x) {
  OnElement(dtype, [&]<typename T>(T) { StoreElement<T>(tensor, index, x); });
}

// Neighbouring elements of a row, which move together if its `dim` is a multiple of their number.
template <typename T, int kCount>
struct alignas(kCount * sizeof(T) < 16 ? kCount * sizeof(T) : 16) Columns {
  T x[kCount];
};
template <typename T>
using Quad = Columns<T, 4>;

// Writes the columns from `d`, a multiple of 4, that the row has.
template <typename T>
__device__ void StoreQuad(const Quad<T>& quad, std::byte* row, int d, int dim) {
  if (dim % 4 == 0) {
    reinterpret_cast<Quad<T>*>(row)[d / 4] = quad;
    return;
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (d + i < dim) reinterpret_cast<T*>(row)[d + i] = quad.x[i];
  }
}

// Two 16-bit elements in a register, the first in its low half.
template <typename T>
__device__ uint32_t PackPair(float first, float second) {
  uint32_t pair;
  if constexpr (std::is_same_v<T, __half>) {
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
  }
  return pair;
}

}  // namespace attnd::cuda

#endif  // ATTND_KERNELS_CUDA_ELEMENT_CUH_
