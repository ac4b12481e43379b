#ifndef ATTND_KERNELS_CUDA_CUDA_BACKEND_H_
#define ATTND_KERNELS_CUDA_CUDA_BACKEND_H_

#include <memory>

#include "absl/status/statusor.h"
#include "kernels/backend.h"

namespace attnd::cuda {

// FailedPrecondition if there is no driver, no such GPU, or only one that is too old.
absl::StatusOr<std::unique_ptr<Backend>> Open(int index, const BackendOptions& options);

}  // namespace attnd::cuda

#endif  // ATTND_KERNELS_CUDA_CUDA_BACKEND_H_
