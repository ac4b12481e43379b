#ifndef ATTND_KERNELS_CHECK_DEVICE_H_
#define ATTND_KERNELS_CHECK_DEVICE_H_

#include "absl/status/status.h"
#include "kernels/backend.h"

namespace attnd {

// Runs a small attention call and compares its result. A GPU can be opened, and hand out memory,
// and still run no kernel of this build.
absl::Status CheckThatItComputes(Backend& backend);

}  // namespace attnd

#endif  // ATTND_KERNELS_CHECK_DEVICE_H_
