// The little that code shared by the CPU and the GPU needs.

#ifndef ATTND_KERNELS_TYPES_HOST_DEVICE_H_
#define ATTND_KERNELS_TYPES_HOST_DEVICE_H_

#ifdef __CUDACC__
#define ATTND_HOST_DEVICE __host__ __device__ __forceinline__
#define ATTND_NO_UNROLL _Pragma("unroll 1")
#else
#define ATTND_HOST_DEVICE inline
#define ATTND_NO_UNROLL
#endif

namespace attnd {

// For a >= 0 and b > 0.
template <typename A, typename B>
ATTND_HOST_DEVICE constexpr auto CeilDiv(A a, B b) {
  return (a + b - 1) / b;
}

template <typename A, typename B>
ATTND_HOST_DEVICE constexpr auto RoundUp(A a, B multiple) {
  return CeilDiv(a, multiple) * multiple;
}

}  // namespace attnd

#endif  // ATTND_KERNELS_TYPES_HOST_DEVICE_H_
