// Gets tables to the GPU ahead of the kernels that read them.
//
// A call's tables gather in a slot of pinned memory, after those of earlier calls, and cross in one
// copy. Its launches wait here until then, and follow each other with nothing between them. Not
// thread-safe.

#ifndef ATTND_KERNELS_CUDA_LAUNCH_QUEUE_H_
#define ATTND_KERNELS_CUDA_LAUNCH_QUEUE_H_

#include <cstdint>
#include <functional>
#include <memory>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/cuda/chain.h"
#include "kernels/cuda/handles.h"

namespace attnd::cuda {

class LaunchQueue {
 public:
  static constexpr int64_t kSlotBytes = int64_t{16} << 20;

  // Launches go to a copy of `chain`.
  static absl::StatusOr<LaunchQueue> Create(const Chain& chain);
  // The caller must order it after the stream before.
  void set_stream(cudaStream_t stream) { chain_.stream = stream; }

  // Makes room for tables of at most kSlotBytes, padding included. It flushes if it has to, and
  // blocks while every slot is in use.
  absl::Status Reserve(int64_t bytes);

  // Copies a table into reserved room, and returns where it will be on the GPU.
  void* Place(const void* table, int64_t bytes);

  // The same for a table of which each entry is read only a few times. If the GPU would have to
  // wait for its upload alone, it stays in pinned memory, since reading it there takes less time.
  const void* PlaceForFewReads(const void* table, int64_t bytes);

  // The host's copy of a table that was placed, or null for null.
  template <typename T>
  const T* OnHost(const T* table) const {
    const uintptr_t offset =
        reinterpret_cast<uintptr_t>(table) - reinterpret_cast<uintptr_t>(device_.get());
    return offset < kSlots * kSlotBytes ? reinterpret_cast<const T*>(host_.get() + offset) : table;
  }

  // How many slots have been left behind. A launch may read the tables placed in the current one.
  int64_t epoch() const { return epoch_; }

  void Add(std::function<cudaError_t(Chain&)> launch) { launches_.push_back(std::move(launch)); }

  absl::Status Flush();

 private:
  static constexpr int kSlots = 8;
  // A slot is left once it has this much, so that the memory in use stays in the caches.
  static constexpr int64_t kEnoughBytes = 1 << 20;

  int64_t slot() const { return epoch_ % kSlots; }
  absl::Status Upload(int64_t offset, int64_t bytes);

  LaunchQueue(const Chain& chain, StreamHandle uploads, EventHandle uploaded)
      : chain_(chain), uploads_(std::move(uploads)), uploaded_(std::move(uploaded)) {}

  Chain chain_;
  std::unique_ptr<KernelSet> allowed_ = std::make_unique<KernelSet>();
  StreamHandle uploads_;
  EventHandle uploaded_;
  Memory host_;
  Memory device_;
  std::vector<EventHandle> slot_done_;
  int64_t epoch_ = 0;
  int64_t used_ = 0;  // These two are bytes of the slot.
  int64_t flushed_ = 0;
  std::vector<std::function<cudaError_t(Chain&)>> launches_;
};

}  // namespace attnd::cuda

#endif  // ATTND_KERNELS_CUDA_LAUNCH_QUEUE_H_
