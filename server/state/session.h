// A session, and the lease that a step holds on it.

#ifndef ATTND_SERVER_STATE_SESSION_H_
#define ATTND_SERVER_STATE_SESSION_H_

#include <atomic>
#include <cstdint>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/time/time.h"
#include "server/state/clock.h"
#include "server/state/layer.h"

namespace attnd {

struct SessionState {
  // Fixed at creation.
  std::string id;
  absl::Duration ttl;

  // Guarded by the store's mutex.
  std::vector<Layer> layers;
  bool deleted = false;
  absl::Time next_expiry_check;

  // Leases change these with no lock.
  std::atomic<int> leases = 0;
  std::atomic<int64_t> last_used_nanos = 0;

  absl::Time last_used() const { return absl::FromUnixNanos(last_used_nanos); }
  void set_last_used(absl::Time time) { last_used_nanos = absl::ToUnixNanos(time); }
};

// Keeps a session from expiring while a step waits or runs, and restarts its idle time at the end.
// It doesn't stand in the way of a delete. The clock must outlive it.
class SessionLease {
 public:
  SessionLease(std::shared_ptr<SessionState> session, const Clock& clock)
      : session_(std::move(session)), clock_(&clock) {
    ++session_->leases;
  }
  SessionLease(SessionLease&&) = default;
  SessionLease& operator=(SessionLease&&) = delete;

  ~SessionLease() {
    if (session_ == nullptr) return;
    // In this order, so that whoever sees no lease also sees the new time.
    session_->set_last_used((*clock_)());
    --session_->leases;
  }

  SessionState& session() const { return *session_; }

 private:
  std::shared_ptr<SessionState> session_;
  const Clock* clock_;
};

// The same layer of several sessions, each named once.
struct LeasedLayers {
  int32_t index = 0;
  LayerSpec spec;
  std::vector<SessionLease> leases;
  int32_t longest = 0;  // Of the layers' lengths when they were leased.
};

struct LayerInfo {
  LayerSpec spec;
  LayerProgress progress;
};

// A session at one moment, as `Session` in session.proto describes it.
struct SessionInfo {
  std::string id;
  std::vector<LayerInfo> layers;  // Left out of lists.
  int32_t layer_count = 0;
  int64_t tokens = 0;
  int64_t pool_bytes = 0;
  absl::Duration ttl;
  absl::Duration idle;
};

}  // namespace attnd

#endif  // ATTND_SERVER_STATE_SESSION_H_
