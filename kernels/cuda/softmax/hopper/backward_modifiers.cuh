// What a warp of the Hopper backward kernel does to its scores if the call has Modifiers.
//
// A weight that dropout drops is kept with a minus sign, since the registers have no room for a
// mask. Rounding turns it into a zero, and d_v gets dropout's gain only at the end.

#ifndef ATTND_KERNELS_CUDA_SOFTMAX_HOPPER_BACKWARD_MODIFIERS_CUH_
#define ATTND_KERNELS_CUDA_SOFTMAX_HOPPER_BACKWARD_MODIFIERS_CUH_

#include "kernels/cuda/softmax/hopper/backward_scores.cuh"

namespace attnd::cuda::hopper::backward {

// As PackPair, with zero for what is negative.
template <typename T>
__device__ uint32_t PackPositive(float first, float second) {
  uint32_t pair;
  if constexpr (std::is_same_v<T, __half>) {
    asm("cvt.rn.relu.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
  } else {
    asm("cvt.rn.relu.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
  }
  return pair;
}

template <typename T>
class ModifyingWeigher {
 public:
  __device__ ModifyingWeigher(const softmax::BackwardWork& work, KeyBias& bias, int block)
      : work_(work.forward),
        bias_(bias),
        block_(block),
        adjusts_(work_.logits.reshaped || *work.has_shifts != 0) {}

  __device__ void Begin(const Job& job) { modifiers_.Begin(work_, FirstKey(job)); }

  // Before the step's products are started.
  __device__ void Prepare(const Job& job, const Step& step) {
    if (IsStaged(work_) && !fetched_) Fetch(job, {step.visit, static_cast<int>(step.head)});
  }

  // Turns scores into signed weights, and packs those that are kept.
  __device__ void Weigh(const Job& job, const Step& step, const HeadVisit& next, uint32_t mask,
                        const softmax::Statistics& statistics, Scores& scores, Packed& weights) {
    const KeyModifiers::Queries queries{job.sequence, static_cast<int>(step.head),
                                        step.visit.first_query()};
    if (IsStaged(work_)) {
      AwaitBias();
      bias_.AddTo<T>(work_.logits.gain, scores);
      fetched_ = next.visit.Sees(block_);
      if (fetched_) Fetch(job, next);
    } else if (work_.modifiers.adds()) {
      modifiers_.AddBias(work_, queries, scores);
    }
    modifiers_.AddPenalty(work_, queries, scores);
    if (__any_sync(ptx::kAllLanes, mask != kAllScores || adjusts_)) [[unlikely]] {
#pragma unroll
      for (int i = 0; i < kBlockScores; ++i) {
        const float score =
            __fsub_rn(__fmul_rn(scores[i], work_.logits.inner), OfQuery(statistics.shift, i));
        scores[i] = (mask >> i & 1) != 0 ? score : -INFINITY;
      }
    }
    const float slope = work_.logits.factor * softmax::kLog2E;
#pragma unroll
    for (int i = 0; i < kBlockScores; ++i) {
      scores[i] = __saturatef(ptx::Exp2(fmaf(scores[i], slope, -OfQuery(statistics.lse, i))));
    }
    modifiers_.ForEachDropped<kBlockScores>(work_, queries, [&](int i) { scores[i] = -scores[i]; });
#pragma unroll
    for (int i = 0; i < kBlockScores; i += 2)
      weights[i / 2] = PackPositive<T>(scores[i], scores[i + 1]);
  }

  __device__ void Differentiate(const softmax::Statistics& statistics, const Scores& weights,
                                const Scores& d_weights, Packed& d_scores) const {
    const Dropout& dropout = work_.modifiers.dropout;
    if (!dropout.drops())
      return backward::Differentiate<T>(statistics, weights, d_weights, d_scores);
    const auto at = [&](int i) {
      return fmaf(fmaxf(weights[i], 0), d_weights[i] * dropout.gain(),
                  -fabsf(weights[i]) * OfQuery(statistics.delta, i));
    };
#pragma unroll
    for (int i = 0; i < kBlockScores; i += 2) d_scores[i / 2] = PackPair<T>(at(i), at(i + 1));
  }

 private:
  __device__ static float OfQuery(const float (&of_slice)[softmax::kSliceRows], int score) {
    const float2 pair = PairOf(of_slice, score / 4 * 2);
    return score % 2 == 0 ? pair.x : pair.y;
  }

  __device__ int FirstKey(const Job& job) const {
    return (job.tile.first_block + block_) * kPageTokens + kWarpRows * Warp();
  }

  __device__ void Fetch(const Job& job, const HeadVisit& visit) {
    __syncwarp();
    bias_.Fetch(work_, {job.sequence, visit.head, visit.visit.first_query()}, FirstKey(job));
  }

  const softmax::Work& work_;
  KeyBias& bias_;
  const int block_;
  const bool adjusts_;
  bool fetched_ = false;  // Whether the bias of this warp's next step is on its way.
  KeyModifiers modifiers_;
};

}  // namespace attnd::cuda::hopper::backward

#endif  // ATTND_KERNELS_CUDA_SOFTMAX_HOPPER_BACKWARD_MODIFIERS_CUH_
