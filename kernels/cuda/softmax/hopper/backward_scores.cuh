// What a warpgroup of a Hopper backward kernel does with a block of keys and a slice of queries.
// Its scores are transposed: a thread has two keys, and 16 queries of each.

#ifndef ATTND_KERNELS_CUDA_SOFTMAX_HOPPER_BACKWARD_SCORES_CUH_
#define ATTND_KERNELS_CUDA_SOFTMAX_HOPPER_BACKWARD_SCORES_CUH_

#include "kernels/cuda/element.cuh"
#include "kernels/cuda/ptx/wgmma.cuh"
#include "kernels/cuda/softmax/epilogue.cuh"
#include "kernels/cuda/softmax/hopper/backward_shared.cuh"

namespace attnd::cuda::hopper::backward {

using Scores = float[kBlockScores];
using Packed = uint32_t[kBlockScores / 2];
using Statistic = float[kBlockScores / 2];  // Of each of this thread's queries.

inline constexpr int kDepth = 16;  // Elements that one product sums over.
inline constexpr int kVectors = kPanelRowBytes / sizeof(uint4);
inline constexpr int kWarpRows = 16;
inline constexpr uint32_t kAllScores = ~0U;

__device__ inline int Warp() { return threadIdx.x % ptx::kWarpgroupThreads / ptx::kWarpThreads; }
// Of this thread's elements of any product, the first row and the first column.
__device__ inline int Row() { return kWarpRows * Warp() + ptx::LaneIndex() / kQuadLanes; }
__device__ inline int Column() { return ptx::LaneIndex() % kQuadLanes * 2; }

__device__ constexpr int QueryOf(int score) { return score / 4 * 2 + score % 2; }

// A weight of zero does not stop a NaN. Warpgroups that share the panels all write the same zeros.
template <typename First, typename Second>
__device__ void ZeroHoles(softmax::KeyMask filled, First& first, Second& second, int consumer) {
#pragma unroll 1
  for (int i = threadIdx.x % ptx::kWarpgroupThreads; i < kPageTokens * kVectors;
       i += ptx::kWarpgroupThreads) {
    if ((filled >> i / kVectors & 1) != 0) continue;
    for (Panel& panel : first) panel.rows[i / kVectors][i % kVectors] = {};
    for (Panel& panel : second) panel.rows[i / kVectors][i % kVectors] = {};
  }
  ptx::FenceAsyncProxy();
  ptx::SyncNamed(1 + consumer, ptx::kWarpgroupThreads);
}

// Bit i says whether score i is seen. A lane asks the policy about two queries, before the scores
// take up their registers, and keeps this warp's 16 keys of each.
template <typename Inputs>
__device__ uint32_t MaskOf(const softmax::Pattern& pattern, const Job& job, const Step& step,
                           int block, Inputs& in) {
  if (step.visit.SeesWhole(block) && step.rows == softmax::kSliceRows) [[likely]] {
    return kAllScores;
  }
  if (step.rows < softmax::kSliceRows)
    ZeroHoles(softmax::KeysBefore(step.rows, 0), in.q, in.d_out, block);
  uint32_t asked = 0;
#pragma unroll 1  // One copy of the policies' code is enough.
  for (int i = 0; i < 2; ++i) {
    const int row = 2 * ptx::LaneIndex() + i;
    if (row >= step.rows) continue;
    const softmax::KeyMask visible = pattern.Visible(
        job.sequence, step.head, step.visit.first_query() + row, job.tile.first_block + block);
    asked |= static_cast<uint16_t>(visible >> kWarpRows * Warp()) << kWarpRows * i;
  }
  uint32_t mask = 0;
#pragma unroll
  for (int i = 0; i < kBlockScores; i += 4) {
    const uint32_t pair = __shfl_sync(ptx::kAllLanes, asked, i + ptx::LaneIndex() % kQuadLanes);
    // Bits 0, 16, 8 and 24 are those of four scores. The product gathers them at the top.
    mask |= (pair >> ptx::LaneIndex() / kQuadLanes & 0x01010101) * 0x10402080 >> 28 << i;
  }
  return mask;
}

// Starts scores = keys queries'.
template <typename T, int kDim>
__device__ void Score(const Panel* keys, const Panel* queries, Scores& scores) {
  const ptx::SharedMatrix a(keys);
  const ptx::SharedMatrix b(queries);
#pragma unroll
  for (int d = 0; d < kDim; d += kDepth) {
    const uint32_t offset = d / kPanelDims * sizeof(Panel) + d % kPanelDims * sizeof(T);
    ptx::Multiply<T, softmax::kSliceRows>(scores, a + offset, b + offset, d > 0);
  }
  ptx::CommitProducts();
}

// Starts sums += factors queries.
template <typename T, int kCount>
__device__ void AddRows(Packed& factors, const Panel* queries, float (&sums)[kCount]) {
  const ptx::SharedMatrix b(queries, sizeof(Panel));
  ptx::Pin(factors);
  ptx::Pin(sums);
  ptx::BeginProducts();
#pragma unroll
  for (int row = 0; row < softmax::kSliceRows; row += kDepth) {
    ptx::AddWideProduct<T, 2 * kCount>(sums, &factors[row / 4], b + row * kPanelRowBytes,
                                       sizeof(Panel));
  }
  ptx::CommitProducts();
}

// Starts d_q = dS K, over kBlocks blocks whose keys are `block_bytes` apart.
template <typename T, int kBlocks, int kCount>
__device__ void MultiplyKeys(const Panel* d_scores, const Panel* keys, uint32_t block_bytes,
                             float (&d_q)[kCount]) {
  const ptx::SharedMatrix a(d_scores);
  const ptx::SharedMatrix b(keys, sizeof(Panel));
  ptx::BeginProducts();
#pragma unroll
  for (int i = 0; i < kBlocks * kPageTokens; i += kDepth) {
    const int block = i / kPageTokens;
    const int key = i % kPageTokens;
    ptx::Multiply<T, 2 * kCount, true>(d_q, a + (block * sizeof(Panel) + key * sizeof(T)),
                                       b + (block * block_bytes + key * kPanelRowBytes), i > 0);
  }
  ptx::CommitProducts();
}

__device__ inline float2 PairOf(const float (&of_slice)[softmax::kSliceRows], int query) {
  return *reinterpret_cast<const float2*>(&of_slice[4 * query + Column()]);
}

__device__ inline void Read(const float (&of_slice)[softmax::kSliceRows], Statistic& own) {
#pragma unroll
  for (int i = 0; i < kBlockScores / 2; i += 2) {
    const float2 pair = PairOf(of_slice, i);
    own[i] = pair.x;
    own[i + 1] = pair.y;
  }
}

// Turns scores into weights, and packs those. A softcap's slope goes into those that are not
// packed.
template <typename T>
class Weigher {
 public:
  __device__ explicit Weigher(const softmax::BackwardWork& work)
      : logits_(work.forward.logits), adjusts_(logits_.reshaped || *work.has_shifts != 0) {}

