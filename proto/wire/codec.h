// Messages to and from bytes, with no copy of the tensors in them.
//
// Protobuf would copy each tensor into a string of its own. So the codec walks a message's
// encoding, and swaps the contents of each `bytes` field for a number. Protobuf only sees the few
// bytes that are left, and the contents stay where they are, as pieces of a Cord. On the wire the
// message is byte for byte that of a generated stub.
//
// Both ends hand gRPC bytes for other reasons too. Left to itself, it answers an unparsable request
// with INTERNAL or ends the stream, hides the time that parsing takes, and aborts on a message over
// 2 GiB.

#ifndef ATTND_PROTO_WIRE_CODEC_H_
#define ATTND_PROTO_WIRE_CODEC_H_

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/cord.h"
#include "google/protobuf/message.h"

namespace attnd::wire {

// The contents of one message's `bytes` fields.
class Payloads {
 public:
  // Returns what to put in the field.
  std::string Add(absl::Cord contents);
  // Takes what is in the field. That of an unset field is empty.
  absl::Cord Of(absl::string_view field) const;

 private:
  std::vector<absl::Cord> contents_;
};

// For both of these, a message with no `payloads` holds its own bytes.

// ResourceExhausted if the message is too big to send.
absl::StatusOr<absl::Cord> Encode(const google::protobuf::Message& message,
                                  const Payloads* payloads = nullptr);

// Two bytes on the wire can take a hundred once parsed, so the fields of a message are counted
// first. This is room for a step of nearly 100,000 sessions.
inline constexpr int64_t kMaxFields = 500'000;

// InvalidArgument if the bytes are not such a message, or hold over kMaxFields.
absl::Status Decode(const absl::Cord& bytes, google::protobuf::Message& message,
                    Payloads* payloads = nullptr);

}  // namespace attnd::wire

#endif  // ATTND_PROTO_WIRE_CODEC_H_
