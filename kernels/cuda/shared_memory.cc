#include "kernels/cuda/shared_memory.h"

#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "kernels/cpu/host.h"
#include "kernels/cuda/driver.h"
#include "kernels/cuda/handles.h"
#include "kernels/status_macros.h"

namespace attnd::cuda {
namespace {

CUmemAllocationProp SharedOn(int gpu) {
  return {.type = CU_MEM_ALLOCATION_TYPE_PINNED,
          .requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
          .location = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = gpu}};
}

// None of these failures harms the device.
absl::Status CheckSharing(CUresult result, const char* doing) {
  if (result == CUDA_SUCCESS) return absl::OkStatus();
  const char* cause = "an unknown error";
  ATTND_CALL_DRIVER(cuGetErrorString, result, &cause);
  return absl::ResourceExhaustedError(absl::StrCat("CUDA failed while ", doing, ": ", cause, "."));
}

}  // namespace

absl::StatusOr<int64_t> SharedPageBytes(int gpu) {
  const CUmemAllocationProp kind = SharedOn(gpu);
  size_t bytes = 0;
  ATTND_RETURN_IF_ERROR(CheckSharing(ATTND_CALL_DRIVER(cuMemGetAllocationGranularity, &bytes, &kind,
                                                       CU_MEM_ALLOC_GRANULARITY_MINIMUM),
                                     "asking for the size of a page"));
  return static_cast<int64_t>(bytes);
}

absl::StatusOr<SharedMemory> AllocateSharedOnGpu(int gpu, int64_t bytes) {
  const CUmemAllocationProp kind = SharedOn(gpu);
  CUmemGenericAllocationHandle handle = 0;
  ATTND_RETURN_IF_ERROR(CheckSharing(ATTND_CALL_DRIVER(cuMemCreate, &handle, bytes, &kind, 0),
                                     "allocating GPU memory"));
  // From then on the mapping and the file keep the memory.
  const absl::Cleanup release = [handle] { ATTND_CALL_DRIVER(cuMemRelease, handle); };

  constexpr const char* kMapping = "mapping GPU memory";
  CUdeviceptr address = 0;
  ATTND_RETURN_IF_ERROR(
      CheckSharing(ATTND_CALL_DRIVER(cuMemAddressReserve, &address, bytes, 0, 0, 0), kMapping));
  Memory memory(reinterpret_cast<std::byte*>(address), [gpu, address, bytes](std::byte*) {
    cudaSetDevice(gpu);
    ATTND_CALL_DRIVER(cuMemUnmap, address, bytes);
    ATTND_CALL_DRIVER(cuMemAddressFree, address, bytes);
  });
  ATTND_RETURN_IF_ERROR(
      CheckSharing(ATTND_CALL_DRIVER(cuMemMap, address, bytes, 0, handle, 0), kMapping));
  const CUmemAccessDesc access{kind.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  ATTND_RETURN_IF_ERROR(
      CheckSharing(ATTND_CALL_DRIVER(cuMemSetAccess, address, bytes, &access, 1), kMapping));

  int file = -1;
  ATTND_RETURN_IF_ERROR(CheckSharing(
      ATTND_CALL_DRIVER(cuMemExportToShareableHandle, &file, handle, kind.requestedHandleTypes, 0),
      "opening GPU memory as a file"));
  return SharedMemory{std::move(memory), FileDescriptor(file)};
}

absl::StatusOr<SharedMemory> AllocateSharedPinned(int gpu, int64_t bytes) {
  ATTND_ASSIGN_OR_RETURN(SharedMemory shared, cpu::AllocateSharedHost(bytes));
  const cudaError_t error = cudaHostRegister(shared.memory.get(), bytes, cudaHostRegisterDefault);
  if (error != cudaSuccess) {
    return absl::ResourceExhaustedError(Check(error, "pinning host memory").message());
  }
  shared.memory.get_deleter() = [gpu, unmap = shared.memory.get_deleter()](std::byte* memory) {
    cudaSetDevice(gpu);
    cudaHostUnregister(memory);
    unmap(memory);
  };
  return shared;
}

}  // namespace attnd::cuda
