// From a request to a job: its checks, the backend's consent, and what it moves and computes.

#ifndef ATTND_SERVER_ENGINE_PREPARE_H_
#define ATTND_SERVER_ENGINE_PREPARE_H_

#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "common/host_tensor.h"
#include "kernels/backend.h"
#include "kernels/check.h"
#include "server/engine/job.h"
#include "server/engine/requests.h"
#include "server/state/session_store.h"

namespace attnd {

// A tensor that goes back to the caller. It gets its memory once the job is admitted.
struct WantedResult {
  Part part;
  std::optional<HostTensor> AttentionResult::*member;
  TensorType type;
};

struct PreparedJob {
  Job job;
  std::vector<WantedResult> results;
  bool needs_device = true;  // If not, every result is empty or zeros.
};

absl::StatusOr<PreparedJob> Prepare(const ForwardRequest& request, const Backend& backend);
absl::StatusOr<PreparedJob> Prepare(const BackwardRequest& request, const Backend& backend);
absl::StatusOr<PreparedJob> Prepare(const StepRequest& request, const Backend& backend,
                                    SessionStore& store);

}  // namespace attnd

#endif  // ATTND_SERVER_ENGINE_PREPARE_H_
