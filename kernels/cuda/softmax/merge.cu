// The kernels that join the parts of split tiles.

#include "kernels/cuda/kernels.h"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/ptx/warp.cuh"
#include "kernels/cuda/softmax/int8/row.cuh"
#include "kernels/cuda/softmax/merge.cuh"

namespace attnd::cuda {
namespace {

using ptx::kWarpThreads;

constexpr int kWarps = 4;
constexpr int kMaxDecodeDim = 512;  // Only the tensor cores' kernels have tilings for decode.
constexpr int kFewParts = 8;

// The decode kernel has no pass after it to rotate the results of int8 pages back.
__host__ __device__ bool IsStillRotated(const softmax::Work& work) {
  return work.geometry.is_int8() && work.tiling.folds;
}

// A warp takes a row.
template <typename T, int kPartsInFlight>
__global__ void __launch_bounds__(kWarps* kWarpThreads, 6)
    MergeKernel(const __grid_constant__ softmax::Work work) {
  const softmax::Tile tile = work.TileOf(work.merges[blockIdx.x]);
  const softmax::Sequence sequence = work.sequences[tile.sequence];
  const int place = blockIdx.y * kWarps + ptx::WarpIndex();
  AwaitEarlierKernels();
  if (place >= work.RealRows(sequence, tile)) return;
  const softmax::Row row = RealRowAt(work, tile, place);
  for (int d = 4 * ptx::LaneIndex(); d < work.geometry.value_dim; d += 4 * kWarpThreads) {
    MergeColumns<T, kPartsInFlight>(work, sequence, tile, row, d);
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
  const softmax::Row row = RealRowAt(work, tile, blockIdx.y);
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
  if (threadIdx.x == 0 && work.lse != nullptr) work.lse[index] = scale.Lse(work.logits.factor);
  value *= scale.Normaliser();
  if (IsStillRotated(work)) {
    __shared__ __align__(16) float line[kMaxDecodeDim];
    line[threadIdx.x] = value;
    __syncthreads();
    if (threadIdx.x < kWarpThreads) {
      int8::RowPiece piece(dim);
      piece.Load(DType::kFloat32, line);
      piece.Rotate(int8::Direction::kBack, line);
      piece.Store(work.geometry.dtype,
                  piece.row() == 0 ? work.out + index * dim * sizeof(T) : nullptr);
    }
  } else if (threadIdx.x < dim) {
    StoreElement<T>(work.out, index * dim + threadIdx.x, value);
  }
}

}  // namespace

cudaError_t Merge(const softmax::Work& work, Chain& chain) {
  const int rows =
      std::min(work.most_queries, work.tiling.tile_tokens()) * work.tiling.packed_heads;
  return WithElement(work.geometry.dtype, [&]<typename T>(T) {
    const bool has_many_parts = work.tiling.decode_part_steps > 0 && work.most_parts > kFewParts;
    if (has_many_parts || IsStillRotated(work)) {
      const Grid grid{dim3(work.merge_count, rows), RoundUp(work.geometry.value_dim, kWarpThreads)};
      return Launch(chain, MergeDecodeKernel<T>, grid, work);
    }
    const Grid grid{dim3(work.merge_count, CeilDiv(rows, kWarps)), kWarps * kWarpThreads};
    return Launch(chain, work.most_parts <= 2 ? MergeKernel<T, 2> : MergeKernel<T, kFewParts>, grid,
                  work);
  });
}

}  // namespace attnd::cuda
