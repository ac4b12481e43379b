#include "kernels/cuda/softmax/runner.h"

#include <algorithm>
#include <functional>

#include "kernels/cuda/kernels.h"
#include "kernels/cuda/softmax/decode/kernels.h"
#include "kernels/cuda/softmax/float32/shapes.h"
#include "kernels/cuda/softmax/hopper/shapes.h"
#include "kernels/cuda/softmax/int8/passes.h"
#include "kernels/cuda/softmax/portable/shapes.h"
#include "kernels/plan/softmax/launches.h"
#include "kernels/status_macros.h"

namespace attnd::cuda {
namespace {

// Each of Hopper's tiles widens the int8 blocks that it reads. If many rows read each key, a pass
// that does so once takes less time. That changes a result's last bits, so the limit on its scratch
// memory is a constant: half of the default.
bool WidensFirst(const softmax::Work& work, const softmax::Member& member) {
  constexpr int64_t kLeastRows = 1024;
  constexpr int64_t kMostBytes = int64_t{512} << 20;
  const Geometry& g = work.geometry;
  const softmax::Sequence& sequence = member.sequence;
  if (!g.is_int8() || member.policy != softmax::PolicyKind::kRanges) return false;
  const softmax::RangePolicy& ranges = work.pattern.ranges;
  const int64_t readers = ranges.causal && ranges.window > 0
                              ? std::min(ranges.window, sequence.queries)
                              : sequence.queries;
  const int64_t bytes =
      CeilDiv(sequence.keys + sequence.jump, kPageTokens) * softmax::WidenedPageBytes(g) +
      sequence.queries * softmax::RotatedTokenBytes(g);
  return sequence.keys > 0 && sequence.queries > softmax::kSliceRows &&
         readers * g.group() >= kLeastRows && bytes <= kMostBytes;
}

}  // namespace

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
      return (source.geometry.is_int8() ? int8::WritePages : WritePages)(source, placed, count,
                                                                         chain);
    });
  }
  return absl::OkStatus();
}

absl::Status SoftmaxRunner::Step(const StepCall& call, LaunchQueue& queue) {
  softmax::Problem problem = softmax::ProblemOf(call);
  if (softmax::SeesAllThatItStores(call) && IsDecode(problem)) {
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
  if (problem.common.pattern.listed() || widest == problem.members.end()) return false;
  const softmax::Tiling tiling = TilingOf(problem, *widest);
  const softmax::Work& work = problem.common;
  return decode::BandsOf(tiling) > 0 ||
         (tiling.decode_part_steps > 0 &&
          (HasHopperDecodeForm(work) || IsHopperLatent(work, widest->policy)));
}

bool SoftmaxRunner::MayDecode(const softmax::Work& work, softmax::PolicyKind policy) const {
  return path_ != CodePath::kPlain && policy == softmax::PolicyKind::kRanges &&
         decode::PaddedDim(work.geometry) > 0 && portable::Serves(work.logits) &&
         !work.modifiers.dropout.drops();
}

bool SoftmaxRunner::HasHopperDecodeForm(const softmax::Work& work) const {
  return FamilyOf(work) == Family::kHopper && work.geometry.format == PageFormat::kExact &&
         !work.modifiers.any();
}

bool SoftmaxRunner::IsHopperLatent(const softmax::Work& work, softmax::PolicyKind policy) const {
  return path_ == CodePath::kBest && MayDecode(work, policy) && !work.modifiers.any() &&
         decode::PaddedDim(work.geometry) == decode::kLatentKeyDim;
}

SoftmaxRunner::Family SoftmaxRunner::FamilyOf(const softmax::Work& work) const {
  if (path_ == CodePath::kPlain) return Family::kPlain;
  // The others take a row's alignment from its dim, but a latent value's is its key's.
  if (work.geometry.is_latent() && work.geometry.key_dim % 8 != 0) return Family::kPlain;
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
  const softmax::Work& work = problem.common;
  const int32_t queries = member.sequence.queries;
  if (IsHopperLatent(work, member.policy)) {
    return decode::ChooseLatentTiling(work.geometry, queries, multiprocessors_);
  }
  if (!HasHopperDecodeForm(work) && MayDecode(work, member.policy) &&
      decode::Serves(work.geometry, queries)) {
    return decode::ChooseTiling(work.geometry, queries, multiprocessors_);
  }
  if (FamilyOf(work) == Family::kHopper && WidensFirst(work, member)) {
    softmax::Tiling tiling = hopper::ChooseTiling(softmax::WidenedGeometry(work.geometry), {},
                                                  queries, multiprocessors_);
    tiling.widens = true;
    return tiling;
  }
  return FamilyTilingOf(problem, member);
}

softmax::Tiling SoftmaxRunner::FamilyTilingOf(const softmax::Problem& problem,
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
  if (work.geometry.is_int8() && !work.tiling.rotates) {
    AttendBetweenPasses(work, queue);
  } else {
    Attend(work, queue);
  }
  if (work.selects) queue.Add(std::bind_front(TakeSteps, work, softmax::StepsAfter(work)));
}

void SoftmaxRunner::AttendBetweenPasses(const softmax::Work& work, LaunchQueue& queue) const {
  const auto sequences = absl::MakeSpan(queue.OnHost(work.sequences), work.sequence_count);
  const KeyRange tokens{sequences.front().first_query,
                        sequences.back().first_query + sequences.back().queries};
  const int8::InnerLaunch inner = int8::InnerLaunchOf(work, tokens, scratch_.end());
  if (work.tiling.widens) queue.Add(std::bind_front(int8::WidenPages, work, inner.work.store));
  queue.Add(std::bind_front(int8::Rotate, work, inner.before));
  Attend(inner.work, queue);
  queue.Add(std::bind_front(int8::Rotate, work, inner.after));
}

void SoftmaxRunner::Attend(softmax::Work work, LaunchQueue& queue) const {
  if (decode::BandsOf(work.tiling) > 0) {
    queue.Add(std::bind_front(AttendDecode, work, queue.OnHost(work.store.pages), counters_));
    if (decode::MergesItself(work)) return;
  } else if (IsHopperLatent(work, work.pattern.kind)) {
    queue.Add(std::bind_front(AttendLatent, work, queue.OnHost(work.store.pages)));
  } else if (const Family family = FamilyOf(work); family == Family::kHopper) {
    if (softmax::Logits& logits = work.logits; work.geometry.is_int8()) {
      (logits.reshaped ? logits.inner : logits.factor) *= hopper::kInt8Shrinkage;
    }
    queue.Add(std::bind_front(AttendHopper, work, queue.OnHost(work.store.pages), counters_));
    if (hopper::MergesItself(work)) return;
  } else if (family == Family::kPortable) {
    queue.Add(std::bind_front(AttendPortable, work));
  } else {
    queue.Add(std::bind_front(family == Family::kFloat32 ? AttendFloat32 : AttendPlain, work));
  }
  if (work.merge_count > 0) queue.Add(std::bind_front(Merge, work));
}

}  // namespace attnd::cuda
