// Policies: which keys each query sees. Every softmax kernel, on the CPU and the GPU, asks these.
//
// Keys come in blocks of 64, so an answer is a 64-bit mask. A policy has
//
//   Visible(sequence, head, query, block)  the keys that one query sees;
//   Filled(sequence, block)                the slots that hold a key at all. The others may hold
//                                          NaN, so kernels keep their values out of every product.
//
// Kernels visit only the blocks that a tile's queries see, and ask for masks only at the edges.
// RangePolicy's blocks are two runs, which the planner works out. Any other policy also has
//
//   Cover(sequence, head, first_query, queries, block)
//
// for the queries of one slice, from which a pass before the main loop lists each tile's blocks.

#ifndef ATTND_KERNELS_SOFTMAX_PATTERN_H_
#define ATTND_KERNELS_SOFTMAX_PATTERN_H_

#include <algorithm>
#include <cstdint>

#include "kernels/geometry.h"
#include "kernels/host_device.h"
#include "kernels/softmax/sequence.h"

namespace attnd::softmax {

// Bit j stands for key j of a block.
using KeyMask = uint64_t;
inline constexpr KeyMask kAllKeys = ~KeyMask{0};

// The keys of `block` that come before `end`.
ATTND_HOST_DEVICE KeyMask KeysBefore(int32_t end, int32_t block) {
  const int32_t count = end - block * kPageTokens;
  if (count <= 0) return 0;
  return count >= kPageTokens ? kAllKeys : (KeyMask{1} << count) - 1;
}

ATTND_HOST_DEVICE KeyMask KeysIn(KeyRange range, int32_t block) {
  return KeysBefore(range.end, block) & ~KeysBefore(range.start, block);
}

// How some queries see a block. Both may err on the safe side: `some` true, `whole` false.
struct Coverage {
  bool some = false;   // A query sees one of its keys.
  bool whole = false;  // Every query sees all 64.
};

// dense: a window, sinks, and the caller's ranges.
struct RangePolicy {
  bool causal = false;
  int32_t window = 0;
  int32_t sink_tokens = 0;
  int32_t ranges_per_query = 0;
  const KeyRange* ranges = nullptr;

  // The query's window, without the sinks. It may start, or even end, before the first key.
  ATTND_HOST_DEVICE KeyRange Recent(const Sequence& sequence, int32_t query) const {
    const int32_t end = causal ? sequence.keys - sequence.queries + query + 1 : sequence.keys;
    return {window == 0 ? 0 : std::max(end, 0) - window, end};
  }

  ATTND_HOST_DEVICE KeyMask Visible(const Sequence& sequence, int32_t /*head*/, int32_t query,
                                    int32_t block) const {
    const KeyRange recent = Recent(sequence, query);
    const KeyMask seen =
        KeysIn(recent, block) | KeysBefore(std::min(sink_tokens, recent.end), block);
    if (ranges_per_query == 0) return seen;
    const KeyRange* own = ranges + sequence.pattern_offset + int64_t{query} * ranges_per_query;
    return seen & (KeysIn(own[0], block) | KeysIn(own[ranges_per_query - 1], block));
  }

  ATTND_HOST_DEVICE static KeyMask Filled(const Sequence& sequence, int32_t block) {
    return KeysBefore(sequence.keys, block);
  }
};

// block_sparse and hierarchical: a bool map of [heads, query cells, key cells], where a cell is
// `cell_tokens` long. Cells need not line up with blocks.
struct MapPolicy {
  int32_t cell_tokens = kPageTokens;
  const uint8_t* map = nullptr;
  const int32_t* cell_sizes = nullptr;  // Null if every key cell is full.

  ATTND_HOST_DEVICE KeyMask Visible(const Sequence& sequence, int32_t head, int32_t query,
                                    int32_t block) const {
    return KeysOfCells(sequence, block, MapRow(sequence, head, query / cell_tokens));
  }

  ATTND_HOST_DEVICE KeyMask Filled(const Sequence& sequence, int32_t block) const {
    if (cell_sizes == nullptr) return KeysBefore(sequence.keys, block);
    return KeysOfCells(sequence, block, nullptr);
  }

