// A session as a safetensors file, which docs/snapshots.md describes. It is streamed both ways, and
// never held whole.
//
// Thread safety: these may be called from any thread.

#ifndef ATTND_SERVER_RPC_SNAPSHOT_H_
#define ATTND_SERVER_RPC_SNAPSHOT_H_

#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "common/file.h"
#include "server/engine/engine.h"

namespace attnd::rpc {

// The session as it is now. It can be stepped, or deleted, meanwhile.
absl::Status WriteSnapshot(Engine& engine, const std::string& session_id, ByteSink sink);

// Makes a session with this id, or else nothing. Bytes that are
// not a whole snapshot are InvalidArgument.
absl::StatusOr<SessionInfo> ReadSnapshot(Engine& engine, ByteSource source, const std::string& id);

}  // namespace attnd::rpc

#endif  // ATTND_SERVER_RPC_SNAPSHOT_H_
