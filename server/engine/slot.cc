#include "server/engine/slot.h"

#include <algorithm>
#include <utility>

#include "absl/memory/memory.h"
#include "common/bytes.h"
#include "kernels/status_macros.h"

namespace attnd {
namespace {

bool IsInMessage(const Layout::Staged& tensor) { return tensor.operand.in_buffer == nullptr; }

}  // namespace

absl::StatusOr<std::unique_ptr<BatchSlot>> BatchSlot::Create(Backend& backend, int64_t bytes) {
  auto slot = absl::WrapUnique(new BatchSlot(backend));
  bytes += kStagingPadding;
  ATTND_ASSIGN_OR_RETURN(slot->device_, backend.Allocate(MemoryKind::kDevice, bytes));
  if (backend.info().is_gpu) {
    ATTND_ASSIGN_OR_RETURN(slot->pinned_, backend.Allocate(MemoryKind::kPinnedHost, bytes));
  }
  for (std::unique_ptr<Event>& event : slot->events_) {
    ATTND_ASSIGN_OR_RETURN(event, backend.NewEvent());
  }
  return slot;
}

absl::Status BatchSlot::Launch(absl::Span<Job* const> jobs, QueueKernels kernels) {
  layout_.emplace(jobs, device_.get());
  for (const auto& [operand, offset] : layout_->inputs) CopyBytes(operand.from, host() + offset);
  ATTND_RETURN_IF_ERROR(Record(kBegun));
  ATTND_RETURN_IF_ERROR(CopyIn());
  ATTND_RETURN_IF_ERROR(Record(kCopiedIn));
  ATTND_RETURN_IF_ERROR(kernels(layout_->tensors));
  ATTND_RETURN_IF_ERROR(Record(kComputed));
  ATTND_RETURN_IF_ERROR(CopyOut());
  return Record(kCopiedOut);
}

absl::StatusOr<StageTimes> BatchSlot::Finish() {
  ATTND_RETURN_IF_ERROR(events_[kCopiedOut]->Wait());
  for (const auto& [operand, offset] : layout_->outputs) {
    if (operand.to != nullptr) std::copy_n(host() + offset, operand.bytes, operand.to);
  }
  const auto until = [this](Mark end) { return events_[end]->SecondsSince(*events_[end - 1]); };
  StageTimes times;
  ATTND_ASSIGN_OR_RETURN(times.copy_in, until(kCopiedIn));
  ATTND_ASSIGN_OR_RETURN(times.kernel, until(kComputed));
  ATTND_ASSIGN_OR_RETURN(times.copy_out, until(kCopiedOut));
  return times;
}

// The tensors from buffers come last, and fill the holes that the one copy of the rest has left.
absl::Status BatchSlot::CopyIn() {
  if (pinned_ != nullptr && std::ranges::any_of(layout_->inputs, IsInMessage)) {
    ATTND_RETURN_IF_ERROR(
        backend_.Copy(Lane::kCompute, device_.get(), pinned_.get(), layout_->inputs_end));
  }
  for (const auto& [operand, offset] : layout_->inputs) {
    if (operand.in_buffer == nullptr) continue;
    ATTND_RETURN_IF_ERROR(
        backend_.Copy(Lane::kCompute, device_.get() + offset, operand.in_buffer, operand.bytes));
  }
  return absl::OkStatus();
}

absl::Status BatchSlot::CopyOut() {
  for (const auto& [operand, offset] : layout_->outputs) {
    if (operand.in_buffer == nullptr) continue;
    ATTND_RETURN_IF_ERROR(
        backend_.Copy(Lane::kCompute, operand.in_buffer, device_.get() + offset, operand.bytes));
  }
  if (pinned_ == nullptr || std::ranges::none_of(layout_->outputs, IsInMessage)) {
    return absl::OkStatus();
  }
  const int64_t first = layout_->inputs_end;
  return backend_.Copy(Lane::kCompute, pinned_.get() + first, device_.get() + first,
                       layout_->outputs_end - first);
}

absl::StatusOr<std::unique_ptr<SoloSlot>> SoloSlot::Create(Backend& backend, int64_t bytes) {
  auto slot = absl::WrapUnique(new SoloSlot(backend));
  ATTND_ASSIGN_OR_RETURN(slot->device_,
                         backend.Allocate(MemoryKind::kDevice, bytes + kStagingPadding));
  ATTND_ASSIGN_OR_RETURN(slot->begun_, backend.NewEvent());
  ATTND_ASSIGN_OR_RETURN(slot->computed_, backend.NewEvent());
  return slot;
}

absl::Status SoloSlot::Load(Job& job, Mover& mover) {
  layout_.emplace(absl::Span<Job* const>({&job}), device_.get());
  for (const auto& [operand, offset] : layout_->inputs) {
    std::byte* staged = device_.get() + offset;
    ATTND_RETURN_IF_ERROR(operand.in_buffer != nullptr
                              ? mover.Copy(Lane::kCopyIn, staged, operand.in_buffer, operand.bytes)
                              : mover.Upload({Extent(staged, operand.bytes)}, operand.from));
  }
  return absl::OkStatus();
}

absl::Status SoloSlot::Launch(absl::Span<Job* const> /*jobs*/, QueueKernels kernels) {
  ATTND_RETURN_IF_ERROR(backend_.Record(Lane::kCompute, *begun_));
  ATTND_RETURN_IF_ERROR(kernels(layout_->tensors));
  return backend_.Record(Lane::kCompute, *computed_);
}

absl::StatusOr<StageTimes> SoloSlot::Finish() {
  ATTND_RETURN_IF_ERROR(computed_->Wait());
  ATTND_ASSIGN_OR_RETURN(const double seconds, computed_->SecondsSince(*begun_));
  return StageTimes{.kernel = seconds};
}

absl::Status SoloSlot::Unload(Mover& mover) {
  for (const auto& [operand, offset] : layout_->outputs) {
    std::byte* staged = device_.get() + offset;
    ATTND_RETURN_IF_ERROR(operand.in_buffer != nullptr
                              ? mover.Copy(Lane::kCopyOut, operand.in_buffer, staged, operand.bytes)
                              : mover.Download(operand.to, {Extent(staged, operand.bytes)}));
  }
  return absl::OkStatus();
}

}  // namespace attnd
