// From a request to a job: its checks, the backend's consent, and what it moves and computes.

#ifndef ATTND_SERVER_ENGINE_PREPARE_H_
#define ATTND_SERVER_ENGINE_PREPARE_H_

#include "absl/status/statusor.h"
#include "server/engine/job_builder.h"
#include "server/engine/requests.h"

namespace attnd {

// The indices of the first two must be in host memory.
absl::StatusOr<PreparedJob> Prepare(const ForwardRequest& request, const JobContext& context);
absl::StatusOr<PreparedJob> Prepare(const BackwardRequest& request, const JobContext& context);
absl::StatusOr<PreparedJob> Prepare(const StepRequest& request, const JobContext& context);

}  // namespace attnd

#endif  // ATTND_SERVER_ENGINE_PREPARE_H_
