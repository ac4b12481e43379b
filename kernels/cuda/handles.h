// Owning handles and statuses for the CUDA runtime.

#ifndef ATTND_KERNELS_CUDA_HANDLES_H_
#define ATTND_KERNELS_CUDA_HANDLES_H_

#include <cuda_runtime_api.h>

#include <cstdint>
#include <memory>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "kernels/backend.h"

namespace attnd::cuda {

// For a message, with the usual cause if there is one.
std::string TextOf(cudaError_t error);

// OK, or Internal with a message that says what was being done.
absl::Status Check(cudaError_t error, const char* doing);

using StreamHandle = std::unique_ptr<CUstream_st, decltype(&cudaStreamDestroy)>;
using EventHandle = std::unique_ptr<CUevent_st, decltype(&cudaEventDestroy)>;

// These are on the calling thread's current device.
absl::StatusOr<StreamHandle> MakeStream();
absl::StatusOr<EventHandle> MakeEvent(unsigned flags);
absl::StatusOr<Memory> AllocateMemory(MemoryKind kind, int64_t bytes);

}  // namespace attnd::cuda

#endif  // ATTND_KERNELS_CUDA_HANDLES_H_
