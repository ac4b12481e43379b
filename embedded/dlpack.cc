#include "embedded/dlpack.h"

#include <cstdint>

#include "absl/strings/str_cat.h"
#include "kernels/check/refuse.h"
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
  if (bytes > 0 && (tensor.data == nullptr || !IsRowMajor(tensor))) {
    return Refuse(name, " must have data, and be dense and row-major. Make a contiguous copy.");
  }
  const bool is_on_host =
      tensor.device.device_type == kDLCPU || tensor.device.device_type == kDLCUDAHost;
  if (!is_on_host &&
      !(found.is_on_gpu && device.is_gpu && tensor.device.device_id == device.index)) {
    return Refuse(name, " must be in host memory, or on the engine's device, ", device.device, ".");
  }
  found.bytes = absl::MakeSpan(static_cast<std::byte*>(tensor.data) + tensor.byte_offset, bytes);
  return found;
}

}  // namespace attnd::embedded
