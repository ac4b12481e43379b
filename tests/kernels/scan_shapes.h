// Short names for what the tests of scans are made of.

#ifndef ATTND_TESTS_KERNELS_SCAN_SHAPES_H_
#define ATTND_TESTS_KERNELS_SCAN_SHAPES_H_

#include <utility>

#include "tests/kernels/scan.h"

namespace attnd::kernel_test {

inline constexpr DType kBf16 = DType::kBFloat16;
inline constexpr DType kF16 = DType::kFloat16;
inline constexpr DType kF32 = DType::kFloat32;

inline const Operator kLinear{Linear{}};
inline const Operator kGatedLinear{GatedLinear{}};
inline const Operator kDelta{DeltaRule{.normalize_qk = true}};
inline const Operator kRawDelta{DeltaRule{}};

inline constexpr Gate kGates[] = {Gate::kNone, Gate::kPerHead, Gate::kPerChannel};

inline ScanGeometry Sizes(int32_t key_heads, int32_t value_heads, int32_t key_dim,
                          int32_t value_dim, Gate gate = Gate::kNone, DType dtype = kBf16) {
  return {dtype, key_heads, key_heads, value_heads, key_dim, value_dim, gate, kF32, dtype};
}

inline Scan ForwardOnly(Scan scan) { return Without(std::move(scan), {"d_out", "d_state"}); }
inline Scan FromZero(Scan scan) { return Without(std::move(scan), {"initial_state", "d_state"}); }

}  // namespace attnd::kernel_test

#endif  // ATTND_TESTS_KERNELS_SCAN_SHAPES_H_
