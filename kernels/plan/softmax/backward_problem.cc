#include "kernels/plan/softmax/backward_problem.h"

#include <algorithm>

namespace attnd::softmax {
namespace {

int64_t QuerySumBytes(const Work& work, const SumLayout& sums) {
  const int64_t rows = int64_t{sums.copies} * work.total_queries * work.geometry.query_heads;
  return RoundUp(int64_t{sizeof(float)} * rows * sums.dim, kPageAlignment);
}

}  // namespace

BackwardProblem ProblemOf(const BackwardCall& call) {
  return {ProblemOf(call.forward), call.gradients, call.workspace};
}

int32_t CopiesOfSums(const Problem& problem, int32_t sum_dim, int32_t workers) {
  constexpr int64_t kMostCopies = 16;
  constexpr int64_t kMostExtraBytes = int64_t{1} << 30;
  const Work& work = problem.common;
  if (!work.deterministic || problem.members.empty()) return 1;
  int32_t most_keys = 1;
  for (const Member& member : problem.members)
    most_keys = std::max(most_keys, member.sequence.keys);
  const int64_t heads = std::ssize(problem.members) * work.geometry.kv_heads;
  return static_cast<int32_t>(
      std::min<int64_t>({kMostCopies, CeilDiv(most_keys, kPageTokens), (workers - 1) / heads + 1,
                         1 + kMostExtraBytes / QuerySumBytes(work, {sum_dim})}));
}

int64_t WorkspaceBytes(const Problem& problem, const SumLayout& sums) {
  int64_t slices = 0;
  for (const Member& member : problem.members) {
    slices += CeilDiv(member.sequence.queries, kSliceRows);
  }
  const int64_t slice_bytes = sizeof(Statistics) + (sums.has_turns ? sizeof(int32_t) : 0);
  return QuerySumBytes(problem.common, sums) +
         slices * problem.common.geometry.query_heads * slice_bytes;
}

bool HasIdleKeys(const Problem& problem) {
  int64_t keys = 0;
  for (const Member& member : problem.members) keys += member.sequence.keys;
  return keys * problem.common.geometry.k_bytes() < problem.common.store.k_bytes;
}

BackwardWork WithGradients(BackwardWork work, const BackwardProblem& problem,
                           const SumLayout& sums) {
  work.sum_dim = sums.dim;
  work.copies = sums.copies;
  work.gradients = problem.gradients;
  work.query_sums = reinterpret_cast<float*>(problem.workspace);
  work.statistics =
      reinterpret_cast<Statistics*>(problem.workspace + QuerySumBytes(work.forward, sums));
  if (sums.has_turns) {
    work.turns = reinterpret_cast<int32_t*>(&work.StatisticsOf(work.slice_count, 0));
  }
  return work;
}

}  // namespace attnd::softmax
