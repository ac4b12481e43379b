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
#include "server/state/expiring.h"
#include "server/state/layer.h"

namespace attnd {

struct SessionState : Expiring {
  // Guarded by the store's mutex.
  std::vector<Layer> layers;
  absl::Cord client_state;
  int64_t counted_bytes = 0;
  bool deleted = false;

  // The dispatcher's number for the last launch that may write to its pages. A fork inherits it.
  std::atomic<int64_t> last_launch = -1;
};

using SessionLease = LeaseOf<SessionState>;

// One that holds pages but is in no store, so that nothing else can change it. It gives them back
// at its end, which must come before the store's.
using DetachedSession = std::shared_ptr<SessionState>;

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
};

}  // namespace attnd

#endif  // ATTND_SERVER_STATE_SESSION_H_
