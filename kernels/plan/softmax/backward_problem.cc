#include "kernels/plan/softmax/backward_problem.h"

namespace attnd::softmax {
namespace {

int64_t QuerySumBytes(const Work& work, int32_t sum_dim) {
  const Geometry& g = work.geometry;
  return RoundUp(int64_t{sizeof(float)} * work.total_queries * g.query_heads * sum_dim,
                 kPageAlignment);
}

}  // namespace

BackwardProblem ProblemOf(const BackwardCall& call) {
  return {ProblemOf(call.forward), call.gradients, call.workspace};
}

int64_t WorkspaceBytes(const Problem& problem, int32_t sum_dim) {
  int64_t slices = 0;
  for (const Member& member : problem.members) {
    slices += CeilDiv(member.sequence.queries, kSliceRows);
  }
  return QuerySumBytes(problem.common, sum_dim) +
         slices * problem.common.geometry.query_heads * int64_t{sizeof(Statistics)};
}

bool HasIdleKeys(const Problem& problem) {
  int64_t keys = 0;
  for (const Member& member : problem.members) keys += member.sequence.keys;
  return keys * problem.common.geometry.k_bytes() < problem.common.store.k_bytes;
}

BackwardWork WithGradients(BackwardWork work, const BackwardProblem& problem, int32_t sum_dim) {
  work.sum_dim = sum_dim;
  work.gradients = problem.gradients;
  work.query_sums = reinterpret_cast<float*>(problem.workspace);
  work.statistics =
      reinterpret_cast<Statistics*>(problem.workspace + QuerySumBytes(work.forward, sum_dim));
  return work;
}

}  // namespace attnd::softmax
