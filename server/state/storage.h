// What a SessionStore needs of the folder that keeps its sessions.
//
// Thread safety: any method may be called from any thread.

#ifndef ATTND_SERVER_STATE_STORAGE_H_
#define ATTND_SERVER_STATE_STORAGE_H_

#include <cstdint>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "common/file.h"
#include "server/state/session.h"

namespace attnd {

struct StorageUsage {
  int64_t checkpoints = 0;  // These two count since the start.
  int64_t failed_checkpoints = 0;
  absl::Duration oldest_change;  // How long ago a change was made that no checkpoint has yet.
};

// Whether unclaimed sessions may expire early to make room for a call.
enum class Displacing : uint8_t { kNo, kYes };

class Storage {
 public:
  virtual ~Storage() = default;

  // Makes sure of this much room on the disk for the catalogue. It is the only one that may be
  // called with the store's lock held, and seldom has anything to do.
  virtual absl::Status ReserveCatalogue(int64_t bytes) = 0;
  // Returns once PageTable::CanAdd has held for these, or with the reason why it can't.
  virtual absl::Status ReservePages(int64_t page_bytes, int64_t pages, Displacing displacing) = 0;
  // Puts what `write` gives, which is about `bytes`, in a file with no name, and then lets `read`
  // have it. PoolFull if there is no room.
  virtual absl::Status Spool(int64_t bytes, absl::FunctionRef<absl::Status(ByteSink)> write,
                             absl::FunctionRef<absl::Status(ByteSource)> read) = 0;
  // Removes these sessions' checkpoints for good, and those of expired sessions. If that succeeds
  // it calls `then`, before any further checkpoint is committed.
  virtual absl::Status Forget(absl::Span<const std::string> ids,
                              absl::FunctionRef<void()> then) = 0;
  // Removes for good those of these sessions that the start left in the folder, and gives the rest.
  virtual absl::StatusOr<std::vector<std::string>> RemoveUnloaded(
      absl::Span<const std::string> ids) = 0;
  // Returns once the session, as it is now, would survive a crash.
  virtual absl::Status Sync(const SessionPtr& session) = 0;
  virtual StorageUsage Usage() const = 0;
};

}  // namespace attnd

#endif  // ATTND_SERVER_STATE_STORAGE_H_
