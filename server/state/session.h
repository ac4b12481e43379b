// A session, and the lease that a step holds on it.

#ifndef ATTND_SERVER_STATE_SESSION_H_
#define ATTND_SERVER_STATE_SESSION_H_

#include <atomic>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/strings/cord.h"
#include "absl/time/time.h"
#include "server/state/account.h"
#include "server/state/expiring.h"
#include "server/state/labels.h"
#include "server/state/layer.h"

namespace attnd {

struct SessionState : Expiring {
  // How it has been stepped, in Residency's time.
  struct Pace {
    int64_t last_step = 0;
    int32_t layer = 0;  // Of that step.
    double pause = 1;   // The longest recent time between two of its steps.
  };

  // Fixed before any call can find the session.
  Labels labels;
  Account* account = nullptr;  // Null unless one of the server's tokens made it.

  // Guarded by the store's mutex.
  std::vector<Layer> layers;
  absl::Cord client_state;
  uint64_t client_state_serial = 0;
  int64_t hash_bytes = 0;  // Those that a kept prefix has beside its session.
  int64_t counted_bytes = 0;
  bool is_in_quota = false;  // Among its account's `sessions`.
  bool deleted = false;
  Pace pace;
  bool may_be_resident = false;
  int64_t changes = 0;         // It rises with each change that a checkpoint would hold.
  int64_t saved_changes = -1;  // What `changes` was in its checkpoint.
  bool is_noted_as_changed = false;
  bool may_be_catalogued = false;

  // The dispatcher's number for the last launch that may write to its pages. A fork inherits it.
  std::atomic<int64_t> last_launch = -1;
};

using SessionPtr = std::shared_ptr<SessionState>;
using SessionLease = LeaseOf<SessionState>;

// One that holds pages but is in no store, so that nothing else can change it. It gives them back
// at its end, which must come before the store's.
using DetachedSession = std::shared_ptr<SessionState>;

// The same layer of several sessions, each named once.
struct LeasedLayers {
  Account* account() const { return leases.front().get().account; }
  Layer& of(const SessionLease& lease) const { return lease.get().layers[index]; }

  int32_t index = 0;
  LayerSpec spec;
  std::vector<SessionLease> leases;
  int32_t longest = 0;  // Of the layers' lengths when they were leased.
  // Whether any of these layers, or of those that follow them, was parked then.
  bool has_parked = false;
  bool precedes_parked = false;
};

struct LayerInfo {
  LayerSpec spec;
  LayerProgress progress;
  LastChange last_change;
};

inline std::vector<LayerInfo> LayersOf(const SessionState& session) {
  std::vector<LayerInfo> layers;
  layers.reserve(session.layers.size());
  for (const Layer& layer : session.layers) {
    layers.push_back({layer.spec(), layer.progress(), layer.last_change()});
  }
  return layers;
}

// A session at one moment, as `Session` in session.proto describes it.
struct SessionInfo {
  std::string id;
  std::vector<LayerInfo> layers;  // Left out of lists.
  absl::Cord client_state;        // This too.
  int32_t layer_count = 0;
  int64_t tokens = 0;
  int64_t pool_bytes = 0;
  absl::Duration ttl;
  absl::Duration idle;
  bool renewable = false;
  bool is_unclaimed = false;
  // Only from Get and List.
  int64_t host_bytes = 0;
  int64_t disk_bytes = 0;
  int64_t unshared_bytes = 0;

  Labels labels;
  std::string owner;
  bool is_revoked = false;
  uint64_t client_state_serial = 0;
};

// Refuses a call whose caller has seen this serial, if a crash has lost the update that gave it.
absl::Status CheckClientStateKept(const SessionState& session, uint64_t seen_serial);

// A layer's reference to a page, and its checkpoint's.
inline constexpr int64_t kReferenceBytes = 2 * sizeof(PageId);

// What a session keeps outside its pages, and that with the lists of its pages.
int64_t OwnBytes(const SessionState& session);
int64_t BytesOfCopy(const SessionState& session);
int64_t PagesOf(const SessionState& session);
int64_t PageBytesOf(const SessionState& session);

// For a list, and that with its layers.
SessionInfo Summarize(const SessionState& session, absl::Time now);
SessionInfo Describe(const SessionState& session, absl::Time now);
// Fills in where its pages are, and how many are its own.
void AddTiers(const SessionState& session, const PageTable& table, SessionInfo& info);

}  // namespace attnd

#endif  // ATTND_SERVER_STATE_SESSION_H_
