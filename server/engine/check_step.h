// The checks of a step that don't depend on how far its sessions have come.

#ifndef ATTND_SERVER_ENGINE_CHECK_STEP_H_
#define ATTND_SERVER_ENGINE_CHECK_STEP_H_

#include "absl/status/statusor.h"
#include "kernels/check.h"
#include "server/engine/requests.h"
#include "server/state/session_store.h"
#include "server/state/step.h"

namespace attnd {

// Leases the step's sessions, and checks its tensors, entries and override against their layer.
absl::StatusOr<CheckedStep> CheckStep(const StepRequest& request, SessionStore& store);

// The outputs that the step has, if it has queries and asks for them all.
OutputTypes OutputsOf(const CheckedStep& step);

}  // namespace attnd

#endif  // ATTND_SERVER_ENGINE_CHECK_STEP_H_
