// Lends a few things to many threads, first come, first served.
//
// Thread safety: any method may be called from any thread. Every loan must end before the lender.

#ifndef ATTND_SERVER_ENGINE_LENDER_H_
#define ATTND_SERVER_ENGINE_LENDER_H_

#include <cstdint>
#include <functional>
#include <memory>
#include <set>
#include <utility>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"

namespace attnd {

template <typename T>
class Lender {
 public:
  using Loan = std::unique_ptr<T, std::function<void(T*)>>;

  explicit Lender(std::vector<std::unique_ptr<T>> things) : free_(std::move(things)) {}

  // Takes a place in the line. The caller must then get a loan or Leave, or those behind would wait
  // for ever.
  int64_t LineUp() {
    const absl::MutexLock lock(&mutex_);
    return *line_.insert(next_place_++).first;
  }

  void Leave(int64_t place) {
    const absl::MutexLock lock(&mutex_);
    line_.erase(place);
  }

  // Null if the time runs out, and the place is then kept.
  Loan Await(int64_t place, absl::Duration timeout = absl::InfiniteDuration()) {
    const auto is_served = [&] { return place == *line_.begin() && !free_.empty(); };
    const absl::MutexLock lock(&mutex_);
    if (!mutex_.AwaitWithTimeout(absl::Condition(&is_served), timeout)) return nullptr;
    line_.erase(place);
    Loan loan(free_.back().release(), [this](T* thing) {
      const absl::MutexLock returning(&mutex_);
      free_.emplace_back(thing);
    });
    free_.pop_back();
    return loan;
  }

  Loan Borrow() { return Await(LineUp()); }

 private:
  absl::Mutex mutex_;
  std::vector<std::unique_ptr<T>> free_ ABSL_GUARDED_BY(mutex_);
  int64_t next_place_ ABSL_GUARDED_BY(mutex_) = 0;
  std::set<int64_t> line_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace attnd

#endif  // ATTND_SERVER_ENGINE_LENDER_H_
