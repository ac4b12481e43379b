// Online softmax on a tensor core's accumulators.
//
// A thread holds part of two rows, and shares each with the other three lanes of its quad. Element
// i of a fragment is in row i / 2 % 2, at column 8 (i / 4) + 2 (lane % 4) + i % 2.
//
// Some branches are taken by a whole warp for the sake of one row. They leave the bits of the other
// rows as they were, since those may belong to other sequences.

#ifndef ATTND_KERNELS_CUDA_SOFTMAX_ONLINE_SOFTMAX_CUH_
#define ATTND_KERNELS_CUDA_SOFTMAX_ONLINE_SOFTMAX_CUH_

#include <numbers>

#include "kernels/cuda/ptx/warp.cuh"
#include "kernels/plan/softmax/work.h"

namespace attnd::cuda {

inline constexpr int kQuadLanes = 4;
// A thread's scores for one block of keys.
inline constexpr int kBlockScores = 2 * kPageTokens / kQuadLanes;

__device__ constexpr int RowOfElement(int i) { return i / 2 % 2; }

// Which of a thread's scores for one block are seen. Bit 8 (i / 4 % 4) + 4 (i / 16) + i % 4 is for
// element i, which is the order that takes the fewest shifts to make.
using ThreadMask = uint32_t;

__device__ inline ThreadMask ThreadMaskOf(int row, softmax::KeyMask visible) {
  const uint64_t own = visible >> 2 * (ptx::LaneIndex() % kQuadLanes) & 0x0303030303030303;
  return static_cast<uint32_t>(own | own >> 28) << 2 * row;
}

__device__ inline void ApplyMask(ThreadMask mask, float* scores) {
#pragma unroll
  for (int i = 0; i < kBlockScores; ++i) {
    if ((mask >> (i / 4 % 4 * 8 + i / 16 * 4 + i % 4) & 1) == 0) scores[i] = -INFINITY;
  }
}

// Logits::Reshape, with a tanh that needs no spare registers. Its error of about 2e-7 is absolute,
// and is multiplied by the cap.
template <int kCount>
__device__ void Reshape(const softmax::Logits& logits, float (&scores)[kCount]) {
  const float inner = logits.inner * (logits.capped ? 2 * std::numbers::log2e_v<float> : 1);
#pragma unroll
  for (int i = 0; i < kCount; ++i) scores[i] *= inner;
  if (!logits.capped) return;
#pragma unroll
  for (int i = 0; i < kCount; ++i)
    scores[i] = fmaf(ptx::Reciprocal(ptx::Exp2(scores[i]) + 1), -2, 1);
}

// What a row's unnormalised result is measured by. A merge and a kernel that folds parts itself
// must agree to the bit, so nothing here is left for the compiler to fuse.
struct RowScale {
  float max = -INFINITY;
  float sum = 0;

  // What the result so far, and that of a part, are multiplied by as they are added.
  struct Weights {
    float earlier;
    float part;

    __device__ float Add(float so_far, float x) const {
      return fmaf(x, part, __fmul_rn(so_far, earlier));
    }
  };

  __device__ Weights Fold(RowScale part, float factor) {
    const float top = fmaxf(max, part.max);
    const auto weight_of = [&](float x) {
      const float exponent = __fmul_rn(__fsub_rn(x, top), factor * std::numbers::log2e_v<float>);
      return x == -INFINITY ? 0 : ptx::Exp2(exponent);
    };
    const Weights weights{weight_of(max), weight_of(part.max)};
    max = top;
    sum = weights.Add(sum, part.sum);
    return weights;
  }

  __device__ float Normaliser() const { return sum == 0 ? 0 : ptx::Reciprocal(sum); }
  __device__ float Lse(float factor) const { return fmaf(max, factor, logf(sum)); }
};

// Any `max` gives the same softmax. So a row's is raised only when a weight would pass 2^kSlack,
// and most steps need no shuffle and leave the output as it is.
class OnlineSoftmax {
 public:
  // Turns scores into weights, exp(factor (score - max)), and keeps `out` at the same `max`.
  // With kScreens a bound on the scores mostly stands in for their maximum, in half the
  // instructions on Hopper. The results are the same. A row's first step needs both, so short tiles
  // lose by it.
  template <bool kScreens = false, int kScores, int kOutputs>
  __device__ void Weigh(float (&scores)[kScores], float (&out)[kOutputs], float factor) {
    WeighAnd<kScreens>(
        scores, factor, [&](const float(&decay)[2]) { Rescale(decay, out); }, [] {});
  }

