// Ends a transfer whose client has stopped, which would otherwise hold its pages for ever.

#ifndef ATTND_SERVER_RPC_STALL_GUARD_H_
#define ATTND_SERVER_RPC_STALL_GUARD_H_

#include <atomic>
#include <thread>

#include "absl/synchronization/notification.h"
#include "absl/time/time.h"
#include "grpcpp/server_context.h"

namespace attnd::rpc {

// Cancels the call once a whole period has passed with no progress.
class StallGuard {
 public:
  StallGuard(const grpc::ServerContext& context, absl::Duration period)
      : watcher_([this, &context, period] {
          while (!ended_.WaitForNotificationWithTimeout(period)) {
            if (!progressed_.exchange(false)) return context.TryCancel();
          }
        }) {}

  ~StallGuard() {
    ended_.Notify();
    watcher_.join();
  }

  void NoteProgress() { progressed_ = true; }

 private:
  absl::Notification ended_;
  std::atomic<bool> progressed_ = false;
  std::thread watcher_;
};

}  // namespace attnd::rpc

#endif  // ATTND_SERVER_RPC_STALL_GUARD_H_
