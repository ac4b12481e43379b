// Lets one thread end the calls that others are making.
//
// Thread safety: any method may be called from any thread.

#ifndef ATTND_CLIENT_CPP_CANCELLATION_H_
#define ATTND_CLIENT_CPP_CANCELLATION_H_

#include <functional>
#include <list>
#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"

namespace attnd {

class Cancellation {
 public:
  // Interrupts every Interruptibly, and waits for every Uninterruptibly. Later ones don't run.
  void Cancel() {
    const absl::MutexLock lock(&mutex_);
    is_cancelled_ = true;
    for (const auto& interrupt : interrupts_) interrupt();
    mutex_.Await(absl::Condition(
        +[](int* running) { return *running == 0; }, &uninterruptible_));
  }

  // Runs `work`, which Cancel cuts short by calling `interrupt`.
  absl::Status Interruptibly(absl::FunctionRef<absl::Status()> work,
                             std::function<void()> interrupt) {
    std::list<std::function<void()>>::iterator entry;
    return Run(
        work, [&] { entry = interrupts_.insert(interrupts_.end(), std::move(interrupt)); },
        [&] { interrupts_.erase(entry); });
  }

  // Runs `work`, which must be brief: a write to the memory of a caller who may give up, say.
  absl::Status Uninterruptibly(absl::FunctionRef<absl::Status()> work) {
    return Run(
        work, [this] { ++uninterruptible_; }, [this] { --uninterruptible_; });
  }

 private:
  // Calls `enter` and `leave` with the mutex held.
  absl::Status Run(absl::FunctionRef<absl::Status()> work, absl::FunctionRef<void()> enter,
                   absl::FunctionRef<void()> leave) {
    {
      const absl::MutexLock lock(&mutex_);
      if (is_cancelled_) return absl::CancelledError("The call was cancelled.");
      enter();
    }
    absl::Status status = work();
    const absl::MutexLock lock(&mutex_);
    leave();
    return status;
  }

  absl::Mutex mutex_;
  bool is_cancelled_ = false;
  std::list<std::function<void()>> interrupts_;
  int uninterruptible_ = 0;
};

}  // namespace attnd

#endif  // ATTND_CLIENT_CPP_CANCELLATION_H_
