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

absl::Status Zero(std::byte* gradient, int64_t bytes, LaunchQueue& queue) {
  ATTND_RETURN_IF_ERROR(queue.Reserve(0));
  queue.Add([gradient, bytes](Chain& chain) {
    chain.started = false;  // Only a kernel can be overlapped.
    return cudaMemsetAsync(gradient, 0, bytes, chain.stream);
  });
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<int64_t> SoftmaxRunner::AdmitBackward(const softmax::Problem& problem) const {
  ATTND_RETURN_IF_ERROR(
      softmax::Admit(problem, std::bind_front(&SoftmaxRunner::BackwardTilingOf, this), limit()));
  return softmax::WorkspaceBytes(problem, SumsOf(problem));
}

absl::Status SoftmaxRunner::SolveBackward(const softmax::BackwardProblem& problem,
                                          LaunchQueue& queue) {
  const softmax::Work& common = problem.forward.common;
  const PackedGradients& gradients = problem.gradients;
  if (HasIdleKeys(problem.forward)) {
    ATTND_RETURN_IF_ERROR(Zero(gradients.d_k, common.store.k_bytes, queue));
    ATTND_RETURN_IF_ERROR(Zero(gradients.d_v, common.store.v_bytes, queue));
  }
  if (gradients.d_bias != nullptr) {
    ATTND_RETURN_IF_ERROR(Zero(gradients.d_bias, common.modifiers.bias.bytes(), queue));
  }
  return ForEachLaunch(problem.forward, std::bind_front(&SoftmaxRunner::BackwardTilingOf, this),
                       kept_backward_, queue, [&](const softmax::BackwardWork& bound) {
                         LaunchBackward(BackwardFamilyOf(problem.forward),
                                        WithGradients(bound, problem, SumsOf(problem.forward)),
                                        queue);
                       });
}

SoftmaxRunner::Family SoftmaxRunner::BackwardFamilyOf(const softmax::Problem& problem) const {
  const softmax::Work& work = problem.common;
  const Family family = FamilyOf(work);
  const bool needs_rounds = work.deterministic && !hopper::TakesTurns(work);
  return family == Family::kHopper && needs_rounds ? Family::kPortable : family;
}

softmax::SumLayout SoftmaxRunner::SumsOf(const softmax::Problem& problem) const {
  const Family family = BackwardFamilyOf(problem);
  // The tensor cores' kernels add to whole lines of 32 floats.
  const int32_t dim = RoundUp(problem.common.geometry.key_dim, family == Family::kPlain ? 1 : 32);
  if (family == Family::kHopper) return {.dim = dim, .has_turns = problem.common.deterministic};
  return {.dim = dim, .copies = softmax::CopiesOfSums(problem, dim, 2 * multiprocessors_)};
}

softmax::Tiling SoftmaxRunner::BackwardTilingOf(const softmax::Problem& problem,
                                                const softmax::Member& member) const {
  const Family family = BackwardFamilyOf(problem);
  const Geometry& g = problem.common.geometry;
  softmax::Tiling tiling{
      .workers = multiprocessors_,
      .key_blocks = portable::BackwardKeyBlocks(g.larger_dim()),  // The plain loop takes any.
      // Parts would be out of the order in which tiles take turns.
      .splits_key_tiles =
          family != Family::kPlain && !(family == Family::kHopper && problem.common.deterministic),
      .gathers = Gathers(problem, member)};
  if (family == Family::kFloat32) tiling.key_blocks = float32::kBackwardKeyBlocks;
  if (family == Family::kHopper && !tiling.gathers)
    tiling.key_blocks = hopper::BackwardKeyBlocks(hopper::BackwardDims(problem.common));
  return tiling;
}

void SoftmaxRunner::LaunchBackward(Family family, softmax::BackwardWork work,
                                   LaunchQueue& queue) const {
  static_assert(sizeof(BackwardCounters) <= kCounterBytes,
                "The counters must fit beside the tables.");
  const softmax::Work& forward = work.forward;
  if (forward.tiling.gathers) family = Family::kPortable;
  constexpr BackwardCounters kZeros;
  auto* counters = static_cast<BackwardCounters*>(queue.Place(&kZeros, sizeof(kZeros)));
  work.has_shifts = &counters->has_shifts;
  work.swizzled = family == Family::kHopper && hopper::HasAdder(hopper::BackwardDims(forward));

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
    if (work.gradients.d_bias != nullptr) {
      queue.Add(std::bind_front(AddBiasGradient, work, family != Family::kPlain));
    }
  }
  if (forward.merge_count > 0) queue.Add(std::bind_front(MergeKeyTiles, work));
  queue.Add(std::bind_front(FinishBackward, work));
}

}  // namespace attnd::cuda
