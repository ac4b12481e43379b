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
  layer.set_cache_dtype(geometry.is_int8() ? v1::CACHE_TYPE_INT8 : v1::CACHE_TYPE_UNSPECIFIED);
  layer.set_latent(geometry.is_latent());
}

void PutGeometry(const ScanGeometry& geometry, v1::LayerSpec& layer) {
  PutGeometry(Geometry{geometry.dtype, geometry.query_heads, geometry.key_heads, geometry.key_dim,
                       geometry.value_dim},
              layer);
  layer.set_value_heads(geometry.value_heads);
}

void PutDuration(absl::Duration duration, google::protobuf::Duration& proto) {
  proto.set_seconds(absl::IDivDuration(duration, absl::Seconds(1), &duration));
  proto.set_nanos(static_cast<int32_t>(absl::ToInt64Nanoseconds(duration)));
}

v1::BufferRange ToProto(const BufferRange& range) {
  v1::BufferRange proto;
  proto.set_buffer_id(range.buffer_id);
  proto.set_offset(range.offset);
  return proto;
}

BufferRange FromProto(const v1::BufferRange& range) { return {range.buffer_id(), range.offset()}; }

v1::Tensor ToProto(const TensorView& tensor, Payloads* payloads, std::shared_ptr<void> owner) {
  v1::Tensor proto;
  proto.set_dtype(ToProto(tensor.dtype));
  proto.mutable_shape()->Add(tensor.shape.begin(), tensor.shape.end());
  if (tensor.buffer) {
    *proto.mutable_buffer() = ToProto(*tensor.buffer);
  } else {
    absl::Cord bytes = CordOf(tensor, std::move(owner));
    proto.set_data(payloads != nullptr ? payloads->Add(std::move(bytes)) : std::string(bytes));
  }
  return proto;
}

absl::StatusOr<TensorView> ViewOf(const std::string& name, const v1::Tensor& tensor,
                                  const Payloads& payloads) {
  ATTND_ASSIGN_OR_RETURN(const DType dtype, FromProto(name, tensor.dtype()));
  if (tensor.shape_size() > kMaxRank) {
    return absl::InvalidArgumentError(absl::StrCat(name, " has ", tensor.shape_size(),
                                                   " dimensions, and no tensor needs over 4."));
  }
  return TensorView{
      .dtype = dtype,
      .shape = Shape(tensor.shape().begin(), tensor.shape().end()),
      .pieces = payloads.Of(tensor.data()),
      .buffer = tensor.has_buffer() ? std::optional(FromProto(tensor.buffer())) : std::nullopt};
}

void PutTensors(absl::Span<const ResultField> fields, AttentionResult& result,
                google::protobuf::Message& message, Payloads& payloads) {
  for (const ResultField& field : fields) {
    if (std::optional<HostTensor>& tensor = result.*field.member) {
      const auto moved = std::make_shared<HostTensor>(*std::move(tensor));
      MutableFieldNamed<v1::Tensor>(message, field.name) = ToProto(moved->view(), &payloads, moved);
    }
  }
}

absl::Status TakeTensors(absl::Span<const ResultField> fields,
                         const google::protobuf::Message& message, const Payloads& payloads,
                         AttentionResult& result) {
  for (const ResultField& field : fields) {
    const auto* proto = FieldNamed<v1::Tensor>(message, field.name);
    if (proto == nullptr) continue;
    ATTND_ASSIGN_OR_RETURN(const TensorView view, ViewOf(field.name, *proto, payloads));
    ATTND_RETURN_IF_ERROR(CheckBytes(field.name, view));
    result.*field.member = {view.dtype, view.shape, std::string(view.pieces), view.buffer};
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

StageTimes FromProto(const v1::StageTimes& times) {
  return {.receive = times.receive_seconds(),
          .queue = times.queue_seconds(),
          .copy_in = times.copy_in_seconds(),
          .kernel = times.kernel_seconds(),
          .copy_out = times.copy_out_seconds(),
          .total = times.total_seconds()};
}

}  // namespace attnd::wire
