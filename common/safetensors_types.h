// How a safetensors header spells each type.

#ifndef ATTND_COMMON_SAFETENSORS_TYPES_H_
#define ATTND_COMMON_SAFETENSORS_TYPES_H_

#include <algorithm>
#include <array>
#include <utility>

#include "kernels/types/dtype.h"

namespace attnd {

inline constexpr std::array<std::pair<DType, const char*>, 5> kSafetensorsTypes = {{
    {DType::kFloat32, "F32"},
    {DType::kFloat16, "F16"},
    {DType::kBFloat16, "BF16"},
    {DType::kInt32, "I32"},
    {DType::kBool, "BOOL"},
}};

inline const char* SafetensorsName(DType dtype) {
  return std::ranges::find(kSafetensorsTypes, dtype, &std::pair<DType, const char*>::first)->second;
}

}  // namespace attnd

#endif  // ATTND_COMMON_SAFETENSORS_TYPES_H_
