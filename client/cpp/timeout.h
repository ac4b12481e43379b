// A time limit for the calls that a thread makes.
//
//   const attnd::ScopedTimeout timeout(absl::Seconds(2));
//   ATTND_ASSIGN_OR_RETURN(AttentionResult result, session.Append(0, inputs));
//
// A call that runs out of time is DEADLINE_EXCEEDED, and like any with no answer may have run.

#ifndef ATTND_CLIENT_CPP_TIMEOUT_H_
#define ATTND_CLIENT_CPP_TIMEOUT_H_

#include <algorithm>
#include <utility>

#include "absl/time/clock.h"
#include "absl/time/time.h"

namespace attnd {

// Limits all of its thread's calls together, with their retries, for as long as it lives. Of two
// that are nested, the one that ends first counts.
class ScopedTimeout {
 public:
  explicit ScopedTimeout(absl::Duration timeout) : outer_(Deadline()) {
    if (timeout != absl::InfiniteDuration()) Deadline() = std::min(outer_, absl::Now() + timeout);
  }
  ScopedTimeout(const ScopedTimeout&) = delete;
  ScopedTimeout& operator=(const ScopedTimeout&) = delete;
  ~ScopedTimeout() { Deadline() = outer_; }

  // For the clean-up after a call, which gets this long even if the call's time is up.
  static ScopedTimeout Afresh(absl::Duration timeout) {
    return ScopedTimeout(absl::Now() + timeout);
  }

  // Infinite if there is no limit.
  static absl::Duration TimeLeft() {
    if (Deadline() == absl::InfiniteFuture()) return absl::InfiniteDuration();
    return std::max(Deadline() - absl::Now(), absl::ZeroDuration());
  }

 private:
  explicit ScopedTimeout(absl::Time deadline) : outer_(std::exchange(Deadline(), deadline)) {}

  static absl::Time& Deadline() {
    thread_local absl::Time deadline = absl::InfiniteFuture();
    return deadline;
  }

  const absl::Time outer_;
};

}  // namespace attnd

#endif  // ATTND_CLIENT_CPP_TIMEOUT_H_
