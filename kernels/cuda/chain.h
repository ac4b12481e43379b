#ifndef ATTND_KERNELS_CUDA_CHAIN_H_
#define ATTND_KERNELS_CUDA_CHAIN_H_

#include <cuda_runtime_api.h>

namespace attnd::cuda {

// The shared memory that a thread block may have on any GPU from Ampere on.
inline constexpr int kPortableSharedBytes = 99 << 10;

// Kernels that follow each other on a stream. On Hopper each but the first may start while the one
// before it is still running, which hides the few microseconds between launches.
struct Chain {
  cudaStream_t stream = nullptr;
  bool may_overlap = false;
  bool started = false;
};

}  // namespace attnd::cuda

#endif  // ATTND_KERNELS_CUDA_CHAIN_H_
