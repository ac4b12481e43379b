#include "server/engine/slot.h"

#include <algorithm>
#include <cstddef>
#include <iterator>
#include <memory>

#include "absl/memory/memory.h"
#include "common/text.h"
#include "kernels/host_device.h"
#include "kernels/status_macros.h"

namespace attnd {
namespace {

// A batch this small is copied in a few microseconds, which is what a hand-over between two lanes
// costs, so it stays on the compute lane.
constexpr int64_t kOneLaneBytes = 256 * kKiB;

}  // namespace

absl::StatusOr<std::unique_ptr<Slot>> Slot::Create(Backend& backend, int64_t bytes) {
  auto slot = absl::WrapUnique(new Slot(backend));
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

absl::Status Slot::Launch(absl::Span<Job* const> jobs, std::byte* oversize_area,
                          QueueKernels kernels) {
  LayOut(jobs);
  std::byte* device = oversize_area != nullptr ? oversize_area : device_.get();
  through_pinned_ = pinned_ != nullptr && oversize_area == nullptr;
  one_lane_ = outputs_end_ <= kOneLaneBytes;
  const Lane in = one_lane_ ? Lane::kCompute : Lane::kCopyIn;
  const Lane out = one_lane_ ? Lane::kCompute : Lane::kCopyOut;

  ATTND_RETURN_IF_ERROR(backend_.Record(in, *events_[kInBegun]));
  ATTND_RETURN_IF_ERROR(CopyIn(in, device));
  ATTND_RETURN_IF_ERROR(backend_.Record(in, *events_[kInDone]));

  ATTND_RETURN_IF_ERROR(HandOver(kInDone, Lane::kCompute, kRunBegun));
  ATTND_RETURN_IF_ERROR(Run(device, kernels));
  ATTND_RETURN_IF_ERROR(backend_.Record(Lane::kCompute, *events_[kRunDone]));

  ATTND_RETURN_IF_ERROR(HandOver(kRunDone, out, kOutBegun));
  ATTND_RETURN_IF_ERROR(CopyOut(out, device));
  return backend_.Record(out, *events_[kOutDone]);
}

absl::StatusOr<StageTimes> Slot::Wait() const {
  ATTND_RETURN_IF_ERROR(events_[kOutDone]->Wait());
  const auto seconds = [this](Mark from, Mark to) {
    return events_[to]->SecondsSince(*events_[from]);
  };
  StageTimes times;
  ATTND_ASSIGN_OR_RETURN(times.copy_in, seconds(kInBegun, kInDone));
  ATTND_ASSIGN_OR_RETURN(times.kernel, seconds(one_lane_ ? kInDone : kRunBegun, kRunDone));
  ATTND_ASSIGN_OR_RETURN(times.copy_out, seconds(one_lane_ ? kRunDone : kOutBegun, kOutDone));
  return times;
}

void Slot::Deliver(size_t job) const {
  if (!through_pinned_) return;
  const auto& [payload, offsets] = jobs_[job];
  for (int part = 0; part < Payload::kOutputs; ++part) {
    const absl::Span<std::byte> to = payload.outputs[part];
    std::copy_n(pinned_.get() + offsets.outputs[part], to.size(), to.data());
  }
}

void Slot::LayOut(absl::Span<Job* const> jobs) {
  jobs_.clear();
  for (const Job* job : jobs) jobs_.push_back({.payload = job->payload});
  int64_t end = 0;
  const auto pack = [&](auto tensors, auto offsets) {
    for (size_t part = 0; part < (part_bytes_.*offsets).size(); ++part) {
      const int64_t start = end;
      for (Staged& job : jobs_) {
        (job.offsets.*offsets)[part] = end;
        end += std::ssize((job.payload.*tensors)[part]);
      }
      (part_bytes_.*offsets)[part] = end - start;
      end = RoundUp(end, kPageAlignment);
    }
    return end;
  };
  inputs_end_ = pack(&Payload::inputs, &Offsets::inputs);
  outputs_end_ = pack(&Payload::outputs, &Offsets::outputs);
}

absl::Status Slot::CopyIn(Lane lane, std::byte* device) {
  for (const auto& [payload, offsets] : jobs_) {
    for (int part = 0; part < Payload::kInputs; ++part) {
      const absl::Span<const std::byte> from = payload.inputs[part];
      if (through_pinned_) {
        std::ranges::copy(from, pinned_.get() + offsets.inputs[part]);
      } else if (!from.empty()) {
        ATTND_RETURN_IF_ERROR(
            backend_.Copy(lane, device + offsets.inputs[part], from.data(), std::ssize(from)));
      }
    }
  }
  if (!through_pinned_ || inputs_end_ == 0) return absl::OkStatus();
  return backend_.Copy(lane, device, pinned_.get(), inputs_end_);
}

absl::Status Slot::Run(std::byte* device, QueueKernels kernels) const {
  const Offsets& starts = jobs_.front().offsets;
  const bool has_lse = part_bytes_.outputs[Payload::kLse] > 0;
  const bool has_extra = part_bytes_.inputs[Payload::kExtra] > 0;
  return kernels(
      {.q = device + starts.inputs[Payload::kQ],
       .k = device + starts.inputs[Payload::kK],
       .v = device + starts.inputs[Payload::kV],
       .out = device + starts.outputs[Payload::kOut],
       .lse = has_lse ? reinterpret_cast<float*>(device + starts.outputs[Payload::kLse]) : nullptr},
      has_extra ? device + starts.inputs[Payload::kExtra] : nullptr);
}

absl::Status Slot::CopyOut(Lane lane, const std::byte* device) {
  if (outputs_end_ == inputs_end_) return absl::OkStatus();
  if (through_pinned_) {
    return backend_.Copy(lane, pinned_.get() + inputs_end_, device + inputs_end_,
                         outputs_end_ - inputs_end_);
  }
  for (const auto& [payload, offsets] : jobs_) {
    for (int part = 0; part < Payload::kOutputs; ++part) {
      const absl::Span<std::byte> to = payload.outputs[part];
      if (to.empty()) continue;
      ATTND_RETURN_IF_ERROR(
          backend_.Copy(lane, to.data(), device + offsets.outputs[part], std::ssize(to)));
    }
  }
  return absl::OkStatus();
}

absl::Status Slot::HandOver(Mark done, Lane to, Mark begun) {
  if (one_lane_) return absl::OkStatus();
  ATTND_RETURN_IF_ERROR(backend_.Await(to, *events_[done]));
  return backend_.Record(to, *events_[begun]);
}

}  // namespace attnd
