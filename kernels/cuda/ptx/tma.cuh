// Copies of boxes from global to shared memory by the tensor memory accelerator. sm_90.
//
// One thread issues a copy, and its bytes count towards a barrier. Whatever part of a box lies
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

__device__ inline void LoadBox(void* to, const CUtensorMap& map, int x, int y, Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3}], [%4];" ::"r"(SharedAddress(to)),
      "l"(&map), "r"(x), "r"(y), "r"(SharedAddress(&barrier))
      : "memory");
}

__device__ inline void LoadBox(void* to, const CUtensorMap& map, int x, int y, int z,
                               Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4}], [%5];" ::"r"(SharedAddress(to)),
      "l"(&map), "r"(x), "r"(y), "r"(z), "r"(SharedAddress(&barrier))
      : "memory");
}

}  // namespace attnd::cuda::ptx

#endif  // ATTND_KERNELS_CUDA_PTX_TMA_CUH_
