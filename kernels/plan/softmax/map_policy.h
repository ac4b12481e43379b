#ifndef ATTND_KERNELS_PLAN_SOFTMAX_MAP_POLICY_H_
#define ATTND_KERNELS_PLAN_SOFTMAX_MAP_POLICY_H_

#include <algorithm>
#include <cstdint>

#include "kernels/plan/softmax/key_mask.h"
#include "kernels/plan/softmax/sequence.h"

namespace attnd::softmax {

// block_sparse, hierarchical and video_sparse: a bool map of [heads, query cells, key cells], where
// a cell is `cell_tokens` long. Cells need not line up with blocks.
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
  static constexpr bool kBranchFree = true;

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

}  // namespace attnd::softmax

#endif  // ATTND_KERNELS_PLAN_SOFTMAX_MAP_POLICY_H_
