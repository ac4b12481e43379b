#include "kernels/cuda/launch_queue.h"

#include <array>
#include <cstring>

#include "kernels/plan/softmax/plan.h"
#include "kernels/status_macros.h"

namespace attnd::cuda {

absl::StatusOr<LaunchQueue> LaunchQueue::Create(const Chain& chain) {
  ATTND_ASSIGN_OR_RETURN(StreamHandle uploads, MakeStream());
  ATTND_ASSIGN_OR_RETURN(EventHandle uploaded, MakeEvent(cudaEventDisableTiming));
  LaunchQueue queue(chain, std::move(uploads), std::move(uploaded));
  ATTND_ASSIGN_OR_RETURN(queue.host_, AllocateMemory(MemoryKind::kPinnedHost, kSlots * kSlotBytes));
  ATTND_ASSIGN_OR_RETURN(queue.device_, AllocateMemory(MemoryKind::kDevice, kSlots * kSlotBytes));
  for (int slot = 0; slot < kSlots; ++slot) {
    ATTND_ASSIGN_OR_RETURN(EventHandle done, MakeEvent(cudaEventDisableTiming));
    queue.slot_done_.push_back(std::move(done));
  }
  return queue;
}

absl::Status LaunchQueue::Reserve(int64_t bytes) {
  const bool has_enough = flushed_ >= kEnoughBytes && used_ == flushed_;
  if (used_ + bytes <= kSlotBytes && !has_enough) return absl::OkStatus();
  ATTND_RETURN_IF_ERROR(Flush());
  ATTND_RETURN_IF_ERROR(
      Check(cudaEventRecord(slot_done_[slot()].get(), chain_.stream), "recording an event"));
  ++epoch_;
  used_ = flushed_ = 0;
  return Check(cudaEventSynchronize(slot_done_[slot()].get()), "waiting for earlier kernels");
}

void* LaunchQueue::Place(const void* table, int64_t bytes) {
  const int64_t offset = slot() * kSlotBytes + used_;
  std::memcpy(host_.get() + offset, table, bytes);
  used_ += RoundUp(bytes, softmax::kTableAlignment);
  return device_.get() + offset;
}

const void* LaunchQueue::PlaceForFewReads(const void* table, int64_t bytes) {
  // Behind earlier kernels an upload takes no time but the host's, which a long call repays.
  constexpr int64_t kLongCallBytes = 8 << 10;
  if (used_ > flushed_ ||
      (bytes >= kLongCallBytes && cudaStreamQuery(chain_.stream) == cudaErrorNotReady)) {
    return Place(table, bytes);
  }
  const std::byte* pinned = host_.get() + slot() * kSlotBytes + used_;
  Place(table, bytes);
  flushed_ = used_;
  return pinned;
}

absl::Status LaunchQueue::Upload(int64_t offset, int64_t bytes) {
  constexpr const char* kUploading = "uploading tables";
  const auto copy = [&](const std::byte* from, cudaStream_t stream) {
    return Check(
        cudaMemcpyAsync(device_.get() + offset, from, bytes, cudaMemcpyHostToDevice, stream),
        kUploading);
  };
  // From pageable memory the driver puts a copy among the stream's own commands, without waiting.
  // That is sooner than a copy engine and an event, but can't overlap kernels that are running.
  if (constexpr int64_t kSmallBytes = 2 << 10; bytes <= kSmallBytes) {
    std::array<std::byte, kSmallBytes> pageable;
    std::memcpy(pageable.data(), host_.get() + offset, bytes);
    return copy(pageable.data(), chain_.stream);
  }
  ATTND_RETURN_IF_ERROR(copy(host_.get() + offset, uploads_.get()));
  ATTND_RETURN_IF_ERROR(Check(cudaEventRecord(uploaded_.get(), uploads_.get()), kUploading));
  return Check(cudaStreamWaitEvent(chain_.stream, uploaded_.get()), kUploading);
}

absl::Status LaunchQueue::Flush() {
  if (launches_.empty()) return absl::OkStatus();
  const auto launches = std::exchange(launches_, {});
  const int64_t first = std::exchange(flushed_, used_);
  if (used_ > first) ATTND_RETURN_IF_ERROR(Upload(slot() * kSlotBytes + first, used_ - first));

  Chain chain = chain_;
  chain.allowed = allowed_.get();
  for (const auto& launch : launches) {
    ATTND_RETURN_IF_ERROR(Check(launch(chain), "launching a kernel"));
  }
  return absl::OkStatus();
}

}  // namespace attnd::cuda
