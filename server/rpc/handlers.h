// What each method of AttentionService does, from its request message to its response.
//
// Thread safety: these may be called from any thread.

#ifndef ATTND_SERVER_RPC_HANDLERS_H_
#define ATTND_SERVER_RPC_HANDLERS_H_

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "attnd/v1/attention_service.pb.h"
#include "server/engine/engine.h"
#include "server/metrics/metrics.h"

namespace attnd::rpc {

// What a handler knows of a request besides its message.
struct Call {
  Engine& engine;
  Metrics& metrics;
  absl::Time received;  // When its last byte came, by SteadyNow.
};

absl::StatusOr<v1::ForwardResponse> Handle(const v1::ForwardRequest& request, const Call& call);
absl::StatusOr<v1::BackwardResponse> Handle(const v1::BackwardRequest& request, const Call& call);
absl::StatusOr<v1::StepResponse> Handle(const v1::StepRequest& request, const Call& call);
absl::StatusOr<v1::StreamStepsResponse> Handle(const v1::StreamStepsRequest& request,
                                               const Call& call);
absl::StatusOr<v1::CreateSessionResponse> Handle(const v1::CreateSessionRequest& request,
                                                 const Call& call);
absl::StatusOr<v1::GetSessionResponse> Handle(const v1::GetSessionRequest& request,
                                              const Call& call);
absl::StatusOr<v1::ListSessionsResponse> Handle(const v1::ListSessionsRequest& request,
                                                const Call& call);
absl::StatusOr<v1::DeleteSessionResponse> Handle(const v1::DeleteSessionRequest& request,
                                                 const Call& call);
absl::StatusOr<v1::GetServerInfoResponse> Handle(const v1::GetServerInfoRequest& request,
                                                 const Call& call);

}  // namespace attnd::rpc

#endif  // ATTND_SERVER_RPC_HANDLERS_H_
