#ifndef ATTND_KERNELS_CPU_CPU_BACKEND_H_
#define ATTND_KERNELS_CPU_CPU_BACKEND_H_

#include <memory>

#include "absl/status/statusor.h"
#include "kernels/backend.h"

namespace attnd::cpu {

absl::StatusOr<std::unique_ptr<Backend>> Open(const BackendOptions& options);

}  // namespace attnd::cpu

#endif  // ATTND_KERNELS_CPU_CPU_BACKEND_H_
