// The gradients of a stateless Problem, and the layout of their workspace.

#ifndef ATTND_KERNELS_PLAN_SOFTMAX_BACKWARD_PROBLEM_H_
#define ATTND_KERNELS_PLAN_SOFTMAX_BACKWARD_PROBLEM_H_

#include <cstddef>
#include <cstdint>

#include "kernels/calls.h"
#include "kernels/plan/softmax/backward_work.h"
#include "kernels/plan/softmax/plan.h"
#include "kernels/plan/softmax/problem.h"

namespace attnd::softmax {

struct BackwardProblem {
  Problem forward;  // Its `out` and `lse` hold its results.
  PackedGradients gradients;
  std::byte* workspace = nullptr;  // WorkspaceBytes of it, aligned to kPageAlignment.
};

BackwardProblem ProblemOf(const BackwardCall& call);

// How a main loop wants the sums for d_q. BackwardWork says what each of these means.
struct SumLayout {
  int32_t dim = 0;
  int32_t copies = 1;
  bool has_turns = false;
};

// The copies that a problem needs if it runs in rounds, to keep about so many workers busy.
int32_t CopiesOfSums(const Problem& problem, int32_t sum_dim, int32_t workers);

int64_t WorkspaceBytes(const Problem& problem, const SumLayout& sums);

// Whether some keys are in no tile, so that d_k and d_v must start as zeros: those of a sequence
// with no queries, and those that a hierarchical window skips.
bool HasIdleKeys(const Problem& problem);

// Gives what Plan::BindBackward returns its gradients and its workspace.
BackwardWork WithGradients(BackwardWork work, const BackwardProblem& problem,
                           const SumLayout& sums);

}  // namespace attnd::softmax

#endif  // ATTND_KERNELS_PLAN_SOFTMAX_BACKWARD_PROBLEM_H_
