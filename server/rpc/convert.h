// Requests from their messages to the engine's types, and sessions and buffers back. These check
// only what the engine's types cannot hold, such as an unknown enum value. Tensors share the
// payloads.

#ifndef ATTND_SERVER_RPC_CONVERT_H_
#define ATTND_SERVER_RPC_CONVERT_H_

#include <optional>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "attnd/v1/attention_service.pb.h"
#include "proto/wire/codec.h"
#include "server/engine/requests.h"
#include "server/state/buffer_store.h"
#include "server/state/session_store.h"

namespace attnd::rpc {

absl::StatusOr<ForwardRequest> FromProto(const v1::ForwardRequest& proto,
                                         const wire::Payloads& payloads);
absl::StatusOr<BackwardRequest> FromProto(const v1::BackwardRequest& proto,
                                          const wire::Payloads& payloads);
absl::StatusOr<StepRequest> FromProto(const v1::StepRequest& proto, const wire::Payloads& payloads);
absl::StatusOr<LayerSpec> FromProto(const v1::LayerSpec& proto);
Versions FromProto(const v1::Versions& proto);
absl::StatusOr<MemoryKind> FromProto(v1::Location location);
absl::StatusOr<std::optional<absl::Duration>> TtlOf(bool present,
                                                    const google::protobuf::Duration& ttl);

// These two leave out the client_state, and the second checks all that a new session takes of it.
v1::Session ToProto(const SessionInfo& session);
// With its `client_state` too.
v1::Session ToProtoWithState(const SessionInfo& session, wire::Payloads& payloads);
absl::StatusOr<SessionInfo> FromProto(const v1::Session& proto);
v1::Buffer ToProto(const BufferState& buffer);

}  // namespace attnd::rpc

#endif  // ATTND_SERVER_RPC_CONVERT_H_
