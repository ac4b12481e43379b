// All that the kernels of one softmax launch are told. Shared by the CPU and the GPU.

#ifndef ATTND_KERNELS_PLAN_SOFTMAX_WORK_H_
#define ATTND_KERNELS_PLAN_SOFTMAX_WORK_H_

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>

#include "kernels/plan/softmax/pattern.h"
#include "kernels/plan/softmax/selection.h"
#include "kernels/plan/softmax/sequence.h"
#include "kernels/types/geometry.h"
#include "kernels/types/host_device.h"
#include "kernels/types/modifiers.h"

namespace attnd::softmax {

// A tile is one to three slices of this many rows: what one warpgroup computes.
inline constexpr int32_t kSliceRows = 64;
inline constexpr int32_t kMaxSlices = 3;

// How a kernel wants its queries cut up.
struct Tiling {
  int32_t slices = 1;
  // Query heads of one group that share a slice, and so its loads of keys. Row r of a slice is
  // token r / packed_heads of head r % packed_heads; any rows left over are idle.
  int32_t packed_heads = 1;
  int32_t blocks_per_step = 1;
  // Tiles that run at once. With more than one, a sequence's last wave may be split along its keys.
  int32_t workers = 1;
  // If not zero, the launch is for decode: a slice holds all of a sequence's queries, and its keys
  // are always summed in parts of at least this many steps, whose size the sequence alone decides.
  int32_t decode_part_steps = 0;
  // Whether the kernel can take all of a decode tile's parts, and fold them as a merge would.
  bool folds = false;
  // The kernel's own name for the shape of its tiles.
  uint8_t form = 0;
  // If not zero, the launch is a backward one, whose tiles are this many blocks of keys. Of the
  // above it heeds only `workers`.
  int32_t key_blocks = 0;
  // Whether a backward kernel can leave partial gradients, so that its tiles may be split.
  bool splits_key_tiles = false;
  // Under the picks policy, on a GPU: the kernel finds each chunk's queries for itself.
  bool gathers = false;
  // On a GPU: int8 pages are first widened into scratch memory, and the kernel reads them there.
  bool widens = false;
  // On a GPU: the kernel rotates the queries and results of int8 pages, so no pass has to.
  bool rotates = false;

  ATTND_HOST_DEVICE int32_t slice_tokens() const { return kSliceRows / packed_heads; }
  ATTND_HOST_DEVICE int32_t tile_tokens() const { return slices * slice_tokens(); }

  bool operator==(const Tiling&) const = default;
};

// As many of a group's heads as fit in a slice and divide the group.
inline int32_t MostPackedHeads(const Geometry& geometry) {
  int32_t heads = std::min(geometry.group(), kSliceRows);
  while (geometry.group() % heads != 0) --heads;
  return heads;
}

// A block of keys, and how each slice of a tile sees it.
class Visit {
 public:
  Visit() = default;
  ATTND_HOST_DEVICE explicit Visit(int32_t block) : bits_(block) {}

  ATTND_HOST_DEVICE uint32_t bits() const { return bits_; }
  ATTND_HOST_DEVICE static Visit FromBits(uint32_t bits) {
    return Visit(static_cast<int32_t>(bits));
  }

  // Every slice sees some of the block, or the whole of it.
  ATTND_HOST_DEVICE static Visit ByAll(int32_t block, bool whole) {
    Visit visit(block);
    visit.bits_ |= kEverySlice << kSome | (whole ? kEverySlice << kWhole : 0);
    return visit;
  }

  ATTND_HOST_DEVICE void Add(int32_t slice, Coverage coverage) {
    bits_ |= static_cast<uint32_t>(coverage.some) << (kSome + slice);
    bits_ |= static_cast<uint32_t>(coverage.whole) << (kWhole + slice);
  }

  ATTND_HOST_DEVICE int32_t block() const {
    return static_cast<int32_t>(bits_ & ((1U << kSome) - 1));
  }
  ATTND_HOST_DEVICE bool seen() const { return bits_ >> kSome != 0; }
  ATTND_HOST_DEVICE bool SeenBy(int32_t slice) const { return (bits_ >> (kSome + slice) & 1) != 0; }
  ATTND_HOST_DEVICE bool WholeFor(int32_t slice) const {
    return (bits_ >> (kWhole + slice) & 1) != 0;
  }

 private:
  static constexpr uint32_t kEverySlice = (1U << kMaxSlices) - 1;
  static constexpr int kSome = 24;
  static constexpr int kWhole = kSome + kMaxSlices;
  static_assert(kMaxTokens / kPageTokens < 1 << kSome, "A block's index must fit below the flags.");

  uint32_t bits_;
};

// The blocks [start, end).
struct BlockRun {
  int32_t start = 0;
  int32_t end = 0;

  ATTND_HOST_DEVICE int32_t size() const { return end - start; }
  ATTND_HOST_DEVICE bool Holds(int32_t block) const { return block >= start && block < end; }
};

// The blocks that a tile visits. Under a listed policy, `first` has those that it may.
struct BlockRuns {
  BlockRun first;
  BlockRun second;
  BlockRun whole;  // These need no mask.

