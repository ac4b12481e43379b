#ifndef ATTND_KERNELS_PLAN_SOFTMAX_BLOCK_RUNS_H_
#define ATTND_KERNELS_PLAN_SOFTMAX_BLOCK_RUNS_H_

#include <cstdint>

#include "kernels/plan/softmax/problem.h"
#include "kernels/plan/softmax/work.h"

namespace attnd::softmax {

// Two runs of blocks that hold every key which these queries see, and none that has left all their
// windows. There is at least one query.
BlockRuns RunsOf(const Pattern& pattern, const Member& member, int32_t first_query,
                 int32_t queries);

}  // namespace attnd::softmax

#endif  // ATTND_KERNELS_PLAN_SOFTMAX_BLOCK_RUNS_H_
