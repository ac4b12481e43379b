// All that the kernels of one softmax backward launch are told. Shared by the CPU and the GPU.
//
// With S the logits, P = exp(S - lse) and delta = rowsum(d_out out) - d_lse:
//
//   d_v = P' d_out      dS = P (d_out V' - delta)      d_k = scale dS' Q      d_q = scale dS K
//
// A softcap also multiplies dS by 1 - tanh². Dropout multiplies the P of d_v, and d_out V', by its
// factors. A launch is three passes, after any selection, and bias_tiles.h has a fourth:
//
//   prepare    writes each slice's Statistics, zeroes the sums for d_q, and lists visits
//   main loop  takes a KeyTile, and visits the slices of 64 queries that see it, head by head
//   finish     scales the sums and rounds them into d_q, and adds up the parts of split tiles
//
// Only the main loop differs between architectures. For each tile it must
//
//   - for each query head of the tile's group, take VisitAt(0) to VisitAt(VisitCount - 1), pass by
//     those that aren't seen(), and ask the pattern for masks where a visit isn't whole;
//   - keep unfilled slots, and the rows past a sequence's last query, out of every product;
//   - add dS K, without the scale, to QuerySum;
//   - write d_k and d_v for every key of the tile below sequence.keys, even if it had no visit,
//     or for a split tile its PartialOf.
//
// Only the order of the adds to QuerySum can differ from run to run. A deterministic launch fixes
// it in one of two ways. Either tiles wait for their turn at each slice's sums, or the main loop is
// run once for each round: in a round each copy of the sums has one tile of each head.

#ifndef ATTND_KERNELS_PLAN_SOFTMAX_BACKWARD_WORK_H_
#define ATTND_KERNELS_PLAN_SOFTMAX_BACKWARD_WORK_H_

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>

#include "kernels/plan/softmax/work.h"
#include "kernels/types/geometry.h"
#include "kernels/types/host_device.h"

namespace attnd::softmax {

inline constexpr float kLog2E = 1.4426950408889634F;
inline constexpr int32_t kMaxKeyBlocks = kMaxSlices;  // In a tile.

// 64 queries of a sequence, or its last few, in every head.
struct Slice {
  int32_t sequence = 0;
  int32_t first_query = 0;
  BlockRuns runs;
};

// Tiling::key_blocks blocks of one head's keys. Some may lie past the end of the sequence.
struct KeyTile {
  int32_t sequence = 0;
  int32_t kv_head = 0;
  int32_t first_block = 0;
  int32_t first_slice = 0;  // The sequence's first, among the launch's.
  BlockRun slices;          // The sequence's slices that may see the tile.
  // A split tile's parts each have some of its slices.
  int32_t part = 0;
  int32_t parts = 1;
  int64_t partial_offset = 0;  // Bytes of scratch memory.
  // Bytes of scratch memory. Under a listed policy, each head of the group has an int32 count and
  // then room for a SliceVisit by each of `slices`.
  int64_t list_offset = 0;
};

// A slice of the sequence, and how it sees each block of a tile: a Visit the other way round.
class SliceVisit {
 public:
  SliceVisit() = default;
  ATTND_HOST_DEVICE explicit SliceVisit(int32_t slice) : visit_(slice) {}

  ATTND_HOST_DEVICE uint32_t bits() const { return visit_.bits(); }
  ATTND_HOST_DEVICE static SliceVisit FromBits(uint32_t bits) {
    return SliceVisit(static_cast<int32_t>(bits));
  }

  // Here a block is counted from the tile's first.
  ATTND_HOST_DEVICE void Add(int32_t block, Coverage coverage) { visit_.Add(block, coverage); }
  ATTND_HOST_DEVICE bool Sees(int32_t block) const { return visit_.SeenBy(block); }
  ATTND_HOST_DEVICE bool SeesWhole(int32_t block) const { return visit_.WholeFor(block); }

  ATTND_HOST_DEVICE bool seen() const { return visit_.seen(); }
  ATTND_HOST_DEVICE int32_t slice() const { return visit_.block(); }
  ATTND_HOST_DEVICE int32_t first_query() const { return slice() * kSliceRows; }

 private:
  Visit visit_;
};

// The rounding of an lse goes straight into the exponent of its row's weights. Beyond this size
// that would show, so the row's scores are worked out again, by the main loop's own arithmetic.
ATTND_HOST_DEVICE bool IsHuge(float lse, DType dtype) {
  return fabsf(lse) > (dtype == DType::kFloat32 ? 256.F : 1024.F) && fabsf(lse) < INFINITY;
}

// A row's greatest reshaped score, and its sum of exp(factor (score - max)).
struct RowTotal {
  float max = -INFINITY;
  float sum = 0;

