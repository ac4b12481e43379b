#include "proto/wire/codec.h"

#include <cstddef>
#include <cstdint>
#include <string>

#include "absl/strings/str_cat.h"
#include "common/error_info.h"
#include "common/text.h"
#include "grpc/slice.h"
#include "grpcpp/support/proto_buffer_reader.h"
#include "grpcpp/support/slice.h"
#include "proto/wire/transport.h"

namespace attnd::wire {

absl::StatusOr<grpc::ByteBuffer> Encode(const google::protobuf::Message& message) {
  const size_t size = message.ByteSizeLong();
  if (size > kMaxMessageBytes) {
    return WithErrorInfo(
        absl::ResourceExhaustedError(absl::StrCat(
            "The message takes ", FormatBytes(static_cast<int64_t>(size)),
            ", and one can hold 2 GiB. Split the call by batch or heads, or use a session.")),
        {.reason = "CALL_TOO_LARGE"});
  }
  grpc_slice bytes = grpc_slice_malloc(size);
  static_cast<void>(message.SerializeWithCachedSizesToArray(GRPC_SLICE_START_PTR(bytes)));
  const grpc::Slice slice(bytes, grpc::Slice::STEAL_REF);
  return grpc::ByteBuffer(&slice, 1);
}

absl::Status Decode(grpc::ByteBuffer& bytes, google::protobuf::Message& message) {
  bool parsed = false;
  {
    grpc::ProtoBufferReader reader(&bytes);
    parsed = reader.status().ok() && message.ParseFromZeroCopyStream(&reader);
  }
  bytes.Clear();
  if (parsed) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat("The bytes are not an ", std::string(message.GetTypeName()),
                   ". Was it encoded with stubs generated from attnd's protos?"));
}

}  // namespace attnd::wire
