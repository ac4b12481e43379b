// A session, and the lease that a step holds on it.

#ifndef ATTND_SERVER_STATE_SESSION_H_
#define ATTND_SERVER_STATE_SESSION_H_

#include <cstdint>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "server/state/expiring.h"
#include "server/state/layer.h"

namespace attnd {

struct SessionState : Expiring {
  // Guarded by the store's mutex.
  std::vector<Layer> layers;
  bool deleted = false;
};

using SessionLease = LeaseOf<SessionState>;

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
