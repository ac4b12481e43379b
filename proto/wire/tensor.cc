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

void PutGeometry(const Geometry& geometry, v1::LayerSpec& layer) {
  layer.set_dtype(ToProto(geometry.dtype));
  layer.set_query_heads(geometry.query_heads);
  layer.set_kv_heads(geometry.kv_heads);
  layer.set_key_dim(geometry.key_dim);
  layer.set_value_dim(geometry.value_dim);
}

void PutGeometry(const ScanGeometry& geometry, v1::LayerSpec& layer) {
  PutGeometry(Geometry{geometry.dtype, geometry.query_heads, geometry.key_heads, geometry.key_dim,
                       geometry.value_dim},
              layer);
  layer.set_value_heads(geometry.value_heads);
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

const v1::Tensor* TensorNamed(const google::protobuf::Message& message, const char* name) {
  const auto* field = message.GetDescriptor()->FindFieldByName(name);
  if (!message.GetReflection()->HasField(message, field)) return nullptr;
  return &static_cast<const v1::Tensor&>(message.GetReflection()->GetMessage(message, field));
}

v1::Tensor& MutableTensorNamed(google::protobuf::Message& message, const char* name) {
  const auto* field = message.GetDescriptor()->FindFieldByName(name);
  return static_cast<v1::Tensor&>(*message.GetReflection()->MutableMessage(&message, field));
}

void PutTensors(absl::Span<const ResultField> fields, AttentionResult& result,
                google::protobuf::Message& message) {
  for (const auto& [name, member] : fields) {
    if (std::optional<HostTensor>& tensor = result.*member) {
      MutableTensorNamed(message, name) =
          MakeProto(tensor->dtype, tensor->shape, std::move(tensor->bytes));
    }
  }
}

absl::Status TakeTensors(absl::Span<const ResultField> fields, google::protobuf::Message& message,
                         AttentionResult& result) {
  for (const auto& [name, member] : fields) {
    if (TensorNamed(message, name) == nullptr) continue;
    ATTND_ASSIGN_OR_RETURN(result.*member, Take(name, MutableTensorNamed(message, name)));
  }
  return absl::OkStatus();
}

v1::StageTimes ToProto(const StageTimes& times) {
  v1::StageTimes proto;
  proto.set_receive_seconds(times.receive);
  proto.set_queue_seconds(times.queue);
  proto.set_copy_in_seconds(times.copy_in);
  proto.set_kernel_seconds(times.kernel);
  proto.set_copy_out_seconds(times.copy_out);
  proto.set_total_seconds(times.total);
  return proto;
}

absl::StatusOr<AttentionResult> TakeResult(v1::Outputs& outputs, const v1::StageTimes& times) {
  AttentionResult result{.times = {.receive = times.receive_seconds(),
                                   .queue = times.queue_seconds(),
                                   .copy_in = times.copy_in_seconds(),
                                   .kernel = times.kernel_seconds(),
                                   .copy_out = times.copy_out_seconds(),
                                   .total = times.total_seconds()}};
  ATTND_RETURN_IF_ERROR(TakeTensors(kOutputFields, outputs, result));
  return result;
}

}  // namespace attnd::wire
