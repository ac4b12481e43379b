// Which calls the float32 kernels serve, and their tiles.

#ifndef ATTND_KERNELS_CUDA_SOFTMAX_FLOAT32_SHAPES_H_
#define ATTND_KERNELS_CUDA_SOFTMAX_FLOAT32_SHAPES_H_

#include <cstdint>
#include <type_traits>

#include "kernels/cuda/softmax/portable/shapes.h"

namespace attnd::cuda::float32 {

// Dims are padded with zeros to 64, 128 or 256.
inline bool Serves(const Geometry& g) {
  return g.dtype == DType::kFloat32 && !g.is_int8() && g.larger_dim() <= 256;
}

// Calls `f` with the padded dim, as a constant.
template <typename F>
auto WithDim(const Geometry& g, F f) {
  if (g.larger_dim() <= 64) return f(std::integral_constant<int, 64>{});
  if (g.larger_dim() <= 128) return f(std::integral_constant<int, 128>{});
  return f(std::integral_constant<int, 256>{});
}

// The tensor cores are slow enough in TF32 that a warp needs only 16 rows, so a tile is one slice.
inline softmax::Tiling ChooseTiling(const Geometry& g, const softmax::Pattern& pattern,
                                    int32_t queries, int32_t multiprocessors) {
  softmax::Tiling tiling = portable::ChooseTiling(g, pattern, queries, multiprocessors);
  tiling.slices = 1;
  return tiling;
}

inline constexpr int32_t kBackwardKeyBlocks = 1;

}  // namespace attnd::cuda::float32

#endif  // ATTND_KERNELS_CUDA_SOFTMAX_FLOAT32_SHAPES_H_
