// Turns stateless calls and steps, of any softmax operator, into one form that backends plan from.

#ifndef ATTND_KERNELS_PLAN_SOFTMAX_PROBLEM_H_
#define ATTND_KERNELS_PLAN_SOFTMAX_PROBLEM_H_

#include <cstdint>
#include <vector>

#include "absl/types/span.h"
#include "kernels/calls.h"
#include "kernels/plan/softmax/page_write.h"
#include "kernels/plan/softmax/work.h"

namespace attnd::softmax {

// A sequence with at least one query. It points into its call.
struct Member {
  Sequence sequence;
  PolicyKind policy = PolicyKind::kRanges;
  absl::Span<const int64_t> pages;
  absl::Span<const KeyRange> ranges;
};

struct Problem {
  Work common;                            // What all its launches share.
  std::vector<int32_t> policy_table;      // MapPolicy's `cell_sizes`, or GridPolicy's `head_sizes`.
  std::vector<int32_t> query_cell_sizes;  // Selection's.
  std::vector<Member> members;
};

Problem ProblemOf(const ForwardCall& call);
Problem ProblemOf(const StepCall& call);

// Whether the step is `dense`, and each key that it stores is seen by one of its queries.
bool SeesAllThatItStores(const StepCall& call);

struct Writes {
  WriteSource source;
  std::vector<PageWrite> pages;
};

// What a step stores, in order: its tokens and then its sink keys. None of them is empty.
std::vector<Writes> WritesOf(const StepCall& call);

}  // namespace attnd::softmax

#endif  // ATTND_KERNELS_PLAN_SOFTMAX_PROBLEM_H_