  template <int kOutputs>
  __device__ static void Rescale(const float (&decay)[2], float (&out)[kOutputs]) {
#pragma unroll
    for (int i = 0; i < kOutputs; ++i) out[i] *= decay[RowOfElement(i)];
  }

  // As Weigh, but if `out` has to be rescaled, the whole warp calls raised(decay) instead. It calls
  // ready() before the exponentials.
  template <bool kScreens = false, int kScores, typename Raised, typename Ready>
  __device__ void WeighAnd(float (&scores)[kScores], float factor, Raised raised, Ready ready) {
    const float slope = factor * std::numbers::log2e_v<float>;
    float offset[2] = {Base(0) * slope, Base(1) * slope};
    const bool has_large = fabsf(offset[0]) > kLargestOffset || fabsf(offset[1]) > kLargestOffset;
    const auto is_unusual = [&](float first, float second) {
      return __any_sync(ptx::kAllLanes,
                        has_large | Outgrows(first, 0, slope) | Outgrows(second, 1, slope));
    };

    if (!kScreens || __builtin_expect(is_unusual(BoundOf(scores, 0), BoundOf(scores, 1)), 0)) {
      const float top[2] = {TopOf(scores, 0), TopOf(scores, 1)};
      if (is_unusual(top[0], top[1])) [[unlikely]] {
        float decay[2];
        float shift[2];
#pragma unroll
        for (int row = 0; row < 2; ++row) {
          decay[row] = Raise(ptx::MaxAcross<kQuadLanes>(top[row]), row, slope);
          const bool large = fabsf(Base(row) * slope) > kLargestOffset;
          shift[row] = large ? Base(row) : 0;
          offset[row] = large ? 0 : Base(row) * slope;
        }
        raised(decay);
#pragma unroll
        for (int i = 0; i < kScores; ++i) scores[i] -= shift[RowOfElement(i)];
      }
    }

    ready();
#pragma unroll
    for (int i = 0; i < kScores; ++i) {
      scores[i] = ptx::Exp2(fmaf(scores[i], slope, -offset[RowOfElement(i)]));
      sum_[RowOfElement(i)] += scores[i];
    }
  }

  __device__ RowScale ScaleOf(int row) const {
    return {max_[row], ptx::SumAcross<kQuadLanes>(sum_[row])};
  }

 private:
  static constexpr float kSlack = 8;
  // Fusing score * slope - offset saves an instruction for each score, but the offset's rounding
  // error goes into the exponent. A row with a larger one than this subtracts its maximum first.
  static constexpr float kLargestOffset = 256;

  // Of this thread's columns alone.
  template <int kScores>
  __device__ static float TopOf(const float (&scores)[kScores], int row) {
    float even = scores[2 * row];
    float odd = scores[2 * row + 1];
#pragma unroll
    for (int i = 2 * row + 4; i < kScores; i += 4) {
      even = fmaxf(even, scores[i]);
      odd = fmaxf(odd, scores[i + 1]);
    }
    return fmaxf(even, odd);
  }

  // The larger of TopOf and zero. Positive floats are in the order of their bits, and one
  // instruction takes the largest of three integers, but only of two floats.
  template <int kScores>
  __device__ static float BoundOf(const float (&scores)[kScores], int row) {
    int bounds[2] = {};
#pragma unroll
    for (int i = 2 * row; i < kScores; i += 4) {
      int& bound = bounds[i / 4 % 2];
      bound = __vimax3_s32(bound, __float_as_int(scores[i]), __float_as_int(scores[i + 1]));
    }
    return __int_as_float(max(bounds[0], bounds[1]));
  }

  __device__ float Base(int row) const { return max_[row] == -INFINITY ? 0 : max_[row]; }

  __device__ bool Outgrows(float score, int row, float slope) const {
    return (score - max_[row]) * slope > kSlack;
  }

  // Returns what the row's earlier weights must be multiplied by.
  __device__ float Raise(float top, int row, float slope) {
    if (!Outgrows(top, row, slope)) return 1;
    const float decay = ptx::Exp2((max_[row] - top) * slope);
    max_[row] = top;
    sum_[row] *= decay;
    return decay;
  }

  float max_[2] = {-INFINITY, -INFINITY};
  float sum_[2] = {};  // Of this thread's columns alone.
};

}  // namespace attnd::cuda

#endif  // ATTND_KERNELS_CUDA_SOFTMAX_ONLINE_SOFTMAX_CUH_
