#ifndef ATTND_KERNELS_CUDA_CUDA_BACKEND_H_
#define ATTND_KERNELS_CUDA_CUDA_BACKEND_H_

#include <memory>

#include "absl/status/statusor.h"
#include "kernels/backend.h"

namespace attnd::cuda {

// FailedPrecondition only if there is no such GPU, or it is hidden.
absl::StatusOr<std::unique_ptr<Backend>> Open(int index, const BackendOptions& options);

// The calling thread's CUcontext. Null if it has none, or there is no driver.
void* CurrentContext();
void SetCurrentContext(void* context);
// Lets this thread wait and free while others capture graphs, and gives its mode before that.
int RelaxCaptureMode();
void SetCaptureMode(int mode);

}  // namespace attnd::cuda

#endif  // ATTND_KERNELS_CUDA_CUDA_BACKEND_H_
