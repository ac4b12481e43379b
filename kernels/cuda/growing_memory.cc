#include "kernels/cuda/growing_memory.h"

#include <set>

#include "absl/strings/str_cat.h"
#include "kernels/cuda/driver.h"
#include "kernels/types/host_device.h"

namespace attnd::cuda {
namespace {

class GpuRange final : public GrowingMemory {
 public:
  GpuRange(int gpu, CUdeviceptr start, int64_t bytes) : gpu_(gpu), start_(start), bytes_(bytes) {}

  ~GpuRange() override {
    while (!mapped_.empty()) Release(*mapped_.begin());
    ATTND_CALL_DRIVER(cuMemAddressFree, start_, bytes_);
  }

  std::byte* data() const override { return reinterpret_cast<std::byte*>(start_); }

  bool Commit(int64_t offset) override {
    cudaSetDevice(gpu_);
    const CUmemAllocationProp kind{.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                   .location = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = gpu_}};
    CUmemGenericAllocationHandle handle = 0;
    if (ATTND_CALL_DRIVER(cuMemCreate, &handle, kChunkBytes, &kind, 0) != CUDA_SUCCESS)
      return false;
    const CUresult mapped = ATTND_CALL_DRIVER(cuMemMap, start_ + offset, kChunkBytes, 0, handle, 0);
    ATTND_CALL_DRIVER(cuMemRelease, handle);  // The mapping keeps the memory.
    if (mapped != CUDA_SUCCESS) return false;
    mapped_.insert(offset);
    const CUmemAccessDesc access{kind.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    if (ATTND_CALL_DRIVER(cuMemSetAccess, start_ + offset, kChunkBytes, &access, 1) ==
        CUDA_SUCCESS) {
      return true;
    }
    Release(offset);
    return false;
  }

  void Release(int64_t offset) override {
    cudaSetDevice(gpu_);
    ATTND_CALL_DRIVER(cuMemUnmap, start_ + offset, kChunkBytes);
    mapped_.erase(offset);
  }

 private:
  const int gpu_;
  const CUdeviceptr start_;
  const int64_t bytes_;
  std::set<int64_t> mapped_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<GrowingMemory>> ReserveOnGpu(int gpu, int64_t bytes) {
  bytes = RoundUp(bytes, GrowingMemory::kChunkBytes);
  CUdeviceptr start = 0;
  if (ATTND_CALL_DRIVER(cuMemAddressReserve, &start, bytes, 0, 0, 0) != CUDA_SUCCESS) {
    return absl::ResourceExhaustedError(
        absl::StrCat("Cannot reserve ", bytes, " bytes of the GPU's addresses."));
  }
  return std::make_unique<GpuRange>(gpu, start, bytes);
}

}  // namespace attnd::cuda
