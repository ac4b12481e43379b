#include "server/engine/slot.h"

#include <algorithm>
#include <cstddef>
#include <memory>
#include <utility>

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
  std::byte* device = oversize_area != nullptr ? oversize_area : device_.get();
  const StagedParts parts = LayOut(jobs, device);
  through_pinned_ = pinned_ != nullptr && oversize_area == nullptr;
  one_lane_ = outputs_end_ <= kOneLaneBytes;
  const Lane in = one_lane_ ? Lane::kCompute : Lane::kCopyIn;
  const Lane out = one_lane_ ? Lane::kCompute : Lane::kCopyOut;

  ATTND_RETURN_IF_ERROR(backend_.Record(in, *events_[kInBegun]));
  ATTND_RETURN_IF_ERROR(CopyIn(in, device));
  ATTND_RETURN_IF_ERROR(backend_.Record(in, *events_[kInDone]));

  ATTND_RETURN_IF_ERROR(HandOver(kInDone, Lane::kCompute, kRunBegun));
  ATTND_RETURN_IF_ERROR(kernels(parts));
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
  for (const auto& [cargo, offset] : outputs_[job]) {
    std::copy_n(pinned_.get() + offset, cargo.bytes, cargo.to);
  }
}

StagedParts Slot::LayOut(absl::Span<Job* const> jobs, std::byte* device) {
  inputs_.clear();
  outputs_.assign(jobs.size(), {});
  StagedParts parts;
  parts.device_ = device;
  int64_t end = 0;
  const auto pack = [&](Route route) {
    for (size_t part = 0; part < kParts; ++part) {
      for (size_t job = 0; job < jobs.size(); ++job) {
        const Cargo& cargo = jobs[job]->payload[part];
        if (cargo.route != route || cargo.bytes == 0) continue;
        if (!std::exchange(parts.present_[part], true)) parts.starts_[part] = end;
        if (route == Route::kIn) inputs_.push_back({cargo, end});
        if (route == Route::kOut) outputs_[job].push_back({cargo, end});
        end += cargo.bytes;
      }
      end = RoundUp(end, kPageAlignment);
    }
    return end;
  };
  inputs_end_ = pack(Route::kIn);
  outputs_end_ = pack(Route::kOut);
  pack(Route::kDeviceOnly);
  return parts;
}

absl::Status Slot::CopyIn(Lane lane, std::byte* device) {
  for (const auto& [cargo, offset] : inputs_) {
    if (through_pinned_) {
      std::copy_n(cargo.from, cargo.bytes, pinned_.get() + offset);
    } else {
      ATTND_RETURN_IF_ERROR(backend_.Copy(lane, device + offset, cargo.from, cargo.bytes));
    }
  }
  if (!through_pinned_ || inputs_end_ == 0) return absl::OkStatus();
  return backend_.Copy(lane, device, pinned_.get(), inputs_end_);
}

absl::Status Slot::CopyOut(Lane lane, const std::byte* device) {
  if (outputs_end_ == inputs_end_) return absl::OkStatus();
  if (through_pinned_) {
    return backend_.Copy(lane, pinned_.get() + inputs_end_, device + inputs_end_,
                         outputs_end_ - inputs_end_);
  }
  for (const std::vector<Staged>& job : outputs_) {
    for (const auto& [cargo, offset] : job) {
      ATTND_RETURN_IF_ERROR(backend_.Copy(lane, cargo.to, device + offset, cargo.bytes));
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
