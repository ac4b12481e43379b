// The ids of sessions and buffers: the name of the replica that holds them, a dot, and 128 random
// bits. On a server with tokens, the owner and a dash come before those bits.

#ifndef ATTND_SERVER_STATE_IDS_H_
#define ATTND_SERVER_STATE_IDS_H_

#include <cstddef>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace attnd {

inline constexpr size_t kOwnerDigits = 16;

// What errors say of one kind of id.
struct IdKind {
  const char* noun;
  const char* creator;
  const char* not_found;
};

inline constexpr IdKind kSessionIds = {"session", "CreateSession", "SESSION_NOT_FOUND"};
inline constexpr IdKind kBufferIds = {"buffer", "CreateBuffer", "BUFFER_NOT_FOUND"};

// InvalidArgument unless the name can begin an id and travel as metadata.
absl::Status CheckReplicaName(absl::string_view replica);

// 128 unguessable bits, in hex.
absl::StatusOr<std::string> RandomToken();
absl::StatusOr<std::string> NewId(absl::string_view replica, absl::string_view owner);
// What all of this owner's ids begin with.
std::string IdPrefix(absl::string_view replica, absl::string_view owner);
// Empty if it has none.
absl::string_view OwnerOf(absl::string_view id);

bool IsId(absl::string_view text);

// Unavailable if a call that was meant for the replica `wanted` has reached another.
absl::Status CheckRightReplica(absl::string_view wanted, absl::string_view replica);

// The reports of a session that is gone, and of one that a stop leaves at its last checkpoint.
absl::Status SessionLost(const std::string& id, absl::string_view why);
absl::Status SessionUnsaved(const std::string& id, absl::string_view why);

// The error for an id that `replica` doesn't hold.
absl::Status NoSuch(const IdKind& kind, absl::string_view id, absl::string_view replica);

}  // namespace attnd

#endif  // ATTND_SERVER_STATE_IDS_H_
