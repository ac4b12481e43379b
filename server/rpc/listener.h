// Where clients connect: gRPC on some addresses, and the local socket.
//
// A server that admits by user runs a second, small gRPC server for the connections of all other
// users. It has health and reflection, and refuses every other call. So those users can reach no
// method, and take none of the first one's threads or memory.
//
// Thread safety: any method may be called from any thread.

#ifndef ATTND_SERVER_RPC_LISTENER_H_
#define ATTND_SERVER_RPC_LISTENER_H_

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "server/acceptor.h"
#include "server/address.h"
#include "server/engine/engine.h"
#include "server/log.h"
#include "server/metrics/metrics.h"
#include "server/security.h"

namespace attnd::rpc {

struct Host;
class GrpcServer;
class LocalListener;
class UnreadReplies;

class Listener {
 public:
  // `max_calls` bounds the calls and streams that are open at once, since each has a thread, and
  // `max_local` the connections to the local socket, of which there is none if it is zero. The
  // engine, the metrics and the log, which may be null, must outlive the listener.
  static absl::StatusOr<std::unique_ptr<Listener>> Start(std::vector<Address> addresses,
                                                         int max_calls, int max_local,
                                                         const ServerSecurity& security,
                                                         Engine& engine, Metrics& metrics,
                                                         const Log* log);
  ~Listener();

  // With the ports that were picked.
  const std::vector<Address>& addresses() const { return addresses_; }

  void ReportNotServing();
  // Closes the listening sockets. Connections that are open stay so.
  void StopAccepting();
  // Takes no new call, cancels those that are still open after `patience`, and returns once their
  // handlers have.
  void Shutdown(absl::Duration patience);

 private:
  Listener();

  absl::Status Bind(Address& address);
  void ServeTcp(FileDescriptor connection);

  std::vector<Address> addresses_;
  std::unique_ptr<Host> host_;
  std::unique_ptr<UnreadReplies> unread_;
  std::unique_ptr<LocalListener> local_;  // Or null.
  std::unique_ptr<GrpcServer> server_;
  std::unique_ptr<GrpcServer> for_other_users_;  // Or null.
  Acceptor tcp_;
  Acceptor unix_;
};

}  // namespace attnd::rpc

#endif  // ATTND_SERVER_RPC_LISTENER_H_
