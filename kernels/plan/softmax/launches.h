// Sorts a problem's sequences into launches, for a backend that has several kernels to choose from.

#ifndef ATTND_KERNELS_PLAN_SOFTMAX_LAUNCHES_H_
#define ATTND_KERNELS_PLAN_SOFTMAX_LAUNCHES_H_

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "kernels/plan/softmax/plan.h"
#include "kernels/plan/softmax/problem.h"

namespace attnd::softmax {

// A backend's choice of tiling. Of the members it may look only at this one's policy and its
// number of queries.
using ChooseTiling = absl::FunctionRef<Tiling(const Problem&, const Member&)>;

// ResourceExhausted unless each member fits in a launch by itself.
absl::Status Admit(const Problem& problem, ChooseTiling choose, const Footprint& limit);

// Calls `launch` with plans that together cover the problem: as few as `limit` allows.
absl::Status ForEachPlan(const Problem& problem, ChooseTiling choose, const Footprint& limit,
                         absl::FunctionRef<absl::Status(const Plan&)> launch);

}  // namespace attnd::softmax

#endif  // ATTND_KERNELS_PLAN_SOFTMAX_LAUNCHES_H_
