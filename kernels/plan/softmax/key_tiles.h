// Cuts a sequence up for a backward launch: its queries into slices, and its keys into tiles.

#ifndef ATTND_KERNELS_PLAN_SOFTMAX_KEY_TILES_H_
#define ATTND_KERNELS_PLAN_SOFTMAX_KEY_TILES_H_

#include <cstdint>

#include "absl/container/inlined_vector.h"
#include "kernels/plan/softmax/backward_work.h"
#include "kernels/plan/softmax/problem.h"
#include "kernels/plan/softmax/tables.h"

namespace attnd::softmax {

// It must not outlive its arguments.
class KeyTiles {
 public:
  KeyTiles(const Work& work, const Member& member);

  // What Append adds to the tables. This costs nothing to ask, unlike making a KeyTiles.
  static int64_t TableBytes(const Work& work, const Sequence& sequence);
  // The int32s that the lists of one query head take.
  int64_t ListWords() const;

  // `sequence` is the member's index in the launch, and its lists start at `list_offset`.
  void Append(int32_t sequence, int64_t list_offset, Tables& tables) const;

 private:
  using Runs = absl::InlinedVector<BlockRun, 16>;

  void Reach(BlockRun BlockRuns::*which);
  int32_t Rounds() const;
  int32_t InTurn(int32_t turn) const;

  const Work& work_;
  absl::InlinedVector<BlockRuns, 16> runs_;  // For each slice, the blocks that it may see.
  Runs seen_by_;  // For each of a head's tiles, the slices that may see it.
};

}  // namespace attnd::softmax

#endif  // ATTND_KERNELS_PLAN_SOFTMAX_KEY_TILES_H_
