// Writes a row of a tensor core's accumulators, laid out as in online_softmax.cuh, to global
// memory. Whole warps call these, also for rows that are not real.

#ifndef ATTND_KERNELS_CUDA_SOFTMAX_EPILOGUE_CUH_
#define ATTND_KERNELS_CUDA_SOFTMAX_EPILOGUE_CUH_

#include "kernels/cuda/element.cuh"
#include "kernels/cuda/softmax/online_softmax.cuh"
#include "kernels/softmax/work.h"

namespace attnd::cuda {

// Writes `scale` times the row, rounded.
template <typename T, int kCount>
__device__ void WriteRow(T* to, bool real, const float (&out)[kCount], int row, float scale) {
  const int lane = ptx::LaneIndex() % kQuadLanes;
  const bool odd = lane % 2 != 0;
  // Neighbours trade pairs, so that each has four columns and a quad writes a whole 32-byte sector.
  to += (odd ? 8 : 0) + lane / 2 * 4;
#pragma unroll
  for (int i = 2 * row; i < kCount; i += 8) {
    const uint32_t first = PackPair<T>(out[i] * scale, out[i + 1] * scale);
    const uint32_t second = PackPair<T>(out[i + 4] * scale, out[i + 5] * scale);
    const uint32_t traded = __shfl_xor_sync(ptx::kAllLanes, odd ? first : second, 1);
    if (real) {
      *reinterpret_cast<uint2*>(to + i / 8 * 16) = {odd ? traded : first, odd ? second : traded};
    }
  }
}

template <typename T, int kCount>
__device__ void WriteResult(const softmax::Work& work, int64_t index, bool real,
                            const float (&out)[kCount], const OnlineSoftmax& softmax, int row) {
  constexpr int kDim = 2 * kCount;
  const float sum = softmax.Sum(row);
  WriteRow(reinterpret_cast<T*>(work.out) + index * kDim, real, out, row,
           sum == 0 ? 0 : ptx::Reciprocal(sum));
  if (real && ptx::LaneIndex() % kQuadLanes == 0 && work.lse != nullptr) {
    work.lse[index] = softmax.max(row) * work.logits.factor + logf(sum);
  }
}

template <int kCount>
__device__ void WritePartial(const softmax::Partial& partial, bool real, const float (&out)[kCount],
                             const OnlineSoftmax& softmax, int row) {
  const int lane = ptx::LaneIndex() % kQuadLanes;
  const float sum = softmax.Sum(row);
  if (!real) return;
#pragma unroll
  for (int i = 2 * row; i < kCount; i += 4) {
    *reinterpret_cast<float2*>(partial.values + i / 4 * 8 + 2 * lane) = {out[i], out[i + 1]};
  }
  if (lane == 0) {
    *partial.max = softmax.max(row);
    *partial.sum = sum;
  }
}

}  // namespace attnd::cuda

#endif  // ATTND_KERNELS_CUDA_SOFTMAX_EPILOGUE_CUH_
