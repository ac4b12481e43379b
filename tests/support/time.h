// Time, for tests that neither sleep nor depend on the machine's speed.

#ifndef ATTND_TESTS_SUPPORT_TIME_H_
#define ATTND_TESTS_SUPPORT_TIME_H_

#include <atomic>
#include <cstdint>
#include <thread>

#include "absl/functional/function_ref.h"
#include "absl/time/time.h"
#include "server/state/clock.h"

namespace attnd::test {

// Stands still until it is advanced. Thread-safe.
class FakeClock {
 public:
  void Advance(absl::Duration by) { nanos_ += absl::ToInt64Nanoseconds(by); }
  Clock AsClock() {
    return [this] { return absl::FromUnixNanos(nanos_); };
  }

 private:
  std::atomic<int64_t> nanos_ = 0;
};

// Returns once another thread has made the condition true. The test's timeout catches a hang.
inline void WaitUntil(absl::FunctionRef<bool()> condition) {
  while (!condition()) std::this_thread::yield();
}

}  // namespace attnd::test

#endif  // ATTND_TESTS_SUPPORT_TIME_H_
