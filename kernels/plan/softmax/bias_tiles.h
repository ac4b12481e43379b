// Shares out the gradient of a bias, which is dS without a softcap's slope. Shared by the CPU and
// the GPU.
//
// A pass of its own follows the main loop, and works dS out again. A tile is up to 64 by 64
// elements of d_bias, and whoever has it sums over the axes that the bias broadcasts, in order. So
// the pass needs no atomic adds and no workspace, and the main loop does nothing for it. It adds to
// d_bias, which starts as zeros, since a call may be several launches.

#ifndef ATTND_KERNELS_PLAN_SOFTMAX_BIAS_TILES_H_
#define ATTND_KERNELS_PLAN_SOFTMAX_BIAS_TILES_H_

#include <algorithm>
#include <cstdint>

#include "kernels/plan/softmax/backward_work.h"

namespace attnd::softmax {

class BiasTile {
 public:
  ATTND_HOST_DEVICE static int64_t Count(const BackwardWork& work) {
    const Bias& bias = work.forward.modifiers.bias;
    return int64_t{bias.sequences == 1 ? 1 : work.forward.sequence_count} * bias.heads *
           CeilDiv(bias.queries, kSliceRows) * CeilDiv(bias.keys, kPageTokens);
  }

  ATTND_HOST_DEVICE BiasTile(const BackwardWork& work, int64_t index)
      : work_(work),
        bias_(work.forward.modifiers.bias),
        block_(Take(index, CeilDiv(bias_.keys, kPageTokens))),
        slice_(Take(index, CeilDiv(bias_.queries, kSliceRows))),
        head_(Take(index, bias_.heads)),
        sequence_(static_cast<int32_t>(index)) {}

  ATTND_HOST_DEVICE int32_t block() const { return block_; }
  ATTND_HOST_DEVICE int32_t keys() const {
    return std::min(int32_t{kPageTokens}, bias_.keys - block_ * kPageTokens);
  }
  ATTND_HOST_DEVICE int32_t rows() const {
    return std::min(int32_t{kSliceRows}, bias_.queries - slice_ * kSliceRows);
  }
  // Whether the bias has one row for all the queries.
  ATTND_HOST_DEVICE bool sums_rows() const { return bias_.queries == 1; }

  // The index in d_bias of the first element of one of the tile's rows.
  ATTND_HOST_DEVICE int64_t RowAt(int32_t row) const {
    return bias_.RowAt(work_.forward.sequences[sequence_].index, head_, slice_ * kSliceRows + row) +
           int64_t{block_} * kPageTokens;
  }

  // Calls f(slice among the launch's, head) with each that may add to the tile.
  template <typename F>
  ATTND_HOST_DEVICE void ForEachShare(F f) const {
    const int32_t end = bias_.sequences == 1 ? work_.forward.sequence_count : sequence_ + 1;
    const int32_t end_head = bias_.heads == 1 ? work_.forward.geometry.query_heads : head_ + 1;
    int32_t first = FirstSlice();
    for (int32_t sequence = sequence_; sequence < end; ++sequence) {
      const int32_t slices = CeilDiv(work_.forward.sequences[sequence].queries, kSliceRows);
      const int32_t end_slice = sums_rows() ? slices : std::min(slices, slice_ + 1);
      for (int32_t slice = first + slice_; slice < first + end_slice; ++slice) {
        const BlockRuns& runs = work_.slices[slice].runs;
        if (!runs.first.Holds(block_) && !runs.second.Holds(block_)) continue;
        for (int32_t head = head_; head < end_head; ++head) f(slice, head);
      }
      first += slices;
    }
  }

 private:
  ATTND_HOST_DEVICE static int32_t Take(int64_t& index, int32_t extent) {
    const auto digit = static_cast<int32_t>(index % extent);
    index /= extent;
    return digit;
  }

  // The first slice of the tile's first sequence, by bisection.
  ATTND_HOST_DEVICE int32_t FirstSlice() const {
    int32_t low = 0;
    for (int32_t high = work_.slice_count; low < high;) {
      const int32_t middle = (low + high) / 2;
      if (work_.slices[middle].sequence < sequence_) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    return low;
  }

  const BackwardWork& work_;
  const Bias& bias_;
  int32_t block_;
  int32_t slice_;  // These three are zero on an axis that is broadcast.
  int32_t head_;
  int32_t sequence_;
};

}  // namespace attnd::softmax

#endif  // ATTND_KERNELS_PLAN_SOFTMAX_BIAS_TILES_H_
