// Picks the path for a call's tensors, and takes them there and back.
//
// Small ones go in the message. Large ones go through an arena: a buffer that the client keeps for
// the purpose, mapped if the server is on this host, and else filled and emptied in stripes. If the
// server has no room for an arena, they go in the message too.
//
// Thread safety: any method may be called from any thread. Each call has an arena to itself.

#ifndef ATTND_CLIENT_CPP_ROUTER_H_
#define ATTND_CLIENT_CPP_ROUTER_H_

#include <cstdint>
#include <list>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "client/cpp/buffer.h"
#include "client/cpp/link.h"
#include "client/cpp/manifest.h"

namespace attnd {

class Router {
 public:
  // Sends a request whose tensors and destinations are filled in. Of the results that went to
  // buffers it gives only the place, and as the path, what carried the message.
  using Send = absl::FunctionRef<absl::StatusOr<AttentionResult>(const std::string& replica,
                                                                 const wire::Payloads& payloads)>;

  Router(std::shared_ptr<Link> link, std::optional<int64_t> large_bytes)
      : link_(std::move(link)), large_bytes_(large_bytes) {}

  const std::shared_ptr<Link>& link() const { return link_; }
  // The path that large tensors take to this server.
  Path BestPath(const Peer& peer) const;

  absl::StatusOr<AttentionResult> Call(const Manifest& manifest, Send send);

 private:
  struct IdleArena {
    Buffer buffer;
    absl::Time since;
  };

  // What one try at a call learns for the next.
  struct Attempt {
    bool may_share = true;
    bool should_repeat = false;
  };

  absl::StatusOr<AttentionResult> CallOnce(const Manifest& manifest, Send send, Attempt& attempt);
  // Nothing if the call is better sent inline, or must be.
  absl::StatusOr<std::optional<Buffer>> TakeArena(const Manifest& manifest, bool may_share);
  absl::StatusOr<Buffer> ArenaFor(const std::string& replica, Path path, int64_t bytes);
  std::optional<Buffer> TakeIdleArena(const std::string& replica, Path path, int64_t bytes);
  void KeepArena(Buffer arena);
  void DropIdleArenas(absl::Duration idle_for);
  absl::StatusOr<AttentionResult> CallThrough(const Buffer* arena, const Manifest& manifest,
                                              Send send) const;

  const std::shared_ptr<Link> link_;
  const std::optional<int64_t> large_bytes_;

  absl::Mutex mutex_;
  std::list<IdleArena> idle_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace attnd

#endif  // ATTND_CLIENT_CPP_ROUTER_H_
