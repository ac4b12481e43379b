// The staging memory and the events that carry one batch through the device.
//
// The jobs' tensors are packed part by part, [all q | all k | ... | all out | ...], which is how a
// launch wants them: first the parts that come in, then those that go out, then those that stay on
// the device. On a GPU the same layout is kept in pinned memory, so that a batch takes one copy in
// and one copy out. Without a GPU, or for a job that is too big for the slot, each tensor is copied
// straight from and to its owner's memory.
//
// Thread safety: Launch, then Wait, then any number of concurrent calls of Deliver, each ordered
// after the last by the caller. Only Launch needs to be on the thread that drives the backend.

#ifndef ATTND_SERVER_ENGINE_SLOT_H_
#define ATTND_SERVER_ENGINE_SLOT_H_

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "common/host_tensor.h"
#include "kernels/backend.h"
#include "server/engine/job.h"

namespace attnd {

// Staging for tensors of `n` bytes in all takes `n + kStagingPadding`.
inline constexpr int64_t kStagingPadding = kParts * kPageAlignment;

// Where a batch's parts lie on the device. Each is aligned to kPageAlignment.
class StagedParts {
 public:
  // Never null, even for a part that is empty.
  template <typename T = std::byte>
  T* At(Part part) const {
    return reinterpret_cast<T*>(device_ + starts_[static_cast<size_t>(part)]);
  }
  // Null for a part that is empty.
  template <typename T = std::byte>
  T* IfAny(Part part) const {
    return present_[static_cast<size_t>(part)] ? At<T>(part) : nullptr;
  }

 private:
  friend class Slot;

  std::byte* device_ = nullptr;
  std::array<int64_t, kParts> starts_{};
  std::array<bool, kParts> present_{};
};

using QueueKernels = absl::FunctionRef<absl::Status(const StagedParts&)>;

class Slot {
 public:
  static absl::StatusOr<std::unique_ptr<Slot>> Create(Backend& backend, int64_t bytes);

  // Queues the copies in, the kernels and the copies out. `oversize_area` is device memory to use
  // in place of the slot's own, or null.
  absl::Status Launch(absl::Span<Job* const> jobs, std::byte* oversize_area, QueueKernels kernels);
  // Blocks until the device is done with the batch, and gives the times of its three stages.
  absl::StatusOr<StageTimes> Wait() const;
  // Completes the outputs of the batch's job at this index.
  void Deliver(size_t job) const;

 private:
  // A tensor that is not empty, and where it lies in the staging memory.
  struct Staged {
    Cargo cargo;
    int64_t offset = 0;
  };

  enum Mark : uint8_t { kInBegun, kInDone, kRunBegun, kRunDone, kOutBegun, kOutDone, kMarks };

  explicit Slot(Backend& backend) : backend_(backend) {}

  StagedParts LayOut(absl::Span<Job* const> jobs, std::byte* device);
  absl::Status CopyIn(Lane lane, std::byte* device);
  absl::Status CopyOut(Lane lane, const std::byte* device);
  // Makes a lane take over from the one that has reached `done`.
  absl::Status HandOver(Mark done, Lane to, Mark begun);

  Backend& backend_;
  Memory device_;
  Memory pinned_;  // Null without a GPU.
  std::array<std::unique_ptr<Event>, kMarks> events_;

  // The batch in hand.
  std::vector<Staged> inputs_;
  std::vector<std::vector<Staged>> outputs_;  // By job.
  int64_t inputs_end_ = 0;
  int64_t outputs_end_ = 0;
  bool through_pinned_ = false;
  bool one_lane_ = false;
};

}  // namespace attnd

#endif  // ATTND_SERVER_ENGINE_SLOT_H_
