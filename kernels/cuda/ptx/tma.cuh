// Copies between global and shared memory by the tensor memory accelerator. sm_90.
//
// One thread issues a load, and its bytes count towards a barrier. Whatever part of a box lies
// outside the tensor arrives as zeros.

#ifndef ATTND_KERNELS_CUDA_PTX_TMA_CUH_
#define ATTND_KERNELS_CUDA_PTX_TMA_CUH_

#include <cuda.h>

#include <cstdint>

#include "kernels/cuda/ptx/barrier.cuh"
#include "kernels/cuda/ptx/warp.cuh"

namespace attnd::cuda::ptx {

__device__ inline void PrefetchMap(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

__device__ inline void LoadBox(void* to, const CUtensorMap& map, int x, int y, int z,
                               Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4}], [%5];" ::"r"(SharedAddress(to)),
      "l"(&map), "r"(x), "r"(y), "r"(z), "r"(SharedAddress(&barrier))
      : "memory");
}

// Orders this thread's writes to global memory before later loads by TMA.
__device__ inline void FenceGlobalForTma() {
  __threadfence();
  ::cuda::ptx::fence_proxy_async(::cuda::ptx::space_global);
}

// As far as L2.
__device__ inline void PrefetchBox(const CUtensorMap& map, int x, int y, int z) {
  asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];" ::"l"(&map), "r"(x),
               "r"(y), "r"(z)
               : "memory");
}

// In these two, both addresses and the size are multiples of 16 bytes.
__device__ inline void LoadBytes(void* to, const void* from, uint32_t bytes, Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(SharedAddress(to)),
      "l"(from), "r"(bytes), "r"(SharedAddress(&barrier))
      : "memory");
}

// Adds floats in shared memory to those in global memory, each atomically.
__device__ inline void AddFloats(float* to, const void* from, uint32_t count) {
  asm volatile(
      "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;"
      "cp.async.bulk.commit_group;" ::"l"(to),
      "r"(SharedAddress(from)), "r"(count * 4)
      : "memory");
}

__device__ inline void StoreFloats(float* to, const void* from, uint32_t count) {
  asm volatile(
      "cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;"
      "cp.async.bulk.commit_group;" ::"l"(to),
      "r"(SharedAddress(from)), "r"(count * 4)
      : "memory");
}

// Orders those two with this thread's own loads and stores of global memory.
__device__ inline void FenceAsyncProxyInGlobal() {
  asm volatile("fence.proxy.async.global;" ::: "memory");
}

// Of this thread's AddFloats and StoreFloats.
__device__ inline void WaitUntilSourcesAreRead() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}
__device__ inline void WaitUntilAdded() {
  asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
}

}  // namespace attnd::cuda::ptx

#endif  // ATTND_KERNELS_CUDA_PTX_TMA_CUH_
