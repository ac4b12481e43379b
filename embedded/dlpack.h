// A caller's DLPack tensors, as parts of the engine's requests.

#ifndef ATTND_EMBEDDED_DLPACK_H_
#define ATTND_EMBEDDED_DLPACK_H_

#include <cstddef>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "embedded/c.h"
#include "kernels/backend.h"
#include "kernels/check.h"

namespace attnd::embedded {

struct CallerTensor {
  TensorType type;
  absl::Span<std::byte> bytes;  // From its first element to the end of its last.
  Strides strides;
  bool is_on_gpu = false;
};

// InvalidArgument unless an engine on this device can use the tensor as it lies.
absl::StatusOr<CallerTensor> FromDlpack(const attnd_tensor& named, const DeviceInfo& device);

}  // namespace attnd::embedded

#endif  // ATTND_EMBEDDED_DLPACK_H_
