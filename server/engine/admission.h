// Bounds the host memory that calls hold: while they wait and run, and while their messages are on
// the wire. A call that doesn't fit is refused, since to let it wait would hold the very memory
// that is short.
//
// Thread safety: any method may be called from any thread.

#ifndef ATTND_SERVER_ENGINE_ADMISSION_H_
#define ATTND_SERVER_ENGINE_ADMISSION_H_

#include <cstdint>
#include <memory>

#include "absl/base/thread_annotations.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "common/text.h"
#include "server/engine/requests.h"

namespace attnd {

class Admission {
 public:
  // What transfers may take beyond the limit, so that they never wait for calls that compute.
  static constexpr int64_t kTransferHeadroomBytes = 64 * kMiB;
  // Smaller messages don't count as in flight while they travel. --max-calls bounds them.
  static constexpr int64_t kLeastCountedBytes = 32 * kKiB;

  struct EndTransfer {
    void operator()(Admission* admission) const;
    int64_t bytes;
  };
  // The bytes of a message on its way in or out, which count until this is destroyed.
  using Transfer = std::unique_ptr<Admission, EndTransfer>;

  explicit Admission(int64_t max_bytes) : max_bytes_(max_bytes) {}

  // ResourceExhausted, or else the caller must Leave with the same bytes. A long call must leave an
  // eighth of the room for short ones, unless it is alone. A call that is too small to leave a
  // reply that counts is never kept out by transfers.
  absl::Status Enter(int64_t bytes, bool is_long);
  void Leave(int64_t bytes);

  // For a message that exists already, and so can't be refused.
  Transfer CountTransfer(int64_t bytes);
  // For a message of a few MiB that takes no memory yet, and so can wait for room. Cancelled if its
  // call is abandoned first. A long transfer leaves the same eighth as a long call.
  absl::StatusOr<Transfer> AwaitTransfer(int64_t bytes, bool is_long,
                                         const IsAbandoned& is_abandoned);

  int64_t bytes_in_flight() const;

 private:
  int64_t Limit(bool is_long) const;
  bool CallFits(int64_t bytes, bool is_long, int64_t transfer_bytes) const
      ABSL_SHARED_LOCKS_REQUIRED(mutex_);

  const int64_t max_bytes_;
  mutable absl::Mutex mutex_;
  int64_t call_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  int64_t transfer_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace attnd

#endif  // ATTND_SERVER_ENGINE_ADMISSION_H_
