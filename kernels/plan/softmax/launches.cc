#include "kernels/plan/softmax/launches.h"

#include <algorithm>
#include <vector>

#include "kernels/status_macros.h"

namespace attnd::softmax {

namespace {

// Finds each member's plan. A batch is mostly alike, so the last one's usually serves.
class PlanFinder {
 public:
  PlanFinder(const Problem& problem, ChooseTiling choose, const Footprint& limit)
      : problem_(problem), choose_(choose), limit_(limit) {}

  Plan& For(const Member& member) {
    // Whether int8 pages are widened first depends on their number too.
    const bool only_queries_count = !problem_.common.geometry.is_int8() || queries_ == 1;
    if (last_ != nullptr && member.policy == last_->policy() &&
        member.sequence.queries == queries_ && only_queries_count) {
      return *last_;
    }
    const Tiling tiling = choose_(problem_, member);
    auto plan = std::find_if(plans_.begin(), plans_.end(), [&](const Plan& candidate) {
      return candidate.policy() == member.policy && candidate.tiling() == tiling;
    });
    last_ = plan == plans_.end() ? &plans_.emplace_back(problem_, member.policy, tiling, limit_)
                                 : &*plan;
    queries_ = member.sequence.queries;
    return *last_;
  }

  std::vector<Plan>& plans() { return plans_; }

 private:
  const Problem& problem_;
  const ChooseTiling choose_;
  const Footprint limit_;
  std::vector<Plan> plans_;
  Plan* last_ = nullptr;
  int32_t queries_ = 0;
};

}  // namespace

absl::Status Admit(const Problem& problem, ChooseTiling choose, const Footprint& limit) {
  PlanFinder finder(problem, choose, limit);
  for (const Member& member : problem.members)
    ATTND_RETURN_IF_ERROR(finder.For(member).Admit(member));
  return absl::OkStatus();
}

absl::Status ForEachPlan(const Problem& problem, ChooseTiling choose, const Footprint& limit,
                         absl::FunctionRef<absl::Status(const Plan&)> launch) {
  const auto finish = [&](Plan& plan) {
    plan.Balance();
    return launch(plan);
  };
  PlanFinder finder(problem, choose, limit);
  for (const Member& member : problem.members) {
    Plan& plan = finder.For(member);
    while (!plan.Add(member)) {
      ATTND_RETURN_IF_ERROR(plan.Admit(member));
      ATTND_RETURN_IF_ERROR(finish(plan));
      plan.Clear();
    }
  }
  for (Plan& plan : finder.plans()) ATTND_RETURN_IF_ERROR(finish(plan));
  return absl::OkStatus();
}

}  // namespace attnd::softmax
