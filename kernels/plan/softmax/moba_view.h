// The rules and the scratch memory of one sequence's moba selection, on the CPU or the GPU.

#ifndef ATTND_KERNELS_PLAN_SOFTMAX_MOBA_VIEW_H_
#define ATTND_KERNELS_PLAN_SOFTMAX_MOBA_VIEW_H_

#include <algorithm>
#include <cstdint>

#include "kernels/plan/softmax/means.h"
#include "kernels/types/host_device.h"

namespace attnd::softmax {

// One head's results over the chunks so far, for a kernel that gathers.
struct RunningSums {
  float* first;
  int32_t floats;  // For each query.

  ATTND_HOST_DEVICE Partial operator[](int32_t query) const {
    float* values = first + int64_t{query} * floats;
    return {values, values + floats - 8, values + floats - 7};
  }
  // Says who may add to them next.
  ATTND_HOST_DEVICE int32_t& Turn(int32_t query) const {
    return *reinterpret_cast<int32_t*>((*this)[query].sum + 1);
  }
};

// Scratch memory holds the mean keys and the score buffers. If the tiling `gathers`, they are
// followed by a counter and the ranks, and in a forward launch by the running sums.
struct MobaView {
  // What the score buffers may take, and what the running sums may, unless one alone needs more.
  static constexpr int64_t kMostFloats = 1 << 24;

  const Work& work;
  Sequence sequence;

  ATTND_HOST_DEVICE int32_t chunks() const { return work.selection.KeyCells(sequence); }

  ATTND_HOST_DEVICE int32_t groups() const { return CeilDiv(sequence.queries, PickPolicy::kGroup); }

  // A task is a group of queries of one head: one word of picks for each chunk.
  ATTND_HOST_DEVICE int64_t tasks() const { return int64_t{work.geometry.query_heads} * groups(); }

  // Scores last only while their task runs. They go to a score buffer: [queries of a group,
  // chunks].
  ATTND_HOST_DEVICE int32_t score_buffers() const {
    constexpr int64_t kMostBuffers = 2048;
    const int64_t fit = std::max<int64_t>(1, kMostFloats / BufferFloats());
    return static_cast<int32_t>(std::min({fit, tasks(), int64_t{kMostBuffers}}));
  }
  ATTND_HOST_DEVICE int64_t BufferFloats() const {
    return int64_t{PickPolicy::kGroup} * RoundUp(chunks(), 4);
  }
  ATTND_HOST_DEVICE Matrix ScoreBuffer(int32_t buffer) const {
    const Matrix means = MeansView{work, sequence}.Of(Array::kKeys);
    return {means[means.rows] + buffer * BufferFloats(), PickPolicy::kGroup, chunks()};
  }

  ATTND_HOST_DEVICE int32_t* TilesClaimed() const {
    return reinterpret_cast<int32_t*>(ScoreBuffer(score_buffers()).data);
  }

  // How many queries picked the chunk before each group, and then in all.
  ATTND_HOST_DEVICE int32_t* Ranks(int32_t head, int32_t chunk) const {
    return TilesClaimed() + 1 + (int64_t{head} * chunks() + chunk) * (groups() + 1);
  }
  ATTND_HOST_DEVICE int32_t Pickers(int32_t head, int32_t chunk) const {
    return Ranks(head, chunk)[groups()];
  }

  // The heads that have running sums at once. The next round's reuse their memory.
  ATTND_HOST_DEVICE int32_t heads_in_round() const {
    if (work.tiling.key_blocks > 0) return 0;
    const int64_t fit = std::max<int64_t>(1, kMostFloats / HeadSumFloats());
    return static_cast<int32_t>(std::min<int64_t>(fit, work.geometry.query_heads));
  }
  ATTND_HOST_DEVICE int64_t HeadSumFloats() const {
    return int64_t{sequence.queries} * Partial::Floats(work.geometry.value_dim);
  }
  ATTND_HOST_DEVICE RunningSums SumsOf(int32_t head) const {
    const int64_t words = RoundUp(Ranks(work.geometry.query_heads, 0) - TilesClaimed(), 4);
    return {ScoreBuffer(score_buffers()).data + words + head % heads_in_round() * HeadSumFloats(),
            Partial::Floats(work.geometry.value_dim)};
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

#endif  // ATTND_KERNELS_PLAN_SOFTMAX_MOBA_VIEW_H_
