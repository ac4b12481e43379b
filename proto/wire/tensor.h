// Tensors and results to and from their messages. `name` is what an error calls the thing.

#ifndef ATTND_PROTO_WIRE_TENSOR_H_
#define ATTND_PROTO_WIRE_TENSOR_H_

#include <string>

#include "absl/status/statusor.h"
#include "attnd/v1/attention_service.pb.h"
#include "attnd/v1/tensor.pb.h"
#include "common/host_tensor.h"
#include "kernels/tensor.h"

namespace attnd::wire {

v1::DataType ToProto(DType dtype);
absl::StatusOr<DType> FromProto(const std::string& name, v1::DataType dtype);

// Copies the bytes.
v1::Tensor ToProto(const TensorView& tensor);
// Points into the message. It doesn't check the bytes against the shape.
absl::StatusOr<TensorView> ViewOf(const std::string& name, const v1::Tensor& tensor);

// These two move the bytes.
void PutResult(AttentionResult result, v1::Outputs& outputs, v1::StageTimes& times);
absl::StatusOr<AttentionResult> TakeResult(v1::Outputs& outputs, const v1::StageTimes& times);

}  // namespace attnd::wire

#endif  // ATTND_PROTO_WIRE_TENSOR_H_
