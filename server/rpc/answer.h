// From a request's bytes to its reply's, whichever way they travel.
//
// Thread safety: these may be called from any thread.

#ifndef ATTND_SERVER_RPC_ANSWER_H_
#define ATTND_SERVER_RPC_ANSWER_H_

#include <type_traits>

#include "absl/status/statusor.h"
#include "absl/strings/cord.h"
#include "kernels/status_macros.h"
#include "proto/wire/codec.h"
#include "proto/wire/status.h"
#include "server/rpc/check_request.h"
#include "server/rpc/handlers.h"
#include "server/rpc/refusals.h"
#include "server/state/clock.h"

namespace attnd::rpc {

// A server that stops saves its sessions while calls are still open. It waits for the steps that
// have been launched, and these other calls change no session.
template <typename Request>
inline constexpr bool kMayEndDuringSave =
    std::is_same_v<Request, v1::StepRequest> || std::is_same_v<Request, v1::StreamStepsRequest> ||
    std::is_same_v<Request, v1::ForwardRequest> || std::is_same_v<Request, v1::BackwardRequest> ||
    std::is_same_v<Request, v1::ReadBufferRequest> ||
    std::is_same_v<Request, v1::DeleteBufferRequest> ||
    std::is_same_v<Request, v1::WithdrawCallRequest>;

// These can have replies of megabytes, for which nothing admits them.
template <typename Request>
inline constexpr bool kWaitsForUnreadReplies = std::is_same_v<Request, v1::GetSessionRequest> ||
                                               std::is_same_v<Request, v1::FindPrefixRequest> ||
                                               std::is_same_v<Request, v1::ForkSessionRequest>;

template <typename Request>
absl::StatusOr<absl::Cord> Answer(const absl::Cord& bytes, const Host& host, const Caller& caller,
                                  const IsAbandoned& is_abandoned,
                                  Admission::Transfer* reply_room = nullptr) {
  Call call{.host = host,
            .caller = caller,
            .received = SteadyNow(),
            .is_abandoned = is_abandoned,
            .reply_room = reply_room};
  Request request;
  ATTND_RETURN_IF_ERROR(wire::Decode(bytes, request, &call.request_payloads));
  ATTND_RETURN_IF_ERROR(CheckRequest(request, caller, host.replica()));
  if (kWaitsForUnreadReplies<Request>) {
    ATTND_RETURN_IF_ERROR(
        host.engine.admission().AwaitTransfer(0, /*is_long=*/false, is_abandoned).status());
  }
  if (!kMayEndDuringSave<Request>) ATTND_RETURN_IF_ERROR(host.engine.CheckOpen());
  ATTND_ASSIGN_OR_RETURN(const auto response, Handle(request, call));
  // The save may have missed what the call changed, so its client must ask the next server.
  if (!kMayEndDuringSave<Request>) ATTND_RETURN_IF_ERROR(host.engine.CheckOpen());
  return wire::Encode(response, &call.reply_payloads);
}

// A StreamStepsResponse that holds the error.
inline absl::Cord EncodeRefusal(const absl::Status& error) {
  v1::StreamStepsResponse refused;
  *refused.mutable_refusal() = wire::ToRefusal(error);
  return absl::Cord(refused.SerializeAsString());
}

// Counts and logs the error, and encodes it so.
inline absl::Cord RefusalOf(const absl::Status& error, const Origin& origin, const Host& host) {
  NoteRefusal(error, origin, host);
  return EncodeRefusal(error);
}

// A step on a stream, where an error is an answer like any other.
inline absl::Cord AnswerStreamedStep(const absl::Cord& bytes, const Host& host,
                                     const Origin& origin, const IsAbandoned& is_abandoned) {
  absl::StatusOr<absl::Cord> reply =
      Answer<v1::StreamStepsRequest>(bytes, host, *origin.caller, is_abandoned);
  return reply.ok() ? *std::move(reply) : RefusalOf(reply.status(), origin, host);
}

}  // namespace attnd::rpc

#endif  // ATTND_SERVER_RPC_ANSWER_H_
