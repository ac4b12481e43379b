#include "kernels/cuda/softmax/runner.h"

#include <algorithm>
#include <functional>

#include "kernels/cuda/kernels.h"
#include "kernels/cuda/softmax/float32/shapes.h"
#include "kernels/cuda/softmax/hopper/shapes.h"
#include "kernels/cuda/softmax/portable/shapes.h"
#include "kernels/plan/softmax/launches.h"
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

absl::Status SoftmaxRunner::Step(const StepCall& call, LaunchQueue& queue) {
  softmax::Problem problem = softmax::ProblemOf(call);
  if (FamilyOf(problem.common) == Family::kHopper && softmax::SeesAllThatItStores(call) &&
      IsDecode(problem)) {
    problem.common.store.new_k = call.tensors.k;
    problem.common.store.new_v = call.tensors.v;
  } else {
    for (const softmax::Writes& writes : softmax::WritesOf(call)) {
      ATTND_RETURN_IF_ERROR(Write(writes, queue));
    }
  }
  return Solve(problem, queue);
}

absl::Status SoftmaxRunner::Solve(const softmax::Problem& problem, LaunchQueue& queue) {
  return ForEachLaunch(problem, std::bind_front(&SoftmaxRunner::TilingOf, this), kept_forward_,
                       queue,
                       [&](const softmax::BackwardWork& bound) { Launch(bound.forward, queue); });
}

absl::Status SoftmaxRunner::ForEachLaunch(
    const softmax::Problem& problem, softmax::ChooseTiling choose, softmax::KeptPlans& kept,
    LaunchQueue& queue, absl::FunctionRef<void(const softmax::BackwardWork&)> launch) const {
  const auto place = std::bind_front(&LaunchQueue::Place, &queue);
  if (const int64_t bytes = softmax::KeptPlans::TableBytes(problem); bytes <= limit().tables) {
    ATTND_RETURN_IF_ERROR(queue.Reserve(bytes + kCounterBytes));
    const auto place_pages = [&](const void* pages, int64_t size) {
      return IsDecode(problem) ? queue.PlaceForFewReads(pages, size) : queue.Place(pages, size);
    };
    if (const auto bound = kept.Bind(problem, queue.epoch(), place_pages)) {
      launch(*bound);
      return absl::OkStatus();
    }
  }
  return softmax::ForEachPlan(problem, choose, limit(), [&](const softmax::Plan& plan) {
    ATTND_RETURN_IF_ERROR(queue.Reserve(plan.footprint().tables + kCounterBytes));
    const softmax::BackwardWork bound = plan.BindBackward(place, scratch_.data());
    if (plan.members() == problem.members.size()) kept.Keep(problem, bound, queue.epoch());
    launch(bound);
    return absl::OkStatus();
  });
}

absl::Status SoftmaxRunner::RunSteps(LaunchQueue& queue, const softmax::MeansLaunch& launch,
                                     const std::vector<softmax::MeansStep>& steps) {
  ATTND_RETURN_IF_ERROR(queue.Reserve(launch.TableBytes()));
  const softmax::Work work = launch.Bind(std::bind_front(&LaunchQueue::Place, &queue));
  queue.Add(std::bind_front(TakeSteps, work, steps));
  return queue.Flush();
}

bool SoftmaxRunner::IsDecode(const softmax::Problem& problem) const {
  const auto widest = std::ranges::max_element(
      problem.members, {}, [](const softmax::Member& member) { return member.sequence.queries; });
  return !problem.common.pattern.listed() && widest != problem.members.end() &&
         TilingOf(problem, *widest).decode_part_steps > 0;
}

SoftmaxRunner::Family SoftmaxRunner::FamilyOf(const softmax::Work& work) const {
  if (path_ == CodePath::kPlain) return Family::kPlain;
  if (float32::Serves(work.geometry)) return Family::kFloat32;
  if (!portable::Serves(work.geometry, work.logits)) return Family::kPlain;
  if (work.modifiers.any() && !hopper::ServesModifiers(work)) return Family::kPortable;
  return path_ == CodePath::kBest && hopper::Serves(work.geometry) ? Family::kHopper
                                                                   : Family::kPortable;
}

bool SoftmaxRunner::Gathers(const softmax::Problem& problem, const softmax::Member& member) const {
  const softmax::Work& work = problem.common;
  return member.policy == softmax::PolicyKind::kPicks && work.pattern.picks.WorthGathering() &&
         path_ != CodePath::kPlain && portable::Serves(work.geometry, work.logits);
}

softmax::Tiling SoftmaxRunner::TilingOf(const softmax::Problem& problem,
                                        const softmax::Member& member) const {
  const Geometry& geometry = problem.common.geometry;
  softmax::Pattern pattern = problem.common.pattern;
  pattern.kind = member.policy;
  if (Gathers(problem, member))
    return {.workers = portable::kResidentBlocks * multiprocessors_, .gathers = true};
  const int32_t queries = member.sequence.queries;
  const bool modifies = problem.common.modifiers.any();
  switch (FamilyOf(problem.common)) {
    case Family::kHopper:
      return hopper::ChooseTiling(geometry, pattern, queries, multiprocessors_, modifies);
    case Family::kPortable:
      return portable::ChooseTiling(geometry, pattern, queries, multiprocessors_, modifies);
    case Family::kFloat32:
      return float32::ChooseTiling(geometry, pattern, queries, multiprocessors_);
    case Family::kPlain:
      break;
  }
  return {.packed_heads = pattern.listed() ? 1 : softmax::MostPackedHeads(geometry),
          .workers = multiprocessors_};
}

softmax::Footprint SoftmaxRunner::limit() const {
  return {.tables = LaunchQueue::kSlotBytes - kCounterBytes, .scratch = std::ssize(scratch_)};
}

void SoftmaxRunner::Launch(const softmax::Work& work, LaunchQueue& queue) const {
  if (work.selects) queue.Add(std::bind_front(Select, work));
  if (work.tiling.gathers) return queue.Add(std::bind_front(AttendGathered, work));
  if (work.pattern.listed()) queue.Add(std::bind_front(ListBlocks, work));
  if (const Family family = FamilyOf(work); family == Family::kHopper) {
    queue.Add(std::bind_front(AttendHopper, work, queue.OnHost(work.store.pages), counters_));
    if (hopper::MergesItself(work)) return;
  } else if (family == Family::kPortable) {
    queue.Add(std::bind_front(AttendPortable, work));
  } else {
    queue.Add(std::bind_front(family == Family::kFloat32 ? AttendFloat32 : AttendPlain, work));
  }
  if (work.merge_count > 0) queue.Add(std::bind_front(Merge, work));
  if (work.selects) queue.Add(std::bind_front(TakeSteps, work, softmax::StepsAfter(work)));
}

}  // namespace attnd::cuda
