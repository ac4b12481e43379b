// Messages to and from gRPC's bytes.
//
// Both ends hand gRPC bytes, not messages. Left to itself, gRPC answers an unparsable request with
// INTERNAL or ends the stream, hides the time that parsing takes, and aborts on a message over
// 2 GiB.

#ifndef ATTND_PROTO_WIRE_CODEC_H_
#define ATTND_PROTO_WIRE_CODEC_H_

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "google/protobuf/message.h"
#include "grpcpp/support/byte_buffer.h"

namespace attnd::wire {

// ResourceExhausted if the message is too big to send.
absl::StatusOr<grpc::ByteBuffer> Encode(const google::protobuf::Message& message);

// Releases `bytes`. InvalidArgument if they are not such a message.
absl::Status Decode(grpc::ByteBuffer& bytes, google::protobuf::Message& message);

}  // namespace attnd::wire

#endif  // ATTND_PROTO_WIRE_CODEC_H_
