// Bounds the memory that calls hold while they wait and run. A call that doesn't fit is refused at
// once, since to let it wait would hold the very memory that is short.
//
// Thread safety: any method may be called from any thread.

#ifndef ATTND_SERVER_ENGINE_ADMISSION_H_
#define ATTND_SERVER_ENGINE_ADMISSION_H_

#include <cstdint>

#include "absl/base/thread_annotations.h"
#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"

namespace attnd {

class Admission {
 public:
  explicit Admission(int64_t max_bytes) : max_bytes_(max_bytes) {}

  // ResourceExhausted, or else the caller must Leave with the same bytes. A long call must leave an
  // eighth of the room for short ones, unless it is alone.
  absl::Status Enter(int64_t bytes, bool is_long);
  void Leave(int64_t bytes);

  int64_t bytes_in_flight() const;

 private:
  const int64_t max_bytes_;
  mutable absl::Mutex mutex_;
  int64_t bytes_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace attnd

#endif  // ATTND_SERVER_ENGINE_ADMISSION_H_
