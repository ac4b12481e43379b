// Errors on the wire. Each conversion keeps the code, the message and the ErrorInfo.

#ifndef ATTND_PROTO_WIRE_STATUS_H_
#define ATTND_PROTO_WIRE_STATUS_H_

#include "absl/status/status.h"
#include "attnd/v1/attention_service.pb.h"
#include "grpcpp/support/status.h"

namespace attnd::wire {

grpc::Status ToGrpc(const absl::Status& status);
absl::Status FromGrpc(const grpc::Status& status);

v1::Refusal ToRefusal(const absl::Status& error);
// Never OK.
absl::Status FromRefusal(const v1::Refusal& refusal);

}  // namespace attnd::wire

#endif  // ATTND_PROTO_WIRE_STATUS_H_
