#include "server/state/clock.h"

#include <algorithm>
#include <memory>
#include <utility>

#include "absl/synchronization/mutex.h"

namespace attnd {

Clock WithoutSuspensions(Clock clock, absl::Duration longest_gap) {
  struct Readings {
    absl::Mutex mutex;
    absl::Time last;
    absl::Time counted;
  };
  const auto readings = std::make_shared<Readings>();
  readings->last = readings->counted = clock();
  return [readings, clock = std::move(clock), longest_gap] {
    const absl::MutexLock lock(&readings->mutex);
    const absl::Time now = clock();
    return readings->counted += std::min(now - std::exchange(readings->last, now), longest_gap);
  };
}

}  // namespace attnd
