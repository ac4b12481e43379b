// One gRPC server: AttentionService, health and reflection, on connections that it is handed.
//
// Thread safety: any method may be called from any thread.

#ifndef ATTND_SERVER_RPC_GRPC_SERVER_H_
#define ATTND_SERVER_RPC_GRPC_SERVER_H_

#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "grpcpp/impl/service_type.h"
#include "grpcpp/server.h"
#include "grpcpp/server_builder.h"
#include "kernels/types/file_descriptor.h"
#include "server/rpc/reflection.h"
#include "server/security.h"

namespace attnd::rpc {

class GrpcServer {
 public:
  struct Limits {
    int calls = 0;              // Open at once, with streams. Each has a thread.
    int64_t request_bytes = 0;  // Of gRPC's buffers. Beyond it, gRPC cancels calls.
  };

  static absl::StatusOr<std::unique_ptr<GrpcServer>> Start(std::unique_ptr<grpc::Service> service,
                                                           const ServerSecurity& security,
                                                           const Limits& limits);

  // TCP connections get the server's TLS, if it has any. Neither may be called after Shutdown.
  void ServeTcp(FileDescriptor connection);
  void ServeUnix(FileDescriptor connection);

  void ReportNotServing();
  // Cancels the calls that are still open after `patience`, and returns once their handlers have.
  void Shutdown(absl::Duration patience);

 private:
  GrpcServer() = default;

  std::unique_ptr<grpc::Service> service_;
  ReflectionV1 reflection_;
  std::unique_ptr<grpc::experimental::ExternalConnectionAcceptor> tcp_;
  std::unique_ptr<grpc::experimental::ExternalConnectionAcceptor> unix_;
  std::unique_ptr<grpc::Server> server_;
};

}  // namespace attnd::rpc

#endif  // ATTND_SERVER_RPC_GRPC_SERVER_H_
