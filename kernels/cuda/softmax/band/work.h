// All that the kernels for narrow neighborhoods on one axis are told.
//
// Tokens that are a multiple of the dilation apart see only each other. So a sequence is as many
// lines as its dilation, and along a line, whose tokens are called positions, there is none.

#ifndef ATTND_KERNELS_CUDA_SOFTMAX_BAND_WORK_H_
#define ATTND_KERNELS_CUDA_SOFTMAX_BAND_WORK_H_

#include <algorithm>
#include <cstdint>

#include "kernels/plan/softmax/grid_policy.h"
#include "kernels/types/geometry.h"
#include "kernels/types/host_device.h"

namespace attnd::cuda::band {

// A warp computes this many positions and columns, so the wider the head, the shorter the strip.
inline constexpr int kWarps = 4;
inline constexpr int kWarpPositions = 16;
inline constexpr int kWarpColumns = 64;

// Some positions of one line: what a thread block computes, for one head.
struct Strip {
  int32_t start = 0;
  int32_t length = 0;       // Of the line.
  int32_t first_query = 0;  // Positions before this have a key alone.
  // Position 0's tokens in q and k. The first may be before the tensor.
  int32_t query_token = 0;
  int32_t key_token = 0;
};

// What the backward pass keeps in shared memory for each query.
struct alignas(16) QueryNote {
  float lse;
  float delta;
  float shift;  // Taken off each score first. Zero unless the lse IsHuge.
  // The keys that it sees, counted from the start of the strip.
  int16_t first_key;
  int16_t end_key;
};

struct Work {
  Geometry geometry;
  float scale = 1;
  int32_t size = 1;
  int32_t dilation = 1;
  bool shifts = false;
  PackedTensors tensors;
  PackedGradients gradients;
  const Strip* strips = nullptr;
  int32_t strip_count = 0;

  ATTND_HOST_DEVICE int32_t strip_positions() const {
    return kWarps * kWarpPositions * kWarpColumns / geometry.key_dim;
  }

  // The keys that the queries from `first` to `last` see.
  ATTND_HOST_DEVICE KeyRange KeysOf(const Strip& strip, int32_t first, int32_t last) const {
    const softmax::AxisWindow window{.length = strip.length, .size = size, .shifts = shifts};
    return {window.Around(first).start, window.Around(last).end};
  }

  // The queries that see the keys from `first` to `last`. If none, it may end before it starts.
  ATTND_HOST_DEVICE KeyRange QueriesOf(const Strip& strip, int32_t first, int32_t last) const {
    const int32_t start = shifts && first < size ? 0 : first - (size - 1) / 2;
    const int32_t end = shifts && last >= strip.length - size ? strip.length : last + size / 2 + 1;
    return {std::max(start, strip.first_query), std::min(end, strip.length)};
  }

  // Bounds on those two, for a strip.
  ATTND_HOST_DEVICE int32_t most_keys() const { return strip_positions() + size - 1; }
  ATTND_HOST_DEVICE int32_t most_queries() const { return most_keys() + (shifts ? size - 1 : 0); }

  ATTND_HOST_DEVICE int32_t row_bytes() const { return 2 * geometry.key_dim; }

  // The shared memory for q, k and v; and for those, out and d_out, and then the notes.
  int32_t forward_bytes() const { return (strip_positions() + 2 * most_keys()) * row_bytes(); }
  ATTND_HOST_DEVICE int32_t notes_offset() const {
    return (2 * most_keys() + 3 * most_queries()) * row_bytes();
  }
  int32_t backward_bytes() const {
    return notes_offset() + most_queries() * int32_t{sizeof(QueryNote)};
  }
};

}  // namespace attnd::cuda::band

#endif  // ATTND_KERNELS_CUDA_SOFTMAX_BAND_WORK_H_
