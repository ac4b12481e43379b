#include "kernels/cuda/handles.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "kernels/status_macros.h"

namespace attnd::cuda {

std::string TextOf(cudaError_t error) {
  return absl::StrCat(cudaGetErrorString(error), " (", cudaGetErrorName(error), ")",
                      error == cudaErrorInitializationError
                          ? ", as in any process that was forked after its parent had used CUDA. "
                            "Start such a process with spawn"
                          : "");
}

absl::Status Check(cudaError_t error, const char* doing) {
  if (error == cudaSuccess) return absl::OkStatus();
  return absl::InternalError(absl::StrCat("CUDA failed while ", doing, ": ", TextOf(error), "."));
}

absl::StatusOr<StreamHandle> MakeStream() {
  cudaStream_t stream = nullptr;
  ATTND_RETURN_IF_ERROR(
      Check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "creating a stream"));
  return StreamHandle(stream, cudaStreamDestroy);
}

absl::StatusOr<EventHandle> MakeEvent(unsigned flags) {
  cudaEvent_t event = nullptr;
  ATTND_RETURN_IF_ERROR(Check(cudaEventCreateWithFlags(&event, flags), "creating an event"));
  return EventHandle(event, cudaEventDestroy);
}

absl::StatusOr<Memory> AllocateMemory(MemoryKind kind, int64_t bytes) {
  const bool pinned = kind == MemoryKind::kPinnedHost;
  const auto size = static_cast<size_t>(std::max(bytes, kPageAlignment));
  void* memory = nullptr;
  const cudaError_t error = pinned ? cudaMallocHost(&memory, size) : cudaMalloc(&memory, size);
  if (error == cudaErrorMemoryAllocation) {
    return absl::ResourceExhaustedError(absl::StrCat("Cannot allocate ", bytes, " bytes of ",
                                                     pinned ? "pinned host" : "GPU", " memory."));
  }
  ATTND_RETURN_IF_ERROR(Check(error, "allocating memory"));
  return Memory(static_cast<std::byte*>(memory), pinned ? cudaFreeHost : cudaFree);
}

}  // namespace attnd::cuda
