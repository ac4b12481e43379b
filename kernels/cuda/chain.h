#ifndef ATTND_KERNELS_CUDA_CHAIN_H_
#define ATTND_KERNELS_CUDA_CHAIN_H_

#include <cuda_runtime_api.h>

#include <unordered_set>

namespace attnd::cuda {

// The shared memory that a thread block may have on any GPU from Ampere on.
inline constexpr int kPortableSharedBytes = 99 << 10;

using KernelSet = std::unordered_set<const void*>;

// Kernels that follow each other on a stream. On Hopper each but the first may start while the one
// before it is still running, which hides the few microseconds between launches.
struct Chain {
  cudaStream_t stream = nullptr;
  bool may_overlap = false;
  bool started = false;
  KernelSet* allowed = nullptr;  // Those that have been through AllowSharedMemory on this GPU.
};

}  // namespace attnd::cuda

#endif  // ATTND_KERNELS_CUDA_CHAIN_H_
