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
#include "proto/wire/codec.h"
#include "proto/wire/status.h"
#include "proto/wire/transport.h"
#include "server/rpc/handlers.h"
#include "server/state/clock.h"
#include "server/state/session_id.h"

namespace attnd::rpc {
namespace {

using grpc::ByteBuffer;
using grpc::ServerContext;
using ByteStream = grpc::ServerReaderWriter<ByteBuffer, ByteBuffer>;

// It registers its methods just as a generated service does, but for bytes.
class Service : public grpc::Service {
 public:
  Service(Engine& engine, Metrics& metrics) : engine_(engine), metrics_(metrics) {
    AddUnary<v1::ForwardRequest>(wire::kForward);
    AddUnary<v1::BackwardRequest>(wire::kBackward);
    AddUnary<v1::CreateSessionRequest>(wire::kCreateSession);
    AddUnary<v1::GetSessionRequest>(wire::kGetSession);
    AddUnary<v1::ListSessionsRequest>(wire::kListSessions);
    AddUnary<v1::DeleteSessionRequest>(wire::kDeleteSession);
    AddUnary<v1::StepRequest>(wire::kStep);
    AddUnary<v1::GetServerInfoRequest>(wire::kGetServerInfo);
    AddStreamSteps();
  }

 private:
  template <typename Request>
  void AddUnary(const char* path) {
    auto serve = [count = CounterFor(path)](Service* self, ServerContext* context,
                                            const ByteBuffer* request, ByteBuffer* reply) {
      count();
      ByteBuffer bytes;
      bytes.Swap(const_cast<ByteBuffer*>(request));  // So that decoding frees them.
      absl::Status status = self->CheckReplica(*context);
      if (status.ok()) status = self->Answer<Request>(bytes, *reply);
      self->metrics_.CountError(status.code());
      return wire::ToGrpc(status);
    };
    AddMethod(new grpc::internal::RpcServiceMethod(
        path, grpc::internal::RpcMethod::NORMAL_RPC,
        new grpc::internal::RpcMethodHandler<Service, ByteBuffer, ByteBuffer>(serve, this)));
  }

  void AddStreamSteps() {
    auto serve = [count = CounterFor(wire::kStreamSteps)](Service* self, ServerContext* context,
                                                          ByteStream* stream) {
      absl::Status status = self->CheckReplica(*context);
      self->metrics_.CountError(status.code());
      if (status.ok()) status = self->StreamSteps(*stream, count);
      return wire::ToGrpc(status);
    };
    AddMethod(new grpc::internal::RpcServiceMethod(
        wire::kStreamSteps, grpc::internal::RpcMethod::BIDI_STREAMING,
        new grpc::internal::BidiStreamingHandler<Service, ByteBuffer, ByteBuffer>(serve, this)));
  }

  absl::Status StreamSteps(ByteStream& stream, const std::function<void()>& count) {
    for (ByteBuffer request; stream.Read(&request);) {
      count();
      ByteBuffer reply;
      if (const absl::Status error = Answer<v1::StreamStepsRequest>(request, reply); !error.ok()) {
        metrics_.CountError(error.code());
        v1::StreamStepsResponse refused;
        *refused.mutable_refusal() = wire::ToRefusal(error);
        ATTND_ASSIGN_OR_RETURN(reply, wire::Encode(refused));
      }
      if (!stream.Write(reply)) break;
    }
    return absl::OkStatus();
  }

  template <typename Request>
  absl::Status Answer(ByteBuffer& bytes, ByteBuffer& reply) {
    const Call call{.engine = engine_, .metrics = metrics_, .received = SteadyNow()};
    Request request;
    ATTND_RETURN_IF_ERROR(wire::Decode(bytes, request));
    ATTND_ASSIGN_OR_RETURN(const auto response, Handle(request, call));
    ATTND_ASSIGN_OR_RETURN(reply, wire::Encode(response));
    return absl::OkStatus();
  }

  absl::Status CheckReplica(const ServerContext& context) const {
    const auto wanted = context.client_metadata().find(wire::kReplicaMetadata);
    if (wanted == context.client_metadata().end()) return absl::OkStatus();
    return CheckRightReplica({wanted->second.data(), wanted->second.size()},
                             engine_.sessions().options().replica);
  }

  std::function<void()> CounterFor(const char* path) const {
    return metrics_.RequestCounter(std::strrchr(path, '/') + 1);
  }

  Engine& engine_;
  Metrics& metrics_;
};

}  // namespace

std::unique_ptr<grpc::Service> MakeService(Engine& engine, Metrics& metrics) {
  return std::make_unique<Service>(engine, metrics);
}

}  // namespace attnd::rpc
