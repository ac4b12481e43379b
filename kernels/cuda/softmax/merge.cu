// Joins the parts of split tiles, a warp to a row, always in the same order:
//
//   weight_p = exp(factor (max_p - max))      out = sum_p weight_p values_p / sum_p weight_p sum_p

#include "kernels/cuda/element.cuh"
#include "kernels/cuda/kernels.h"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/ptx/warp.cuh"

namespace attnd::cuda {
namespace {

using ptx::kWarpThreads;

constexpr int kWarps = 4;
constexpr int kPartsInFlight = 8;

// Four columns of a row, over the parts so far.
struct Merged {
  float max = -INFINITY;
  float sum = 0;
  float values[4] = {};

  __device__ void Add(const softmax::Work& work, const softmax::Tile& tile, const softmax::Row& row,
                      int d, int first) {
    Quad<float> quads[kPartsInFlight];
    float2 stats[kPartsInFlight];  // The max, and the sum that follows it.
    float new_max = max;
    const softmax::Partial partial = work.PartialOf(tile, row, first);
    const int stride = softmax::Partial::Floats(work.geometry.value_dim);
#pragma unroll
    for (int p = 0; p < kPartsInFlight; ++p) {
      const bool exists = first + p < tile.parts;
      quads[p] =
          exists ? *reinterpret_cast<Quad<float>*>(partial.values + p * stride + d) : Quad<float>{};
      stats[p] =
          exists ? *reinterpret_cast<float2*>(partial.max + p * stride) : float2{-INFINITY, 0};
    }
#pragma unroll
    for (int p = 0; p < kPartsInFlight; ++p) new_max = fmaxf(new_max, stats[p].x);

    const auto weight_of = [&](float part_max) {
      return part_max == -INFINITY ? 0 : __expf((part_max - new_max) * work.logits.factor);
    };
    const float decay = weight_of(max);
    max = new_max;
    sum *= decay;
#pragma unroll
    for (int i = 0; i < 4; ++i) values[i] *= decay;
#pragma unroll
    for (int p = 0; p < kPartsInFlight; ++p) {
      const float weight = weight_of(stats[p].x);
      sum += weight * stats[p].y;
#pragma unroll
      for (int i = 0; i < 4; ++i) values[i] += weight * quads[p].x[i];
    }
  }
};

template <typename T>
__global__ void __launch_bounds__(kWarps* kWarpThreads, 6)
    MergeKernel(const __grid_constant__ softmax::Work work) {
  const softmax::Tile tile = work.tiles[work.merges[blockIdx.x]];
  const softmax::Sequence sequence = work.sequences[tile.sequence];
  const int place = blockIdx.y * kWarps + ptx::WarpIndex();
  AwaitEarlierKernels();
  if (place >= work.RealRows(sequence, tile)) return;
  const softmax::Row row{.head = tile.head + place % work.tiling.packed_heads,
                         .query = tile.first_query + place / work.tiling.packed_heads,
                         .real = true};

  const int dim = work.geometry.value_dim;
  const int64_t index = work.IndexOf(sequence, row);
  for (int d = 4 * ptx::LaneIndex(); d < dim; d += 4 * kWarpThreads) {
    Merged merged;
#pragma unroll 1
    for (int first = 0; first < tile.parts; first += kPartsInFlight) {
      merged.Add(work, tile, row, d, first);
    }
    const float scale = merged.sum == 0 ? 0 : 1 / merged.sum;
    Quad<T> quad;
#pragma unroll
    for (int i = 0; i < 4; ++i) quad.x[i] = static_cast<T>(merged.values[i] * scale);
    StoreQuad(quad, work.out + index * dim * sizeof(T), d, dim);
    if (d == 0 && work.lse != nullptr) {
      work.lse[index] = merged.max * work.logits.factor + logf(merged.sum);
    }
  }
}

}  // namespace

cudaError_t Merge(const softmax::Work& work, Chain& chain) {
  const int rows =
      std::min(work.most_queries, work.tiling.tile_tokens()) * work.tiling.packed_heads;
  const Grid grid{dim3(work.merge_count, CeilDiv(rows, kWarps)), kWarps * kWarpThreads};
  return WithElement(work.geometry.dtype,
                     [&]<typename T>(T) { return Launch(chain, MergeKernel<T>, grid, work); });
}

}  // namespace attnd::cuda
