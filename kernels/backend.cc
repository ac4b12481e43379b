#include "kernels/backend.h"

#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "kernels/check/refuse.h"
#include "kernels/cpu/cpu_backend.h"

#ifdef ATTND_WITH_CUDA
#include "kernels/cuda/cuda_backend.h"
#endif

namespace attnd {
namespace {

absl::StatusOr<std::unique_ptr<Backend>> OpenGpu([[maybe_unused]] int index,
                                                 [[maybe_unused]] const BackendOptions& options) {
#ifdef ATTND_WITH_CUDA
  return cuda::Open(index, options);
#else
  return absl::FailedPreconditionError(
      "This build has no CUDA. Install nvcc and build again, or use the device cpu.");
#endif
}

}  // namespace

#ifdef ATTND_WITH_CUDA
KeepCurrentGpu::KeepCurrentGpu(bool is_needed) {
  if (is_needed) before_ = ThreadState{cuda::CurrentContext(), cuda::RelaxCaptureMode()};
}

KeepCurrentGpu::~KeepCurrentGpu() {
  if (!before_) return;
  cuda::SetCaptureMode(before_->capture_mode);
  cuda::SetCurrentContext(before_->context);
}
#else
KeepCurrentGpu::KeepCurrentGpu(bool /*is_needed*/) {}
KeepCurrentGpu::~KeepCurrentGpu() { before_.reset(); }
#endif

absl::StatusOr<std::unique_ptr<Backend>> OpenBackend(std::string_view device,
                                                     const BackendOptions& options) {
  if (device == "cpu") return cpu::Open(options);
  if (device == "cuda") return OpenGpu(0, options);
  if (device == "auto") {
    auto gpu = OpenGpu(0, options);
    // A GPU that is there but fails, or is full, is an error and not a reason to run slowly.
    return absl::IsFailedPrecondition(gpu.status()) ? cpu::Open(options) : std::move(gpu);
  }
  absl::string_view number(device.data(), device.size());
  if (int index = 0;
      absl::ConsumePrefix(&number, "cuda:") && absl::SimpleAtoi(number, &index) && index >= 0) {
    return OpenGpu(index, options);
  }
  return Refuse("The device is \"", std::string(device),
                "\", but must be auto, cpu, cuda or cuda:N.");
}

}  // namespace attnd
