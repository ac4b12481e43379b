// The backward pass of video_sparse, for any backend. With Q, K and V the cells' means, the forward
// is
//
//   W = softmax(scale Q K')      out = block_sparse(the top_k of each row of Q K') + gate (W V)
//
// and the two branches' gradients add up.

#ifndef ATTND_KERNELS_PLAN_SOFTMAX_VIDEO_SPARSE_H_
#define ATTND_KERNELS_PLAN_SOFTMAX_VIDEO_SPARSE_H_

#include <cstdint>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "kernels/backend.h"
#include "kernels/plan/softmax/means.h"
#include "kernels/plan/softmax/plan.h"

namespace attnd::softmax {

// Some sequences of a backward call, with their arrays and maps in its workspace.
struct MeansLaunch {
  const Problem& problem;
  absl::Span<const Sequence> sequences;
  std::byte* workspace;

  int64_t TableBytes() const;
  Work Bind(Plan::Place place) const;
};

// Queues the steps on Lane::kCompute.
using RunMeansSteps =
    absl::FunctionRef<absl::Status(const MeansLaunch&, const std::vector<MeansStep>&)>;

// Backend::WorkspaceBytes and Backend::Backward for video_sparse. They select once, leave the fine
// branch to the backend as a block_sparse call, and add the gradients of the means to its own.
absl::StatusOr<int64_t> VideoSparseWorkspaceBytes(const Backend& backend, const BackwardCall& call);
// A launch's tables take at most `table_bytes`.
absl::Status VideoSparseBackward(Backend& backend, const BackwardCall& call, int64_t table_bytes,
                                 RunMeansSteps run);

}  // namespace attnd::softmax

#endif  // ATTND_KERNELS_PLAN_SOFTMAX_VIDEO_SPARSE_H_
