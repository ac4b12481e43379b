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
#include "server/state/page_marks.h"

namespace attnd::rpc {

// Sessions that were frozen together may be given the same `save`, which no others may have. Then
// RestoreSnapshot shares what they shared.
absl::Status WriteSnapshot(Engine& engine, const SessionState& frozen, ByteSink sink,
                           const std::string& save = "");

// For all of these, bytes that are not a whole snapshot are InvalidArgument.

// For bytes from a client. The session's pages are all its own.
absl::StatusOr<DetachedSession> ImportSnapshot(Engine& engine, ByteSource source);
// Only reads them.
absl::Status VerifySnapshot(ByteSource source);
// For the server's own files, which must have been verified: this may complete a page that another
// session has, and adds the session's pages to `loaded`.
absl::StatusOr<DetachedSession> RestoreSnapshot(Engine& engine, ByteSource source,
                                                LoadedPages& loaded);

}  // namespace attnd::rpc

#endif  // ATTND_SERVER_RPC_SNAPSHOT_H_
