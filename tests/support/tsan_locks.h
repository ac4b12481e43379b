// Stands in for Abseil's locks under ThreadSanitizer, and comes before every source file. A
// packaged Abseil is not built for it, and so its locks would be invisible, and all that they guard
// would seem to race.

#ifndef ATTND_TESTS_SUPPORT_TSAN_LOCKS_H_
#define ATTND_TESTS_SUPPORT_TSAN_LOCKS_H_

#include <condition_variable>
#include <functional>
#include <mutex>

// Abseil's own types keep the real locks, and so their layouts, under other names.
#define CondVar PackagedCondVar
#define Condition PackagedCondition
#define Mutex PackagedMutex
#define MutexLock PackagedMutexLock
#define Notification PackagedNotification
#include "absl/container/flat_hash_set.h"
#include "absl/strings/cord.h"
#include "absl/synchronization/mutex.h"
#include "absl/synchronization/notification.h"
#include "absl/time/clock.h"
#undef CondVar
#undef Condition
#undef Mutex
#undef MutexLock
#undef Notification

namespace absl {

class Condition : public std::function<bool()> {
 public:
  explicit Condition(const bool* flag) : function([flag] { return *flag; }) {}
  template <typename Predicate>
  explicit Condition(const Predicate* holds) : function(*holds) {}
};

class Mutex {
 public:
  void Lock() { mutex_.lock(); }
  bool TryLock() { return mutex_.try_lock(); }
  void Unlock() {
    changed_.notify_all();
    mutex_.unlock();
  }

  void Await(const Condition& condition) { AwaitWithTimeout(condition, Hours(1)); }
  bool AwaitWithTimeout(const Condition& condition, Duration timeout) {
    return Wait([&](auto& lock) {
      return changed_.wait_until(lock, ToChronoTime(Now() + timeout), condition);
    });
  }

 private:
  friend class CondVar;

  template <typename OnLock>
  bool Wait(OnLock wait) {
    changed_.notify_all();
    std::unique_lock lock(mutex_, std::adopt_lock);
    const bool holds = wait(lock);
    lock.release();
    return holds;
  }

  std::mutex mutex_;
  std::condition_variable changed_;
};

class MutexLock {
 public:
  explicit MutexLock(Mutex* mutex) : mutex_(mutex) { mutex_->Lock(); }
  MutexLock(const MutexLock&) = delete;
  ~MutexLock() { mutex_->Unlock(); }

 private:
  Mutex* const mutex_;
};

class CondVar {
 public:
  void Signal() { signalled_.notify_one(); }
  void Wait(Mutex* mutex) {
    mutex->Wait([this](auto& lock) { return signalled_.wait(lock), true; });
  }

 private:
  std::condition_variable signalled_;
};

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

}  // namespace absl

#endif  // ATTND_TESTS_SUPPORT_TSAN_LOCKS_H_
