// Launches kernels in a Chain.

#ifndef ATTND_KERNELS_CUDA_LAUNCH_CUH_
#define ATTND_KERNELS_CUDA_LAUNCH_CUH_

#include <cuda_runtime.h>

#include "kernels/cuda/chain.h"

namespace attnd::cuda {

// Every thread of every kernel calls this before it writes global memory, reads what an earlier
// kernel wrote, or returns. The call's inputs and tables may be read before it.
__device__ inline void AwaitEarlierKernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

struct Grid {
  dim3 blocks;
  int threads = 0;
  size_t shared_bytes = 0;
  // Two kernels can run on one multiprocessor only if they split L1 and shared memory alike.
  bool shares_multiprocessor = false;
};

template <typename... Parameters, typename... Arguments>
cudaError_t Launch(Chain& chain, void (*kernel)(Parameters...), const Grid& grid,
                   const Arguments&... arguments) {
  if (grid.shares_multiprocessor) {
    constexpr int kSharedPercent = 40;
    const cudaError_t error = cudaFuncSetAttribute(
        kernel, cudaFuncAttributePreferredSharedMemoryCarveout, kSharedPercent);
    if (error != cudaSuccess) return error;
  }
  if (constexpr size_t kWithoutAsking = 48 << 10; grid.shared_bytes > kWithoutAsking) {
    const cudaError_t error = cudaFuncSetAttribute(
        kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, static_cast<int>(grid.shared_bytes));
    if (error != cudaSuccess) return error;
  }
  cudaLaunchAttribute overlap{};
  overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  overlap.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{.gridDim = grid.blocks,
                                  .blockDim = dim3(grid.threads),
                                  .dynamicSmemBytes = grid.shared_bytes,
                                  .stream = chain.stream,
                                  .attrs = &overlap,
                                  .numAttrs = chain.may_overlap && chain.started ? 1U : 0U};
  chain.started = true;
  return cudaLaunchKernelEx(&config, kernel, arguments...);
}

}  // namespace attnd::cuda

#endif  // ATTND_KERNELS_CUDA_LAUNCH_CUH_
