// Where one sequence's hierarchical selection reads and writes, on the CPU or the GPU.

#ifndef ATTND_KERNELS_PLAN_SOFTMAX_SELECTION_VIEW_H_
#define ATTND_KERNELS_PLAN_SOFTMAX_SELECTION_VIEW_H_

#include <algorithm>
#include <cstdint>

#include "kernels/plan/softmax/work.h"
#include "kernels/types/host_device.h"

namespace attnd::softmax {

struct SelectionView {
  const Work& work;
  Sequence sequence;

  ATTND_HOST_DEVICE int32_t QueriesIn(int32_t cell) const {
    const int32_t tokens = work.selection.cell_tokens;
    return std::min(tokens, sequence.queries - cell * tokens);
  }

  ATTND_HOST_DEVICE const float* KeyMean(int32_t kv_head, int32_t unit) const {
    if (!work.store.paged) {
      const int64_t row = int64_t{kv_head} * work.selection.KeyUnits(sequence) + unit;
      return floats() + row * work.geometry.mean_dim();
    }
    return reinterpret_cast<const float*>(work.store.k +
                                          work.store.PageOf(sequence, unit * kPageTokens) +
                                          work.geometry.PageMean(kv_head));
  }

  ATTND_HOST_DEVICE float* Scores(int32_t head, int32_t cell) const {
    return floats() + work.selection.MeanFloats(work.geometry, sequence, work.store.paged) +
           MapRow(head, cell) * work.selection.ScoresPerRow(sequence);
  }

  ATTND_HOST_DEVICE uint8_t* Map(int32_t head, int32_t cell) const {
    return reinterpret_cast<uint8_t*>(work.scratch) + sequence.pattern_offset +
           MapRow(head, cell) * work.selection.KeyCells(sequence);
  }

  ATTND_HOST_DEVICE int64_t MapRow(int32_t head, int32_t cell) const {
    return int64_t{head} * work.selection.QueryCells(sequence) + cell;
  }
  ATTND_HOST_DEVICE float* floats() const {
    return reinterpret_cast<float*>(work.scratch + sequence.selection_offset);
  }
};

}  // namespace attnd::softmax

#endif  // ATTND_KERNELS_PLAN_SOFTMAX_SELECTION_VIEW_H_
