// Which scans the chunked kernels serve, and how those lay out their shared memory.

#ifndef ATTND_KERNELS_CUDA_RECURRENT_CHUNKED_LAYOUT_H_
#define ATTND_KERNELS_CUDA_RECURRENT_CHUNKED_LAYOUT_H_

#include <algorithm>

#include "kernels/cuda/recurrent/chunked/job.h"

namespace attnd::cuda::chunked {

// A thread block has this many numbered barriers for its stages.
inline constexpr int kStageBarriers = 14;

// A stage holds one chunk's inputs. It starts with the factors, the queries, the keys as they write
// to the state, and a tile of values for each team of scanners; what follows depends on the rule.
// The offsets are in bytes.
struct Layout {
  int scanners = 1;

  // In a stage.
  int reading_keys = 0;
  int inverse = 0;
  int pairs = 0;
  int decays = 0;
  int stage_bytes = 0;
  int stages = 1;  // As many as fit.

  // After the stages.
  int sums = 0;
  int bytes = 0;
};

inline Layout LayoutOf(const ScanGeometry& g, const recurrent::Rule& rule, int shared_bytes,
                       int scanners = 1) {
  const bool per_channel = g.gate == Gate::kPerChannel;
  const int key_bytes = PaddedKeyDim(g) / kTileSize * kTileBytes;
  constexpr int kChannelBytes = 4 * kMaxScanDim;  // Like all the rest, a multiple of wgmma's 1,024.
  int end = 0;
  const auto take = [&](bool needed, int bytes) {
    const int offset = end;
    if (needed) end += bytes;
    return offset;
  };

  Layout layout{.scanners = scanners};
  take(true, int{sizeof(Factors)} + key_bytes);
  layout.reading_keys = take(true, key_bytes);
  take(true, scanners * kTileBytes);
  if (per_channel && rule.delta) layout.reading_keys = take(true, key_bytes);
  layout.inverse = take(rule.delta, sizeof(Triangle));
  layout.pairs = take(true, sizeof(Triangle));
  layout.decays = take(per_channel, kChannelBytes);
  layout.stage_bytes = end;

  const int sum_bytes = rule.normalises() ? kChannelBytes : 0;
  layout.stages = std::clamp((shared_bytes - sum_bytes) / layout.stage_bytes, 1,
                             kStageBarriers / (2 + scanners));
  layout.sums = layout.stages * layout.stage_bytes;
  layout.bytes = layout.sums + sum_bytes;
  return layout;
}

// Two teams of scanners share the loads of q and k, and P. One alone is faster, so it is taken as
// long as each thread block has a multiprocessor to itself. The bits are the same.
inline Layout ChooseLayout(const Job& job, int most_scanners) {
  constexpr int kLeastStages = 3;  // One to load into, one to pair, and one to scan.
  const ScanGeometry& g = job.work.geometry;
  const int tiles = CeilDiv(g.value_dim, kTileSize);
  const Layout shared = LayoutOf(g, job.work.rule, job.gpu.shared_bytes, most_scanners);
  const bool crowded =
      int64_t{job.work.sequence_count} * g.value_heads * tiles > job.gpu.multiprocessors;
  if (tiles > 1 && crowded && shared.stages >= kLeastStages) return shared;
  return LayoutOf(g, job.work.rule, job.gpu.shared_bytes);
}

inline bool Serves(const ScanGeometry& g, const recurrent::Rule& rule, int shared_bytes) {
  if (SizeOf(g.dtype) != 2 || g.key_dim % kBlockSize != 0 || g.value_dim % 8 != 0) return false;
  return LayoutOf(g, rule, shared_bytes).bytes <= shared_bytes;
}

}  // namespace attnd::cuda::chunked

#endif  // ATTND_KERNELS_CUDA_RECURRENT_CHUNKED_LAYOUT_H_
