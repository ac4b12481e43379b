#include "embedded/appender.h"

#include <algorithm>
#include <utility>

#include "absl/memory/memory.h"
#include "kernels/check/refuse.h"
#include "kernels/check/tensor.h"
#include "kernels/status_macros.h"

namespace attnd::embedded {
namespace {

bool HasTensorsOfItsOwn(const StepRequest& step) {
  const auto has_input = [&](const auto& field) { return (step.*field.member).has_value(); };
  const auto has_place = [&](const auto& field) {
    return (step.into.*field.destination).has_value();
  };
  return std::ranges::any_of(kStepFields<StepRequest>, has_input) ||
         std::ranges::any_of(kResultFields, has_place);
}

bool HasPlaceForEachResult(const StepRequest& step) {
  return (!step.q || step.into.out) && (!step.return_lse || step.into.lse) &&
         (!step.return_state || step.into.state);
}

}  // namespace

absl::StatusOr<std::unique_ptr<Appender>> Appender::Create(StepRequest step, const Tensors& tensors,
                                                           const DeviceInfo& device) {
  if (HasTensorsOfItsOwn(step))
    return Refuse("An appender's request must name no tensor or buffer.");
  Binder binder(device);
  ATTND_RETURN_IF_ERROR(binder.Bind(tensors, step));
  if (binder.loan().tensors.size() != tensors.inputs.size() + tensors.results.size()) {
    return Refuse("An appender's tensors must all be on the engine's device, ", device.device, ".");
  }
  if (!step.k || !HasPlaceForEachResult(step)) {
    return Refuse("An appender's step must store k and v, and have a tensor for each result.");
  }
  return absl::WrapUnique(new Appender(std::move(step), std::move(binder.loan())));
}

Appender::Appender(StepRequest step, Loan loan) : next_(std::move(step)), loan_(std::move(loan)) {
  next_.loan = &loan_;
}

absl::Status Appender::Append(Engine& engine, void* const* data, void* stream) {
  const std::lock_guard lock(mutex_);
  loan_.stream = stream;
  for (Loan::Tensor& tensor : loan_.tensors) {
    tensor.data = static_cast<std::byte*>(*data++);
    if (tensor.data == nullptr) return Refuse("Each of an appender's tensors needs an address.");
  }
  const absl::StatusOr<AttentionResult> result = engine.Step(next_);
  if (!result.ok()) return result.status();
  for (size_t i = 0; i < next_.entries.size(); ++i) {
    StepEntry& entry = next_.entries[i];
    entry.position += entry.tokens.value_or(next_.k->shape[kTokenAxis]);
    // A zero opts out of a check, in every step.
    if (entry.author.serial != 0) ++entry.author.serial;
    if (entry.author.base_version != 0) entry.author.base_version = result->versions[i];
  }
  ++steps_;
  return absl::OkStatus();
}

uint64_t Appender::Appended(size_t entry, uint64_t& version) {
  const std::lock_guard lock(mutex_);
  version = entry < next_.entries.size() ? next_.entries[entry].author.base_version : 0;
  return steps_;
}

}  // namespace attnd::embedded
