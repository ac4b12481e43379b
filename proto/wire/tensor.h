// Tensors and results to and from their messages. `name` is what an error calls the thing.

#ifndef ATTND_PROTO_WIRE_TENSOR_H_
#define ATTND_PROTO_WIRE_TENSOR_H_

#include <string>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "attnd/v1/attention_service.pb.h"
#include "attnd/v1/tensor.pb.h"
#include "common/host_tensor.h"
#include "kernels/geometry.h"
#include "kernels/scan_geometry.h"
#include "kernels/tensor.h"

namespace attnd::wire {

v1::DataType ToProto(DType dtype);
absl::StatusOr<DType> FromProto(const std::string& name, v1::DataType dtype);

// These set all of a layer's fields but its operator.
void PutGeometry(const Geometry& geometry, v1::LayerSpec& layer);
void PutGeometry(const ScanGeometry& geometry, v1::LayerSpec& layer);

// Copies the bytes.
v1::Tensor ToProto(const TensorView& tensor);
// Points into the message. It doesn't check the bytes against the shape.
absl::StatusOr<TensorView> ViewOf(const std::string& name, const v1::Tensor& tensor);

// The message's tensor of this name, which it must have a field for. Null if it is not set.
const v1::Tensor* TensorNamed(const google::protobuf::Message& message, const char* name);
// Sets it, if it is not set.
v1::Tensor& MutableTensorNamed(google::protobuf::Message& message, const char* name);

// These move the bytes of some of a result's tensors, to or from the fields of the same names.
void PutTensors(absl::Span<const ResultField> fields, AttentionResult& result,
                google::protobuf::Message& message);
absl::Status TakeTensors(absl::Span<const ResultField> fields, google::protobuf::Message& message,
                         AttentionResult& result);

v1::StageTimes ToProto(const StageTimes& times);
// Moves the bytes.
absl::StatusOr<AttentionResult> TakeResult(v1::Outputs& outputs, const v1::StageTimes& times);

}  // namespace attnd::wire

#endif  // ATTND_PROTO_WIRE_TENSOR_H_
