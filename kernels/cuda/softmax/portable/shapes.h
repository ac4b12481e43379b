// The tile shapes of the portable kernels, the reasons for them, and which one a sequence gets.

#ifndef ATTND_KERNELS_CUDA_SOFTMAX_PORTABLE_SHAPES_H_
#define ATTND_KERNELS_CUDA_SOFTMAX_PORTABLE_SHAPES_H_

#include <cstdint>
#include <numeric>

#include "kernels/cuda/chain.h"
#include "kernels/plan/softmax/work.h"
#include "kernels/types/geometry.h"

namespace attnd::cuda::portable {

// Thread blocks that a multiprocessor with enough shared memory runs at once.
inline constexpr int kResidentBlocks = 2;

// A decode tile is cut into parts of at least this many keys. One warp computes it, so a
// multiprocessor needs several to keep up with device memory.
inline constexpr int kDecodePartKeys = 256;

// A larger softcap would magnify the error of the kernels' tanh.
inline bool Serves(const softmax::Logits& logits) {
  constexpr float kLargestSoftcap = 256;
  return !(logits.capped && logits.factor * logits.gain > kLargestSoftcap);
}

// Dims are padded with zeros to 64, 128 or 256.
inline bool Serves(const Geometry& g, const softmax::Logits& logits) {
  return (SizeOf(g.dtype) == 2 || g.is_int8()) && g.larger_dim() <= 256 && Serves(logits);
}

// Each warp reads all of a step's keys and values from shared memory, which keeps up with the
// tensor cores only if the warp has 32 rows: two slices among four warps. At dim 256 their output
// would not fit in the registers, nor would their modifiers, and slices that see different blocks
// would take turns.
inline softmax::Tiling ChooseTiling(const Geometry& g, const softmax::Pattern& pattern,
                                    int32_t queries, int32_t multiprocessors,
                                    bool modifies = false) {
  softmax::Tiling tiling{.workers = kResidentBlocks * multiprocessors};
  const int32_t most_slices = g.larger_dim() > 128 || modifies ? 1 : 2;
  if (pattern.listed()) {
    if (pattern.cell_tokens() % (2 * softmax::kSliceRows) == 0) tiling.slices = most_slices;
  } else if (queries <= softmax::kSliceRows / softmax::MostPackedHeads(g)) {
    tiling.packed_heads = softmax::MostPackedHeads(g);
    tiling.decode_part_steps = kDecodePartKeys / kPageTokens;
  } else {
    tiling.slices = most_slices;
    tiling.packed_heads = std::gcd(g.group(), softmax::kSliceRows);
  }
  return tiling;
}

// A backward tile has as many keys as the registers hold gradients for. The more there are, the
// less often each query's sum is added to.
constexpr int32_t BackwardKeyBlocks(int32_t dim) { return dim > 128 ? 1 : 2; }

}  // namespace attnd::cuda::portable

#endif  // ATTND_KERNELS_CUDA_SOFTMAX_PORTABLE_SHAPES_H_
