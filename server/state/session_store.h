// All of a server's sessions, and the pool that their pages come from.
//
// The store keeps books and never touches the device. A page that it frees may still be read by a
// launch that is under way. That is safe because only Place takes pages, and its caller runs the
// batches in the order in which they were placed, on one lane.
//
// Expiry needs no thread: every method first deletes the sessions whose time is up, so none can be
// seen, or hold pages that are wanted, after that time.
//
// Thread safety: any method may be called from any thread.

#ifndef ATTND_SERVER_STATE_SESSION_STORE_H_
#define ATTND_SERVER_STATE_SESSION_STORE_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "absl/types/span.h"
#include "server/state/clock.h"
#include "server/state/layer.h"
#include "server/state/page_pool.h"
#include "server/state/session.h"
#include "server/state/step.h"

namespace attnd {

inline constexpr int32_t kMaxLayers = 1024;

struct SessionOptions {
  std::string replica = "local";  // Passes CheckReplicaName.
  absl::Duration default_ttl = absl::Minutes(10);
  int64_t max_sessions = 10'000;
};

struct StoreUsage {
  int64_t pool_bytes = 0;
  int64_t pool_free_bytes = 0;
  int64_t sessions = 0;
  int64_t expired_sessions = 0;  // Since the start.
};

class SessionStore {
 public:
  SessionStore(int64_t pool_bytes, SessionOptions options, Clock clock);

  const SessionOptions& options() const { return options_; }

  absl::StatusOr<SessionInfo> Create(absl::Span<const LayerSpec> layers,
                                     std::optional<absl::Duration> ttl = std::nullopt);
  absl::StatusOr<SessionInfo> Get(const std::string& id);
  // The first `limit` sessions whose ids come after `after`.
  std::vector<SessionInfo> List(const std::string& after, int64_t limit);
  // All or none. Their pages are free at once, and their waiting steps will be NotFound.
  absl::Status Delete(absl::Span<const std::string> ids);
  StoreUsage Usage();

  // Finds one layer of each of these sessions, of which there must be at least one.
  absl::StatusOr<LeasedLayers> Lease(absl::Span<const std::string> ids, int32_t layer);

  // Places each step of a batch, or refuses that step alone. No two may share a session's layer.
  // It is all one transaction, or a delete could pass one step's pages to another of the batch.
  std::vector<absl::StatusOr<PlacedStep>> Place(absl::Span<const CheckedStep* const> batch,
                                                AdmitStep admit);

 private:
  using SessionPtr = std::shared_ptr<SessionState>;

  // Deletes the sessions whose time is up, and returns the time.
  absl::Time Expire() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void ReleasePages(SessionState& session) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const SessionOptions options_;
  const Clock clock_;

  absl::Mutex mutex_;
  PagePool pool_ ABSL_GUARDED_BY(mutex_);
  ExpiringTable<SessionState> sessions_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace attnd

#endif  // ATTND_SERVER_STATE_SESSION_STORE_H_
