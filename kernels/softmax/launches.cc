#include "kernels/softmax/launches.h"

#include <algorithm>
#include <vector>

#include "kernels/status_macros.h"

namespace attnd::softmax {

absl::Status Admit(const Problem& problem, ChooseTiling choose, const Footprint& limit) {
  for (const Member& member : problem.members) {
    ATTND_RETURN_IF_ERROR(
        Plan(problem, member.policy, choose(problem, member), limit).Admit(member));
  }
  return absl::OkStatus();
}

absl::Status ForEachPlan(const Problem& problem, ChooseTiling choose, const Footprint& limit,
                         absl::FunctionRef<absl::Status(const Plan&)> launch) {
  std::vector<Plan> plans;
  for (const Member& member : problem.members) {
    const Tiling tiling = choose(problem, member);
    auto plan = std::find_if(plans.begin(), plans.end(), [&](const Plan& candidate) {
      return candidate.policy() == member.policy && candidate.tiling() == tiling;
    });
    if (plan == plans.end()) plan = plans.emplace(plan, problem, member.policy, tiling, limit);
    while (!plan->Add(member)) {
      ATTND_RETURN_IF_ERROR(plan->Admit(member));
      ATTND_RETURN_IF_ERROR(launch(*plan));
      plan->Clear();
    }
  }
  for (const Plan& plan : plans) ATTND_RETURN_IF_ERROR(launch(plan));
  return absl::OkStatus();
}

}  // namespace attnd::softmax
