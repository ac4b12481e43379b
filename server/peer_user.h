// Which user is at the other end of a TCP connection within this host, by Linux's sock_diag.

#ifndef ATTND_SERVER_PEER_USER_H_
#define ATTND_SERVER_PEER_USER_H_

#include <sys/types.h>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

namespace attnd {

// The owner of the other end's socket, which must be open and established. ResourceExhausted if the
// process has no file or memory with which to ask.
absl::StatusOr<uid_t> PeerUserOf(int connection);

// Tries that on a connection of its own. Some kernels and sandboxes, such as gVisor, can't tell.
absl::Status CheckKernelNamesPeers();

}  // namespace attnd

#endif  // ATTND_SERVER_PEER_USER_H_
