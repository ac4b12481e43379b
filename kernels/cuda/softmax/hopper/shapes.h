// The tile shapes of the Hopper kernel, the reasons for them, and which one a sequence gets.

#ifndef ATTND_KERNELS_CUDA_SOFTMAX_HOPPER_SHAPES_H_
#define ATTND_KERNELS_CUDA_SOFTMAX_HOPPER_SHAPES_H_

#include <algorithm>
#include <cstdint>
#include <numeric>

#include "kernels/plan/softmax/work.h"
#include "kernels/types/geometry.h"

namespace attnd::cuda::hopper {

enum class Form : uint8_t {
  // Many queries that see much the same keys. Bound by the tensor cores.
  kWide,
  // Two slices that see the same blocks: a 128-token row of a map, or a short sequence.
  kPaired,
  // Slices that each see their own blocks. Bound by L2, so a block that several want is loaded
  // once, and the others pass it by.
  kSparse,
  // Few queries and many keys. Bound by device memory, so shared memory goes to loads in flight.
  kDecode,
  // Any queries of a call with Modifiers, at dims up to 128. Shared memory also holds their bias.
  kModified,
};

struct Shape {
  int slices = 1;  // Each is computed by a warpgroup.
  int blocks_per_step = 1;
  int stages = 2;        // Steps of keys and values that shared memory holds.
  int query_stages = 1;  // Tiles of queries that it holds.
  int resident = 1;      // Thread blocks that share a multiprocessor.
};

// The dims that a kernel is built for. TMA pads a call's own with zeros, and reads nothing for
// them.
struct Dims {
  int key;
  int value;
};

// Only the forms that the tensor cores bound have the dims between the powers of two.
constexpr Dims PaddedDims(int key_dim, int value_dim, bool exact) {
  const int larger = std::max(key_dim, value_dim);
  if (larger <= 64) return {64, 64};
  if (larger <= 96 && exact) return {96, 96};
  if (larger <= 128) return {128, 128};
  if (key_dim <= 192 && value_dim <= 128 && exact) return {192, 128};
  return {256, 256};
}

constexpr bool HasExactDims(Form form) { return form == Form::kWide || form == Form::kPaired; }

// Shared memory is 227 KB. A slice of queries, or a block of keys or of values, is 8 KB for each 64
// dims. At dim 256 the output alone is 128 registers a thread, which leaves room for two slices and
// one block.
constexpr Shape ShapeOf(Form form, Dims dims) {
  if (dims.key == 256) return form == Form::kDecode ? Shape{.stages = 3} : Shape{.slices = 2};
  if (dims.key == 192) return {.slices = 2, .blocks_per_step = 2};
  const bool small = dims.key == 64;
  switch (form) {
    case Form::kWide:
      // Three warpgroups keep the tensor cores busier than two that overlap their own softmax with
      // their products, and each load serves half as many rows again.
      return {.slices = 3, .blocks_per_step = 2, .stages = small ? 4 : 2, .query_stages = 2};
    case Form::kPaired:
      // A short tile is mostly its start and its end, which a second thread block's work hides.
      if (small) return {.slices = 2, .stages = 4, .query_stages = 2, .resident = 2};
      return {.slices = 2, .blocks_per_step = 2, .stages = 3};
    case Form::kSparse:
      // More slices share more loads. Four don't fit in the registers.
      return {.slices = 3, .stages = 5};
    case Form::kDecode:
      // One warpgroup alone can barely keep up with device memory. More stages are slower.
      return {.blocks_per_step = small ? 2 : 1, .query_stages = 2, .resident = 2};
    case Form::kModified:
      // At dim 128 three warpgroups have no registers for the modifiers.
      return {.slices = small ? 3 : 2,
              .blocks_per_step = 2,
              .stages = small ? 4 : 2,
              .query_stages = 2};
  }
  return {};
}

// A decode tile folds its own parts if the registers hold a second output.
constexpr bool Folds(Form form, Dims dims) { return form == Form::kDecode && dims.value <= 128; }

// The least that a decode part reads: enough to repay folding it, and some microseconds' work.
inline constexpr int kFoldedPartBytes = 128 << 10;
// Where nothing folds, each part is a tile, with queries to load and a result to store and merge.
// Parts twice as long would save a batch 3%, and cost a lone short sequence a quarter.
inline constexpr int kUnfoldedPartBytes = 512 << 10;

// A backward tile has a warpgroup for each block of keys. Its dK, dV, S and dP take 192 registers a
// thread at dim 128, which leaves room for two warpgroups. At dim 256 those two share one block.
constexpr int BackwardKeyBlocks(Dims dims) { return dims.key == 256 ? 1 : 2; }
// Whether there is room for dQ to leave through shared memory, by TMA, which swizzles its sums.
constexpr bool HasAdder(Dims dims) { return dims.key == dims.value; }

inline Dims BackwardDims(const softmax::Work& work) {
  return PaddedDims(work.geometry.key_dim, work.geometry.value_dim,
                    /*exact=*/!work.modifiers.any());
}

// Of the calls that the portable kernels serve. TMA needs rows of whole 16-byte vectors.
inline bool Serves(const Geometry& g) {
  const int vector = g.is_int8() ? 16 : 8;
  return g.key_dim % vector == 0 && g.value_dim % vector == 0;
}

// The kernel widens int8 keys and values to this much less than they are, which saves an operation
// for all but huge ones. It makes up for that in its results, and its caller in the logits.
inline constexpr float kInt8Shrinkage = 0x1p16F;

inline bool ServesModifiers(const softmax::Work& work) {
  return work.geometry.larger_dim() <= 128 && !work.logits.capped && !work.geometry.is_int8();
}

// Tiles can take turns at the sums if an adder makes the adds, and it can count who comes first.
inline bool TakesTurns(const softmax::Work& work) {
  return !work.pattern.listed() && HasAdder(BackwardDims(work));
}

inline Dims DimsOf(const Geometry& g, Form form) {
  return PaddedDims(g.key_dim, g.value_dim, HasExactDims(form) && !g.is_int8());
}

// A wide tile packs only as many heads as leave no row idle.
inline int32_t WidePackedHeads(const Geometry& g) {
  return std::gcd(g.group(), softmax::kSliceRows);
}

inline bool FitsInSlice(const Geometry& g, int32_t queries) {
  return queries <= softmax::kSliceRows / softmax::MostPackedHeads(g);
}

inline Form FormOf(const Geometry& g, const softmax::Pattern& pattern, int32_t queries) {
  const auto rows_in = [&](Form form) {
    return ShapeOf(form, DimsOf(g, form)).slices * softmax::kSliceRows;
  };
  // Wide tiles leave too few registers to widen int8 themselves.
  if (g.is_int8()) {
    const bool is_sparse = pattern.listed() && pattern.cell_tokens() % rows_in(Form::kPaired) != 0;
    return is_sparse ? Form::kSparse : Form::kPaired;
  }
  if (pattern.listed()) {
    for (const Form form : {Form::kWide, Form::kPaired}) {
      if (pattern.cell_tokens() % rows_in(form) == 0) return form;
    }
    return Form::kSparse;
  }
  if (FitsInSlice(g, queries))
    return g.format == PageFormat::kExact ? Form::kDecode : Form::kPaired;
  const int64_t rows = int64_t{queries} * WidePackedHeads(g);
  const bool as_few_tiles =
      CeilDiv(rows, rows_in(Form::kPaired)) == CeilDiv(rows, rows_in(Form::kWide));
  return as_few_tiles ? Form::kPaired : Form::kWide;
}

inline softmax::Tiling ChooseTiling(const Geometry& g, const softmax::Pattern& pattern,
                                    int32_t queries, int32_t multiprocessors,
                                    bool modifies = false) {
  const Form form = modifies ? Form::kModified : FormOf(g, pattern, queries);
  const Dims dims = DimsOf(g, form);
  const Shape shape = ShapeOf(form, dims);
  softmax::Tiling tiling{
      .slices = shape.slices,
      .packed_heads = pattern.listed() ? 1 : WidePackedHeads(g),  // A list is for one head.
      .blocks_per_step = shape.blocks_per_step,
      .workers = multiprocessors,
      .folds = Folds(form, dims),
      .form = static_cast<uint8_t>(form),
      .rotates = g.is_int8() && g.dtype == DType::kBFloat16 && g.key_dim == dims.key &&
                 g.value_dim == dims.value};
  if (!modifies && !pattern.listed() && FitsInSlice(g, queries)) {
    const int step_bytes = shape.blocks_per_step * kPageTokens * 2 * (dims.key + dims.value);
    tiling.packed_heads = softmax::MostPackedHeads(g);
    tiling.decode_part_steps =
        CeilDiv(tiling.folds ? kFoldedPartBytes : kUnfoldedPartBytes, step_bytes);
  }
  return tiling;
}

// What the thread blocks of a forward launch share. It finds zeros here, and leaves zeros.
struct Counters {
  static constexpr int32_t kMostMerges = 512;

  uint32_t tiles_claimed;
  uint32_t parts_done[kMostMerges];
};

// The warpgroup that ends a decode tile's last part merges them all, which saves a launch. In a
// round of loads each thread has four columns of this many parts.
inline constexpr int kPartsInRound = 16;

// The merge's own kernel is sooner if that would take many rounds, or hold up further tiles.
inline bool MergesItself(const softmax::Work& work) {
  constexpr int kMostRounds = 3;
  constexpr int kColumnsInRound = 4 * 128;
  const auto form = static_cast<Form>(work.tiling.form);
  const int at_once = work.tiling.workers * ShapeOf(form, DimsOf(work.geometry, form)).resident;
  if (form != Form::kDecode || work.tile_count > std::min(at_once, Counters::kMostMerges)) {
    return false;
  }
  const int columns = work.most_queries * work.tiling.packed_heads * work.geometry.value_dim;
  return CeilDiv(columns, kColumnsInRound) * CeilDiv(work.most_parts, kPartsInRound) <= kMostRounds;
}

}  // namespace attnd::cuda::hopper

#endif  // ATTND_KERNELS_CUDA_SOFTMAX_HOPPER_SHAPES_H_
