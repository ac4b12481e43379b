// Turns a scan call into what its kernels are told.

#ifndef ATTND_KERNELS_PLAN_RECURRENT_PROBLEM_H_
#define ATTND_KERNELS_PLAN_RECURRENT_PROBLEM_H_

#include <cstdint>
#include <vector>

#include "absl/types/span.h"
#include "kernels/calls.h"
#include "kernels/plan/recurrent/work.h"

namespace attnd::recurrent {

// `op` is recurrent.
Rule RuleOf(const Operator& op, const ScanGeometry& geometry);

struct Problem {
  Work common;  // Without sequences.
  // The call's, in order. An empty one is left out unless it has a state to write.
  std::vector<Sequence> sequences;
  int32_t tokens = 0;          // Of them all.
  int32_t call_sequences = 0;  // With those left out, so no pointer has a say in it.
};

Problem ProblemOf(const ScanCall& call);
Problem ProblemOf(const ScanBackwardCall& call);

// Sets each `first_chunk` for a launch of just these sequences, and returns their chunks.
int32_t NumberChunks(absl::Span<Sequence> sequences);

}  // namespace attnd::recurrent

#endif  // ATTND_KERNELS_PLAN_RECURRENT_PROBLEM_H_
