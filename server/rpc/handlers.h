// What each method of AttentionService does, from its request message to its response.
//
// Thread safety: these may be called from any thread.

#ifndef ATTND_SERVER_RPC_HANDLERS_H_
#define ATTND_SERVER_RPC_HANDLERS_H_

#include <optional>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "attnd/v1/attention_service.pb.h"
#include "proto/wire/codec.h"
#include "server/engine/engine.h"
#include "server/metrics/metrics.h"
#include "server/rpc/keyring.h"

namespace attnd::rpc {

// The parts of a server that answer requests.
struct Host {
  const std::string& replica() const { return engine.sessions().options().replica; }

  Engine& engine;
  Metrics& metrics;
  Keyring keyring;
  std::optional<v1::LocalSocket> local_socket;  // Less its key, which is each caller's own.
};

// What a handler has of a request besides its message.
struct Call {
  const Host& host;
  const Caller& caller;
  absl::Time received;  // When its last byte came, by SteadyNow.
  const IsAbandoned& is_abandoned;
  wire::Payloads request_payloads;
  wire::Payloads reply_payloads;
};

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
absl::StatusOr<v1::ForkSessionResponse> Handle(const v1::ForkSessionRequest& request, Call& call);
absl::StatusOr<v1::TruncateSessionResponse> Handle(const v1::TruncateSessionRequest& request,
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
