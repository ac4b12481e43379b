// How an operator chooses its keys from their means, on the CPU or the GPU.
//
// Keys are scored in units: a page where pages keep their means, and else a whole cell of the map,
// which for moba is a chunk.

#ifndef ATTND_KERNELS_PLAN_SOFTMAX_SELECTION_H_
#define ATTND_KERNELS_PLAN_SOFTMAX_SELECTION_H_

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "kernels/plan/softmax/sequence.h"
#include "kernels/types/geometry.h"
#include "kernels/types/host_device.h"

namespace attnd::softmax {

enum class Selector : uint8_t { kHierarchical, kVideoSparse, kMoba };

struct Selection {
  Selector selector = Selector::kHierarchical;
  int32_t cell_tokens = 0;
  int32_t unit_tokens = 0;

  // video_sparse and moba.
  int32_t top_k = 0;
  double threshold = 0;
  const int32_t* query_cell_sizes = nullptr;  // Null if every query cell is full.
  const std::byte* gate = nullptr;            // Null for ones.

  // hierarchical.
  double keep_ratio = 0;
  int32_t frame_tokens = 0;
  int32_t keep_frames = 0;
  int32_t sink_frames = 0;
  int32_t near_frames = 0;

  ATTND_HOST_DEVICE int32_t units_per_cell() const { return cell_tokens / unit_tokens; }
  ATTND_HOST_DEVICE int32_t cells_per_frame() const { return frame_tokens / cell_tokens; }

  ATTND_HOST_DEVICE int32_t QueryCells(const Sequence& s) const {
    return CeilDiv(s.queries, cell_tokens);
  }
  ATTND_HOST_DEVICE int32_t KeyCells(const Sequence& s) const {
    return CeilDiv(s.keys, cell_tokens);
  }
  ATTND_HOST_DEVICE int32_t KeyUnits(const Sequence& s) const {
    return CeilDiv(s.keys, unit_tokens);
  }

  // The past frames that compete for `keep_frames` places; zero if they all fit.
  ATTND_HOST_DEVICE int32_t ContestedFrames(const Sequence& s) const {
    const int32_t past = (s.keys - s.queries) / frame_tokens;
    return past > keep_frames ? past : 0;
  }
  ATTND_HOST_DEVICE bool AlwaysPicked(int32_t frame, int32_t frames) const {
    return frame < sink_frames || frame >= frames - near_frames;
  }
  ATTND_HOST_DEVICE int32_t CellsToKeep(const Sequence& s) const {
    return std::max(1, static_cast<int32_t>(keep_ratio * KeyCells(s)));
  }

  // From Sequence::selection_offset: the mean keys, [kv_heads, units, mean_dim], unless the pages
  // have them. For hierarchical, each head and query cell then has the scores of its units and
  // frames.
  ATTND_HOST_DEVICE int64_t MeanFloats(const Geometry& g, const Sequence& s, bool paged) const {
    return paged ? 0 : int64_t{g.kv_heads} * KeyUnits(s) * g.mean_dim();
  }
  ATTND_HOST_DEVICE int32_t ScoresPerRow(const Sequence& s) const {
    return KeyUnits(s) + ContestedFrames(s);
  }
  ATTND_HOST_DEVICE int64_t MapRows(const Geometry& g, const Sequence& s) const {
    return int64_t{g.query_heads} * QueryCells(s);
  }
};

}  // namespace attnd::softmax

#endif  // ATTND_KERNELS_PLAN_SOFTMAX_SELECTION_H_
