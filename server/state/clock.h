// The time, as something that a test can replace.

#ifndef ATTND_SERVER_STATE_CLOCK_H_
#define ATTND_SERVER_STATE_CLOCK_H_

#include <chrono>
#include <functional>

#include "absl/time/time.h"

namespace attnd {

// Never goes back, and may be called from any thread. Only differences mean anything.
using Clock = std::function<absl::Time()>;

inline absl::Time SteadyNow() {
  return absl::UnixEpoch() + absl::FromChrono(std::chrono::steady_clock::now().time_since_epoch());
}

// A clock that stands still while the process is suspended: of the time between two readings of
// `clock`, it counts at most `longest_gap`. To keep time, it must be read more often than that.
Clock WithoutSuspensions(Clock clock, absl::Duration longest_gap);

}  // namespace attnd

#endif  // ATTND_SERVER_STATE_CLOCK_H_
