// Messages to and from gRPC's bytes.
//
// Both ends hand gRPC bytes, not messages. Left to itself, gRPC answers an unparsable request with
// INTERNAL or ends the stream, hides the time that parsing takes, and aborts on a message over
// 2 GiB.

#ifndef ATTND_PROTO_WIRE_CODEC_H_
#define ATTND_PROTO_WIRE_CODEC_H_

#include <cstdint>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "google/protobuf/message.h"
#include "grpcpp/support/byte_buffer.h"

namespace attnd::wire {

// ResourceExhausted if the message is too big to send.
absl::StatusOr<grpc::ByteBuffer> Encode(const google::protobuf::Message& message);

// Two bytes on the wire can take a hundred once parsed, so the fields of a message are counted
// first. This is room for a step of nearly 100,000 sessions.
inline constexpr int64_t kMaxFields = 500'000;

// Releases `bytes`. InvalidArgument if they are not such a message, or hold over kMaxFields.
absl::Status Decode(grpc::ByteBuffer& bytes, google::protobuf::Message& message);

}  // namespace attnd::wire

#endif  // ATTND_PROTO_WIRE_CODEC_H_
