// Stands in for Abseil's header under ThreadSanitizer, as mutex.h does.

#ifndef ATTND_TESTS_SUPPORT_TSAN_ABSL_SYNCHRONIZATION_NOTIFICATION_H_
#define ATTND_TESTS_SUPPORT_TSAN_ABSL_SYNCHRONIZATION_NOTIFICATION_H_

#include "absl/synchronization/mutex.h"

namespace absl {
inline namespace tsan {

class Notification {
 public:
  void Notify() {
    const MutexLock lock(&mutex_);
    notified_ = true;
  }

  bool HasBeenNotified() const { return WaitForNotificationWithTimeout(ZeroDuration()); }
  bool WaitForNotificationWithTimeout(Duration timeout) const {
    const MutexLock lock(&mutex_);
    return mutex_.AwaitWithTimeout(Condition(&notified_), timeout);
  }

 private:
  mutable Mutex mutex_;
  bool notified_ = false;
};

}  // namespace tsan
}  // namespace absl

#endif  // ATTND_TESTS_SUPPORT_TSAN_ABSL_SYNCHRONIZATION_NOTIFICATION_H_
