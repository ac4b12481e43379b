#ifndef ATTND_KERNELS_CPU_PICKERS_H_
#define ATTND_KERNELS_CPU_PICKERS_H_

#include <bit>
#include <cstdint>
#include <vector>

#include "kernels/plan/softmax/work.h"

namespace attnd::cpu {

// Fills `queries` with those in some groups that picked the chunk, at `most` so many at a time, and
// calls `f` after each filling.
template <typename F>
void ForPickers(const softmax::PickPolicy& policy, const softmax::Sequence& sequence, int32_t head,
                int32_t chunk, softmax::BlockRun groups, size_t most, std::vector<int32_t>& queries,
                F f) {
  queries.clear();
  for (int32_t group = groups.start; group < groups.end; ++group) {
    for (auto word = policy.Words(sequence, head, group)[chunk]; word != 0; word &= word - 1) {
      queries.push_back(group * softmax::PickPolicy::kGroup + std::countr_zero(word));
      if (queries.size() < most) continue;
      f();
      queries.clear();
    }
  }
  if (!queries.empty()) f();
}

}  // namespace attnd::cpu

#endif  // ATTND_KERNELS_CPU_PICKERS_H_