  ATTND_HOST_DEVICE int32_t size() const { return first.size() + second.size(); }
  ATTND_HOST_DEVICE Visit operator[](int32_t index) const {
    const int32_t block =
        index < first.size() ? first.start + index : second.start + index - first.size();
    return Visit::ByAll(block, whole.Holds(block));
  }
};

// Some queries of one sequence, against all the blocks that they see or one part of them.
struct Tile {
  int32_t sequence = 0;
  int32_t head = 0;  // The first query head.
  int32_t first_query = 0;
  int16_t part = 0;
  int16_t parts = 1;
  BlockRuns runs;
  // For decode, the steps in each part. If the tile is not split, its kernel folds those itself.
  int32_t part_steps = 0;
  int32_t merge = 0;  // If a decode tile is split: its place among the launch's merges.
  // How far the two offsets move from one head's tile to the next.
  int32_t list_bytes = 0;
  int32_t partial_bytes = 0;
  // Scratch bytes. Under a listed policy: an int32 count, then that many Visits.
  int64_t list_offset = 0;
  // Scratch bytes. If the tile is split: a Partial for each part and row.
  int64_t partial_offset = 0;
};

// Tiles that differ only in their head, or in their part, share an entry of their table. That keeps
// planning cheap.
class TileId {
 public:
  static constexpr int kOffsetBits = 12;
  static constexpr int32_t kMostOffsets = 1 << kOffsetBits;
  static_assert(2 * kMaxHeads <= kMostOffsets, "Each head must have room for two parts.");

  TileId() = default;
  ATTND_HOST_DEVICE TileId(size_t entry, int32_t offset)
      : bits_(static_cast<uint32_t>(entry) << kOffsetBits | offset) {}

  ATTND_HOST_DEVICE uint32_t entry() const { return bits_ >> kOffsetBits; }
  // How many tiles after the entry's own this one is.
  ATTND_HOST_DEVICE int32_t offset() const { return static_cast<int32_t>(bits_ % kMostOffsets); }

 private:
  uint32_t bits_;
};

// A row of a tile.
struct Row {
  int32_t head;
  int32_t query;
  bool real;
};

// A logit is factor * Reshape(q.k). The factor is positive, so it can wait until the row's maximum
// has been taken off, and most launches have nothing to reshape. If the launch adds RowTerms, the
// factor is 1, and a logit is gain * Reshape(q.k) plus those.
struct Logits {
  float factor = 1;
  bool reshaped = false;
  bool capped = false;
  float inner = 1;
  float gain = 1;

  ATTND_HOST_DEVICE float Reshape(float product) const {
    return capped ? tanhf(product * inner) : product * inner;
  }

  bool operator==(const Logits&) const = default;
};

// What is added to one query's scores.
struct RowTerms {
  const std::byte* bias = nullptr;  // Its row, if there is one.
  float slope = 0;
  int32_t position = 0;  // The key that ALiBi measures distances from.
};

inline constexpr int32_t kMostParts = 132;  // Of a tile.

// One row's unnormalised result over one part of its keys.
struct Partial {
  float* values;  // The sum of exp(factor * (score - max)) * v.
  float* max;     // At or near the greatest reshaped score; -inf if there is none.
  float* sum;     // The sum of the weights alone.

  // Values padded to a tensor core's 16 columns, and a 32-byte sector for the other two.
  ATTND_HOST_DEVICE static int32_t Floats(int32_t value_dim) { return RoundUp(value_dim, 16) + 8; }
};

struct Work {
  Geometry geometry;
  Logits logits;
  Pattern pattern;
  Selection selection;  // If `selects`, this is yet to make the pattern's map or picks.
  bool selects = false;
  Tiling tiling;
  int32_t packing_reciprocal = 0;  // For TokenOfRow.

  const std::byte* q = nullptr;
  Strides q_strides;
  std::byte* out = nullptr;
  float* lse = nullptr;
  int32_t total_queries = 0;
  KeyStore store;
  std::byte* scratch = nullptr;

  const Sequence* sequences = nullptr;
  int32_t sequence_count = 0;
  int32_t most_queries = 0;  // Of any one sequence.
  int32_t most_keys = 0;

  const Tile* tiles = nullptr;
  // The order in which to start them. A split tile's parts are all here, and `merges` has each
  // one's first.
  const TileId* order = nullptr;
  int32_t tile_count = 0;
  const TileId* merges = nullptr;
  int32_t merge_count = 0;
  int32_t most_parts = 1;  // Of any one tile.

  Modifiers modifiers;
  bool deterministic = false;  // Whether a backward launch must add in a fixed order.

  void SetTiling(const Tiling& chosen) {
    tiling = chosen;
    packing_reciprocal = (1 << 16) / tiling.packed_heads + 1;
  }

  // row / packed_heads, up to kSliceRows. A GPU has no instruction to divide.
  ATTND_HOST_DEVICE int32_t TokenOfRow(int32_t row) const { return row * packing_reciprocal >> 16; }

