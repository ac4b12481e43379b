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

// Once for each kernel: lets it have any shared memory that the GPU has, of which a launch takes
// only what it asks for, or else gives it the split at which it shares a multiprocessor.
inline cudaError_t AllowSharedMemory(const void* kernel, const Grid& grid) {
  if (grid.shares_multiprocessor) {
    constexpr int kSharedPercent = 40;
    return cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                                kSharedPercent);
  }
  int gpu = 0;
  int most = 0;
  cudaFuncAttributes attributes{};
  if (const cudaError_t error = cudaGetDevice(&gpu)) return error;
  if (const cudaError_t error =
          cudaDeviceGetAttribute(&most, cudaDevAttrMaxSharedMemoryPerBlockOptin, gpu))
    return error;
  if (const cudaError_t error = cudaFuncGetAttributes(&attributes, kernel)) return error;
  return cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                              most - static_cast<int>(attributes.sharedSizeBytes));
}

template <typename... Parameters, typename... Arguments>
cudaError_t Launch(Chain& chain, void (*kernel)(Parameters...), const Grid& grid,
                   const Arguments&... arguments) {
  constexpr size_t kWithoutAsking = 48 << 10;
  if (const auto* name = reinterpret_cast<const void*>(kernel);
      (grid.shared_bytes > kWithoutAsking || grid.shares_multiprocessor) &&
      !chain.allowed->contains(name)) {
    if (const cudaError_t error = AllowSharedMemory(name, grid)) return error;
    chain.allowed->insert(name);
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
