#include "tests/support/lazy_gpu.h"

#include <algorithm>
#include <iterator>
#include <memory>
#include <utility>
#include <vector>

#include "common/text.h"
#include "kernels/status_macros.h"

namespace attnd::test {

class LazyGpu::LazyEvent : public Event {
 public:
  explicit LazyEvent(LazyGpu& gpu) : gpu_(gpu) {}

  bool Reached() const {
    const absl::MutexLock lock(&gpu_.mutex_);
    return gpu_.queue(lane).done >= point;
  }
  absl::Status Wait() const override {
    const absl::MutexLock lock(&gpu_.mutex_);
    return gpu_.WaitFor(lane, point);
  }
  absl::StatusOr<double> SecondsSince(const Event& earlier) const override {
    const auto& other = static_cast<const LazyEvent&>(earlier);
    if (!Reached() || !other.Reached() || other.lane != lane) {
      return absl::InternalError("Timed events that were not both reached on one lane.");
    }
    return seconds - other.seconds;
  }

  Lane lane = Lane::kCompute;
  int64_t point = 0;
  double seconds = 0;

 private:
  LazyGpu& gpu_;
};

LazyGpu::LazyGpu() : cpu_(*OpenBackend("cpu", {.scratch_bytes = 16 * kMiB})) {}

void LazyGpu::Hold() {
  const absl::MutexLock lock(&mutex_);
  running_ = false;
}

void LazyGpu::AfterCopies(Lane lane, std::function<void()> call) {
  const absl::MutexLock lock(&mutex_);
  after_copies_[static_cast<int>(lane)] = std::move(call);
}

void LazyGpu::Resume() {
  const absl::MutexLock lock(&mutex_);
  running_ = true;
}

void LazyGpu::Break(bool launches_too) {
  const absl::MutexLock lock(&mutex_);
  wait_status_ = absl::InternalError("an illegal memory access was encountered");
  if (launches_too) launch_status_ = wait_status_;
}

LazyGpu::Counts LazyGpu::counts() const {
  const absl::MutexLock lock(&mutex_);
  return counts_;
}

absl::StatusOr<Memory> LazyGpu::Allocate(MemoryKind kind, int64_t bytes) {
  ATTND_ASSIGN_OR_RETURN(Memory memory, cpu_->Allocate(kind, bytes));
  const absl::MutexLock lock(&mutex_);
  allocations_[memory.get()] = bytes;
  ++counts_.allocations;
  return memory;
}

absl::StatusOr<std::unique_ptr<GrowingMemory>> LazyGpu::AllocateGrowing(int64_t bytes) {
  ATTND_ASSIGN_OR_RETURN(std::unique_ptr<GrowingMemory> memory, cpu_->AllocateGrowing(bytes));
  const absl::MutexLock lock(&mutex_);
  allocations_[memory->data()] = bytes;
  return memory;
}

absl::StatusOr<SharedMemory> LazyGpu::AllocateShared(MemoryKind kind, int64_t bytes) {
  ATTND_ASSIGN_OR_RETURN(SharedMemory shared, cpu_->AllocateShared(kind, bytes));
  const absl::MutexLock lock(&mutex_);
  // Freed buffers may have lain here.
  std::byte* start = shared.memory.get();
  allocations_.erase(allocations_.lower_bound(start), allocations_.lower_bound(start + bytes));
  allocations_[start] = bytes;
  return shared;
}

absl::StatusOr<std::unique_ptr<Event>> LazyGpu::NewEvent() {
  const absl::MutexLock lock(&mutex_);
  ++counts_.allocations;
  return std::make_unique<LazyEvent>(*this);
}

absl::Status LazyGpu::Record(Lane lane, Event& event) {
  const absl::MutexLock lock(&mutex_);
  queue(lane).work.emplace_back([] {});
  auto& lazy = static_cast<LazyEvent&>(event);
  lazy.lane = lane;
  lazy.point = queue(lane).end();
  lazy.seconds = queue(lane).seconds;
  return absl::OkStatus();
}

absl::Status LazyGpu::Copy(Lane lane, std::byte* to, const std::byte* from, int64_t bytes) {
  std::function<void()> call;
  {
    const absl::MutexLock lock(&mutex_);
    if (!IsAllocated(to, bytes) && !IsAllocated(from, bytes)) {
      return absl::InternalError("A copy ran past the end of device memory.");
    }
    ++counts_.copies[static_cast<int>(lane)];
    queue(lane).seconds += kCopySeconds;
    queue(lane).work.emplace_back([=] { std::copy_n(from, bytes, to); });
    call = after_copies_[static_cast<int>(lane)];
  }
  if (call) call();
  return absl::OkStatus();
}

absl::Status LazyGpu::Fill(Lane lane, std::byte* to, uint8_t value, int64_t bytes) {
  const absl::MutexLock lock(&mutex_);
  queue(lane).work.emplace_back([=] { std::fill_n(to, bytes, std::byte{value}); });
  return absl::OkStatus();
}

absl::Status LazyGpu::Admit(const StepCall& call) const {
  for (const PagedSequence& sequence : call.sequences) {
    if (sequence.length > longest_)
      return absl::ResourceExhaustedError("Too long for the scratch.");
  }
  return cpu_->Admit(call);
}

absl::Status LazyGpu::Admit(const ScanCall& call) const {
  for (const ScanSequence& sequence : call.sequences) {
    if (sequence.tokens > longest_)
      return absl::ResourceExhaustedError("Too long for the scratch.");
  }
  return cpu_->Admit(call);
}

absl::StatusOr<int64_t> LazyGpu::WorkspaceBytes(const BackwardCall& call) const {
  ATTND_ASSIGN_OR_RETURN(const int64_t bytes, cpu_->WorkspaceBytes(call));
  return bytes + more_workspace_;
}

absl::StatusOr<int64_t> LazyGpu::WorkspaceBytes(const ScanBackwardCall& call) const {
  ATTND_ASSIGN_OR_RETURN(const int64_t bytes, cpu_->WorkspaceBytes(call));
  return bytes + more_workspace_;
}

absl::Status LazyGpu::Forward(const ForwardCall& call) {
  return Launch(std::ssize(call.sequences), [this, call] { return cpu_->Forward(call); });
}

absl::Status LazyGpu::Step(const StepCall& call) {
  // The caller's page tables last only until this returns.
  std::vector<std::vector<int64_t>> tables;
  for (const PagedSequence& sequence : call.sequences) {
    tables.emplace_back(sequence.pages.begin(), sequence.pages.end());
  }
  return Launch(std::ssize(call.sequences), [this, later = call, tables]() mutable {
    for (size_t i = 0; i < tables.size(); ++i) later.sequences[i].pages = tables[i];
    return cpu_->Step(later);
  });
}

absl::Status LazyGpu::Scan(const ScanCall& call) {
  return Launch(std::ssize(call.sequences), [this, call] { return cpu_->Scan(call); });
}

template <typename Call>
absl::Status LazyGpu::LaunchBackward(const Call& call) {
  ATTND_ASSIGN_OR_RETURN(const int64_t bytes, WorkspaceBytes(call));
  return Launch(std::ssize(call.forward.sequences), [this, call, bytes] {
    std::fill_n(call.workspace, bytes, std::byte{0xFF});
    return cpu_->Backward(call);
  });
}

absl::Status LazyGpu::Backward(const BackwardCall& call) { return LaunchBackward(call); }

absl::Status LazyGpu::Backward(const ScanBackwardCall& call) { return LaunchBackward(call); }

absl::Status LazyGpu::Launch(int64_t sequences, std::function<absl::Status()> kernel) {
  const absl::MutexLock lock(&mutex_);
  ATTND_RETURN_IF_ERROR(launch_status_);
  counts_.launches.push_back(sequences);
  queue(Lane::kCompute).seconds += kKernelSeconds;
  queue(Lane::kCompute).work.emplace_back([this, kernel = std::move(kernel)] {
    wait_status_.Update(kernel());
  });
  return absl::OkStatus();
}

absl::Status LazyGpu::WaitFor(Lane lane, int64_t point) {
  if (lane == Lane::kCompute) mutex_.Await(absl::Condition(&running_));
  if (wait_status_.ok()) RunTo(lane, point);
  return wait_status_;
}

void LazyGpu::RunTo(Lane lane, int64_t point) {
  for (Queue& lane_queue = queue(lane); lane_queue.done < point; ++lane_queue.done) {
    lane_queue.work.front()();
    lane_queue.work.pop_front();
  }
}

bool LazyGpu::IsAllocated(const std::byte* first, int64_t bytes) const {
  const auto after = allocations_.upper_bound(first);
  if (after == allocations_.begin()) return false;
  const auto [start, size] = *std::prev(after);
  return reinterpret_cast<uintptr_t>(first) + bytes <= reinterpret_cast<uintptr_t>(start) + size;
}

}  // namespace attnd::test
