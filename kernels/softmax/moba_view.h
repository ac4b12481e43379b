// The rules and the scratch memory of one sequence's moba selection, on the CPU or the GPU.

#ifndef ATTND_KERNELS_SOFTMAX_MOBA_VIEW_H_
#define ATTND_KERNELS_SOFTMAX_MOBA_VIEW_H_

#include <algorithm>
#include <cstdint>

#include "kernels/host_device.h"
#include "kernels/softmax/means.h"

namespace attnd::softmax {

struct MobaView {
  const Work& work;
  Sequence sequence;

  ATTND_HOST_DEVICE int32_t chunks() const { return work.selection.KeyCells(sequence); }

  // A task is a group of queries of one head: one word of picks for each chunk.
  ATTND_HOST_DEVICE int64_t tasks() const {
    return int64_t{work.geometry.query_heads} * CeilDiv(sequence.queries, PickPolicy::kGroup);
  }

  // Scores last only while their task runs. They go to one of these bays, which follow the mean
  // keys and are [queries of a group, chunks] each.
  ATTND_HOST_DEVICE int32_t bays() const {
    constexpr int64_t kMostFloats = 1 << 24;
    constexpr int64_t kMostBays = 2048;
    const int64_t fit = std::max<int64_t>(1, kMostFloats / BayFloats());
    return static_cast<int32_t>(std::min({fit, tasks(), int64_t{kMostBays}}));
  }
  ATTND_HOST_DEVICE int64_t BayFloats() const {
    return int64_t{PickPolicy::kGroup} * RoundUp(chunks(), 4);
  }
  ATTND_HOST_DEVICE Matrix Bay(int32_t bay) const {
    const Matrix means = MeansView{work, sequence}.Of(Array::kKeys);
    return {means[means.rows] + bay * BayFloats(), PickPolicy::kGroup, chunks()};
  }

  // The chunk that holds the query's own token, or -1 if it comes before every key.
  ATTND_HOST_DEVICE int32_t OwnChunk(int32_t query) const {
    const int32_t token = sequence.keys - sequence.queries + query;
    return token < 0 ? -1 : token / work.selection.cell_tokens;
  }

  // The threshold rule. A chunk's share is its score less the lowest, and they sum to `total`. In
  // falling order, a chunk joins if it and those after it, the own one aside, hold more than this.
  // Counting what is left, and not what is taken, keeps a threshold of 1 exact.
  ATTND_HOST_DEVICE double SharesToLeave(float total) const {
    return total - work.selection.threshold * std::max<double>(total, 1e-30);
  }
};

}  // namespace attnd::softmax

#endif  // ATTND_KERNELS_SOFTMAX_MOBA_VIEW_H_
