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

#ifndef ATTND_KERNELS_PLAN_SOFTMAX_PATTERN_H_
#define ATTND_KERNELS_PLAN_SOFTMAX_PATTERN_H_

#include <cstdint>

#include "kernels/plan/softmax/grid_policy.h"
#include "kernels/plan/softmax/map_policy.h"
#include "kernels/plan/softmax/pick_policy.h"
#include "kernels/plan/softmax/range_policy.h"

namespace attnd::softmax {

enum class PolicyKind : uint8_t { kRanges, kMap, kGrid, kPicks };

// The policy of a launch. It is chosen at run time, so that a new one adds no kernel to the build.
struct Pattern {
  PolicyKind kind = PolicyKind::kRanges;
  RangePolicy ranges;
  MapPolicy map;
  GridPolicy grid;
  PickPolicy picks;

  ATTND_HOST_DEVICE bool listed() const { return kind != PolicyKind::kRanges; }

  // Under a listed policy, this many queries in a row see the same keys.
  ATTND_HOST_DEVICE int32_t cell_tokens() const {
    if (kind == PolicyKind::kPicks) return 1;
    return kind == PolicyKind::kGrid ? grid.cell_tokens : map.cell_tokens;
  }

  ATTND_HOST_DEVICE KeyMask Visible(const Sequence& sequence, int32_t head, int32_t query,
                                    int32_t block) const {
    if (kind == PolicyKind::kGrid) return grid.Visible(sequence, head, query, block);
    if (kind == PolicyKind::kPicks) return picks.Visible(sequence, head, query, block);
    return listed() ? map.Visible(sequence, head, query, block)
                    : ranges.Visible(sequence, head, query, block);
  }

  ATTND_HOST_DEVICE KeyMask Filled(const Sequence& sequence, int32_t block) const {
    if (kind == PolicyKind::kGrid) return grid.Filled(sequence, block);
    if (kind == PolicyKind::kPicks) return PickPolicy::Filled(sequence, block);
    return listed() ? map.Filled(sequence, block) : RangePolicy::Filled(sequence, block);
  }

  // Calls `f` with the listed policy, so that a loop over blocks is compiled for each.
  template <typename F>
  ATTND_HOST_DEVICE void WithListedPolicy(F f) const {
    const int32_t shift = map.cell_tokens == 64 ? 6 : 7;
    if (kind == PolicyKind::kGrid) {
      f(grid);
    } else if (kind == PolicyKind::kPicks) {
      f(picks);
    } else if (map.cell_tokens != 1 << shift) {
      f(map);
    } else if (map.cell_sizes == nullptr) {
      f(AlignedMapPolicy<false>{map, shift});
    } else {
      f(AlignedMapPolicy<true>{map, shift});
    }
  }
};

}  // namespace attnd::softmax

#endif  // ATTND_KERNELS_PLAN_SOFTMAX_PATTERN_H_