  ATTND_HOST_DEVICE Coverage Cover(const Sequence& sequence, int32_t head, int32_t first_query,
                                   int32_t queries, int32_t block) const {
    Coverage coverage{.some = false, .whole = true};
    for (int32_t cell = first_query / cell_tokens; cell * cell_tokens < first_query + queries;
         ++cell) {
      const KeyMask seen = KeysOfCells(sequence, block, MapRow(sequence, head, cell));
      coverage.some |= seen != 0;
      coverage.whole &= seen == kAllKeys;
    }
    return coverage;
  }

  ATTND_HOST_DEVICE const uint8_t* MapRow(const Sequence& sequence, int32_t head,
                                          int32_t cell) const {
    const int64_t row = int64_t{head} * CeilDiv(sequence.queries, cell_tokens) + cell;
    return map + sequence.pattern_offset + row * CeilDiv(sequence.keys, cell_tokens);
  }

  // The block's keys that are in the cells which `row` marks, or in any cell if it is null.
  ATTND_HOST_DEVICE KeyMask KeysOfCells(const Sequence& sequence, int32_t block,
                                        const uint8_t* row) const {
    const int32_t end = std::min((block + 1) * kPageTokens, sequence.keys);
    KeyMask keys = 0;
    ATTND_NO_UNROLL
    for (int32_t cell = block * kPageTokens / cell_tokens; cell * cell_tokens < end; ++cell) {
      if (row != nullptr && row[cell] == 0) continue;
      const int32_t start = cell * cell_tokens;
      const int32_t size = cell_sizes == nullptr ? cell_tokens : cell_sizes[cell];
      keys |= KeysIn({start, std::min(start + size, end)}, block);
    }
    return keys;
  }
};

// MapPolicy's Cover where a slice of queries and a block of keys lie in one cell each, as they
// usually do. It needs no loop and no branch, so a GPU can have many in flight.
template <bool kHasCellSizes>
struct AlignedMapPolicy {
  const MapPolicy& general;
  int32_t cell_shift;  // cell_tokens is two to this power.

  ATTND_HOST_DEVICE Coverage Cover(const Sequence& sequence, int32_t head, int32_t first_query,
                                   int32_t /*queries*/, int32_t block) const {
    const int32_t key = block * kPageTokens;
    const int32_t cell = key >> cell_shift;
    const int32_t spare = (1 << cell_shift) - 1;
    const int64_t row =
        int64_t{head} * ((sequence.queries + spare) >> cell_shift) + (first_query >> cell_shift);
    const bool marked = general.map[sequence.pattern_offset +
                                    row * ((sequence.keys + spare) >> cell_shift) + cell] != 0;
    int32_t keys = sequence.keys - key;
    if constexpr (kHasCellSizes) {
      keys = std::min(keys, (cell << cell_shift) + general.cell_sizes[cell] - key);
    }
    if (!marked) keys = 0;
    return {.some = keys > 0, .whole = keys >= kPageTokens};
  }
};

enum class PolicyKind : uint8_t { kRanges, kMap };

// The policy of a launch. It is chosen at run time, so that a new one adds no kernel to the build.
struct Pattern {
  PolicyKind kind = PolicyKind::kRanges;
  RangePolicy ranges;
  MapPolicy map;

  ATTND_HOST_DEVICE bool listed() const { return kind != PolicyKind::kRanges; }

  ATTND_HOST_DEVICE KeyMask Visible(const Sequence& sequence, int32_t head, int32_t query,
                                    int32_t block) const {
    return listed() ? map.Visible(sequence, head, query, block)
                    : ranges.Visible(sequence, head, query, block);
  }

  ATTND_HOST_DEVICE KeyMask Filled(const Sequence& sequence, int32_t block) const {
    return listed() ? map.Filled(sequence, block) : RangePolicy::Filled(sequence, block);
  }

  // Calls `f` with the listed policy, so that a loop over blocks is compiled for each.
  template <typename F>
  ATTND_HOST_DEVICE void WithListedPolicy(F f) const {
    const int32_t shift = map.cell_tokens == 64 ? 6 : 7;
    if (map.cell_tokens != 1 << shift) {
      f(map);
    } else if (map.cell_sizes == nullptr) {
      f(AlignedMapPolicy<false>{map, shift});
    } else {
      f(AlignedMapPolicy<true>{map, shift});
    }
  }
};

}  // namespace attnd::softmax

#endif  // ATTND_KERNELS_SOFTMAX_PATTERN_H_
