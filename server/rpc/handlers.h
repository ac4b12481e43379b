// What each method of AttentionService does, from its request message to its response.
//
// Thread safety: these may be called from any thread.

#ifndef ATTND_SERVER_RPC_HANDLERS_H_
#define ATTND_SERVER_RPC_HANDLERS_H_

#include <optional>
#include <type_traits>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "attnd/v1/attention_service.pb.h"
#include "proto/wire/codec.h"
#include "proto/wire/tensor.h"
#include "proto/wire/transport.h"
#include "server/engine/engine.h"
#include "server/log.h"
#include "server/metrics/metrics.h"
#include "server/rpc/keyring.h"

namespace attnd::rpc {

// The parts of a server that answer requests.
struct Host {
  const std::string& replica() const { return engine.sessions().options().replica; }

  Engine& engine;
  Metrics& metrics;
  Keyring keyring;
  const Log* log = nullptr;                     // For refusals.
  std::optional<v1::LocalSocket> local_socket;  // Less its key, which is each caller's own.
};

// What a handler has of a request besides its message.
struct Call {
  const Host& host;
  const Caller& caller;
  absl::Time received;  // When its last byte came, by SteadyNow.
  const IsAbandoned& is_abandoned;
  Admission::Transfer* reply_room = nullptr;  // For room that is set aside for the reply.
  wire::Payloads request_payloads;
  wire::Payloads reply_payloads;
};

// The reply to Forward, Backward or Step.
template <typename Response>
Response ResponseOf(AttentionResult& result, wire::Payloads& payloads) {
  Response response;
  wire::PutTensors(kOutputFields, result, *response.mutable_outputs(), payloads);
  if constexpr (std::is_same_v<Response, v1::BackwardResponse>) {
    wire::PutTensors(kGradientFields, result, *response.mutable_gradients(), payloads);
  }
  if constexpr (std::is_same_v<Response, v1::StepResponse>) {
    response.mutable_versions()->Add(result.versions.begin(), result.versions.end());
  }
  *response.mutable_times() = wire::ToProto(result.times);
  return response;
}

// Deletes what a call has made if its client has gone, since no one will ever learn the ids.
template <typename Store>
absl::Status UndoIfAbandoned(const Call& call, Store& store, absl::Span<const std::string> ids) {
  if (!call.is_abandoned || !call.is_abandoned()) return absl::OkStatus();
  store.Delete(ids).IgnoreError();
  return absl::CancelledError("The call was cancelled, or ran out of time.");
}

// Calls visit(path, a null pointer to its request) for each method that has no stream.
template <typename Visit>
void ForEachUnaryMethod(Visit visit) {
  visit(wire::kForward, static_cast<v1::ForwardRequest*>(nullptr));
  visit(wire::kBackward, static_cast<v1::BackwardRequest*>(nullptr));
  visit(wire::kCreateSession, static_cast<v1::CreateSessionRequest*>(nullptr));
  visit(wire::kGetSession, static_cast<v1::GetSessionRequest*>(nullptr));
  visit(wire::kListSessions, static_cast<v1::ListSessionsRequest*>(nullptr));
  visit(wire::kDeleteSession, static_cast<v1::DeleteSessionRequest*>(nullptr));
  visit(wire::kUpdateSession, static_cast<v1::UpdateSessionRequest*>(nullptr));
  visit(wire::kSyncSession, static_cast<v1::SyncSessionRequest*>(nullptr));
  visit(wire::kForkSession, static_cast<v1::ForkSessionRequest*>(nullptr));
  visit(wire::kTruncateSession, static_cast<v1::TruncateSessionRequest*>(nullptr));
  visit(wire::kKeepPrefix, static_cast<v1::KeepPrefixRequest*>(nullptr));
  visit(wire::kFindPrefix, static_cast<v1::FindPrefixRequest*>(nullptr));
  visit(wire::kForgetPrefixes, static_cast<v1::ForgetPrefixesRequest*>(nullptr));
  visit(wire::kStep, static_cast<v1::StepRequest*>(nullptr));
  visit(wire::kCreateBuffer, static_cast<v1::CreateBufferRequest*>(nullptr));
  visit(wire::kWriteBuffer, static_cast<v1::WriteBufferRequest*>(nullptr));
  visit(wire::kReadBuffer, static_cast<v1::ReadBufferRequest*>(nullptr));
  visit(wire::kDeleteBuffer, static_cast<v1::DeleteBufferRequest*>(nullptr));
  visit(wire::kWithdrawCall, static_cast<v1::WithdrawCallRequest*>(nullptr));
  visit(wire::kRenew, static_cast<v1::RenewRequest*>(nullptr));
  visit(wire::kGetServerInfo, static_cast<v1::GetServerInfoRequest*>(nullptr));
}

// The two ends of a snapshot's stream. The first takes an ExportSessionRequest.
absl::StatusOr<DetachedSession> FreezeForExport(const absl::Cord& bytes, const Host& host,
                                                const Caller& caller);
absl::StatusOr<v1::ImportSessionResponse> Import(ByteSource source, const Host& host,
                                                 const Caller& caller);

absl::StatusOr<v1::ForwardResponse> Handle(const v1::ForwardRequest& request, Call& call);
absl::StatusOr<v1::BackwardResponse> Handle(const v1::BackwardRequest& request, Call& call);
absl::StatusOr<v1::StepResponse> Handle(const v1::StepRequest& request, Call& call);
absl::StatusOr<v1::StreamStepsResponse> Handle(const v1::StreamStepsRequest& request, Call& call);
absl::StatusOr<v1::CreateSessionResponse> Handle(const v1::CreateSessionRequest& request,
                                                 Call& call);
absl::StatusOr<v1::GetSessionResponse> Handle(const v1::GetSessionRequest& request, Call& call);
absl::StatusOr<v1::ListSessionsResponse> Handle(const v1::ListSessionsRequest& request, Call& call);
absl::StatusOr<v1::DeleteSessionResponse> Handle(const v1::DeleteSessionRequest& request,
                                                 Call& call);
absl::StatusOr<v1::UpdateSessionResponse> Handle(const v1::UpdateSessionRequest& request,
                                                 Call& call);
absl::StatusOr<v1::SyncSessionResponse> Handle(const v1::SyncSessionRequest& request, Call& call);
absl::StatusOr<v1::ForkSessionResponse> Handle(const v1::ForkSessionRequest& request, Call& call);
absl::StatusOr<v1::TruncateSessionResponse> Handle(const v1::TruncateSessionRequest& request,
                                                   Call& call);
absl::StatusOr<v1::KeepPrefixResponse> Handle(const v1::KeepPrefixRequest& request, Call& call);
absl::StatusOr<v1::FindPrefixResponse> Handle(const v1::FindPrefixRequest& request, Call& call);
absl::StatusOr<v1::ForgetPrefixesResponse> Handle(const v1::ForgetPrefixesRequest& request,
                                                  Call& call);
absl::StatusOr<v1::CreateBufferResponse> Handle(const v1::CreateBufferRequest& request, Call& call);
absl::StatusOr<v1::WriteBufferResponse> Handle(const v1::WriteBufferRequest& request, Call& call);
absl::StatusOr<v1::ReadBufferResponse> Handle(const v1::ReadBufferRequest& request, Call& call);
absl::StatusOr<v1::DeleteBufferResponse> Handle(const v1::DeleteBufferRequest& request, Call& call);
absl::StatusOr<v1::WithdrawCallResponse> Handle(const v1::WithdrawCallRequest& request, Call& call);
absl::StatusOr<v1::RenewResponse> Handle(const v1::RenewRequest& request, Call& call);
absl::StatusOr<v1::GetServerInfoResponse> Handle(const v1::GetServerInfoRequest& request,
                                                 Call& call);

}  // namespace attnd::rpc

#endif  // ATTND_SERVER_RPC_HANDLERS_H_