  ATTND_HOST_DEVICE void Add(const RowTotal& other, float factor) {
    if (other.max == -INFINITY) return;
    const float top = fmaxf(max, other.max);
    sum = sum * expf((max - top) * factor) + other.sum * expf((other.max - top) * factor);
    max = top;
  }

  // False if the caller's lse also counts other keys, as in ring attention, and so must be kept.
  ATTND_HOST_DEVICE bool Explains(float lse, float factor) const {
    constexpr float kRounding = 0x1p-19F;
    return lse - (max * factor + logf(sum)) <= fabsf(lse) * kRounding;
  }
};

// Of one head of a slice: a weight is 2 ^ (factor log2(e) (score - shift) - lse). A row that sees
// nothing, or lies past the last query, has an `lse` of +inf and no `delta`.
struct alignas(16) Statistics {
  float lse[kSliceRows];
  float delta[kSliceRows];
  float shift[kSliceRows];  // Zero unless the row's lse IsHuge.

  // `product` is the row's d_out . out.
  ATTND_HOST_DEVICE void Set(int32_t row, float natural_lse, float product, float d_lse) {
    const bool empty = natural_lse == -INFINITY;
    lse[row] = empty ? INFINITY : natural_lse * kLog2E;
    delta[row] = empty ? 0 : product - d_lse;
    shift[row] = 0;
  }

  ATTND_HOST_DEVICE void Refine(int32_t row, const RowTotal& total) {
    lse[row] = log2f(total.sum);
    shift[row] = total.max;
  }
};

// One key's gradients, unscaled, over one part of a tile's slices.
struct KeyPartial {
  float* d_k;
  float* d_v;

  ATTND_HOST_DEVICE static int32_t Floats(const Geometry& g) {
    return RoundUp(g.key_dim, 8) + RoundUp(g.value_dim, 8);
  }
  // Of all the keys of a tile.
  ATTND_HOST_DEVICE static int64_t TileBytes(const Work& work) {
    return int64_t{sizeof(float)} * work.tiling.key_blocks * kPageTokens * Floats(work.geometry);
  }
};

struct BackwardWork {
  Work forward;  // Its `out` and `lse` are only read.
  PackedGradients gradients;

  const Slice* slices = nullptr;
  int32_t slice_count = 0;
  const KeyTile* tiles = nullptr;  // Those that `forward.order` and `forward.merges` name.

  // The first three are the workspace.
  Statistics* statistics = nullptr;  // [slices, query_heads]
  float* query_sums = nullptr;       // [copies, query_heads, total_queries, sum_dim]
  int32_t* turns = nullptr;          // Null, or [slices, query_heads]: the adds that are done.
  int32_t copies = 1;
  int32_t round = 0;
  int32_t sum_dim = 0;  // The key dim, padded as the main loop wants it.
  // Whether column c of a query's sum lies at c ^ Swizzle(query), as Hopper's main loop leaves it.
  bool swizzled = false;

  // On a GPU, a zero that the first pass raises if any row has a shift.
  int32_t* has_shifts = nullptr;

  ATTND_HOST_DEVICE KeyTile TileOf(TileId id) const {
    KeyTile tile = tiles[id.entry()];
    tile.kv_head = id.offset();
    tile.partial_offset += tile.kv_head * tile.parts * KeyPartial::TileBytes(forward);
    tile.list_offset += int64_t{sizeof(SliceVisit)} * tile.kv_head * forward.geometry.group() *
                        (1 + tile.slices.size());
    return tile;
  }
  ATTND_HOST_DEVICE KeyTile TileAt(int32_t turn) const { return TileOf(forward.order[turn]); }

  // `key` is counted from the tile's first.
  ATTND_HOST_DEVICE KeyPartial PartialOf(const KeyTile& tile, int32_t part, int32_t key) const {
    std::byte* first =
        forward.scratch + tile.partial_offset + part * KeyPartial::TileBytes(forward);
    float* d_k = reinterpret_cast<float*>(first) + key * KeyPartial::Floats(forward.geometry);
    return {d_k, d_k + RoundUp(forward.geometry.key_dim, 8)};
  }

  ATTND_HOST_DEVICE static int32_t Swizzle(int32_t query) { return query % 4 * 8; }

  ATTND_HOST_DEVICE float scale() const {
    return forward.logits.factor * forward.logits.inner * forward.logits.gain;
  }

