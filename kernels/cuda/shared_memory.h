// Memory that another process can map, given its file descriptor.
//
// GPU memory comes from the driver's virtual memory calls, and not from cudaIpcGetMemHandle. Such a
// handle is a counted reference, so a client's mapping can safely outlive the server's, and it
// needs no namespace in common with the client.

#ifndef ATTND_KERNELS_CUDA_SHARED_MEMORY_H_
#define ATTND_KERNELS_CUDA_SHARED_MEMORY_H_

#include <cstdint>

#include "absl/status/statusor.h"
#include "kernels/backend.h"

namespace attnd::cuda {

// For all three, `gpu` must be the calling thread's device.

// What the size of shared GPU memory must be a multiple of.
absl::StatusOr<int64_t> SharedPageBytes(int gpu);
// Uninitialised.
absl::StatusOr<SharedMemory> AllocateSharedOnGpu(int gpu, int64_t bytes);
// Zeros.
absl::StatusOr<SharedMemory> AllocateSharedPinned(int gpu, int64_t bytes);

}  // namespace attnd::cuda

#endif  // ATTND_KERNELS_CUDA_SHARED_MEMORY_H_