  __device__ void Weigh(uint32_t mask, const softmax::Statistics& statistics, const Statistic& lse,
                        Scores& scores, Packed& weights) const {
    if (__any_sync(ptx::kAllLanes, mask != kAllScores || adjusts_)) [[unlikely]] {
      return WeighAtEdge(mask, statistics, lse, scores, weights);
    }
#pragma unroll
    for (int i = 0; i < kBlockScores; ++i) {
      scores[i] = WeightOf(scores[i], lse[QueryOf(i)]);
      if (i % 2 == 1) weights[i / 2] = PackPair<T>(scores[i - 1], scores[i]);
    }
  }

 private:
  // No weight is over 1, but an lse from other arithmetic could make one overflow.
  __device__ float WeightOf(float score, float lse) const {
    return __saturatef(ptx::Exp2(fmaf(score, logits_.factor * softmax::kLog2E, -lse)));
  }

  // A softcap keeps every lse small, so no row has both that and a shift.
  __device__ void WeighAtEdge(uint32_t mask, const softmax::Statistics& statistics,
                              const Statistic& lse, Scores& scores, Packed& weights) const {
    if (adjusts_) {
      Reshape(logits_, scores);
#pragma unroll
      for (int i = 0; i < kBlockScores; ++i) {
        const float2 shifts = PairOf(statistics.shift, i / 4 * 2);
        scores[i] = __fsub_rn(scores[i], i % 2 == 0 ? shifts.x : shifts.y);
      }
    }
    const float bend = logits_.capped ? -1 : 0;
    float pair[2];
#pragma unroll
    for (int i = 0; i < kBlockScores; ++i) {
      pair[i % 2] = WeightOf((mask >> i & 1) != 0 ? scores[i] : -INFINITY, lse[QueryOf(i)]);
      scores[i] = pair[i % 2] * fmaf(bend * scores[i], scores[i], 1);
      if (i % 2 == 1) weights[i / 2] = PackPair<T>(pair[0], pair[1]);
    }
  }

