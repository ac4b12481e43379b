#include "proto/wire/codec.h"

#include <cstddef>
#include <cstdint>
#include <string>

#include "absl/strings/str_cat.h"
#include "common/error_info.h"
#include "common/text.h"
#include "google/protobuf/descriptor.h"
#include "google/protobuf/io/coded_stream.h"
#include "google/protobuf/wire_format_lite.h"
#include "grpc/slice.h"
#include "grpcpp/support/proto_buffer_reader.h"
#include "grpcpp/support/slice.h"
#include "kernels/status_macros.h"
#include "proto/wire/transport.h"

namespace attnd::wire {
namespace {

using google::protobuf::Descriptor;
using google::protobuf::FieldDescriptor;
using google::protobuf::internal::WireFormatLite;
using google::protobuf::io::CodedInputStream;

// Counts a message's fields at every depth, and each byte of a packed list as one. False if the
// message is malformed, or as soon as there are too many.
bool CountFields(CodedInputStream& in, const Descriptor& type, int64_t& fields) {
  while (const uint32_t tag = in.ReadTag()) {
    if (++fields > kMaxFields) return false;
    const WireFormatLite::WireType kind = WireFormatLite::GetTagWireType(tag);
    // Proto3 has no groups, and one could hide any number of fields.
    if (kind == WireFormatLite::WIRETYPE_START_GROUP) return false;
    const FieldDescriptor* field = type.FindFieldByNumber(WireFormatLite::GetTagFieldNumber(tag));
    if (field == nullptr || kind != WireFormatLite::WIRETYPE_LENGTH_DELIMITED) {
      if (!WireFormatLite::SkipField(&in, tag)) return false;
      continue;
    }
    int size = 0;
    if (!in.ReadVarintSizeAsInt(&size)) return false;
    if (field->message_type() == nullptr) {
      if (field->is_packable()) fields += size;
      if (fields > kMaxFields || !in.Skip(size)) return false;
      continue;
    }
    const CodedInputStream::Limit outer = in.PushLimit(size);
    if (!CountFields(in, *field->message_type(), fields)) return false;
    in.PopLimit(outer);
  }
  return in.ConsumedEntireMessage();
}

absl::Status NotA(const Descriptor& type) {
  return absl::InvalidArgumentError(
      absl::StrCat("The bytes are not an ", std::string(type.full_name()),
                   ". Was it encoded with stubs generated from attnd's protos?"));
}

absl::Status CheckFieldCount(grpc::ByteBuffer& bytes, const Descriptor& type) {
  if (bytes.Length() <= kMaxFields) return absl::OkStatus();
  grpc::ProtoBufferReader reader(&bytes);
  CodedInputStream in(&reader);
  int64_t fields = 0;
  if (CountFields(in, type, fields)) return absl::OkStatus();
  if (fields <= kMaxFields) return NotA(type);
  return absl::InvalidArgumentError(absl::StrCat("The ", std::string(type.full_name()),
                                                 " has over ", kMaxFields,
                                                 " fields and list items. Name fewer sessions in a "
                                                 "call, and send numbers as a tensor's data."));
}

absl::Status Parse(grpc::ByteBuffer& bytes, google::protobuf::Message& message) {
  const Descriptor& type = *message.GetDescriptor();
  ATTND_RETURN_IF_ERROR(CheckFieldCount(bytes, type));
  grpc::ProtoBufferReader reader(&bytes);
  if (reader.status().ok() && message.ParseFromZeroCopyStream(&reader)) return absl::OkStatus();
  return NotA(type);
}

}  // namespace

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
  absl::Status status = Parse(bytes, message);
  bytes.Clear();
  return status;
}

}  // namespace attnd::wire
