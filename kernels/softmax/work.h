// All that the kernels of one softmax launch are told. Shared by the CPU and the GPU.

#ifndef ATTND_KERNELS_SOFTMAX_WORK_H_
#define ATTND_KERNELS_SOFTMAX_WORK_H_

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>

#include "kernels/geometry.h"
#include "kernels/host_device.h"
#include "kernels/softmax/pattern.h"
#include "kernels/softmax/selection.h"
#include "kernels/softmax/sequence.h"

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
  // A tile is not split into more parts than this many steps each would take.
  int32_t steps_in_part = 8;
  // If not zero, the launch is a backward one, whose tiles are this many blocks of keys. Of the
  // above it heeds only `workers`.
  int32_t key_blocks = 0;
  // Under the picks policy, on a GPU: the kernel finds each chunk's queries for itself.
  bool gathers = false;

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
  // Scratch bytes. Under a listed policy: an int32 count, then that many Visits.
  int64_t list_offset = 0;
  // Scratch bytes. If the tile is split: a Partial for each part and row.
  int64_t partial_offset = 0;
};

// A row of a tile.
struct Row {
  int32_t head;
  int32_t query;
  bool real;
};

// A logit is factor * Reshape(q.k). The factor is positive, so it can wait until the row's maximum
// has been taken off, and most launches have nothing to reshape.
struct Logits {
  float factor = 1;
  bool reshaped = false;
  bool capped = false;
  float inner = 1;

  ATTND_HOST_DEVICE float Reshape(float product) const {
    return capped ? tanhf(product * inner) : product * inner;
  }
};

// One row's unnormalised result over one part of its keys.
struct Partial {
  float* values;  // The sum of exp(factor * (score - max)) * v.
  float* max;     // At or near the greatest reshaped score; -inf if there is none.
  float* sum;     // The sum of the weights alone.

  // Values padded to whole 32-byte sectors, and one more sector for the other two.
  ATTND_HOST_DEVICE static int32_t Floats(int32_t value_dim) { return RoundUp(value_dim, 8) + 8; }
};

struct Work {
  Geometry geometry;
  Logits logits;
  Pattern pattern;
  Selection selection;  // If `selects`, this is yet to make the pattern's map or picks.
  bool selects = false;
  Tiling tiling;

  const std::byte* q = nullptr;
  std::byte* out = nullptr;
  float* lse = nullptr;
  int32_t total_queries = 0;
  KeyStore store;
  std::byte* scratch = nullptr;

  const Sequence* sequences = nullptr;
  int32_t sequence_count = 0;
  int32_t most_queries = 0;  // Of any one sequence.
  int32_t most_keys = 0;

  // In the order in which to start them. A split tile's parts are all here, and `merges` has the
  // index of each one's first.
  const Tile* tiles = nullptr;
  int32_t tile_count = 0;
  const int32_t* merges = nullptr;
  int32_t merge_count = 0;

  ATTND_HOST_DEVICE Row RowOf(const Sequence& sequence, const Tile& tile, int32_t row) const {
    const int32_t token = row % kSliceRows / tiling.packed_heads;
    const int32_t query = tile.first_query + row / kSliceRows * tiling.slice_tokens() + token;
    return {.head = tile.head + row % kSliceRows % tiling.packed_heads,
            .query = query,
            .real = token < tiling.slice_tokens() && query < sequence.queries};
  }

  // The row's place among the [tokens, heads] of q, out and lse.
  ATTND_HOST_DEVICE int64_t IndexOf(const Sequence& sequence, const Row& row) const {
    return int64_t{sequence.first_query + row.query} * geometry.query_heads + row.head;
  }

  ATTND_HOST_DEVICE Rows Queries(const Sequence& sequence, int32_t head, int32_t query) const {
    return HeadRows(geometry, q, geometry.query_heads, geometry.key_dim,
                    sequence.first_query + query, head);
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
    const auto steps = static_cast<uint32_t>(CeilDiv(count, tiling.blocks_per_step));
    const auto bound = [&](uint32_t part) {
      const auto step = static_cast<int32_t>(steps * part / static_cast<uint32_t>(tile.parts));
      return std::min(count, step * tiling.blocks_per_step);
    };
    return {bound(tile.part), bound(tile.part + 1)};
  }

  ATTND_HOST_DEVICE Visit VisitAt(const Tile& tile, int32_t index) const {
    return pattern.listed() ? List(tile)[index] : tile.runs[index];
  }
};

}  // namespace attnd::softmax

#endif  // ATTND_KERNELS_SOFTMAX_WORK_H_