  const softmax::Logits& logits_;
  const bool adjusts_;
};

template <typename T>
__device__ void Differentiate(const softmax::Statistics& statistics, const Scores& weights,
                              const Scores& d_weights, Packed& d_scores) {
  Statistic delta;
  Read(statistics.delta, delta);
  const auto at = [&](int i) { return weights[i] * (d_weights[i] - delta[QueryOf(i)]); };
#pragma unroll
  for (int i = 0; i < kBlockScores; i += 2) d_scores[i / 2] = PackPair<T>(at(i), at(i + 1));
}

// Writes dS, no longer transposed, with the swizzle of a panel.
__device__ inline void Share(const Packed& d_scores, Panel& to) {
  const int lane = ptx::LaneIndex();
  const uint4* row = &to.rows[lane / 16 * 8 + lane % 8][(2 * Warp() + lane / 8 % 2) ^ lane % 8];
#pragma unroll
  for (int query = 0; query < softmax::kSliceRows; query += 16) {
    ptx::StoreMatricesTransposed(ptx::SharedAddress(row) + query * kPanelRowBytes,
                                 &d_scores[query / 4]);
  }
}

__device__ inline void Park(const Scores& weights, ParkedWeights& to) {
#pragma unroll
  for (int i = 0; i < kBlockScores; i += 4) {
    to[i / 4][threadIdx.x % ptx::kWarpgroupThreads] = {weights[i], weights[i + 1], weights[i + 2],
                                                       weights[i + 3]};
  }
}

template <typename T>
__device__ void Differentiate(const softmax::Statistics& statistics, const ParkedWeights& weights,
                              const Scores& d_weights, Packed& d_scores) {
#pragma unroll
  for (int i = 0; i < kBlockScores; i += 4) {
    const float4 four = weights[i / 4][threadIdx.x % ptx::kWarpgroupThreads];
    const float2 delta = PairOf(statistics.delta, i / 2);
    d_scores[i / 2] =
        PackPair<T>(four.x * (d_weights[i] - delta.x), four.y * (d_weights[i + 1] - delta.y));
    d_scores[i / 2 + 1] =
        PackPair<T>(four.z * (d_weights[i + 2] - delta.x), four.w * (d_weights[i + 3] - delta.y));
  }
}

// Puts a step's d_q, from column `first` on, in the place of its inputs once those are spent.
template <typename Shared, int kCount>
__device__ void LeaveForAdder(Shared& shared, ptx::Cursor<Shared::kStages> at, int sum_dim,
                              int first, const float (&d_q)[kCount]) {
  constexpr int kGroup = 32;  // The columns that are swizzled among themselves.
  const int swizzle = softmax::BackwardWork::Swizzle(Row());
  const auto store = [&](int row_floats) {
    float* top = &shared.stages[at.slot].d_q[Row() * row_floats + Column()];
#pragma unroll
    for (int i = 0; i < kCount; i += 2) {
      const int column = first + i / 4 * 8;
      const int group = column / kGroup * kGroup;
      float* to = top + 8 * RowOfElement(i) * row_floats + (column % kGroup ^ swizzle) + group;
      if (group < row_floats) ptx::StorePair(to, d_q[i], d_q[i + 1]);
    }
  };
  shared.spent[at.slot].Wait(at.parity);
  // The tensor cores may be waiting for this warpgroup, and constant addresses are the sooner.
  sum_dim == Shared::kKeyDim ? store(Shared::kKeyDim) : store(sum_dim);
  ptx::FenceAsyncProxy();
  shared.summed[at.slot].ArriveAsWarp();
}

// Adds some columns of a step's d_q to the sums, where there is no adder.
template <int kCount>
__device__ void AddColumns(const Step& step, int sum_dim, int first, float (&d_q)[kCount]) {
  ptx::Pin(d_q);
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    float* to = step.sums + (Row() + 8 * row) * sum_dim + first;
    const int left = Row() + 8 * row < step.rows ? sum_dim - first : 0;
#pragma unroll
    for (int column = 0; column < 2 * kCount; column += 16) {
      AddToRow(to + column, &d_q[column / 2 + 2 * row], column < left);
    }
  }
}

}  // namespace attnd::cuda::hopper::backward

#endif  // ATTND_KERNELS_CUDA_SOFTMAX_HOPPER_BACKWARD_SCORES_CUH_
