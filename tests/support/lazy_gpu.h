// A stand-in for a GPU, which computes on the CPU as late as the Backend contract allows.
//
// A lane runs only when an event is waited for, and only as far as that event. So a missing wait,
// or staging memory that is reused too soon, gives a wrong result every time and not once in a
// while. A test can also hold the device busy, or break it.
//
// Thread safety: any method may be called from any thread.

#ifndef ATTND_TESTS_SUPPORT_LAZY_GPU_H_
#define ATTND_TESTS_SUPPORT_LAZY_GPU_H_

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/synchronization/mutex.h"
#include "kernels/backend.h"

namespace attnd::test {

class LazyGpu : public Backend {
 public:
  // What each stage takes by the events' reckoning.
  static constexpr double kCopySeconds = 1;
  static constexpr double kKernelSeconds = 10;

  static constexpr int64_t kPageBytes = 1 << 16;

  struct Counts {
    int allocations = 0;
    std::array<int, 3> copies{};    // By lane.
    std::vector<int64_t> launches;  // The sequences in each.
  };

  LazyGpu();

  // Between these two, whoever waits for the compute lane blocks.
  void Hold();
  void Resume();
  // From now on every wait fails, or every wait and every launch.
  void Break(bool launches_too);
  // Makes Admit refuse longer sequences.
  void LimitLength(int32_t tokens) { longest_ = tokens; }
  // Makes each backward call need this much more workspace, which it overwrites.
  void WantWorkspace(int64_t bytes) { more_workspace_ = bytes; }
  // Whoever queues a copy on this lane then calls this, until it is replaced.
  void AfterCopies(Lane lane, std::function<void()> call);
  Counts counts() const;

  const DeviceInfo& info() const override { return info_; }
  absl::StatusOr<int64_t> FreeBytes() const override { return cpu_->FreeBytes(); }
  absl::StatusOr<Memory> Allocate(MemoryKind kind, int64_t bytes) override;
  absl::StatusOr<SharedMemory> AllocateShared(MemoryKind kind, int64_t bytes) override;
  absl::StatusOr<std::unique_ptr<GrowingMemory>> AllocateGrowing(int64_t bytes) override;
  absl::StatusOr<std::unique_ptr<Event>> NewEvent() override;
  absl::Status Record(Lane lane, Event& event) override;
  absl::Status Copy(Lane lane, std::byte* to, const std::byte* from, int64_t bytes) override;
  absl::Status Fill(Lane lane, std::byte* to, uint8_t value, int64_t bytes) override;
  absl::Status Admit(const ForwardCall& call) const override { return cpu_->Admit(call); }
  absl::Status Admit(const StepCall& call) const override;
  absl::Status Admit(const ScanCall& call) const override;
  absl::StatusOr<int64_t> WorkspaceBytes(const BackwardCall& call) const override;
  absl::StatusOr<int64_t> WorkspaceBytes(const ScanBackwardCall& call) const override;
  absl::Status Forward(const ForwardCall& call) override;
  absl::Status Step(const StepCall& call) override;
  absl::Status Scan(const ScanCall& call) override;
  absl::Status Backward(const BackwardCall& call) override;
  absl::Status Backward(const ScanBackwardCall& call) override;

 private:
  class LazyEvent;

  struct Queue {
    std::deque<std::function<void()>> work;
    int64_t done = 0;
    double seconds = 0;  // Of all that was queued.

    int64_t end() const { return done + static_cast<int64_t>(work.size()); }
  };

  Queue& queue(Lane lane) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return queues_[static_cast<int>(lane)];
  }
  absl::Status Launch(int64_t sequences, std::function<absl::Status()> kernel);
  template <typename Call>
  absl::Status LaunchBackward(const Call& call);
  absl::Status WaitFor(Lane lane, int64_t point) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void RunTo(Lane lane, int64_t point) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  bool IsAllocated(const std::byte* first, int64_t bytes) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const std::unique_ptr<Backend> cpu_;
  const DeviceInfo info_ = {"cuda:0", "a lazy stand-in",    "plain",
                            true,     std::string(32, '0'), kPageBytes};
  std::atomic<int32_t> longest_ = kMaxTokens;
  std::atomic<int64_t> more_workspace_ = 0;

  mutable absl::Mutex mutex_;
  std::array<Queue, 3> queues_ ABSL_GUARDED_BY(mutex_);
  std::map<const std::byte*, int64_t> allocations_ ABSL_GUARDED_BY(mutex_);
  std::array<std::function<void()>, 3> after_copies_ ABSL_GUARDED_BY(mutex_);  // By lane.
  Counts counts_ ABSL_GUARDED_BY(mutex_);
  bool running_ ABSL_GUARDED_BY(mutex_) = true;
  absl::Status wait_status_ ABSL_GUARDED_BY(mutex_);
  absl::Status launch_status_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace attnd::test

#endif  // ATTND_TESTS_SUPPORT_LAZY_GPU_H_
