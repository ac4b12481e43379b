// Queues the chunked scan's kernels, and finds room for their records. It has no state that
// changes.

#ifndef ATTND_KERNELS_CUDA_RECURRENT_CHUNKED_RUNNER_H_
#define ATTND_KERNELS_CUDA_RECURRENT_CHUNKED_RUNNER_H_

#include <cstddef>
#include <cstdint>

#include "absl/status/status.h"
#include "absl/types/span.h"
#include "kernels/cuda/launch_queue.h"
#include "kernels/cuda/recurrent/chunked/job.h"
#include "kernels/plan/recurrent/problem.h"

namespace attnd::cuda::chunked {

// Whether a finite result may pass through an operand too large for fp16: a state, a value divided
// by a short key's length, or in either type the inverse for keys that are not normalised. That
// always leaves an infinity or a NaN, so the chunked kernels notice, and the plain ones take over.
bool MayOverflow(const recurrent::Work& work);

class Runner {
 public:
  Runner(const Gpu& gpu, absl::Span<std::byte> scratch) : gpu_(gpu), scratch_(scratch) {}

  // The other methods are for work that it serves.
  bool Serves(const recurrent::Work& common) const;

  // A sequence whose records outgrow the scratch memory is scanned in pieces, to the same bits.
  absl::Status Forward(const recurrent::Work& common,
                       absl::Span<const recurrent::Sequence> sequences, LaunchQueue& queue) const;

  // What is done about an overflow is up to the caller here.
  int64_t WorkspaceBytes(const recurrent::Problem& problem) const;
  absl::Status Backward(const recurrent::Problem& problem, std::byte* workspace,
                        LaunchQueue& queue) const;

 private:
  Gpu gpu_;
  absl::Span<std::byte> scratch_;
};

}  // namespace attnd::cuda::chunked

#endif  // ATTND_KERNELS_CUDA_RECURRENT_CHUNKED_RUNNER_H_
