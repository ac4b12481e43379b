// Tells a host with no GPU from one whose GPU can't be used. It needs no CUDA to compile.

#ifndef ATTND_KERNELS_CUDA_GPU_SEARCH_H_
#define ATTND_KERNELS_CUDA_GPU_SEARCH_H_

#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"

namespace attnd::cuda {

// What is known once CUDA has failed to count the GPUs.
struct FailedSearch {
  std::string error;                      // In the driver's words.
  bool driver_answered = false;           // With something other than that it has no GPU.
  bool has_driver = false;                // Its library is there, and is not the toolkit's stub.
  bool has_device_files = false;          // Such as /dev/nvidia0.
  const char* visible_devices = nullptr;  // CUDA_VISIBLE_DEVICES, or null.
  int cuda_major = 0;                     // Of this build.

  // FailedPrecondition if there is no GPU or it is hidden, and otherwise Internal.
  absl::Status ToStatus() const {
    if (IsHidden()) {
      return absl::FailedPreconditionError(
          absl::StrCat("CUDA_VISIBLE_DEVICES=", visible_devices,
                       " hides every GPU. Unset it, or use the device cpu."));
    }
    if (!has_device_files && !driver_answered) {
      return absl::FailedPreconditionError("There is no GPU here. Use the device cpu.");
    }
    return absl::InternalError(absl::StrCat(
        "There is a GPU, but it can't be used: ", has_driver ? error : "libcuda.so.1 is missing",
        ". This build needs a working NVIDIA driver for CUDA ", cuda_major,
        ", or the device cpu."));
  }

 private:
  bool IsHidden() const {
    if (visible_devices == nullptr) return false;
    const std::string_view list = visible_devices;
    return list.empty() || list.starts_with('-') || (has_driver && !driver_answered);
  }
};

}  // namespace attnd::cuda

#endif  // ATTND_KERNELS_CUDA_GPU_SEARCH_H_
