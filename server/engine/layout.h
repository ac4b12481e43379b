// Where a batch's tensors lie in staging memory.
//
// They are packed name by name, [all q | all k | ... | all out | ...], which is how a launch wants
// them: first the tensors that come in, then those that go out, then those that stay on the device.

#ifndef ATTND_SERVER_ENGINE_LAYOUT_H_
#define ATTND_SERVER_ENGINE_LAYOUT_H_

#include <array>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "absl/types/span.h"
#include "kernels/types/geometry.h"
#include "server/engine/job.h"

namespace attnd {

// Staging for tensors of `n` bytes in all takes `n + kStagingPadding`.
inline constexpr int64_t kStagingPadding = kDeviceTensors * kPageAlignment;

// What a launch sees of a layout.
class StagedTensors {
 public:
  // Never null, even for a tensor that is empty.
  template <typename T = std::byte>
  T* At(TensorId id) const {
    T* start = IfAny<T>(id);
    return start != nullptr ? start : reinterpret_cast<T*>(staging_);
  }
  // Null for a tensor that is empty.
  template <typename T = std::byte>
  T* IfAny(TensorId id) const {
    return reinterpret_cast<T*>(starts_[IndexOf(id)]);
  }
  InputStrides strides() const { return strides_; }

 private:
  friend struct Layout;

  std::byte* staging_ = nullptr;
  std::array<std::byte*, kDeviceTensors> starts_{};
  InputStrides strides_;
};

struct Layout {
  // A tensor that is not empty, and its place in the staging memory. It points into its job.
  struct Staged {
    const Operand& operand;
    int64_t offset = 0;
  };

  // Only a job that is alone may have tensors in place. The others are aligned to kPageAlignment.
  Layout(absl::Span<Job* const> jobs, std::byte* staging);

  StagedTensors tensors;
  std::vector<Staged> inputs;
  std::vector<Staged> outputs;
  int64_t inputs_end = 0;
  int64_t outputs_end = 0;
};

}  // namespace attnd

#endif  // ATTND_SERVER_ENGINE_LAYOUT_H_
