// The tile shapes of the Hopper kernel, the reasons for them, and which one a sequence gets.

#ifndef ATTND_KERNELS_CUDA_SOFTMAX_HOPPER_SHAPES_H_
#define ATTND_KERNELS_CUDA_SOFTMAX_HOPPER_SHAPES_H_

#include <cstdint>
#include <numeric>

#include "kernels/geometry.h"
#include "kernels/softmax/work.h"

namespace attnd::cuda::hopper {

enum class Form : uint8_t {
  // Many queries that see much the same keys. Bound by the tensor cores.
  kWide,
  // Two slices that see the same listed blocks: a 128-token row of a map.
  kPaired,
  // Slices that each see their own blocks. Bound by L2, so a block that several want is loaded
  // once, and the others pass it by.
  kSparse,
  // Few queries and many keys. Bound by device memory, so shared memory goes to loads in flight.
  kDecode,
};

struct Shape {
  int slices = 1;  // Each is computed by a warpgroup.
  int blocks_per_step = 1;
  int stages = 2;        // Steps of keys and values that shared memory holds.
  int query_stages = 1;  // Tiles of queries that it holds.
};

// Shared memory is 227 KB. A slice of queries, or a block of keys or of values, is dim / 8 KB. At
// dim 256 the output alone is 128 registers a thread, which leaves room for two slices and one
// block.
constexpr Shape ShapeOf(Form form, int dim) {
  if (dim == 256) return form == Form::kDecode ? Shape{.stages = 3} : Shape{.slices = 2};
  switch (form) {
    case Form::kWide:
      // Three warpgroups keep the tensor cores busier than two that overlap their own softmax with
      // their products, and each load serves half as many rows again.
      return {.slices = 3, .blocks_per_step = 2};
    case Form::kPaired:
      return {.slices = 2, .blocks_per_step = 2, .stages = 3};
    case Form::kSparse:
      // More slices share more loads. Four don't fit in the registers.
      return {.slices = 3, .stages = 5};
    case Form::kDecode:
      return {.blocks_per_step = 2, .stages = dim == 64 ? 4 : 2, .query_stages = 2};
  }
  return {};
}

// A decode tile is split only beyond this many keys. Splitting can't depend on the batch, and costs
// a full one about 3%; a lone sequence of this length takes some tens of microseconds unsplit.
inline constexpr int kDecodePartKeys = 4096;

// A backward tile has a warpgroup for each block of keys. Its dK, dV, S and dP take 192 registers a
// thread at dim 128, which leaves room for two warpgroups; at dim 256 they don't fit.
inline constexpr int kBackwardKeyBlocks = 2;
inline constexpr int kLargestBackwardDim = 128;

// A larger softcap would magnify the error of the kernel's tanh.
inline constexpr float kLargestSoftcap = 256;

inline bool Serves(const Geometry& g, const softmax::Logits& logits) {
  if (logits.capped && logits.factor > kLargestSoftcap) return false;
  return SizeOf(g.dtype) == 2 && g.key_dim == g.value_dim &&
         (g.key_dim == 64 || g.key_dim == 128 || g.key_dim == 256);
}

inline Form FormOf(const Geometry& g, const softmax::Pattern& pattern, int32_t queries) {
  if (pattern.listed()) {
    for (const Form form : {Form::kWide, Form::kPaired}) {
      const int32_t rows = ShapeOf(form, g.key_dim).slices * softmax::kSliceRows;
      if (pattern.cell_tokens() % rows == 0) return form;
    }
    return Form::kSparse;
  }
  return queries <= softmax::kSliceRows / softmax::MostPackedHeads(g) ? Form::kDecode : Form::kWide;
}

// One thread block runs on each multiprocessor.
inline softmax::Tiling ChooseTiling(const Geometry& g, const softmax::Pattern& pattern,
                                    int32_t queries, int32_t multiprocessors) {
  const Form form = FormOf(g, pattern, queries);
  const Shape shape = ShapeOf(form, g.key_dim);
  // A list is for one head. A wide tile packs only as many heads as leave no row idle.
  const int32_t packed_heads = pattern.listed()        ? 1
                               : form == Form::kDecode ? softmax::MostPackedHeads(g)
                                                       : std::gcd(g.group(), softmax::kSliceRows);
  softmax::Tiling tiling{.slices = shape.slices,
                         .packed_heads = packed_heads,
                         .blocks_per_step = shape.blocks_per_step,
                         .workers = multiprocessors};
  if (form == Form::kDecode)
    tiling.steps_in_part = kDecodePartKeys / (shape.blocks_per_step * kPageTokens);
  return tiling;
}

}  // namespace attnd::cuda::hopper

#endif  // ATTND_KERNELS_CUDA_SOFTMAX_HOPPER_SHAPES_H_
