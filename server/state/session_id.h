// Session ids: the name of the replica that holds the session, a dot, and 128 random bits.

#ifndef ATTND_SERVER_STATE_SESSION_ID_H_
#define ATTND_SERVER_STATE_SESSION_ID_H_

#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace attnd {

// InvalidArgument unless the name can begin an id and travel as metadata.
absl::Status CheckReplicaName(absl::string_view replica);

absl::StatusOr<std::string> NewSessionId(absl::string_view replica);

// Unavailable if a call that was meant for the replica `wanted` has reached another.
absl::Status CheckRightReplica(absl::string_view wanted, absl::string_view replica);

// The error for an id that `replica` doesn't hold.
absl::Status NoSuchSession(absl::string_view id, absl::string_view replica);

}  // namespace attnd

#endif  // ATTND_SERVER_STATE_SESSION_ID_H_
