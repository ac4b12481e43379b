#include "embedded/dlpack.h"

#include <cstdint>

#include "absl/strings/string_view.h"
#include "kernels/check/refuse.h"
#include "kernels/check/tensor.h"
#include "kernels/status_macros.h"

namespace attnd::embedded {
namespace {

constexpr int kMostAxes = 8;
constexpr uint8_t kBoolCode = 6;  // kDLBool, which DLPack has had since 0.8.

absl::StatusOr<DType> TypeOf(const char* name, DLDataType type) {
  const auto is = [type](uint8_t code, int bits) {
    return type.code == code && type.bits == bits && type.lanes == 1;
  };
  if (is(kDLBfloat, 16)) return DType::kBFloat16;
  if (is(kDLFloat, 16)) return DType::kFloat16;
  if (is(kDLFloat, 32)) return DType::kFloat32;
  if (is(kDLInt, 32)) return DType::kInt32;
  if (is(kBoolCode, 8)) return DType::kBool;
  return Refuse(name, " must be float32, float16, bfloat16, int32 or bool.");
}

bool IsRowMajor(const DLTensor& tensor) {
  int64_t dense = 1;
  for (int axis = tensor.ndim - 1; axis >= 0 && tensor.strides != nullptr; --axis) {
    if (tensor.shape[axis] != 1 && tensor.strides[axis] != dense) return false;
    dense *= tensor.shape[axis];
  }
  return true;
}

// Gives `found` the strides and the span of a tensor that isn't packed, if the kernels can read it.
bool TakeStrides(absl::string_view name, const DLTensor& tensor, CallerTensor& found) {
  constexpr int64_t kMostStride = int64_t{1}
                                  << 36;  // In elements. TMA takes no more than 2^40 bytes.
  if ((name != "q" && name != "k" && name != "v") || tensor.ndim != 4 ||
      reinterpret_cast<uintptr_t>(found.bytes.data()) % kTensorAlignment != 0) {
    return false;
  }
  const int64_t* shape = tensor.shape;
  const int64_t element = SizeOf(found.type.dtype);
  const int64_t row = shape[kDimAxis] * element;
  if (shape[kBatchAxis] > kMaxSequences || shape[kTokenAxis] > kMaxTokens ||
      shape[kHeadAxis] > kMaxHeads || row > kMaxTokenStride)
    return false;
  // An axis of one element may say anything.
  const auto bytes = [&](int axis, int64_t otherwise) {
    const int64_t stride = tensor.strides[axis];
    if (shape[axis] == 1) return otherwise;
    return stride >= 0 && stride <= kMostStride ? stride * element : -1;
  };
  const int64_t head = bytes(kHeadAxis, RoundUp(row, kTensorAlignment));
  const int64_t token = bytes(kTokenAxis, bytes(kBatchAxis, head));
  if (bytes(kDimAxis, element) != element || head < row || token < row || token > kMaxTokenStride ||
      head % kTensorAlignment != 0 || token % kTensorAlignment != 0) {
    return false;
  }
  const int64_t batch = bytes(kBatchAxis, shape[kTokenAxis] * token);
  const int64_t all_tokens = (shape[kBatchAxis] - 1) * (batch / token) + shape[kTokenAxis];
  if (batch < 0 || batch % token != 0 || all_tokens > kMaxTokens) return false;
  found.strides = {.head = head,
                   .token = static_cast<int32_t>(token),
                   .gap = static_cast<int32_t>(batch / token - shape[kTokenAxis]),
                   .sequence_tokens = static_cast<int32_t>(shape[kTokenAxis])};
  found.bytes = absl::MakeSpan(found.bytes.data(),
                               (all_tokens - 1) * token + (shape[kHeadAxis] - 1) * head + row);
  return true;
}

}  // namespace

absl::StatusOr<CallerTensor> FromDlpack(const attnd_tensor& named, const DeviceInfo& device) {
  const auto& [name, tensor] = named;
  if (tensor.ndim < 0 || tensor.ndim > kMostAxes) {
    return Refuse(name, " has ", tensor.ndim, " axes, but no tensor has over ", kMostAxes, ".");
  }
  CallerTensor found{.is_on_gpu = tensor.device.device_type == kDLCUDA};
  ATTND_ASSIGN_OR_RETURN(found.type.dtype, TypeOf(name, tensor.dtype));
  found.type.shape.assign(tensor.shape, tensor.shape + tensor.ndim);
  ATTND_ASSIGN_OR_RETURN(const int64_t bytes,
                         TensorBytes(name, found.type.dtype, found.type.shape));
  if (bytes > 0 && tensor.data == nullptr) return Refuse(name, " must have data.");
  found.bytes = absl::MakeSpan(static_cast<std::byte*>(tensor.data) + tensor.byte_offset, bytes);
  if (bytes > 0 && !IsRowMajor(tensor) &&
      (found.is_on_gpu != device.is_gpu || !TakeStrides(name, tensor, found))) {
    return Refuse(name, " has strides that the kernels can't follow. Make a contiguous copy.");
  }
  const bool is_on_host =
      tensor.device.device_type == kDLCPU || tensor.device.device_type == kDLCUDAHost;
  if (!is_on_host &&
      !(found.is_on_gpu && device.is_gpu && tensor.device.device_id == device.index)) {
    return Refuse(name, " must be in host memory, or on the engine's device, ", device.device, ".");
  }
  return found;
}

}  // namespace attnd::embedded
