// Which scans the chunked kernels serve, and how those lay out their shared memory.

#ifndef ATTND_KERNELS_CUDA_RECURRENT_CHUNKED_LAYOUT_H_
#define ATTND_KERNELS_CUDA_RECURRENT_CHUNKED_LAYOUT_H_

#include <algorithm>

#include "kernels/cuda/recurrent/chunked/job.h"

namespace attnd::cuda::chunked {

inline constexpr int kTileBytes = 2 * kTileSize * kTileSize;

// One for each of a scan's three teams, and one more to load into.
inline constexpr int kMostStages = 4;

// Keys are padded with zeros to one of the three dims that the scans are built for.
inline int PaddedKeyDim(const ScanGeometry& g) {
  if (g.key_dim <= 64) return 64;
  return g.key_dim <= 128 ? 128 : 256;
}

// A stage holds one chunk's inputs. It starts with the factors, a tile of values, the queries, and
// the keys as they write to the state; what follows depends on the rule. The offsets are in bytes.
struct Layout {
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

inline Layout LayoutOf(const ScanGeometry& g, const recurrent::Rule& rule, int shared_bytes) {
  const bool per_channel = g.gate == Gate::kPerChannel;
  const int key_bytes = PaddedKeyDim(g) / kTileSize * kTileBytes;
  constexpr int kChannelBytes = 4 * kMaxScanDim;  // Like all the rest, a multiple of wgmma's 1,024.
  int end = 0;
  const auto take = [&](bool needed, int bytes) {
    const int offset = end;
    if (needed) end += bytes;
    return offset;
  };

  Layout layout;
  take(true, int{sizeof(Factors)} + kTileBytes + key_bytes);
  layout.reading_keys = take(true, key_bytes);
  if (per_channel && rule.delta) layout.reading_keys = take(true, key_bytes);
  layout.inverse = take(rule.delta, sizeof(Triangle));
  layout.pairs = take(true, sizeof(Triangle));
  layout.decays = take(per_channel, kChannelBytes);
  layout.stage_bytes = end;

  const int sum_bytes = rule.normalises() ? kChannelBytes : 0;
  layout.stages = std::clamp((shared_bytes - sum_bytes) / layout.stage_bytes, 1, kMostStages);
  layout.sums = layout.stages * layout.stage_bytes;
  layout.bytes = layout.sums + sum_bytes;
  return layout;
}

inline bool Serves(const ScanGeometry& g, const recurrent::Rule& rule, int shared_bytes) {
  if (SizeOf(g.dtype) != 2 || g.key_dim % kBlockSize != 0 || g.value_dim % 8 != 0) return false;
  // `linear`'s sums grow with every token and its weights shrink, beyond the range of fp16. Its
  // normaliser needs P's row sums, which a gate per channel does not leave.
  if (rule.normalises() && (g.dtype == DType::kFloat16 || g.gate == Gate::kPerChannel)) {
    return false;
  }
  return LayoutOf(g, rule, shared_bytes).bytes <= shared_bytes;
}

}  // namespace attnd::cuda::chunked

#endif  // ATTND_KERNELS_CUDA_RECURRENT_CHUNKED_LAYOUT_H_
