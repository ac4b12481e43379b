// Finds the calls that the kernels for narrow neighborhoods serve, and queues those kernels. The
// choice does not look at the sequences, so it is the same in any batch.

#ifndef ATTND_KERNELS_CUDA_SOFTMAX_BAND_RUNNER_H_
#define ATTND_KERNELS_CUDA_SOFTMAX_BAND_RUNNER_H_

#include "absl/status/status.h"
#include "kernels/calls.h"
#include "kernels/cuda/launch_queue.h"

namespace attnd::cuda::band {

bool Serves(const ForwardCall& call);
bool Serves(const BackwardCall& call);

// They need no scratch memory and no workspace, and take sequences of any length.
absl::Status Solve(const ForwardCall& call, LaunchQueue& queue);
absl::Status Solve(const BackwardCall& call, LaunchQueue& queue);

}  // namespace attnd::cuda::band

#endif  // ATTND_KERNELS_CUDA_SOFTMAX_BAND_RUNNER_H_
