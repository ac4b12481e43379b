// The server's local socket, which local.proto describes. Each connection has a thread.
//
// Thread safety: any method may be called from any thread.

#ifndef ATTND_SERVER_RPC_LOCAL_LISTENER_H_
#define ATTND_SERVER_RPC_LOCAL_LISTENER_H_

#include <functional>
#include <list>
#include <memory>
#include <string>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "kernels/types/file_descriptor.h"
#include "proto/wire/local_channel.h"
#include "server/acceptor.h"
#include "server/address.h"
#include "server/rpc/handlers.h"
#include "server/rpc/unread_replies.h"

namespace attnd::rpc {

class LocalListener {
 public:
  // Describes itself in `host.local_socket`. `grpc_addresses` must be free, or else this server's.
  // The host and `unread` must outlive the listener.
  static absl::StatusOr<std::unique_ptr<LocalListener>> Start(
      const std::vector<Address>& grpc_addresses, int max_connections, Host& host,
      UnreadReplies& unread);
  ~LocalListener();

  void StopAccepting() { acceptor_.Stop(); }
  // Closes the connections that are still open after `patience`, and returns once they have ended.
  void Drain(absl::Duration patience);

 private:
  LocalListener(int max_connections, const Host& host, UnreadReplies& unread);

  absl::Status ListenByName(const std::string& name);
  // Starts the connection's thread, or else refuses it at once, with nothing read.
  void Take(FileDescriptor accepted);
  // False if the system has none to give.
  bool StartThread(std::list<wire::LocalChannel>::iterator connection);
  // An error is one that the client is yet to be told of.
  // It sets `caller` once the client has shown a key.
  absl::Status Serve(wire::LocalChannel& channel, std::optional<Caller>& caller) const;
  absl::StatusOr<absl::Cord> ReceiveStep(wire::LocalChannel& channel,
                                         const IsAbandoned& is_abandoned) const;

  const int max_connections_;
  const Host& host_;
  UnreadReplies& unread_;
  const std::function<void()> count_step_;
  const std::function<void()> count_mapping_;

  absl::Mutex mutex_;
  std::list<wire::LocalChannel> connections_ ABSL_GUARDED_BY(mutex_);
  Acceptor acceptor_;
};

}  // namespace attnd::rpc

#endif  // ATTND_SERVER_RPC_LOCAL_LISTENER_H_
