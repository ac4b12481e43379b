#include "kernels/cuda/softmax/runner.h"

#include <functional>

#include "kernels/cuda/kernels.h"
#include "kernels/cuda/softmax/hopper/shapes.h"
#include "kernels/cuda/softmax/portable/shapes.h"
#include "kernels/softmax/launches.h"
#include "kernels/status_macros.h"

namespace attnd::cuda {

absl::Status SoftmaxRunner::Admit(const softmax::Problem& problem) const {
  return softmax::Admit(problem, std::bind_front(&SoftmaxRunner::TilingOf, this), limit());
}

absl::Status SoftmaxRunner::Write(const softmax::Writes& writes, LaunchQueue& queue) {
  constexpr size_t kMostAtOnce = LaunchQueue::kSlotBytes / sizeof(softmax::PageWrite);
  for (size_t first = 0; first < writes.pages.size(); first += kMostAtOnce) {
    const auto some = absl::MakeSpan(writes.pages).subspan(first, kMostAtOnce);
    const auto count = static_cast<int>(some.size());
    const int64_t bytes = count * int64_t{sizeof(softmax::PageWrite)};
    ATTND_RETURN_IF_ERROR(queue.Reserve(bytes));
    const auto* placed = static_cast<softmax::PageWrite*>(queue.Place(some.data(), bytes));
    queue.Add([source = writes.source, placed, count](Chain& chain) {
      return WritePages(source, placed, count, chain);
    });
  }
  return absl::OkStatus();
}

absl::Status SoftmaxRunner::Solve(const softmax::Problem& problem, LaunchQueue& queue) const {
  return softmax::ForEachPlan(problem, std::bind_front(&SoftmaxRunner::TilingOf, this), limit(),
                              [&](const softmax::Plan& plan) { return Launch(plan, queue); });
}

absl::Status SoftmaxRunner::RunSteps(LaunchQueue& queue, const softmax::MeansLaunch& launch,
                                     const std::vector<softmax::MeansStep>& steps) {
  ATTND_RETURN_IF_ERROR(queue.Reserve(launch.TableBytes()));
  const softmax::Work work = launch.Bind(std::bind_front(&LaunchQueue::Place, &queue));
  queue.Add(std::bind_front(TakeSteps, work, steps));
  return queue.Flush();
}

CodePath SoftmaxRunner::PathOf(const softmax::Work& work) const {
  return hopper::Serves(work.geometry, work.logits) ? path_ : CodePath::kPlain;
}

bool SoftmaxRunner::Gathers(const softmax::Problem& problem, const softmax::Member& member) const {
  return member.policy == softmax::PolicyKind::kPicks &&
         problem.common.pattern.picks.WorthGathering() &&
         PathOf(problem.common) != CodePath::kPlain;
}

softmax::Tiling SoftmaxRunner::TilingOf(const softmax::Problem& problem,
                                        const softmax::Member& member) const {
  const Geometry& geometry = problem.common.geometry;
  softmax::Pattern pattern = problem.common.pattern;
  pattern.kind = member.policy;
  if (Gathers(problem, member))
    return {.workers = portable::kResidentBlocks * multiprocessors_, .gathers = true};
  if (PathOf(problem.common) == CodePath::kBest) {
    return hopper::ChooseTiling(geometry, pattern, member.sequence.queries, multiprocessors_);
  }
  if (PathOf(problem.common) == CodePath::kPortable) {
    return portable::ChooseTiling(geometry, pattern, member.sequence.queries, multiprocessors_);
  }
  return {.packed_heads = pattern.listed() ? 1 : softmax::MostPackedHeads(geometry),
          .workers = multiprocessors_};
}

softmax::Footprint SoftmaxRunner::limit() const {
  return {.tables = LaunchQueue::kSlotBytes - kCounterBytes, .scratch = std::ssize(scratch_)};
}

absl::Status SoftmaxRunner::Launch(const softmax::Plan& plan, LaunchQueue& queue) const {
  ATTND_RETURN_IF_ERROR(queue.Reserve(plan.footprint().tables + kCounterBytes));
  const softmax::Work work =
      plan.Bind(std::bind_front(&LaunchQueue::Place, &queue), scratch_.data());

  if (work.selects) queue.Add(std::bind_front(Select, work));
  if (work.tiling.gathers) {
    queue.Add(std::bind_front(AttendGathered, work));
    return absl::OkStatus();
  }
  if (work.pattern.listed()) queue.Add(std::bind_front(ListBlocks, work));
  if (PathOf(work) == CodePath::kBest) {
    constexpr int32_t kZero = 0;
    auto* counter = static_cast<int32_t*>(queue.Place(&kZero, sizeof(kZero)));
    queue.Add(std::bind_front(AttendHopper, work, counter));
  } else if (PathOf(work) == CodePath::kPortable) {
    queue.Add(std::bind_front(AttendPortable, work));
  } else {
    queue.Add(std::bind_front(AttendPlain, work));
  }
  if (work.merge_count > 0) queue.Add(std::bind_front(Merge, work));
  if (work.selects) queue.Add(std::bind_front(TakeSteps, work, softmax::StepsAfter(work)));
  return absl::OkStatus();
}

}  // namespace attnd::cuda