  // In these, `place` counts the parts that a main loop cuts a head's keys into, of `keys` each.
  int32_t Rounds(int32_t keys) const {
    return forward.deterministic ? CeilDiv(CeilDiv(forward.most_keys, keys), copies) : 1;
  }
  ATTND_HOST_DEVICE bool IsInRound(int32_t place) const {
    return !forward.deterministic || place / copies == round;
  }
  // How many floats after QuerySum that part's copy lies.
  ATTND_HOST_DEVICE int64_t CopyOffset(int32_t place) const {
    if (copies == 1) return 0;
    return int64_t{place % copies} * forward.geometry.query_heads * forward.total_queries * sum_dim;
  }
  ATTND_HOST_DEVICE int32_t PlaceOf(const KeyTile& tile) const {
    return tile.first_block / forward.tiling.key_blocks;
  }

  ATTND_HOST_DEVICE static int32_t QueriesFrom(const Sequence& sequence, int32_t first_query) {
    return std::min(int32_t{kSliceRows}, sequence.queries - first_query);
  }

  // `slice` is among the launch's.
  ATTND_HOST_DEVICE Statistics& StatisticsOf(int32_t slice, int32_t head) const {
    return statistics[int64_t{slice} * forward.geometry.query_heads + head];
  }

  ATTND_HOST_DEVICE float* QuerySum(const Sequence& sequence, int32_t head, int32_t query) const {
    const int64_t row = int64_t{head} * forward.total_queries + sequence.first_query + query;
    return query_sums + row * sum_dim;
  }

  ATTND_HOST_DEVICE Rows OutGradients(const Sequence& sequence, int32_t head, int32_t query) const {
    const Geometry& g = forward.geometry;
    return HeadRows(gradients.d_out, Strides::Packed(g.query_heads, g.Bytes(1, g.value_dim)),
                    sequence.first_query + query, head);
  }

  // The key's place among the [tokens, heads] of k, v, d_k and d_v.
  ATTND_HOST_DEVICE int64_t KeyIndex(const Sequence& sequence, int32_t kv_head, int32_t key) const {
    return int64_t{sequence.first_key + sequence.Stored(key)} * forward.geometry.kv_heads + kv_head;
  }

  // How a slice sees the tile's blocks, under a listed policy.
  template <typename Policy>
  ATTND_HOST_DEVICE SliceVisit Cover(const Policy& policy, const Sequence& sequence,
                                     const KeyTile& tile, int32_t head, int32_t slice) const {
    SliceVisit visit(slice);
    const int32_t first = visit.first_query();
    for (int32_t block = 0; block < kMaxKeyBlocks; ++block) {
      // A block that is not there asks about the first, so that no load hangs on a branch.
      const bool real =
          block < forward.tiling.key_blocks && tile.first_block + block < sequence.key_blocks();
      const Coverage coverage = policy.Cover(sequence, head, first, QueriesFrom(sequence, first),
                                             tile.first_block + (real ? block : 0));
      visit.Add(block, real ? coverage : Coverage{});
    }
    return visit;
  }

  // In these, `member` counts the query heads of the tile's group from zero.
  ATTND_HOST_DEVICE int32_t* ListCount(const KeyTile& tile, int32_t member) const {
    return reinterpret_cast<int32_t*>(forward.scratch + tile.list_offset) +
           int64_t{member} * (1 + tile.slices.size());
  }
  ATTND_HOST_DEVICE SliceVisit* List(const KeyTile& tile, int32_t member) const {
    return reinterpret_cast<SliceVisit*>(ListCount(tile, member) + 1);
  }

  ATTND_HOST_DEVICE int32_t VisitCount(const KeyTile& tile, int32_t member) const {
    return forward.pattern.listed() ? *ListCount(tile, member) : tile.slices.size();
  }

  // Ranges go from the last slice down, so that causal tiles which run together read the same one.
  ATTND_HOST_DEVICE SliceVisit VisitAt(const KeyTile& tile, int32_t member, int32_t index) const {
    if (forward.pattern.listed()) return List(tile, member)[index];
    SliceVisit visit(tile.slices.end - 1 - index);
    const BlockRuns runs = slices[tile.first_slice + visit.slice()].runs;
    for (int32_t i = 0; i < kMaxKeyBlocks; ++i) {
      const int32_t block = tile.first_block + i;
      const bool some =
          i < forward.tiling.key_blocks && (runs.first.Holds(block) || runs.second.Holds(block));
      visit.Add(i, {.some = some, .whole = some && runs.whole.Holds(block)});
    }
    return visit;
  }
};

}  // namespace attnd::softmax

#endif  // ATTND_KERNELS_PLAN_SOFTMAX_BACKWARD_WORK_H_
