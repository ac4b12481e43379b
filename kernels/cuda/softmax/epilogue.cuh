// Writes a row of a tensor core's accumulators, laid out as in online_softmax.cuh, to global
// memory. Whole warps call these, also for rows that are not real.

#ifndef ATTND_KERNELS_CUDA_SOFTMAX_EPILOGUE_CUH_
#define ATTND_KERNELS_CUDA_SOFTMAX_EPILOGUE_CUH_

#include "kernels/cuda/element.cuh"
#include "kernels/cuda/softmax/online_softmax.cuh"
#include "kernels/plan/softmax/backward_work.h"

namespace attnd::cuda {

// Writes `scale` times the row's first `columns`, rounded. They are a multiple of 4.
template <typename T, int kCount>
__device__ void WriteRow(T* to, bool real, const float (&out)[kCount], int row, float scale,
                         int columns = 2 * kCount) {
  const int lane = ptx::LaneIndex() % kQuadLanes;
  const bool odd = lane % 2 != 0;
  // Neighbours trade pairs, so that each has four columns and a quad writes a whole 32-byte sector.
  const int first_column = (odd ? 8 : 0) + lane / 2 * 4;
  const int left = real ? columns - first_column : 0;
  to += first_column;
#pragma unroll
  for (int i = 2 * row; i < kCount; i += 8) {
    const uint32_t first = PackPair<T>(out[i] * scale, out[i + 1] * scale);
    const uint32_t second = PackPair<T>(out[i + 4] * scale, out[i + 5] * scale);
    const uint32_t traded = __shfl_xor_sync(ptx::kAllLanes, odd ? first : second, 1);
    if (i / 8 * 16 < left) {
      *reinterpret_cast<uint2*>(to + i / 8 * 16) = {odd ? traded : first, odd ? second : traded};
    }
  }
}

// The same for rows of any length, `dim`, of which these are the columns from `first` on.
template <typename T, int kCount>
__device__ void WriteAnyRow(T* to, bool real, const float (&out)[kCount], int row, float scale,
                            int dim, int first = 0) {
  if constexpr (sizeof(T) == 2) {
    if (dim % 4 == 0) return WriteRow(to + first, real, out, row, scale, dim - first);
  }
  first += 2 * (ptx::LaneIndex() % kQuadLanes);
  const int left = real ? dim - first : 0;
#pragma unroll
  for (int i = 0; i < kCount / 2; ++i) {
    const int column = i / 2 * 8 + i % 2;
    if (column < left)
      to[first + column] = static_cast<T>(out[i / 2 * 4 + 2 * row + i % 2] * scale);
  }
}

// Writes the row as it is, up to the multiple of 8 that holds its first `columns`.
template <int kCount>
__device__ void WriteFloats(float* to, const float (&out)[kCount], int row, int columns) {
  to += 2 * (ptx::LaneIndex() % kQuadLanes);
#pragma unroll
  for (int i = 2 * row; i < kCount; i += 4) {
    if (i / 4 * 8 < columns) *reinterpret_cast<float2*>(to + i / 4 * 8) = {out[i], out[i + 1]};
  }
}

// Of one row's 16 columns, whose first sum is sums[0], the four from QuadColumn() on. Neighbours
// trade pairs for that.
__device__ inline int QuadColumn() {
  return ptx::LaneIndex() % 2 * 8 + ptx::LaneIndex() % kQuadLanes / 2 * 4;
}
__device__ inline float4 QuadOf(const float* sums) {
  const bool odd = ptx::LaneIndex() % 2 != 0;
  const float first = __shfl_xor_sync(ptx::kAllLanes, odd ? sums[0] : sums[4], 1);
  const float second = __shfl_xor_sync(ptx::kAllLanes, odd ? sums[1] : sums[5], 1);
  return odd ? float4{first, second, sums[4], sums[5]} : float4{sums[0], sums[1], first, second};
}

// Adds one row of 16 columns, whose first sum is sums[0], to global memory.
__device__ inline void AddToRow(float* to, const float* sums, bool real) {
  __builtin_assume(__isGlobal(to));  // Or each add would wait for a reply.
#if __CUDA_ARCH__ >= 900
  const float4 quad = QuadOf(sums);  // So that a row takes one request and not two.
  if (real) atomicAdd(reinterpret_cast<float4*>(to + QuadColumn()), quad);
#else
  const int lane = ptx::LaneIndex() % kQuadLanes;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (real) atomicAdd(to + i / 2 * 8 + 2 * lane + i % 2, sums[i / 2 * 4 + i % 2]);
  }
#endif
}

// Writes a row of a tile: its result, or its Partial if the tile is split. Unless `kAnyDim`, the
// value dim is a multiple of 4.
template <typename T, bool kAnyDim, int kCount>
__device__ void WriteTileRow(const softmax::Work& work, const softmax::Sequence& sequence,
                             const softmax::Tile& tile, const softmax::Row& place,
                             const float (&out)[kCount], int row, RowScale total) {
  const int dim = work.geometry.value_dim;
  const bool leads = place.real && ptx::LaneIndex() % kQuadLanes == 0;
  if (tile.parts > 1) {
    const softmax::Partial partial = work.PartialOf(tile, place, tile.part);
    WriteFloats(partial.values, out, row, place.real ? dim : 0);
    if (leads) *reinterpret_cast<float2*>(partial.max) = {total.max, total.sum};
    return;
  }
  const int64_t index = work.IndexOf(sequence, place);
  T* to = reinterpret_cast<T*>(work.out) + index * dim;
  if constexpr (kAnyDim) {
    WriteAnyRow(to, place.real, out, row, total.Normaliser(), dim);
  } else {
    WriteRow(to, place.real, out, row, total.Normaliser(), dim);
  }
  if (leads && work.lse != nullptr) work.lse[index] = total.Lse(work.logits.factor);
}

// Writes a row of a backward tile's d_k, or of its d_v, from column `first` on. `key` is counted
// from the tile's first.
template <typename T, int kCount>
__device__ void WriteKeyGradient(const softmax::BackwardWork& work,
                                 const softmax::Sequence& sequence, const softmax::KeyTile& tile,
                                 bool of_values, int key, int first, const float (&sums)[kCount],
                                 int row) {
  const Geometry& g = work.forward.geometry;
  const int dim = of_values ? g.value_dim : g.key_dim;
  if (tile.parts > 1) {
    const softmax::KeyPartial partial = work.PartialOf(tile, tile.part, key);
    return WriteFloats((of_values ? partial.d_v : partial.d_k) + first, sums, row, dim - first);
  }
  key += tile.first_block * kPageTokens;
  T* tensor = reinterpret_cast<T*>(of_values ? work.gradients.d_v : work.gradients.d_k);
  WriteAnyRow(tensor + work.KeyIndex(sequence, tile.kv_head, key) * dim, key < sequence.keys, sums,
              row, of_values ? 1 : work.scale(), dim, first);
}

}  // namespace attnd::cuda

#endif  // ATTND_KERNELS_CUDA_SOFTMAX_EPILOGUE_CUH_
