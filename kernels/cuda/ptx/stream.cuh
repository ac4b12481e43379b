// Copies of what is read only once, such as a cache in decode. L2 evicts their lines first, which
// makes cp.async faster on an H200. The same hint makes TMA slower.

#ifndef ATTND_KERNELS_CUDA_PTX_STREAM_CUH_
#define ATTND_KERNELS_CUDA_PTX_STREAM_CUH_

#include <cstdint>

namespace attnd::cuda::ptx {

__device__ inline uint64_t EvictFirst() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  return policy;
}

// As CopyAsyncOrZero. sm_80.
__device__ inline void StreamAsyncOrZero(uint32_t shared, const void* global, bool real) {
  asm volatile(
      "{ .reg .pred ignored; setp.eq.b32 ignored, %2, 0;"
      " cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, ignored, %3; }" ::"r"(
          shared),
      "l"(global), "r"(int{real}), "l"(EvictFirst())
      : "memory");
}

}  // namespace attnd::cuda::ptx

#endif  // ATTND_KERNELS_CUDA_PTX_STREAM_CUH_
