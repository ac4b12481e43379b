// AttentionService as gRPC sees it: bytes in, a handler, and bytes or an error out.
//
// The methods are synchronous, so each call and each open stream has a thread, which decodes the
// request, waits in the engine and encodes the reply. One client's large message never holds up
// another's small one.

#ifndef ATTND_SERVER_RPC_SERVICE_H_
#define ATTND_SERVER_RPC_SERVICE_H_

#include <memory>

#include "absl/status/status.h"
#include "grpcpp/impl/service_type.h"
#include "server/rpc/handlers.h"
#include "server/rpc/unread_replies.h"

namespace attnd::rpc {

// The host and `unread` must outlive the service. `max_calls` may be open at once, besides
// renewals. With a `refusal`, that is the answer to every call.
std::unique_ptr<grpc::Service> MakeService(const Host& host, UnreadReplies& unread, int max_calls,
                                           absl::Status refusal = absl::OkStatus());

}  // namespace attnd::rpc

#endif  // ATTND_SERVER_RPC_SERVICE_H_
