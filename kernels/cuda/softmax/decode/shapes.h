// Which sequences the decode kernels take, their shapes, and the reasons for them.

#ifndef ATTND_KERNELS_CUDA_SOFTMAX_DECODE_SHAPES_H_
#define ATTND_KERNELS_CUDA_SOFTMAX_DECODE_SHAPES_H_

#include <algorithm>
#include <cstdint>

#include "kernels/cuda/softmax/hopper/shapes.h"
#include "kernels/plan/softmax/work.h"

namespace attnd::cuda::decode {

using hopper::Counters;

// A product takes this many rows, which are queries of the heads that share a key head.
inline constexpr int kBandRows = 8;

// DeepSeek's and Kimi's. Smaller latent dims are padded to these.
inline constexpr int kLatentKeyDim = 576;
inline constexpr int kLatentValueDim = 512;

// Zero if the kernel is not built for these dims. Rows must be whole 16-byte vectors.
inline int PaddedDim(const Geometry& g) {
  const bool has_vectors = g.PageKeyStride() % 16 == 0 && g.value_dim % (g.is_int8() ? 16 : 8) == 0;
  if (!has_vectors || (SizeOf(g.dtype) != 2 && !g.is_int8())) return 0;
  for (const int dim : {64, 128, 256}) {
    if (g.larger_dim() <= dim) return dim;
  }
  const bool fits = g.is_latent() && g.key_dim <= kLatentKeyDim && g.value_dim <= kLatentValueDim;
  return fits ? kLatentKeyDim : 0;
}

// The queries stay in registers, 64 of them at most.
constexpr int MostBands(int dim) { return dim <= 128 ? 4 : dim == 256 ? 2 : 1; }

// One band leaves registers for more thread blocks, unless shared memory has no room for them.
constexpr int BandsFor(int dim, int rows) {
  return dim <= 128 && rows <= kBandRows ? 1 : MostBands(dim);
}

// Thread blocks that share a multiprocessor. Each one's start and end hide behind the others'
// loads.
constexpr int ResidentBlocks(int dim, int bands) { return dim <= 128 && bands == 1 ? 4 : 2; }

inline int StepBytes(const Geometry& g) {
  return kPageTokens * PaddedDim(g) * (g.is_int8() ? 2 : 4);
}

// Steps whose loads a thread block has in flight. A multiprocessor's then come to 128 KB.
inline constexpr int kMostDepth = 4;
inline int DepthOf(const Geometry& g, int bands) {
  return std::clamp((128 << 10) / ResidentBlocks(PaddedDim(g), bands) / StepBytes(g), 1,
                    kMostDepth);
}

inline int32_t PackedHeads(const Geometry& g) {
  int32_t heads = std::min(g.group(), MostBands(PaddedDim(g)) * kBandRows);
  while (g.group() % heads != 0) --heads;
  return heads;
}

// Of a sequence whose pattern is not listed: whether one tile holds all its queries.
inline bool Serves(const Geometry& g, int32_t queries) {
  return PaddedDim(g) > 0 && queries <= MostBands(PaddedDim(g)) * kBandRows / PackedHeads(g);
}

// A tiling's form is this plus its bands, which sets it apart from any of Hopper's.
inline constexpr int kFirstForm = 128;
inline int BandsOf(const softmax::Tiling& tiling) { return std::max(0, tiling.form - kFirstForm); }

inline softmax::Tiling ChooseTiling(const Geometry& g, int32_t queries, int32_t multiprocessors) {
  // The least that a part reads for each band: enough to repay folding it, and some microseconds'
  // work.
  constexpr int kPartBytes = 128 << 10;
  const int bands = BandsFor(PaddedDim(g), queries * PackedHeads(g));
  return {.packed_heads = PackedHeads(g),
          .workers = multiprocessors * ResidentBlocks(PaddedDim(g), bands) / 2,
          .decode_part_steps = std::max(2, bands * kPartBytes / StepBytes(g)),
          .folds = true,
          .form = static_cast<uint8_t>(kFirstForm + bands),
          .rotates = g.is_int8()};
}

// The thread block that ends a tile's last part merges them all, which saves a launch. In a round
// of loads each thread has four columns of this many parts.
inline constexpr int kPartsInRound = 16;

// The merge's own kernel is sooner if that would take many rounds.
inline bool MergesItself(const softmax::Work& work) {
  constexpr int kMostRounds = 3;
  constexpr int kColumnsInRound = 4 * 128;
  const int columns = work.most_queries * work.tiling.packed_heads * work.geometry.value_dim;
  return work.merge_count <= Counters::kMostMerges &&
         CeilDiv(columns, kColumnsInRound) * CeilDiv(work.most_parts, kPartsInRound) <= kMostRounds;
}

// A latent tile has its multiprocessor to itself, so nothing hides its start and its end. Parts
// half as long would cost a full batch a tenth, though a lone short sequence would end sooner.
inline constexpr int kLatentPartSteps = 32;

// Hopper's kernel for latent pages takes any number of queries, a slice at a time.
inline softmax::Tiling ChooseLatentTiling(const Geometry& g, int32_t queries,
                                          int32_t multiprocessors) {
  softmax::Tiling tiling{.packed_heads = softmax::MostPackedHeads(g), .workers = multiprocessors};
  if (queries <= tiling.slice_tokens()) tiling.decode_part_steps = kLatentPartSteps;
  return tiling;
}

}  // namespace attnd::cuda::decode

#endif  // ATTND_KERNELS_CUDA_SOFTMAX_DECODE_SHAPES_H_
