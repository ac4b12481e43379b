// Stands in for Abseil's header under ThreadSanitizer. A packaged Abseil is not built for it, and
// so its locks would be invisible, and all that they guard would seem to race.

#ifndef ATTND_TESTS_SUPPORT_TSAN_ABSL_SYNCHRONIZATION_MUTEX_H_
#define ATTND_TESTS_SUPPORT_TSAN_ABSL_SYNCHRONIZATION_MUTEX_H_

#include <condition_variable>
#include <functional>
#include <mutex>

#include "absl/base/thread_annotations.h"
#include "absl/time/clock.h"

namespace absl {
inline namespace tsan {

class Condition : public std::function<bool()> {
 public:
  explicit Condition(const bool* flag) : function([flag] { return *flag; }) {}
  template <typename Predicate>
  explicit Condition(const Predicate* holds) : function(*holds) {}
};

class Mutex {
 public:
  void Lock() { mutex_.lock(); }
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

}  // namespace tsan
}  // namespace absl

#endif  // ATTND_TESTS_SUPPORT_TSAN_ABSL_SYNCHRONIZATION_MUTEX_H_
