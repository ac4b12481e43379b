// Tensors and results to and from their messages. `name` is what an error calls the thing.

#ifndef ATTND_PROTO_WIRE_TENSOR_H_
#define ATTND_PROTO_WIRE_TENSOR_H_

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "absl/types/span.h"
#include "attnd/v1/attention_service.pb.h"
#include "attnd/v1/tensor.pb.h"
#include "common/host_tensor.h"
#include "kernels/types/geometry.h"
#include "kernels/types/scan_geometry.h"
#include "kernels/types/tensor.h"
#include "proto/wire/codec.h"

namespace attnd::wire {

v1::DataType ToProto(DType dtype);
absl::StatusOr<DType> FromProto(const std::string& name, v1::DataType dtype);

// These set all of a layer's fields but its operator.
void PutGeometry(const Geometry& geometry, v1::LayerSpec& layer);
void PutGeometry(const ScanGeometry& geometry, v1::LayerSpec& layer);

void PutDuration(absl::Duration duration, google::protobuf::Duration& proto);

v1::BufferRange ToProto(const BufferRange& range);
BufferRange FromProto(const v1::BufferRange& range);

// With `payloads` the message borrows the bytes, and `owner` is kept until it has let go of them.
// Without, it holds a copy.
v1::Tensor ToProto(const TensorView& tensor, Payloads* payloads = nullptr,
                   std::shared_ptr<void> owner = nullptr);
// It doesn't check the bytes against the shape.
absl::StatusOr<TensorView> ViewOf(const std::string& name, const v1::Tensor& tensor,
                                  const Payloads& payloads);

// The message's field of this name, which must be of this type. Null if it is not set.
template <typename Field>
const Field* FieldNamed(const google::protobuf::Message& message, const char* name) {
  const auto* field = message.GetDescriptor()->FindFieldByName(name);
  if (!message.GetReflection()->HasField(message, field)) return nullptr;
  return &static_cast<const Field&>(message.GetReflection()->GetMessage(message, field));
}

// Sets it, if it is not set.
template <typename Field>
Field& MutableFieldNamed(google::protobuf::Message& message, const char* name) {
  const auto* field = message.GetDescriptor()->FindFieldByName(name);
  return static_cast<Field&>(*message.GetReflection()->MutableMessage(&message, field));
}

// Moves some of a result's tensors to the fields of the same names.
void PutTensors(absl::Span<const ResultField> fields, AttentionResult& result,
                google::protobuf::Message& message, Payloads& payloads);
// Copies them back.
absl::Status TakeTensors(absl::Span<const ResultField> fields,
                         const google::protobuf::Message& message, const Payloads& payloads,
                         AttentionResult& result);

v1::StageTimes ToProto(const StageTimes& times);
StageTimes FromProto(const v1::StageTimes& times);

}  // namespace attnd::wire

#endif  // ATTND_PROTO_WIRE_TENSOR_H_
