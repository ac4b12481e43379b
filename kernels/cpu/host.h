// What the operating system says of this machine, and memory from it.

#ifndef ATTND_KERNELS_CPU_HOST_H_
#define ATTND_KERNELS_CPU_HOST_H_

#include <cstdint>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "kernels/backend.h"

namespace attnd::cpu {

std::string ProcessorName();

// Memory that could be taken without swapping, within a container's limit if there is one.
int64_t AvailableBytes();

// Its pages are not resident until they are touched.
absl::StatusOr<Memory> AllocateHost(int64_t bytes);
absl::StatusOr<std::unique_ptr<GrowingMemory>> AllocateGrowingHost(int64_t bytes);

// Zeros, all committed at once, in a file whose size no one can change.
absl::StatusOr<SharedMemory> AllocateSharedHost(int64_t bytes);

}  // namespace attnd::cpu

#endif  // ATTND_KERNELS_CPU_HOST_H_
