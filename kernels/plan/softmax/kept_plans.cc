#include "kernels/plan/softmax/kept_plans.h"

#include <algorithm>
#include <numeric>

namespace attnd::softmax {
namespace {

bool MayBeKept(const Work& work) {
  return !work.pattern.listed() && work.pattern.ranges.ranges_per_query == 0;
}

}  // namespace

bool KeptPlans::Kept::Fits(const Problem& problem) const {
  const Work& was = bound.forward;
  const Work& now = problem.common;
  if (was.geometry != now.geometry || was.logits != now.logits ||
      was.pattern.ranges != now.pattern.ranges || was.store.paged != now.store.paged ||
      was.modifiers.any() != now.modifiers.any() || was.deterministic != now.deterministic ||
      sequences.size() != problem.members.size()) {
    return false;
  }
  for (size_t n = 0; n < sequences.size(); ++n) {
    const Member& member = problem.members[n];
    if (sequences[n] != member.sequence || page_counts[n] != member.pages.size()) return false;
  }
  return true;
}

void KeptPlans::Keep(const Problem& problem, const BackwardWork& bound, int64_t epoch) {
  if (!MayBeKept(problem.common)) return;
  Kept& kept = kept_[oldest_++ % kept_.size()];
  kept.bound = bound;
  kept.epoch = epoch;
  kept.sequences.clear();
  kept.page_counts.clear();
  for (const Member& member : problem.members) {
    kept.sequences.push_back(member.sequence);
    kept.page_counts.push_back(member.pages.size());
  }
}

std::optional<BackwardWork> KeptPlans::Bind(const Problem& problem, int64_t epoch,
                                            Plan::Place place) {
  if (!MayBeKept(problem.common)) return std::nullopt;
  const auto kept = std::find_if(kept_.begin(), kept_.end(), [&](const Kept& each) {
    return each.epoch == epoch && each.Fits(problem);
  });
  if (kept == kept_.end()) return std::nullopt;

  BackwardWork work = kept->bound;
  pages_.resize(std::reduce(kept->page_counts.begin(), kept->page_counts.end()));
  uint32_t* entry = pages_.data();
  for (const Member& member : problem.members) {
    for (const uint64_t offset : member.pages) *entry++ = offset / kPageAlignment;
  }
  work.forward.q = problem.common.q;
  work.forward.q_strides = problem.common.q_strides;
  work.forward.out = problem.common.out;
  work.forward.lse = problem.common.lse;
  work.forward.modifiers = problem.common.modifiers;
  work.forward.store = problem.common.store;
  work.forward.store.pages = Put(place, pages_);
  work.forward.store.page_count = static_cast<int32_t>(pages_.size());
  return work;
}

int64_t KeptPlans::TableBytes(const Problem& problem) {
  int64_t pages = 0;
  for (const Member& member : problem.members) pages += std::ssize(member.pages);
  return RoundUp(BytesOf<uint32_t>(pages), kTableAlignment);
}

}  // namespace attnd::softmax
