// Element types. Safe to include from device code.

#ifndef ATTND_KERNELS_TYPES_DTYPE_H_
#define ATTND_KERNELS_TYPES_DTYPE_H_

#include <cstdint>

#include "kernels/types/host_device.h"

namespace attnd {

enum class DType : uint8_t { kFloat32, kFloat16, kBFloat16, kInt32, kBool };

ATTND_HOST_DEVICE constexpr int SizeOf(DType dtype) {
  if (dtype == DType::kBool) return 1;
  return dtype == DType::kFloat16 || dtype == DType::kBFloat16 ? 2 : 4;
}

constexpr bool IsFloat(DType dtype) { return dtype != DType::kInt32 && dtype != DType::kBool; }

}  // namespace attnd

#endif  // ATTND_KERNELS_TYPES_DTYPE_H_
