#include "server/engine/prepare.h"

#include <algorithm>
#include <cstdint>
#include <iterator>
#include <utility>
#include <variant>

#include "kernels/check/refuse.h"
#include "kernels/status_macros.h"
#include "server/engine/check_step.h"

namespace attnd {
namespace {

// A backward pass takes about this many times the work of its forward one.
constexpr double kBackwardCost = 3;

// An upper bound, since it counts the keys that a sparse operator skips.
double MultiplyAdds(const Operator& op, const Geometry& geometry, int64_t queries, int64_t keys) {
  if (std::holds_alternative<Neighborhood>(op.kind)) keys -= FirstKeyInWindow(op, queries, keys);
  if (const Window window = WindowOf(op); window.tokens > 0) {
    keys = std::min(keys, int64_t{window.tokens} + window.sink_tokens);
  }
  return static_cast<double>(queries * keys) * geometry.query_heads *
         (geometry.key_dim + geometry.value_dim);
}

double MultiplyAdds(const ForwardCall& call) {
  double sum = 0;
  for (const auto [queries, keys] : call.sequences) {
    sum += MultiplyAdds(call.op, call.geometry, queries, keys);
  }
  return sum;
}

// Each token decays, writes and reads each element of the state.
double MultiplyAdds(const ScanCall& call) {
  double tokens = 0;
  for (const ScanSequence& sequence : call.sequences) tokens += sequence.tokens;
  return 3 * tokens * call.geometry.value_heads * call.geometry.key_dim * call.geometry.value_dim;
}

absl::StatusOr<int64_t> WorkspaceFor(const ForwardCall& call, const Backend& backend) {
  return backend.WorkspaceBytes(BackwardCall{.forward = call});
}

absl::StatusOr<int64_t> WorkspaceFor(const ScanCall& call, const Backend& backend) {
  return backend.WorkspaceBytes(ScanBackwardCall{.forward = call});
}

template <typename Owner, size_t N>
void BringAll(JobBuilder& job, const std::array<TensorField<Owner>, N>& fields,
              const Owner& given) {
  for (const TensorField<Owner>& field : fields) {
    if (!IsIndices(field.id)) job.Bring(field.id, given.*field.member);
  }
}

void ReturnOutputs(JobBuilder& job, const OutputTypes& outputs, bool out, bool lse, bool state) {
  if (out) job.Return(TensorId::kOut, outputs.out);
  if (lse) job.Return(TensorId::kLse, *outputs.lse);
  if (state) job.Return(TensorId::kState, *outputs.state);
}

void ReturnGradients(JobBuilder& job, const ForwardInputs& inputs, bool of_bias) {
  for (const TensorField<ForwardInputs>& field : kForwardFields) {
    if (field.id == TensorId::kBias && !of_bias) continue;
    const std::optional<TensorView>& input = inputs.*field.member;
    const std::optional<TensorId> gradient = EntryOf(field.id).gradient;
    if (input && gradient) job.Return(*gradient, {input->dtype, input->shape});
  }
}

// Asks the backend about each pass, and makes room for the backward one.
absl::StatusOr<PreparedJob> FinishStateless(JobBuilder job, StatelessWork work,
                                            const OutputTypes& outputs, const Backend& backend) {
  if (work.forward) {
    ATTND_RETURN_IF_ERROR(
        std::visit([&](const auto& call) { return backend.Admit(call); }, work.call));
  }
  double multiply_adds = std::visit([](const auto& call) { return MultiplyAdds(call); }, work.call);
  if (work.backward) {
    ATTND_ASSIGN_OR_RETURN(
        const int64_t workspace,
        std::visit([&](const auto& call) { return WorkspaceFor(call, backend); }, work.call));
    job.KeepOnDevice(TensorId::kWorkspace, workspace);
    multiply_adds *= kBackwardCost;
  }
  ATTND_ASSIGN_OR_RETURN(PreparedJob prepared,
                         std::move(job).Finish(std::move(work), multiply_adds));
  // With no queries, only a state has anything to pass on.
  prepared.needs_device = BytesOf(outputs.state.value_or(outputs.out)) > 0;
  return prepared;
}

}  // namespace

absl::StatusOr<PreparedJob> Prepare(const ForwardRequest& request, const JobContext& context) {
  ATTND_ASSIGN_OR_RETURN(CheckedCall checked, CheckForward(request.op, request.inputs));
  ATTND_RETURN_IF_ERROR(CheckWanted(request.op, request.return_lse, request.return_state));
  JobBuilder job(context, request.into, request.loan);
  BringAll(job, kForwardFields, request.inputs);
  ReturnOutputs(job, checked.outputs, /*out=*/true, request.return_lse, request.return_state);
  return FinishStateless(std::move(job), {.call = std::move(checked.call)}, checked.outputs,
                         context.backend);
}

absl::StatusOr<PreparedJob> Prepare(const BackwardRequest& request, const JobContext& context) {
  ATTND_ASSIGN_OR_RETURN(CheckedCall checked, CheckForward(request.op, request.inputs));
  const OutputTypes& outputs = checked.outputs;
  const BackwardInputs& given = request.backward;
  ATTND_RETURN_IF_ERROR(CheckBackward(request.op, outputs, given));
  if (request.return_d_bias && !request.inputs.bias) {
    return Refuse("return_d_bias is set, but the call has no bias.");
  }
  JobBuilder job(context, request.into, request.loan);
  BringAll(job, kForwardFields, request.inputs);
  job.Bring(TensorId::kDOut, given.d_out);
  job.Bring(TensorId::kDLse, given.d_lse);
  job.Bring(TensorId::kDState, given.d_state);
  ReturnGradients(job, request.inputs, request.return_d_bias);

  StatelessWork work{.call = std::move(checked.call), .forward = true, .backward = true};
  if (request.return_outputs) {
    ReturnOutputs(job, outputs, /*out=*/true, outputs.lse.has_value(), outputs.state.has_value());
  } else if (!outputs.lse) {
    work.forward = false;
  } else if (given.out && given.lse) {
    work.forward = false;
    job.Bring(TensorId::kOut, given.out);
    job.Bring(TensorId::kLse, given.lse);
  } else {
    job.KeepOnDevice(TensorId::kOut, BytesOf(outputs.out));
    job.KeepOnDevice(TensorId::kLse, BytesOf(*outputs.lse));
  }
  return FinishStateless(std::move(job), std::move(work), outputs, context.backend);
}

absl::StatusOr<PreparedJob> Prepare(const StepRequest& request, const JobContext& context) {
  ATTND_ASSIGN_OR_RETURN(CheckedStep step, CheckStep(request, context.sessions));
  JobBuilder job(context, request.into, request.loan);
  BringAll(job, kStepFields<StepRequest>, request);
  ReturnOutputs(job, OutputsOf(step), step.mode.attends, request.return_lse, request.return_state);

  double multiply_adds = 0;
  if (const auto* geometry = std::get_if<ScanGeometry>(&step.geometry)) {
    // Unlike a softmax step, a scan can be admitted before its layers' lengths are known.
    ScanCall call{.op = step.op, .geometry = *geometry};
    call.sequences.reserve(step.parts.size());
    for (const LayerStep& part : step.parts) call.sequences.push_back({.tokens = part.tokens});
    ATTND_RETURN_IF_ERROR(context.backend.Admit(call));
    multiply_adds = MultiplyAdds(call);
  } else if (step.mode.attends) {
    for (const LayerStep& part : step.parts) {
      multiply_adds += MultiplyAdds(step.op, std::get<Geometry>(step.geometry), part.tokens,
                                    step.layers.longest + part.tokens);
    }
  }
  return std::move(job).Finish(std::move(step), multiply_adds);
}

}  // namespace attnd
