// The backward half of SoftmaxRunner.

#include <functional>

#include "kernels/cuda/kernels.h"
#include "kernels/cuda/softmax/backward_kernels.h"
#include "kernels/cuda/softmax/hopper/shapes.h"
#include "kernels/cuda/softmax/portable/shapes.h"
#include "kernels/cuda/softmax/runner.h"
#include "kernels/softmax/launches.h"
#include "kernels/status_macros.h"

namespace attnd::cuda {
namespace {

absl::Status ZeroKeyGradients(const softmax::BackwardProblem& problem, LaunchQueue& queue) {
  ATTND_RETURN_IF_ERROR(queue.Reserve(0));
  queue.Add([gradients = problem.gradients, store = problem.forward.common.store](Chain& chain) {
    chain.started = false;  // Only a kernel can be overlapped.
    const cudaError_t error = cudaMemsetAsync(gradients.d_k, 0, store.k_bytes, chain.stream);
    if (error != cudaSuccess) return error;
    return cudaMemsetAsync(gradients.d_v, 0, store.v_bytes, chain.stream);
  });
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<int64_t> SoftmaxRunner::AdmitBackward(const softmax::Problem& problem) const {
  ATTND_RETURN_IF_ERROR(
      softmax::Admit(problem, std::bind_front(&SoftmaxRunner::BackwardTilingOf, this), limit()));
  return softmax::WorkspaceBytes(problem);
}

absl::Status SoftmaxRunner::SolveBackward(const softmax::BackwardProblem& problem,
                                          LaunchQueue& queue) const {
  if (HasIdleKeys(problem.forward)) ATTND_RETURN_IF_ERROR(ZeroKeyGradients(problem, queue));
  return softmax::ForEachPlan(
      problem.forward, std::bind_front(&SoftmaxRunner::BackwardTilingOf, this), limit(),
      [&](const softmax::Plan& plan) { return LaunchBackward(problem, plan, queue); });
}

CodePath SoftmaxRunner::BackwardPathOf(const softmax::Work& work) const {
  const CodePath path = PathOf(work);
  const bool too_wide = work.geometry.key_dim > hopper::kLargestBackwardDim;
  return path == CodePath::kBest && (too_wide || work.tiling.gathers) ? CodePath::kPortable : path;
}

softmax::Tiling SoftmaxRunner::BackwardTilingOf(const softmax::Problem& problem,
                                                const softmax::Member& member) const {
  const bool gathers = Gathers(problem, member);
  // The plain loop takes tiles of any size.
  return {.workers = multiprocessors_,
          .key_blocks = gathers || BackwardPathOf(problem.common) == CodePath::kPortable
                            ? portable::BackwardKeyBlocks(problem.common.geometry.key_dim)
                            : hopper::kBackwardKeyBlocks,
          .gathers = gathers};
}

absl::Status SoftmaxRunner::LaunchBackward(const softmax::BackwardProblem& problem,
                                           const softmax::Plan& plan, LaunchQueue& queue) const {
  ATTND_RETURN_IF_ERROR(queue.Reserve(plan.footprint().tables + kCounterBytes));
  softmax::BackwardWork work =
      Bind(problem, plan, std::bind_front(&LaunchQueue::Place, &queue), scratch_.data());
  const CodePath path = BackwardPathOf(work.forward);
  work.swizzled = path == CodePath::kBest;

  queue.Add(std::bind_front(PrepareBackward, work));
  if (work.tile_count > 0) {
    if (work.forward.selects) queue.Add(std::bind_front(Select, work.forward));
    if (work.forward.pattern.listed() && !work.forward.tiling.gathers)
      queue.Add(std::bind_front(ListSlices, work));
    if (path == CodePath::kBest) {
      constexpr BackwardCounters kZeros;
      auto* counters = static_cast<BackwardCounters*>(queue.Place(&kZeros, sizeof(kZeros)));
      queue.Add(std::bind_front(BackwardHopper, work, counters));
    } else if (path == CodePath::kPortable) {
      queue.Add(std::bind_front(BackwardPortable, work));
    } else {
      queue.Add([work](Chain& chain) { return BackwardPlain(work, chain); });
    }
  }
  queue.Add(std::bind_front(FinishBackward, work));
  return absl::OkStatus();
}

}  // namespace attnd::cuda
