// Joins the parts of split tiles. It folds them in order, from the first.

#include "kernels/cuda/element.cuh"
#include "kernels/cuda/kernels.h"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/ptx/warp.cuh"
#include "kernels/cuda/softmax/online_softmax.cuh"

namespace attnd::cuda {
namespace {

using ptx::kWarpThreads;

constexpr int kWarps = 4;
constexpr int kMaxDecodeDim = 256;  // Only the tensor cores' kernels have tilings for decode.
constexpr int kPartsInFlight = 8;

// Four columns of a row, over the parts so far.
struct Merged {
  RowScale scale;
  float values[4] = {};

  __device__ void Add(const softmax::Work& work, const softmax::Tile& tile, const softmax::Row& row,
                      int d, int first) {
    Quad<float> quads[kPartsInFlight];
    float2 stats[kPartsInFlight];  // The max, and the sum that follows it.
    const softmax::Partial partial = work.PartialOf(tile, row, first);
    const int stride = softmax::Partial::Floats(work.geometry.value_dim);
#pragma unroll
    for (int p = 0; p < kPartsInFlight; ++p) {
      const int offset = min(p, tile.parts - 1 - first) * stride;
      quads[p] = *reinterpret_cast<Quad<float>*>(partial.values + offset + d);
      stats[p] = *reinterpret_cast<float2*>(partial.max + offset);
    }
#pragma unroll
    for (int p = 0; p < kPartsInFlight; ++p) {
      RowScale grown = scale;
      const RowScale::Weights weights = grown.Fold({stats[p].x, stats[p].y}, work.logits.factor);
      const bool exists = first + p < tile.parts;
      scale = exists ? grown : scale;
#pragma unroll
      for (int i = 0; i < 4; ++i)
        values[i] = exists ? weights.Add(values[i], quads[p].x[i]) : values[i];
    }
  }
};

// The row at this place among a tile's real ones.
__device__ softmax::Row RowAt(const softmax::Work& work, const softmax::Tile& tile, int place) {
  return {.head = tile.head + place % work.tiling.packed_heads,
          .query = tile.first_query + place / work.tiling.packed_heads,
          .real = true};
}

// A warp takes a row.
template <typename T>
__global__ void __launch_bounds__(kWarps* kWarpThreads, 6)
    MergeKernel(const __grid_constant__ softmax::Work work) {
  const softmax::Tile tile = work.TileOf(work.merges[blockIdx.x]);
  const softmax::Sequence sequence = work.sequences[tile.sequence];
  const int place = blockIdx.y * kWarps + ptx::WarpIndex();
  AwaitEarlierKernels();
  if (place >= work.RealRows(sequence, tile)) return;
  const softmax::Row row = RowAt(work, tile, place);

  const int dim = work.geometry.value_dim;
  const int64_t index = work.IndexOf(sequence, row);
  for (int d = 4 * ptx::LaneIndex(); d < dim; d += 4 * kWarpThreads) {
    Merged merged;
#pragma unroll 1
    for (int first = 0; first < tile.parts; first += kPartsInFlight) {
      merged.Add(work, tile, row, d, first);
    }
    const float scale = merged.scale.Normaliser();
    Quad<T> quad;
#pragma unroll
    for (int i = 0; i < 4; ++i) quad.x[i] = static_cast<T>(merged.values[i] * scale);
    StoreQuad(quad, work.out + index * dim * sizeof(T), d, dim);
    if (d == 0 && work.lse != nullptr) {
      work.lse[index] = merged.scale.Lse(work.logits.factor);
    }
  }
}

// Decode has few rows and many parts, so what counts is the wait for each load. A thread block
// takes a row and a thread a column, which asks for many parts at once. A part's weights depend
// only on the maxima up to its own, so they are all worked out together.
template <typename T>
__global__ void __launch_bounds__(kMaxDecodeDim)
    MergeDecodeKernel(const __grid_constant__ softmax::Work work) {
  constexpr int kAtOnce = 36;
  // Code that runs once waits for its instructions too, so what is not needed is jumped over.
  const auto is_past = [](int i, int count) { return i % 4 == 0 && i >= count; };
  __shared__ float2 scales[softmax::kMostParts];  // The max and the sum.
  __shared__ RowScale::Weights weights[softmax::kMostParts];
  const softmax::Tile tile = work.TileOf(work.merges[blockIdx.x]);
  const softmax::Sequence sequence = work.sequences[tile.sequence];
  const softmax::Row row = RowAt(work, tile, blockIdx.y);
  const softmax::Partial partial = work.PartialOf(tile, row, 0);
  const int dim = work.geometry.value_dim;
  const int stride = softmax::Partial::Floats(dim);
  AwaitEarlierKernels();
  if (row.query >= sequence.queries) return;

  float values[kAtOnce] = {};
  const auto load = [&](int first) {
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (is_past(i, tile.parts - first)) break;
      if (first + i < tile.parts && threadIdx.x < dim)
        values[i] = partial.values[(first + i) * stride + threadIdx.x];
    }
  };
  load(0);
#pragma unroll 1
  for (int part = threadIdx.x; part < tile.parts; part += blockDim.x) {
    scales[part] = {partial.max[part * stride], partial.sum[part * stride]};
  }
  __syncthreads();
#pragma unroll 1
  for (int part = threadIdx.x; part < tile.parts; part += blockDim.x) {
    RowScale earlier;
#pragma unroll 2
    for (int before = 0; before < part; ++before)
      earlier.max = fmaxf(earlier.max, scales[before].x);
    weights[part] = earlier.Fold({scales[part].x, scales[part].y}, work.logits.factor);
  }
  __syncthreads();

  RowScale scale;
  float value = 0;
#pragma unroll 1
  for (int first = 0; first < tile.parts; first += kAtOnce) {
    if (first > 0) load(first);
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (is_past(i, tile.parts - first)) break;
      const int part = min(first + i, tile.parts - 1);
      const RowScale::Weights weight = weights[part];
      const RowScale own{scales[part].x, scales[part].y};
      const bool exists = first + i < tile.parts;
      value = exists ? weight.Add(value, values[i]) : value;
      scale = {fmaxf(scale.max, own.max), exists ? weight.Add(scale.sum, own.sum) : scale.sum};
    }
  }
  const int64_t index = work.IndexOf(sequence, row);
  if (threadIdx.x < dim)
    StoreElement<T>(work.out, index * dim + threadIdx.x, value * scale.Normaliser());
  if (threadIdx.x == 0 && work.lse != nullptr) work.lse[index] = scale.Lse(work.logits.factor);
}

}  // namespace

cudaError_t Merge(const softmax::Work& work, Chain& chain) {
  const int rows =
      std::min(work.most_queries, work.tiling.tile_tokens()) * work.tiling.packed_heads;
  return WithElement(work.geometry.dtype, [&]<typename T>(T) {
    if (work.tiling.decode_part_steps > 0) {
      const Grid grid{dim3(work.merge_count, rows), RoundUp(work.geometry.value_dim, kWarpThreads)};
      return Launch(chain, MergeDecodeKernel<T>, grid, work);
    }
    const Grid grid{dim3(work.merge_count, CeilDiv(rows, kWarps)), kWarps * kWarpThreads};
    return Launch(chain, MergeKernel<T>, grid, work);
  });
}

}  // namespace attnd::cuda