  ATTND_HOST_DEVICE Tile TileOf(TileId id) const {
    const auto parts = static_cast<uint32_t>(tiles[id.entry()].parts);
    const auto heads = static_cast<int32_t>(parts == 1 ? id.offset() : id.offset() / parts);
    Tile tile = tiles[id.entry()];
    tile.part = static_cast<int16_t>(id.offset() - heads * parts);
    tile.head += heads * tiling.packed_heads;
    tile.merge += heads;
    tile.list_offset += int64_t{heads} * tile.list_bytes;
    tile.partial_offset += int64_t{heads} * tile.partial_bytes;
    return tile;
  }
  ATTND_HOST_DEVICE Tile TileAt(int32_t turn) const { return TileOf(order[turn]); }

  ATTND_HOST_DEVICE Row RowOf(const Sequence& sequence, const Tile& tile, uint32_t row) const {
    const auto slice = static_cast<int32_t>(row / kSliceRows);
    const auto within = static_cast<int32_t>(row % kSliceRows);
    const int32_t token = TokenOfRow(within);
    const int32_t query = tile.first_query + slice * TokenOfRow(kSliceRows) + token;
    return {.head = tile.head + within - token * tiling.packed_heads,
            .query = query,
            .real = token < TokenOfRow(kSliceRows) && query < sequence.queries};
  }

  // The row's place among the [tokens, heads] of out and lse.
  ATTND_HOST_DEVICE int64_t IndexOf(const Sequence& sequence, const Row& row) const {
    return int64_t{sequence.first_query + row.query} * geometry.query_heads + row.head;
  }

  ATTND_HOST_DEVICE Rows Queries(const Sequence& sequence, int32_t head, int32_t query) const {
    return HeadRows(q, q_strides, sequence.first_query + query, head);
  }

  ATTND_HOST_DEVICE RowTerms TermsOf(const Sequence& sequence, int32_t head, int32_t query) const {
    const Bias& bias = modifiers.bias;
    return {.bias = bias.present
                        ? bias.data + bias.RowAt(sequence.index, head, query) * SizeOf(bias.dtype)
                        : nullptr,
            .slope = modifiers.alibi.SlopeOf(sequence.index, head),
            .position = sequence.keys - sequence.queries + query};
  }

  ATTND_HOST_DEVICE int32_t RealRows(const Sequence& sequence, const Tile& tile) const {
    return std::min(tiling.tile_tokens(), sequence.queries - tile.first_query) *
           tiling.packed_heads;
  }

  ATTND_HOST_DEVICE Partial PartialOf(const Tile& tile, const Row& row, int32_t part) const {
    const int32_t floats = Partial::Floats(geometry.value_dim);
    const int32_t place =
        (row.query - tile.first_query) * tiling.packed_heads + row.head - tile.head;
    float* values = reinterpret_cast<float*>(scratch + tile.partial_offset) +
                    int64_t{place * tile.parts + part} * floats;
    return {values, values + floats - 8, values + floats - 7};
  }

  // How the tile's slices see a block, under a listed policy.
  template <typename Policy>
  ATTND_HOST_DEVICE Visit Cover(const Policy& policy, const Sequence& sequence, const Tile& tile,
                                int32_t block) const {
    Visit visit(block);
    for (int32_t slice = 0; slice < kMaxSlices; ++slice) {
      // A slice that is not there asks about the first, so that no load hangs on a branch.
      const bool real =
          slice < tiling.slices && slice * kSliceRows < sequence.queries - tile.first_query;
      const int32_t first = tile.first_query + (real ? slice * kSliceRows : 0);
      const int32_t queries = std::min(int32_t{kSliceRows}, sequence.queries - first);
      const Coverage coverage = policy.Cover(sequence, tile.head, first, queries, block);
      visit.Add(slice, real ? coverage : Coverage{});
    }
    return visit;
  }

  ATTND_HOST_DEVICE int32_t* ListCount(const Tile& tile) const {
    return reinterpret_cast<int32_t*>(scratch + tile.list_offset);
  }
  ATTND_HOST_DEVICE Visit* List(const Tile& tile) const {
    return reinterpret_cast<Visit*>(ListCount(tile) + 1);
  }

  // Which of the tile's visits fall to its part: whole steps, but for the last.
  ATTND_HOST_DEVICE BlockRun VisitsOf(const Tile& tile) const {
    const int32_t count = pattern.listed() ? *ListCount(tile) : tile.runs.size();
    if (tile.parts == 1) return {0, count};
    const auto steps = static_cast<uint32_t>(CeilDiv(count, tiling.blocks_per_step));
    const auto bound = [&](uint32_t part) {
      const auto step = static_cast<int32_t>(
          tile.part_steps > 0 ? tile.part_steps * part
                              : steps * part / static_cast<uint32_t>(tile.parts));
      return std::min(count, step * tiling.blocks_per_step);
    };
    return {bound(tile.part), bound(tile.part + 1)};
  }

  ATTND_HOST_DEVICE Visit VisitAt(const Tile& tile, int32_t index) const {
    return pattern.listed() ? List(tile)[index] : tile.runs[index];
  }
};

}  // namespace attnd::softmax

#endif  // ATTND_KERNELS_PLAN_SOFTMAX_WORK_H_
