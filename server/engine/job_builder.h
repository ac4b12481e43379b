// Lists a job's tensors, finds those that lie in buffers, and decides how each reaches the device.

#ifndef ATTND_SERVER_ENGINE_JOB_BUILDER_H_
#define ATTND_SERVER_ENGINE_JOB_BUILDER_H_

#include <array>
#include <cstdint>
#include <optional>
#include <variant>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "common/host_tensor.h"
#include "kernels/backend.h"
#include "kernels/check.h"
#include "server/engine/job.h"
#include "server/engine/requests.h"
#include "server/state/buffer_store.h"
#include "server/state/session_store.h"

namespace attnd {

// What a request is checked against.
struct JobContext {
  const Backend& backend;
  SessionStore& sessions;
  BufferStore& buffers;
  int64_t most_short_bytes = 0;  // A job that touches more is long.
  double most_multiply_adds = 0;
};

// A tensor that goes back to the caller. One that has no buffer gets memory once it is admitted.
struct WantedResult {
  TensorId id;
  HostTensor tensor;
};

struct PreparedJob {
  Job job;
  std::vector<WantedResult> results;
  bool needs_device = true;  // If not, every result is empty or zeros.
};

// The limits on a checked tensor's shape keep this far from overflow.
int64_t BytesOf(const TensorType& type);

// It keeps its first error for Finish. Its tensors must have been checked.
class JobBuilder {
 public:
  JobBuilder(const JobContext& context, const Destinations& into, const Loan* loan)
      : context_(context), into_(into), loan_(loan) {}

  void Bring(TensorId id, const std::optional<TensorView>& tensor);
  void Return(TensorId id, const TensorType& type);
  void KeepOnDevice(TensorId id, int64_t bytes);

  absl::StatusOr<PreparedJob> Finish(std::variant<StatelessWork, CheckedStep> work,
                                     double multiply_adds) &&;

 private:
  // Points an operand at its place in a buffer, or at the tensor that was lent for it.
  absl::Status Locate(TensorId id, const TensorType& type, const BufferRange& range);
  absl::Status LocateInLoan(TensorId id, const TensorType& type, int64_t index);
  absl::Status CheckDestinations() const;
  // The first other operand with this route that shares bytes of a buffer with this one.
  std::optional<TensorId> Overlap(TensorId id, Route route) const;
  void UseBuffersInPlace();

  const JobContext& context_;
  const Destinations& into_;
  const Loan* const loan_;
  PreparedJob prepared_;
  std::array<bool, kDeviceTensors>
      kernels_reach_{};                          // Whether each lies in the device's own memory.
  std::array<int64_t, kDeviceTensors> spans_{};  // Of those in a buffer or a loan.
  absl::Status status_;
};

}  // namespace attnd

#endif  // ATTND_SERVER_ENGINE_JOB_BUILDER_H_
