#include "embedded/binder.h"

#include <algorithm>

#include "common/bytes.h"
#include "common/text.h"
#include "kernels/check/refuse.h"

namespace attnd::embedded {

absl::Status Binder::Deliver(AttentionResult& result) const {
  for (const auto& [field, to] : host_results_) {
    const std::optional<HostTensor> from = std::exchange(result.*field->member, std::nullopt);
    if (!from || from->dtype != to.type.dtype || from->shape != to.type.shape) {
      return Refuse("The call ran, but has no ", field->name, " of that type and shape.");
    }
    std::ranges::copy(AsBytes(from->bytes), to.bytes.begin());
  }
  for (const ResultField& field : kResultFields) {
    std::optional<HostTensor>& tensor = result.*field.member;
    if (tensor && tensor->buffer && tensor->buffer->buffer_id.empty()) tensor.reset();
  }
  return absl::OkStatus();
}

template <typename Owner, size_t N>
Binder::Input Binder::Find(absl::string_view name, const std::array<TensorField<Owner>, N>& fields,
                           Owner& owner) {
  for (const TensorField<Owner>& field : fields) {
    if (name == field.name) return {field.id, &(owner.*field.member)};
  }
  return {};
}

Binder::Input Binder::FindInput(absl::string_view name, ForwardRequest& request) {
  return Find(name, kForwardFields, request.inputs);
}

Binder::Input Binder::FindInput(absl::string_view name, BackwardRequest& request) {
  const Input found = Find(name, kForwardFields, request.inputs);
  return found.field != nullptr ? found : Find(name, kBackwardFields, request.backward);
}

Binder::Input Binder::FindInput(absl::string_view name, StepRequest& request) {
  return Find(name, kStepFields<StepRequest>, request);
}

absl::Status Binder::BindInput(const attnd_tensor& given, Input input) {
  if (input.field == nullptr || input.field->has_value()) {
    return Refuse("The call takes no input ", Quoted(given.name), ", or has it already.");
  }
  ATTND_ASSIGN_OR_RETURN(const CallerTensor tensor, FromDlpack(given, device_));
  if (IsIndices(input.id) && tensor.is_on_gpu)
    return Refuse(given.name, " must be in host memory.");
  TensorView& view = input.field->emplace(TensorView{tensor.type.dtype, tensor.type.shape});
  if (IsIndices(input.id) || !KernelsReach(tensor)) {
    view.bytes = tensor.bytes;
  } else {
    view.buffer = Lend(tensor);
  }
  return absl::OkStatus();
}

absl::Status Binder::BindResult(const attnd_tensor& result, Destinations& into) {
  const auto* const field =
      std::ranges::find(kResultFields, absl::string_view(result.name), &ResultField::name);
  if (field == kResultFields.end() || into.*field->destination) {
    return Refuse("The call has no result ", Quoted(result.name), ", or a place for it already.");
  }
  ATTND_ASSIGN_OR_RETURN(const CallerTensor tensor, FromDlpack(result, device_));
  if (KernelsReach(tensor)) {
    into.*field->destination = Lend(tensor);
  } else {
    host_results_.emplace_back(field, tensor);
  }
  return absl::OkStatus();
}

BufferRange Binder::Lend(const CallerTensor& tensor) {
  loan_.tensors.push_back(
      {tensor.type, tensor.bytes.data(), tensor.strides, std::ssize(tensor.bytes)});
  return {.offset = std::ssize(loan_.tensors) - 1};
}

}  // namespace attnd::embedded
