// Conversions between float and the 16-bit types, on the host. They round to nearest even.

#ifndef ATTND_KERNELS_CONVERT_H_
#define ATTND_KERNELS_CONVERT_H_

#include <cstddef>
#include <cstdint>

#include "kernels/types/dtype.h"

namespace attnd {

// `dtype` is a float type, and its bytes need no alignment.
void ToFloats(DType dtype, const std::byte* from, int64_t count, float* to);
void FromFloats(const float* from, int64_t count, DType dtype, std::byte* to);

}  // namespace attnd

#endif  // ATTND_KERNELS_CONVERT_H_
