#include "client/cpp/gpu.h"

#include <dlfcn.h>

#include <array>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/escaping.h"
#include "kernels/status_macros.h"

namespace attnd {
namespace {

// The driver's ABI for CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, and for a CUmemAccessDesc.
constexpr int kHandleIsFile = 1;
struct DeviceAccess {
  int location_is_device = 1;
  int device = 0;
  int read_and_write = 3;
};

constexpr unsigned kStreamIsNonBlocking = 1;
constexpr uint64_t kZero = 0;

}  // namespace

void* FindCudaFunction(const char* name) {
  static void* const driver = dlopen("libcuda.so.1", RTLD_NOW);
  return driver != nullptr ? dlsym(driver, name) : nullptr;
}

absl::StatusOr<std::shared_ptr<Gpu>> Gpu::Open(int index) {
  std::shared_ptr<Gpu> gpu(new Gpu());
  std::array<char, 16> uuid{};
  ATTND_RETURN_IF_ERROR(CallCuda("cuInit", 0U));
  ATTND_RETURN_IF_ERROR(CallCuda("cuDeviceGet", &gpu->device_, index));
  ATTND_RETURN_IF_ERROR(CallCuda("cuDeviceGetUuid_v2", uuid.data(), gpu->device_));
  ATTND_RETURN_IF_ERROR(CallCuda("cuDevicePrimaryCtxRetain", &gpu->context_, gpu->device_));
  gpu->uuid_ = absl::BytesToHexString({uuid.data(), uuid.size()});
  return gpu;
}

Gpu::~Gpu() {
  if (context_ != nullptr) CallCuda("cuDevicePrimaryCtxRelease_v2", device_).IgnoreError();
}

absl::Status Gpu::InContext(absl::FunctionRef<absl::Status()> work) const {
  ATTND_RETURN_IF_ERROR(CallCuda("cuCtxPushCurrent_v2", context_));
  absl::Status status = work();
  void* popped = nullptr;
  status.Update(CallCuda("cuCtxPopCurrent_v2", &popped));
  return status;
}

absl::StatusOr<std::shared_ptr<std::byte>> Gpu::Map(const FileDescriptor& file,
                                                    size_t bytes) const {
  const auto unmap = [gpu = shared_from_this(), bytes](std::byte* start) {
    gpu->InContext([&] {
         // The client's kernels may still be using it.
         CallCuda("cuCtxSynchronize").IgnoreError();
         CallCuda("cuMemUnmap", start, bytes).IgnoreError();
         return CallCuda("cuMemAddressFree", start, bytes);
       })
        .IgnoreError();
  };
  std::shared_ptr<std::byte> mapping;
  ATTND_RETURN_IF_ERROR(InContext([&] {
    uint64_t handle = 0;
    ATTND_RETURN_IF_ERROR(
        CallCuda("cuMemImportFromShareableHandle", &handle, intptr_t{file.get()}, kHandleIsFile));
    const absl::Cleanup release = [handle] { CallCuda("cuMemRelease", handle).IgnoreError(); };
    std::byte* start = nullptr;
    ATTND_RETURN_IF_ERROR(CallCuda("cuMemAddressReserve", &start, bytes, kZero, kZero, kZero));
    mapping.reset(start, unmap);
    ATTND_RETURN_IF_ERROR(CallCuda("cuMemMap", start, bytes, kZero, handle, kZero));
    const DeviceAccess access{.device = device_};
    return CallCuda("cuMemSetAccess", start, bytes, &access, size_t{1});
  }));
  return mapping;
}

absl::StatusOr<std::unique_ptr<BounceBuffer>> BounceBuffer::Create(int gpu, size_t bytes) {
  std::unique_ptr<BounceBuffer> self(new BounceBuffer());
  ATTND_ASSIGN_OR_RETURN(self->gpu_, Gpu::Open(gpu));
  ATTND_RETURN_IF_ERROR(self->gpu_->InContext([&] {
    ATTND_RETURN_IF_ERROR(CallCuda("cuMemHostAlloc", &self->data_, bytes, 0U));
    return CallCuda("cuStreamCreate", &self->stream_, kStreamIsNonBlocking);
  }));
  return self;
}

BounceBuffer::~BounceBuffer() {
  if (data_ == nullptr) return;
  const auto release = [this] {
    if (stream_ != nullptr) CallCuda("cuStreamDestroy_v2", stream_).IgnoreError();
    return CallCuda("cuMemFreeHost", data_);
  };
  gpu_->InContext(release).IgnoreError();
}

absl::Status BounceBuffer::Copy(std::byte* to, const std::byte* from, size_t bytes) {
  return gpu_->InContext([&] {
    ATTND_RETURN_IF_ERROR(CallCuda("cuMemcpyAsync", to, from, bytes, stream_));
    return CallCuda("cuStreamSynchronize", stream_);
  });
}

}  // namespace attnd
