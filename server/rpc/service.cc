#include "server/rpc/service.h"

#include <atomic>
#include <cstring>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "common/error_info.h"
#include "grpcpp/server_context.h"
#include "grpcpp/support/byte_buffer.h"
#include "grpcpp/support/method_handler.h"
#include "grpcpp/support/sync_stream.h"
#include "kernels/status_macros.h"
#include "proto/wire/status.h"
#include "proto/wire/transport.h"
#include "server/rpc/answer.h"
#include "server/rpc/call_stream.h"
#include "server/rpc/snapshot.h"
#include "server/rpc/stall_guard.h"
#include "server/state/ids.h"

namespace attnd::rpc {
namespace {

using grpc::ServerContext;

// A deadline that has passed cancels a call too.
IsAbandoned AbandonmentOf(const ServerContext& context) {
  return [&context] { return context.IsCancelled(); };
}

std::optional<absl::string_view> MetadataOf(const ServerContext& context, const char* key) {
  const auto found = context.client_metadata().find(key);
  if (found == context.client_metadata().end()) return std::nullopt;
  return absl::string_view(found->second.data(), found->second.size());
}

struct Stream {
  absl::Status Send(const google::protobuf::Message& message,
                    const wire::Payloads& payloads) const {
    ATTND_ASSIGN_OR_RETURN(const absl::Cord encoded, wire::Encode(message, &payloads));
    return messages.Write(encoded);
  }

  const ServerContext& context;
  const Caller& caller;
  const CallStream messages;
  const std::function<void()>& count;  // Counts a request.
};

// As gRPC's handler of a stream in both directions, but it gives its function a CallStream.
class StreamHandler final : public grpc::internal::MethodHandler {
 public:
  using Serve = std::function<grpc::Status(const ServerContext&, const CallStream&)>;

  StreamHandler(Serve serve, Engine& engine, UnreadReplies& unread)
      : serve_(std::move(serve)), engine_(engine), unread_(unread) {}

  void RunHandler(const HandlerParameter& parameter) override {
    const auto serve = [&](ServerContext* context, CallStream::Raw* raw) {
      return serve_(*context, {*context, *raw, *parameter.call, engine_, unread_});
    };
    grpc::internal::TemplatedBidiStreamingHandler<CallStream::Raw, false>(serve).RunHandler(
        parameter);
  }

 private:
  const Serve serve_;
  Engine& engine_;
  UnreadReplies& unread_;
};

// It registers its methods just as a generated service does, but for bytes.
class Service : public grpc::Service {
 public:
  Service(const Host& host, UnreadReplies& unread, int max_calls, absl::Status refusal)
      : host_(host), unread_(unread), max_calls_(max_calls), refusal_(std::move(refusal)) {
    ForEachUnaryMethod([this]<typename Request>(const char* path, Request* /*type*/) {
      AddStream(path, &Service::Unary<Request>);
    });
    AddStream(wire::kStreamSteps, &Service::StreamSteps);
    AddStream(wire::kExportSession, &Service::ExportSession);
    AddStream(wire::kImportSession, &Service::ImportSession);
  }

 private:
  // On the wire, every kind of method is a stream in both directions. As one, a call is admitted
  // before its request is received: gRPC would first take in all of a unary one.
  void AddStream(const char* path, absl::Status (Service::*method)(const Stream&) const) {
    // Idle streams can take every place, and their sessions must still be renewed.
    const int places = absl::string_view(path) == wire::kRenew ? 0 : 1;
    const char* name = std::strrchr(path, '/') + 1;
    auto serve = [this, name, count = host_.metrics.RequestCounter(name), method, places](
                     const ServerContext& context, const CallStream& messages) {
      const bool has_room = (open_calls_ += places) <= max_calls_ || places == 0;
      const absl::Cleanup leave = [this, places] { open_calls_ -= places; };
      const absl::StatusOr<Caller> caller = Authenticate(context);
      absl::Status status = caller.ok() ? Admit(context, has_room) : caller.status();
      if (status.ok()) {
        status = (this->*method)({context, *caller, messages, count});
      } else {
        count();
      }
      if (!status.ok()) {
        NoteRefusal(status, {name, caller.ok() ? &*caller : nullptr, context.peer()}, host_);
      }
      return wire::ToGrpc(status);
    };
    AddMethod(
        new grpc::internal::RpcServiceMethod(path, grpc::internal::RpcMethod::BIDI_STREAMING,
                                             new StreamHandler(serve, host_.engine, unread_)));
  }

  template <typename Request>
  absl::Status Unary(const Stream& stream) const {
    stream.count();
    ATTND_ASSIGN_OR_RETURN(absl::Cord request, stream.messages.ReadOne());
    Admission::Transfer room;
    // The request's memory is free before the reply is sent.
    ATTND_ASSIGN_OR_RETURN(const absl::Cord reply,
                           Answer<Request>(std::exchange(request, {}), host_, stream.caller,
                                           AbandonmentOf(stream.context), &room));
    return stream.messages.Write(reply, /*is_last=*/true, std::move(room));
  }

