// The staging memory and the events that carry one launch through the device.
//
// Thread safety: a slot's methods are called in the order in which they are declared, each after
// the last has returned. Only Launch needs the right to queue work on the compute lane.

#ifndef ATTND_SERVER_ENGINE_SLOT_H_
#define ATTND_SERVER_ENGINE_SLOT_H_

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "common/host_tensor.h"
#include "kernels/backend.h"
#include "server/engine/job.h"
#include "server/engine/layout.h"
#include "server/engine/mover.h"

namespace attnd {

using QueueKernels = absl::FunctionRef<absl::Status(const StagedTensors&)>;

class Slot {
 public:
  virtual ~Slot() = default;

  // Queues the jobs' work on the compute lane. They must last until Finish has returned.
  virtual absl::Status Launch(absl::Span<Job* const> jobs, QueueKernels kernels) = 0;
  // Blocks until that is done, and gives the times of its stages.
  virtual absl::StatusOr<StageTimes> Finish() = 0;
};

// For a batch of short jobs, which has too little copying to hide and stays on the compute lane.
// Its layout is kept in pinned memory too, so that it takes one copy in and one copy out. Finish
// delivers the results.
class BatchSlot final : public Slot {
 public:
  static absl::StatusOr<std::unique_ptr<BatchSlot>> Create(Backend& backend, int64_t bytes);

  absl::Status Launch(absl::Span<Job* const> jobs, QueueKernels kernels) override;
  absl::StatusOr<StageTimes> Finish() override;

 private:
  enum Mark : uint8_t { kBegun, kCopiedIn, kComputed, kCopiedOut, kMarks };

  explicit BatchSlot(Backend& backend) : backend_(backend) {}

  absl::Status Record(Mark mark) { return backend_.Record(Lane::kCompute, *events_[mark]); }
  absl::Status CopyIn();
  absl::Status CopyOut();
  std::byte* host() const { return pinned_ != nullptr ? pinned_.get() : device_.get(); }

  Backend& backend_;
  Memory device_;
  Memory pinned_;  // Null without a GPU.
  std::array<std::unique_ptr<Event>, kMarks> events_;
  std::optional<Layout> layout_;
};

// For one long job, whose caller copies its tensors in and out while other jobs compute.
class SoloSlot final : public Slot {
 public:
  static absl::StatusOr<std::unique_ptr<SoloSlot>> Create(Backend& backend, int64_t bytes);

  absl::Status Load(Job& job, Mover& mover);
  absl::Status Launch(absl::Span<Job* const> jobs, QueueKernels kernels) override;
  absl::StatusOr<StageTimes> Finish() override;
  absl::Status Unload(Mover& mover);

 private:
  explicit SoloSlot(Backend& backend) : backend_(backend) {}

  Backend& backend_;
  Memory device_;
  std::unique_ptr<Event> begun_;
  std::unique_ptr<Event> computed_;
  std::optional<Layout> layout_;
};

}  // namespace attnd

#endif  // ATTND_SERVER_ENGINE_SLOT_H_
