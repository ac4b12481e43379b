// A range of a GPU's addresses, to which the driver's virtual memory API maps memory in chunks.

#ifndef ATTND_KERNELS_CUDA_GROWING_MEMORY_H_
#define ATTND_KERNELS_CUDA_GROWING_MEMORY_H_

#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"
#include "kernels/backend.h"

namespace attnd::cuda {

absl::StatusOr<std::unique_ptr<GrowingMemory>> ReserveOnGpu(int gpu, int64_t bytes);

}  // namespace attnd::cuda

#endif  // ATTND_KERNELS_CUDA_GROWING_MEMORY_H_