  absl::Status StreamSteps(const Stream& stream) const {
    const IsAbandoned is_abandoned = AbandonmentOf(stream.context);
    const bool lingers = host_.engine.device().is_gpu;  // Without one, the kernels need the cores.
    const Origin origin{"StreamSteps", &stream.caller, stream.context.peer()};
    while (std::optional<absl::StatusOr<absl::Cord>> request = stream.messages.Read(lingers)) {
      stream.count();
      const absl::Cord reply = request->ok()
                                   ? AnswerStreamedStep(**request, host_, origin, is_abandoned)
                                   : RefusalOf(request->status(), origin, host_);
      request.reset();
      if (!stream.messages.Write(reply).ok()) break;
    }
    return absl::OkStatus();
  }

  absl::Status ExportSession(const Stream& stream) const {
    stream.count();
    ATTND_ASSIGN_OR_RETURN(const absl::Cord bytes, stream.messages.ReadOne());
    ATTND_ASSIGN_OR_RETURN(const DetachedSession frozen,
                           FreezeForExport(bytes, host_, stream.caller));
    StallGuard guard = GuardOf(stream);
    return WriteSnapshot(host_.engine, *frozen, [&](const absl::Cord& some) {
      for (size_t sent = 0; sent < some.size(); sent += wire::kSnapshotChunkBytes) {
        guard.NoteProgress();
        wire::Payloads payloads;
        v1::ExportSessionResponse response;
        response.set_data(payloads.Add(some.Subcord(sent, wire::kSnapshotChunkBytes)));
        ATTND_RETURN_IF_ERROR(stream.Send(response, payloads));
      }
      // The next bytes are read only if unread replies leave room.
      return host_.engine.admission()
          .AwaitTransfer(0, /*is_long=*/false, AbandonmentOf(stream.context))
          .status();
    });
  }

  absl::Status ImportSession(const Stream& stream) const {
    stream.count();
    StallGuard guard = GuardOf(stream);
    const auto next = [&]() -> absl::StatusOr<absl::Cord> {
      guard.NoteProgress();
      while (const std::optional<absl::StatusOr<absl::Cord>> bytes = stream.messages.Read()) {
        ATTND_RETURN_IF_ERROR(bytes->status());
        wire::Payloads payloads;
        v1::ImportSessionRequest request;
        ATTND_RETURN_IF_ERROR(wire::Decode(**bytes, request, &payloads));
        ATTND_RETURN_IF_ERROR(CheckRequest(request, stream.caller, host_.replica()));
        if (absl::Cord some = payloads.Of(request.data()); !some.empty()) return some;
      }
      return absl::Cord();
    };
    ATTND_ASSIGN_OR_RETURN(const v1::ImportSessionResponse response,
                           Import(next, host_, stream.caller));
    absl::Status sent = stream.Send(response, {});
    // No one will ever learn its id.
    if (!sent.ok()) host_.engine.sessions().Delete({response.session().id()}).IgnoreError();
    return sent;
  }

  // A transfer may be idle for as long as a session may.
  StallGuard GuardOf(const Stream& stream) const {
    return {stream.context, host_.engine.sessions().options().default_ttl};
  }

  absl::StatusOr<Caller> Authenticate(const ServerContext& context) const {
    ATTND_RETURN_IF_ERROR(refusal_);
    return host_.keyring.Authenticate(MetadataOf(context, wire::kAuthorizationMetadata));
  }

  // Lets a call in, if it is for this replica and has room.
  absl::Status Admit(const ServerContext& context, bool has_room) const {
    if (const std::optional<absl::string_view> wanted =
            MetadataOf(context, wire::kReplicaMetadata)) {
      ATTND_RETURN_IF_ERROR(CheckRightReplica(*wanted, host_.replica()));
    }
    if (has_room) return absl::OkStatus();
    return WithErrorInfo(
        absl::ResourceExhaustedError(absl::StrCat(
            "The server has ", max_calls_,
            " calls and streams open, which is its limit. Close some, or raise --max-calls.")),
        {.reason = "TOO_MANY_CALLS"});
  }

  const Host& host_;
  UnreadReplies& unread_;
  const int max_calls_;
  const absl::Status refusal_;
  std::atomic<int> open_calls_ = 0;
};

}  // namespace

std::unique_ptr<grpc::Service> MakeService(const Host& host, UnreadReplies& unread, int max_calls,
                                           absl::Status refusal) {
  return std::make_unique<Service>(host, unread, max_calls, std::move(refusal));
}

}  // namespace attnd::rpc
