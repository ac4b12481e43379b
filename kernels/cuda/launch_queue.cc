#include "kernels/cuda/launch_queue.h"

#include <cstring>

#include "kernels/softmax/plan.h"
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
  if (used_ + bytes > kSlotBytes) ATTND_RETURN_IF_ERROR(Flush());
  if (used_ > 0) return absl::OkStatus();
  return Check(cudaEventSynchronize(slot_done_[slot_].get()), "waiting for earlier kernels");
}

void* LaunchQueue::Place(const void* table, int64_t bytes) {
  const int64_t offset = slot_ * kSlotBytes + used_;
  std::memcpy(host_.get() + offset, table, bytes);
  used_ += RoundUp(bytes, softmax::kTableAlignment);
  return device_.get() + offset;
}

absl::Status LaunchQueue::Flush() {
  if (launches_.empty()) return absl::OkStatus();
  const auto launches = std::exchange(launches_, {});
  const int64_t slot = std::exchange(slot_, (slot_ + 1) % kSlots);
  const int64_t bytes = std::exchange(used_, 0);

  constexpr const char* kUploading = "uploading tables";
  ATTND_RETURN_IF_ERROR(
      Check(cudaMemcpyAsync(device_.get() + slot * kSlotBytes, host_.get() + slot * kSlotBytes,
                            bytes, cudaMemcpyHostToDevice, uploads_.get()),
            kUploading));
  ATTND_RETURN_IF_ERROR(Check(cudaEventRecord(uploaded_.get(), uploads_.get()), kUploading));
  ATTND_RETURN_IF_ERROR(Check(cudaStreamWaitEvent(chain_.stream, uploaded_.get()), kUploading));

  Chain chain = chain_;
  for (const auto& launch : launches) {
    ATTND_RETURN_IF_ERROR(Check(launch(chain), "launching a kernel"));
  }
  return Check(cudaEventRecord(slot_done_[slot].get(), chain_.stream), "recording an event");
}

}  // namespace attnd::cuda
