// Keeps clients that don't read their replies from holding the room in flight that others need.
//
// A reply is overdue once it has been on its way for longer than a slow network would take. Overdue
// replies may hold an eighth of --max-bytes-in-flight. Beyond that the largest are cancelled, which
// to their clients is a call that got no answer.
//
// Thread safety: Send may be called from any thread. Every Send must have returned before this is
// destroyed.

#ifndef ATTND_SERVER_RPC_UNREAD_REPLIES_H_
#define ATTND_SERVER_RPC_UNREAD_REPLIES_H_

#include <cstdint>
#include <list>
#include <thread>

#include "absl/base/thread_annotations.h"
#include "absl/functional/function_ref.h"
#include "absl/synchronization/mutex.h"
#include "absl/synchronization/notification.h"
#include "absl/time/time.h"
#include "server/engine/engine.h"

namespace attnd::rpc {

class UnreadReplies {
 public:
  // The engine must outlive this.
  explicit UnreadReplies(Engine& engine);
  ~UnreadReplies();

  // Whether a reply of that size counts as in flight.
  static bool Counts(int64_t bytes) { return bytes >= Admission::kLeastCountedBytes; }

  // Gives the result of `send`, which blocks until the client has taken a reply of that size.
  // Another thread may call `cancel` meanwhile. `room` is what was set aside for the reply, if
  // anything was.
  bool Send(int64_t bytes, absl::FunctionRef<bool()> send, absl::FunctionRef<void()> cancel,
            Admission::Transfer room = nullptr);

 private:
  struct Reply {
    int64_t bytes;
    absl::Time due;
    absl::FunctionRef<void()> cancel;
  };

  void CancelExcess();

  Engine& engine_;
  absl::Mutex mutex_;
  std::list<Reply> replies_ ABSL_GUARDED_BY(mutex_);
  absl::Notification ended_;
  std::thread watcher_;
};

}  // namespace attnd::rpc

#endif  // ATTND_SERVER_RPC_UNREAD_REPLIES_H_
