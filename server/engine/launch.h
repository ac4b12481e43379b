// Points calls at their staged tensors and at the pool, and queues them on the compute lane.

#ifndef ATTND_SERVER_ENGINE_LAUNCH_H_
#define ATTND_SERVER_ENGINE_LAUNCH_H_

#include <cstddef>

#include "absl/status/status.h"
#include "absl/types/span.h"
#include "kernels/backend.h"
#include "server/engine/job.h"
#include "server/engine/layout.h"
#include "server/state/step.h"

namespace attnd {

absl::Status QueueStateless(Backend& backend, StatelessWork work, const StagedTensors& tensors);

// The steps of a batch, which are all like `first`, in the order of their tensors.
absl::Status QueueSteps(Backend& backend, const CheckedStep& first,
                        absl::Span<const PlacedStep* const> steps, absl::Span<std::byte> pool,
                        const StagedTensors& tensors);

}  // namespace attnd

#endif  // ATTND_SERVER_ENGINE_LAUNCH_H_
