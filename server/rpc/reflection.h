// gRPC's reflection under the name grpc.reflection.v1. gRPC 1.51 serves it only as v1alpha,
// whose messages are the same on the wire. So this relays each request to that.
//
// Thread safety: RelayTo must return before the server gets its first connection.

#ifndef ATTND_SERVER_RPC_REFLECTION_H_
#define ATTND_SERVER_RPC_REFLECTION_H_

#include <memory>

#include "grpcpp/channel.h"
#include "grpcpp/impl/service_type.h"
#include "grpcpp/server.h"

namespace attnd::rpc {

class ReflectionV1 : public grpc::Service {
 public:
  // From now on, each ServerBuilder that is made also serves v1alpha.
  ReflectionV1();

  // The server with which this is registered.
  void RelayTo(grpc::Server& server) { channel_ = server.InProcessChannel({}); }

 private:
  std::shared_ptr<grpc::Channel> channel_;
};

}  // namespace attnd::rpc

#endif  // ATTND_SERVER_RPC_REFLECTION_H_
