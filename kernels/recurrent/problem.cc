#include "kernels/recurrent/problem.h"

#include <cmath>

namespace attnd::recurrent {

Rule RuleOf(const Operator& op, const ScanGeometry& geometry) {
  if (std::holds_alternative<Linear>(op.kind)) return {.features = Features::kEluPlusOne};
  const auto* delta = std::get_if<DeltaRule>(&op.kind);
  const bool unit_length = delta != nullptr && delta->normalize_qk;
  return {.features = unit_length ? Features::kUnitLength : Features::kIdentity,
          .delta = delta != nullptr,
          .scale = static_cast<float>(op.scale.value_or(1 / std::sqrt(geometry.key_dim)))};
}

Problem ProblemOf(const ScanCall& call) {
  Problem problem{.common = {.geometry = call.geometry,
                             .rule = RuleOf(call.op, call.geometry),
                             .tensors = call.tensors}};
  problem.sequences.reserve(call.sequences.size());
  for (const ScanSequence& sequence : call.sequences) {
    problem.sequences.push_back({.first_token = problem.tokens,
                                 .tokens = sequence.tokens,
                                 .index = static_cast<int32_t>(problem.sequences.size()),
                                 .initial_state = sequence.initial_state,
                                 .final_state = sequence.final_state});
    problem.tokens += sequence.tokens;
  }
  NumberChunks(absl::MakeSpan(problem.sequences));
  return problem;
}

Problem ProblemOf(const ScanBackwardCall& call) {
  Problem problem = ProblemOf(call.forward);
  problem.common.gradients = call.gradients;
  problem.common.tensors.out = nullptr;
  for (Sequence& sequence : problem.sequences) sequence.final_state = nullptr;
  return problem;
}

int32_t NumberChunks(absl::Span<Sequence> sequences) {
  int32_t chunks = 0;
  for (Sequence& sequence : sequences) {
    sequence.first_chunk = chunks;
    chunks += sequence.chunks();
  }
  return chunks;
}

}  // namespace attnd::recurrent
