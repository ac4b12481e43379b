// Requests from their messages to the engine's types, and sessions back. These check only what the
// engine's types cannot hold, such as an unknown enum value. Tensors point into the message.

#ifndef ATTND_SERVER_RPC_CONVERT_H_
#define ATTND_SERVER_RPC_CONVERT_H_

#include <optional>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "attnd/v1/attention_service.pb.h"
#include "server/engine/requests.h"
#include "server/state/session.h"

namespace attnd::rpc {

absl::StatusOr<ForwardRequest> FromProto(const v1::ForwardRequest& proto);
absl::StatusOr<BackwardRequest> FromProto(const v1::BackwardRequest& proto);
absl::StatusOr<StepRequest> FromProto(const v1::StepRequest& proto);
absl::StatusOr<LayerSpec> FromProto(const v1::LayerSpec& proto);
absl::StatusOr<std::optional<absl::Duration>> TtlOf(const v1::CreateSessionRequest& proto);

v1::Session ToProto(const SessionInfo& session);

}  // namespace attnd::rpc

#endif  // ATTND_SERVER_RPC_CONVERT_H_
