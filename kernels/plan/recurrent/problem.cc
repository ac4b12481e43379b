#include "kernels/plan/recurrent/problem.h"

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

namespace {

// `gradients` is null for a forward call.
Problem MakeProblem(const ScanCall& call, const ScanGradients* gradients) {
  Problem problem{.common = {.geometry = call.geometry,
                             .rule = RuleOf(call.op, call.geometry),
                             .tensors = call.tensors},
                  .call_sequences = static_cast<int32_t>(call.sequences.size())};
  const bool backward = gradients != nullptr;
  if (backward) {
    problem.common.gradients = *gradients;
    problem.common.tensors.out = nullptr;
  }
  for (int32_t index = 0; index < std::ssize(call.sequences); ++index) {
    const ScanSequence& sequence = call.sequences[index];
    const float* wanted = backward ? gradients->d_initial_state : sequence.final_state;
    if (sequence.tokens == 0 && wanted == nullptr) continue;
    problem.sequences.push_back({.first_token = problem.tokens,
                                 .tokens = sequence.tokens,
                                 .index = index,
                                 .initial_state = sequence.initial_state,
                                 .final_state = backward ? nullptr : sequence.final_state});
    problem.tokens += sequence.tokens;
  }
  return problem;
}

}  // namespace

Problem ProblemOf(const ScanCall& call) { return MakeProblem(call, nullptr); }
Problem ProblemOf(const ScanBackwardCall& call) {
  Problem problem = MakeProblem(call.forward, &call.gradients);
  problem.common.deterministic = call.forward.op.deterministic;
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
