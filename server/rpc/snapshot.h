// A session as a safetensors file, which docs/snapshots.md describes. It is streamed both ways, and
// never held whole.
//
// Thread safety: these may be called from any thread.

#ifndef ATTND_SERVER_RPC_SNAPSHOT_H_
#define ATTND_SERVER_RPC_SNAPSHOT_H_

#include <cstdint>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "common/file.h"
#include "server/engine/engine.h"
#include "server/rpc/snapshot_header.h"
#include "server/state/page_marks.h"

namespace attnd::rpc {

absl::Status WriteSnapshot(Engine& engine, const SessionState& frozen, ByteSink sink);

// For all of these, bytes that are not a whole snapshot are InvalidArgument.

// For bytes from a client. The session's pages are all its own.
absl::StatusOr<DetachedSession> ImportSnapshot(Engine& engine, ByteSource source,
                                               const std::string& owner = "");

// The rest are for the files of a format 1 state folder. This one only reads them.
absl::Status VerifySnapshot(ByteSource source);
// The save whose page files a fork's file needs. Empty for any other snapshot.
absl::StatusOr<std::string> SaveNeededBy(ByteSource source);
// Gives a part that lies in a page file, and has its checksum.
using ReadSharedPart = absl::FunctionRef<absl::StatusOr<absl::Cord>(
    const std::string& save, const PartPlace& place, int64_t bytes)>;
// The file must have been verified: this may complete a page that another
// session has, and adds the session's pages to `loaded`.
absl::StatusOr<DetachedSession> RestoreSnapshot(Engine& engine, ByteSource source,
                                                LoadedPages& loaded, ReadSharedPart read_shared);

}  // namespace attnd::rpc

#endif  // ATTND_SERVER_RPC_SNAPSHOT_H_
