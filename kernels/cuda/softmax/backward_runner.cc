// The backward half of SoftmaxRunner.

#include <functional>

#include "kernels/cuda/kernels.h"
#include "kernels/cuda/softmax/backward_kernels.h"
#include "kernels/cuda/softmax/float32/shapes.h"
#include "kernels/cuda/softmax/hopper/shapes.h"
#include "kernels/cuda/softmax/portable/shapes.h"
#include "kernels/cuda/softmax/runner.h"
#include "kernels/plan/softmax/launches.h"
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
  return softmax::WorkspaceBytes(problem, SumDimOf(problem.common));
}

absl::Status SoftmaxRunner::SolveBackward(const softmax::BackwardProblem& problem,
                                          LaunchQueue& queue) {
  if (HasIdleKeys(problem.forward)) ATTND_RETURN_IF_ERROR(ZeroKeyGradients(problem, queue));
  return ForEachLaunch(problem.forward, std::bind_front(&SoftmaxRunner::BackwardTilingOf, this),
                       kept_backward_, queue, [&](const softmax::BackwardWork& bound) {
                         LaunchBackward(WithGradients(bound, problem, SumDimOf(bound.forward)),
                                        queue);
                       });
}

// The tensor cores' kernels add to whole lines of 32 floats.
int32_t SoftmaxRunner::SumDimOf(const softmax::Work& work) const {
  return RoundUp(work.geometry.key_dim, FamilyOf(work) == Family::kPlain ? 1 : 32);
}

softmax::Tiling SoftmaxRunner::BackwardTilingOf(const softmax::Problem& problem,
                                                const softmax::Member& member) const {
  const Family family = FamilyOf(problem.common);
  const Geometry& g = problem.common.geometry;
  softmax::Tiling tiling{
      .workers = multiprocessors_,
      .key_blocks = portable::BackwardKeyBlocks(g.larger_dim()),  // The plain loop takes any.
      .splits_key_tiles = family != Family::kPlain,
      .gathers = Gathers(problem, member)};
  if (family == Family::kFloat32) tiling.key_blocks = float32::kBackwardKeyBlocks;
  if (family == Family::kHopper && !tiling.gathers)
    tiling.key_blocks = hopper::BackwardKeyBlocks(hopper::BackwardDims(g));
  return tiling;
}

void SoftmaxRunner::LaunchBackward(softmax::BackwardWork work, LaunchQueue& queue) const {
  static_assert(sizeof(BackwardCounters) <= kCounterBytes,
                "The counters must fit beside the tables.");
  const softmax::Work& forward = work.forward;
  const Family family = forward.tiling.gathers ? Family::kPortable : FamilyOf(forward);
  constexpr BackwardCounters kZeros;
  auto* counters = static_cast<BackwardCounters*>(queue.Place(&kZeros, sizeof(kZeros)));
  work.has_shifts = &counters->has_shifts;
  work.swizzled =
      family == Family::kHopper && hopper::HasAdder(hopper::BackwardDims(forward.geometry));

  if (forward.tile_count > 0 && forward.selects) queue.Add(std::bind_front(Select, forward));
  queue.Add(std::bind_front(PrepareBackward, work, family != Family::kPlain));
  if (forward.tile_count > 0) {
    if (forward.pattern.listed() && !forward.tiling.gathers)
      queue.Add(std::bind_front(ListSlices, work));
    if (family == Family::kHopper) {
      queue.Add(std::bind_front(BackwardHopper, work, counters));
    } else if (family == Family::kPortable) {
      queue.Add(std::bind_front(BackwardPortable, work));
    } else if (family == Family::kFloat32) {
      queue.Add(std::bind_front(BackwardFloat32, work));
    } else {
      queue.Add([work](Chain& chain) { return BackwardPlain(work, chain); });
    }
  }
  if (forward.merge_count > 0) queue.Add(std::bind_front(MergeKeyTiles, work));
  queue.Add(std::bind_front(FinishBackward, work));
}

}  // namespace attnd::cuda
