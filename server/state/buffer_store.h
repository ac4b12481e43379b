// All of a server's buffers, and the limits on their memory.
//
// Each buffer is an allocation of its own, since a client that maps one must see no other. Its
// memory is freed when it has been deleted, or has expired, and its last lease has ended.
//
// Thread safety: any method may be called from any thread. Leases must end before the store does.

#ifndef ATTND_SERVER_STATE_BUFFER_STORE_H_
#define ATTND_SERVER_STATE_BUFFER_STORE_H_

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/container/flat_hash_map.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "absl/types/span.h"
#include "kernels/backend.h"
#include "server/state/clock.h"
#include "server/state/expiring.h"

namespace attnd {

struct BufferState : Expiring {
  int64_t size = 0;
  int64_t reserved_bytes = 0;
  MemoryKind kind = MemoryKind::kDevice;  // Without a GPU, always kPinnedHost.
  SharedMemory shared;
  std::deque<uint64_t> withdrawn_calls;  // The latest. Guarded by the store's mutex.

  // The start of these bytes, or InvalidArgument if they aren't all there. `name` is what they are.
  absl::StatusOr<std::byte*> At(std::string_view name, int64_t offset, int64_t bytes) const;
};

using BufferLease = LeaseOf<BufferState>;

struct BufferLimits {
  std::string replica;
  absl::Duration default_ttl;
  int64_t max_buffers = 0;
  int64_t max_device_bytes = 0;
  int64_t max_host_bytes = 0;
};

struct BufferUsage {
  int64_t buffers = 0;
  int64_t device_bytes = 0;
  int64_t host_bytes = 0;
  int64_t expired_buffers = 0;  // Since the start.
};

class BufferStore {
 public:
  BufferStore(Backend& backend, BufferLimits options, Clock clock);

  const BufferLimits& options() const { return options_; }

  absl::StatusOr<BufferLease> Create(int64_t size, MemoryKind kind,
                                     std::optional<absl::Duration> ttl = std::nullopt,
                                     const std::string& owner = "");
  absl::StatusOr<BufferLease> Lease(const std::string& id);
  // All or none.
  absl::Status Delete(absl::Span<const std::string> ids);
  BufferUsage Usage();
  // Frees the buffers whose time is up. The other methods do this first.
  void Expire();
  std::vector<Expiry> TakeExpiries();
  void Renew(absl::Span<const std::string> ids);

  // These bracket a call that writes to these buffers. BeginCall refuses one that was withdrawn,
  // and EndCall must follow unless it does. A `call_id` of zero can't be withdrawn.
  absl::Status BeginCall(uint64_t call_id, absl::Span<const absl::string_view> buffer_ids);
  void EndCall(uint64_t call_id);
  // Keeps the call from beginning, and says whether it has ended, after waiting up to `patience`.
  bool WithdrawCall(uint64_t call_id, const std::string& buffer_id, absl::Duration patience);

 private:
  // Counts a buffer that is yet to be allocated, or refuses it.
  absl::Status Charge(MemoryKind kind, int64_t bytes);
  void Refund(MemoryKind kind, int64_t bytes);
  std::atomic<int64_t>& used(MemoryKind kind) { return used_[static_cast<size_t>(kind)]; }

  Backend& backend_;
  const BufferLimits options_;
  const Clock clock_;

  // These rise under the mutex, and fall wherever a buffer is freed.
  std::array<std::atomic<int64_t>, 2> used_{};  // By kind.
  std::atomic<int64_t> count_ = 0;

  // Freeing is slow, and is never done under it.
  absl::Mutex mutex_;
  ExpiringTable<BufferState> table_ ABSL_GUARDED_BY(mutex_);
  // By id, how many have begun and not ended.
  absl::flat_hash_map<uint64_t, int> running_calls_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace attnd

#endif  // ATTND_SERVER_STATE_BUFFER_STORE_H_
