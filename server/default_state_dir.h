// Where a server that was given no --state-dir keeps its sessions.

#ifndef ATTND_SERVER_DEFAULT_STATE_DIR_H_
#define ATTND_SERVER_DEFAULT_STATE_DIR_H_

#include <string>

#include "absl/status/statusor.h"
#include "server/address.h"

namespace attnd {

// A folder under $XDG_STATE_HOME/attnd, named for this host, the replica and the address, so that
// the next server that the same clients reach finds it. Empty for port 0, which none would.
absl::StatusOr<std::string> DefaultStateDir(const std::string& replica, Address first_listen);

}  // namespace attnd

#endif  // ATTND_SERVER_DEFAULT_STATE_DIR_H_
