#include "proto/wire/tensor.h"

#include <array>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "kernels/status_macros.h"

namespace attnd::wire {
namespace {

constexpr std::array<std::pair<DType, v1::DataType>, 5> kTypes = {{
    {DType::kFloat32, v1::DATA_TYPE_FLOAT32},
    {DType::kFloat16, v1::DATA_TYPE_FLOAT16},
    {DType::kBFloat16, v1::DATA_TYPE_BFLOAT16},
    {DType::kInt32, v1::DATA_TYPE_INT32},
    {DType::kBool, v1::DATA_TYPE_BOOL},
}};

// Far more than any tensor has, and few enough to print.
constexpr int kMaxRank = 16;

v1::Tensor MakeProto(DType dtype, const Shape& shape, std::string bytes) {
  v1::Tensor proto;
  proto.set_dtype(ToProto(dtype));
  proto.mutable_shape()->Add(shape.begin(), shape.end());
  proto.set_data(std::move(bytes));
  return proto;
}

v1::Tensor Put(HostTensor& tensor) {
  return MakeProto(tensor.dtype, tensor.shape, std::move(tensor.bytes));
}

absl::StatusOr<HostTensor> Take(const std::string& name, v1::Tensor& proto) {
  ATTND_ASSIGN_OR_RETURN(const TensorView view, ViewOf(name, proto));
  ATTND_RETURN_IF_ERROR(CheckBytes(name, view));
  return HostTensor{view.dtype, view.shape, std::move(*proto.mutable_data())};
}

}  // namespace

v1::DataType ToProto(DType dtype) {
  for (const auto& [ours, theirs] : kTypes) {
    if (ours == dtype) return theirs;
  }
  return v1::DATA_TYPE_UNSPECIFIED;
}

absl::StatusOr<DType> FromProto(const std::string& name, v1::DataType dtype) {
  for (const auto& [ours, theirs] : kTypes) {
    if (theirs == dtype) return ours;
  }
  if (dtype == v1::DATA_TYPE_UNSPECIFIED) {
    return absl::InvalidArgumentError(
        absl::StrCat(name, " has no dtype. Set one, such as DATA_TYPE_BFLOAT16."));
  }
  return absl::InvalidArgumentError(
      absl::StrCat(name, " has the unknown dtype ", static_cast<int>(dtype),
                   ". The dtypes are float32, float16, bfloat16, int32 and bool."));
}

v1::Tensor ToProto(const TensorView& tensor) {
  return MakeProto(tensor.dtype, tensor.shape,
                   {reinterpret_cast<const char*>(tensor.bytes.begin()),
                    reinterpret_cast<const char*>(tensor.bytes.end())});
}

absl::StatusOr<TensorView> ViewOf(const std::string& name, const v1::Tensor& tensor) {
  ATTND_ASSIGN_OR_RETURN(const DType dtype, FromProto(name, tensor.dtype()));
  if (tensor.shape_size() > kMaxRank) {
    return absl::InvalidArgumentError(absl::StrCat(name, " has ", tensor.shape_size(),
                                                   " dimensions, and no tensor needs over 4."));
  }
  return TensorView{.dtype = dtype,
                    .shape = Shape(tensor.shape().begin(), tensor.shape().end()),
                    .bytes = AsBytes(tensor.data())};
}

void PutResult(AttentionResult result, v1::Outputs& outputs, v1::StageTimes& times) {
  if (result.out) *outputs.mutable_out() = Put(*result.out);
  if (result.lse) *outputs.mutable_lse() = Put(*result.lse);
  times.set_receive_seconds(result.times.receive);
  times.set_queue_seconds(result.times.queue);
  times.set_copy_in_seconds(result.times.copy_in);
  times.set_kernel_seconds(result.times.kernel);
  times.set_copy_out_seconds(result.times.copy_out);
  times.set_total_seconds(result.times.total);
}

absl::StatusOr<AttentionResult> TakeResult(v1::Outputs& outputs, const v1::StageTimes& times) {
  AttentionResult result{.times = {.receive = times.receive_seconds(),
                                   .queue = times.queue_seconds(),
                                   .copy_in = times.copy_in_seconds(),
                                   .kernel = times.kernel_seconds(),
                                   .copy_out = times.copy_out_seconds(),
                                   .total = times.total_seconds()}};
  if (outputs.has_out()) {
    ATTND_ASSIGN_OR_RETURN(result.out, Take("out", *outputs.mutable_out()));
  }
  if (outputs.has_lse()) {
    ATTND_ASSIGN_OR_RETURN(result.lse, Take("lse", *outputs.mutable_lse()));
  }
  return result;
}

}  // namespace attnd::wire
