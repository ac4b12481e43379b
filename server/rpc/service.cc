#include "server/rpc/service.h"

#include <cstring>
#include <functional>
#include <memory>
#include <string>

#include "grpcpp/server_context.h"
#include "grpcpp/support/byte_buffer.h"
#include "grpcpp/support/method_handler.h"
#include "grpcpp/support/sync_stream.h"
#include "kernels/status_macros.h"
#include "proto/wire/slices.h"
#include "proto/wire/status.h"
#include "proto/wire/transport.h"
#include "server/rpc/answer.h"
#include "server/state/ids.h"

namespace attnd::rpc {
namespace {

using grpc::ByteBuffer;
using grpc::ServerContext;
using ByteStream = grpc::ServerReaderWriter<ByteBuffer, ByteBuffer>;

// It registers its methods just as a generated service does, but for bytes.
class Service : public grpc::Service {
 public:
  explicit Service(const Host& host) : host_(host) {
    AddUnary<v1::ForwardRequest>(wire::kForward);
    AddUnary<v1::BackwardRequest>(wire::kBackward);
    AddUnary<v1::CreateSessionRequest>(wire::kCreateSession);
    AddUnary<v1::GetSessionRequest>(wire::kGetSession);
    AddUnary<v1::ListSessionsRequest>(wire::kListSessions);
    AddUnary<v1::DeleteSessionRequest>(wire::kDeleteSession);
    AddUnary<v1::StepRequest>(wire::kStep);
    AddUnary<v1::CreateBufferRequest>(wire::kCreateBuffer);
    AddUnary<v1::WriteBufferRequest>(wire::kWriteBuffer);
    AddUnary<v1::ReadBufferRequest>(wire::kReadBuffer);
    AddUnary<v1::DeleteBufferRequest>(wire::kDeleteBuffer);
    AddUnary<v1::GetServerInfoRequest>(wire::kGetServerInfo);
    AddStreamSteps();
  }

 private:
  template <typename Request>
  void AddUnary(const char* path) {
    auto serve = [count = CounterFor(path)](Service* self, ServerContext* context,
                                            const ByteBuffer* request, ByteBuffer* reply) {
      count();
      // The request is emptied, so that its memory is free before the reply is sent.
      const absl::Status status =
          self->Serve<Request>(*context, *const_cast<ByteBuffer*>(request), *reply);
      self->host_.metrics.CountError(status.code());
      return wire::ToGrpc(status);
    };
    AddMethod(new grpc::internal::RpcServiceMethod(
        path, grpc::internal::RpcMethod::NORMAL_RPC,
        new grpc::internal::RpcMethodHandler<Service, ByteBuffer, ByteBuffer>(serve, this)));
  }

  void AddStreamSteps() {
    auto serve = [count = CounterFor(wire::kStreamSteps)](Service* self, ServerContext* context,
                                                          ByteStream* stream) {
      const absl::Status status = self->CheckReplica(*context);
      self->host_.metrics.CountError(status.code());
      if (status.ok()) self->StreamSteps(*stream, count);
      return wire::ToGrpc(status);
    };
    AddMethod(new grpc::internal::RpcServiceMethod(
        wire::kStreamSteps, grpc::internal::RpcMethod::BIDI_STREAMING,
        new grpc::internal::BidiStreamingHandler<Service, ByteBuffer, ByteBuffer>(serve, this)));
  }

  void StreamSteps(ByteStream& stream, const std::function<void()>& count) {
    for (ByteBuffer request; stream.Read(&request);) {
      count();
      const ByteBuffer reply = wire::ToSlices(AnswerStreamedStep(wire::TakeSlices(request), host_));
      if (!stream.Write(reply)) break;
    }
  }

  template <typename Request>
  absl::Status Serve(const ServerContext& context, ByteBuffer& request, ByteBuffer& reply) {
    ATTND_RETURN_IF_ERROR(CheckReplica(context));
    ATTND_ASSIGN_OR_RETURN(const absl::Cord bytes,
                           Answer<Request>(wire::TakeSlices(request), host_));
    reply = wire::ToSlices(bytes);
    return absl::OkStatus();
  }

  absl::Status CheckReplica(const ServerContext& context) const {
    const auto wanted = context.client_metadata().find(wire::kReplicaMetadata);
    if (wanted == context.client_metadata().end()) return absl::OkStatus();
    return CheckRightReplica({wanted->second.data(), wanted->second.size()},
                             host_.engine.sessions().options().replica);
  }

  std::function<void()> CounterFor(const char* path) const {
    return host_.metrics.RequestCounter(std::strrchr(path, '/') + 1);
  }

  const Host& host_;
};

}  // namespace

std::unique_ptr<grpc::Service> MakeService(const Host& host) {
  return std::make_unique<Service>(host);
}

}  // namespace attnd::rpc
