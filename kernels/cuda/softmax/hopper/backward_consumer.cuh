// A warpgroup of the Hopper backward kernel, which has one block of each tile's keys. Its scores
// are transposed: a thread has two keys, and 16 queries of each.

#ifndef ATTND_KERNELS_CUDA_SOFTMAX_HOPPER_BACKWARD_CONSUMER_CUH_
#define ATTND_KERNELS_CUDA_SOFTMAX_HOPPER_BACKWARD_CONSUMER_CUH_

#include "kernels/cuda/element.cuh"
#include "kernels/cuda/ptx/wgmma.cuh"
#include "kernels/cuda/softmax/hopper/backward_shared.cuh"
#include "kernels/cuda/softmax/online_softmax.cuh"

namespace attnd::cuda::hopper::backward {

template <typename T, int kDim>
class Consumer {
 public:
  __device__ Consumer(const softmax::BackwardWork& work, Shared<kDim>& shared, int block)
      : work_(work), shared_(shared), block_(block) {}

  __device__ void Run() {
    shared_.jobs.ForEach([&](const Job& job) {
      Begin(job);
      Steps(job);
      shared_.key_ring.Release(keys_at_);
      keys_at_.Advance();
      Finish(job);
    });
  }

 private:
  using Scores = float[kBlockScores];
  using Packed = uint32_t[kBlockScores / 2];
  using Statistic = float[kBlockScores / 2];  // Of each of this thread's queries.
  using Sums = float[kDim / 2];
  using Panels = Panel[kDim / kPanelDims];
  static constexpr int kDepth = 16;  // Elements that one product sums over.
  static constexpr int kVectors = kPanelRowBytes / sizeof(uint4);
  static constexpr int kWarpRows = 16;
  static constexpr uint32_t kAllScores = ~0U;

  __device__ static int Warp() { return threadIdx.x % ptx::kWarpgroupThreads / ptx::kWarpThreads; }
  // Of this thread's elements of any product, the first row and the first column.
  __device__ static int Row() { return kWarpRows * Warp() + ptx::LaneIndex() / kQuadLanes; }
  __device__ static int Column() { return ptx::LaneIndex() % kQuadLanes * 2; }

  __device__ Stage<kDim>& stage() const { return shared_.stages[at_.slot]; }

  __device__ void Begin(const Job& job) {
#pragma unroll
    for (int i = 0; i < kDim / 2; ++i) d_k_[i] = d_v_[i] = 0;
    const softmax::KeyMask filled =
        work_.forward.pattern.Filled(job.sequence, job.tile.first_block + block_);
    shared_.key_ring.WaitFull(keys_at_);
    if (filled != softmax::kAllKeys) ZeroHoles(filled, shared_.k[block_], shared_.v[block_]);
  }

  __device__ void Steps(const Job& job) {
    for (bool done = false; !done; at_.Advance()) {
      shared_.step_ring.WaitFull(at_);
      const Step& step = shared_.steps[at_.slot];
      const softmax::SliceVisit visit = step.visit;
      done = step.is_last;
      if (visit.Sees(block_)) {
        // A warpgroup that is alone arrives for the other too.
        AddToKeys(MaskOf(job, step), visit.Sees(1 - block_) ? 1 : 2);
        if (step.owner == block_) SumQueries(visit);
      }
      shared_.step_ring.Release(at_);
    }
  }

  // A weight of zero does not stop a NaN.
  __device__ void ZeroHoles(softmax::KeyMask filled, Panels& first, Panels& second) const {
#pragma unroll 1
    for (int i = threadIdx.x % ptx::kWarpgroupThreads; i < kPageTokens * kVectors;
         i += ptx::kWarpgroupThreads) {
      if ((filled >> i / kVectors & 1) != 0) continue;
      for (Panel& panel : first) panel.rows[i / kVectors][i % kVectors] = {};
      for (Panel& panel : second) panel.rows[i / kVectors][i % kVectors] = {};
    }
    ptx::FenceAsyncProxy();
    ptx::SyncNamed(1 + block_, ptx::kWarpgroupThreads);
  }

  // Bit i says whether score i is seen. A lane asks the policy about two queries, before the scores
  // take up their registers, and keeps this warp's 16 keys of each.
  __device__ uint32_t MaskOf(const Job& job, const Step& step) const {
    if (step.visit.SeesWhole(block_) && step.rows == softmax::kSliceRows) [[likely]] {
      return kAllScores;
    }
    if (step.rows < softmax::kSliceRows) {
      ZeroHoles(softmax::KeysBefore(step.rows, 0), stage().in.q, stage().in.d_out);
    }
    uint32_t asked = 0;
#pragma unroll 1  // One copy of the policies' code is enough.
    for (int i = 0; i < 2; ++i) {
      const int row = 2 * ptx::LaneIndex() + i;
      if (row >= step.rows) continue;
      const softmax::KeyMask visible = work_.forward.pattern.Visible(
          job.sequence, step.head, step.visit.first_query() + row, job.tile.first_block + block_);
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

  // Each product runs while the next one's operand is worked out.
  __device__ void AddToKeys(uint32_t mask, uint32_t arrivals) {
    Scores scores;
    Scores d_weights;
    Packed weights;
    Packed d_scores;
    Statistic lse;
    ptx::BeginProducts();
    Score(shared_.k[block_], stage().in.q, scores);
    Score(shared_.v[block_], stage().in.d_out, d_weights);
    Read(shared_.statistics[at_.slot].lse, lse);

    ptx::WaitCommitted<1>();
    ptx::Pin(scores);
    if (__any_sync(ptx::kAllLanes, mask != kAllScores) || work_.forward.logits.reshaped)
        [[unlikely]] {
      WeighAtEdge(mask, lse, scores, weights);
    } else {
      Weigh(lse, scores, weights);
    }
    AddRows(weights, stage().in.d_out, d_v_);

    ptx::WaitCommitted<1>();
    ptx::Pin(d_weights);
    Differentiate(scores, d_weights, d_scores);
    Share(d_scores);
    AddRows(d_scores, stage().in.q, d_k_);
    ptx::FenceAsyncProxy();
    shared_.scored[at_.slot].ArriveAsWarp(arrivals);

    ptx::WaitCommitted<0>();
    ptx::Pin(d_k_);
    ptx::Pin(d_v_);
    shared_.spent[at_.slot].ArriveAsWarp(arrivals);
  }

  // Starts scores = keys queries'.
  __device__ static void Score(const Panels& keys, const Panels& queries, Scores& scores) {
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
  __device__ static void AddRows(Packed& factors, const Panels& queries, Sums& sums) {
    const ptx::SharedMatrix b(queries, sizeof(Panel));
    ptx::Pin(factors);
    ptx::Pin(sums);
    ptx::BeginProducts();
#pragma unroll
    for (int row = 0; row < softmax::kSliceRows; row += kDepth) {
      ptx::AddProduct<T, kDim>(sums, &factors[row / 4], b + row * kPanelRowBytes);
    }
    ptx::CommitProducts();
  }

  __device__ static constexpr int QueryOf(int score) { return score / 4 * 2 + score % 2; }

  __device__ static void Read(const float (&of_slice)[softmax::kSliceRows], Statistic& own) {
#pragma unroll
    for (int i = 0; i < kBlockScores / 2; i += 2) {
      const float2 pair = *reinterpret_cast<const float2*>(&of_slice[4 * i + Column()]);
      own[i] = pair.x;
      own[i + 1] = pair.y;
    }
  }

  // No weight is over 1, but the rounding of a huge lse could make one overflow.
  __device__ float WeightOf(float score, float lse) const {
    const float slope = work_.forward.logits.factor * softmax::kLog2E;
    return __saturatef(ptx::Exp2(fmaf(score, slope, -lse)));
  }

  // Turns scores into weights, and packs those.
  __device__ void Weigh(const Statistic& lse, Scores& scores, Packed& weights) const {
#pragma unroll
    for (int i = 0; i < kBlockScores; ++i) {
      scores[i] = WeightOf(scores[i], lse[QueryOf(i)]);
      if (i % 2 == 1) weights[i / 2] = PackPair<T>(scores[i - 1], scores[i]);
    }
  }

  // The same with a mask or a softcap, whose slope goes into the weights that are not packed.
  __device__ void WeighAtEdge(uint32_t mask, const Statistic& lse, Scores& scores,
                              Packed& weights) const {
    const softmax::Logits& logits = work_.forward.logits;
    if (logits.reshaped) Reshape(logits, scores);
    const float bend = logits.capped ? -1 : 0;
    float pair[2];
#pragma unroll
    for (int i = 0; i < kBlockScores; ++i) {
      pair[i % 2] = WeightOf((mask >> i & 1) != 0 ? scores[i] : -INFINITY, lse[QueryOf(i)]);
      scores[i] = pair[i % 2] * fmaf(bend * scores[i], scores[i], 1);
      if (i % 2 == 1) weights[i / 2] = PackPair<T>(pair[0], pair[1]);
    }
  }

  __device__ void Differentiate(const Scores& weights, const Scores& d_weights,
                                Packed& d_scores) const {
    Statistic delta;
    Read(shared_.statistics[at_.slot].delta, delta);
    const auto at = [&](int i) { return weights[i] * (d_weights[i] - delta[QueryOf(i)]); };
#pragma unroll
    for (int i = 0; i < kBlockScores; i += 2) d_scores[i / 2] = PackPair<T>(at(i), at(i + 1));
  }

  // Writes dS, no longer transposed, with the swizzle of a panel.
  __device__ void Share(const Packed& d_scores) const {
    const int lane = ptx::LaneIndex();
    const uint4* row = &stage().d_scores[block_].rows[lane / 16 * 8 + lane % 8]
                                                     [(2 * Warp() + lane / 8 % 2) ^ lane % 8];
#pragma unroll
    for (int query = 0; query < softmax::kSliceRows; query += 16) {
      ptx::StoreMatricesTransposed(ptx::SharedAddress(row) + query * kPanelRowBytes,
                                   &d_scores[query / 4]);
    }
  }

  // d_q = dS K, over the blocks that the slice sees.
  __device__ void SumQueries(softmax::SliceVisit visit) {
    Sums d_q;
    shared_.scored[at_.slot].Wait(at_.parity);
    if (visit.Sees(1 - block_)) {
      MultiplyKeys<kBlocks>(0, d_q);
    } else {
      MultiplyKeys<1>(block_, d_q);
    }

    shared_.spent[at_.slot].Wait(at_.parity);
    const int swizzle = softmax::BackwardWork::Swizzle(Row());
#pragma unroll
    for (int i = 0; i < kDim / 2; i += 2) {
      const int column = i / 4 * 8;
      float* to = &stage().d_q[Row() + 8 * RowOfElement(i)][Column() + (column % 32 ^ swizzle)];
      *reinterpret_cast<float2*>(to + column / 32 * 32) = {d_q[i], d_q[i + 1]};
    }
    ptx::FenceAsyncProxy();
    shared_.summed[at_.slot].ArriveAsWarp();
  }

  template <int kCount>
  __device__ void MultiplyKeys(int first_block, Sums& d_q) const {
    const ptx::SharedMatrix a(&stage().d_scores[first_block]);
    const ptx::SharedMatrix b(shared_.k[first_block], sizeof(Panel));
    ptx::BeginProducts();
#pragma unroll
    for (int i = 0; i < kCount * kPageTokens; i += kDepth) {
      const int block = i / kPageTokens;
      const int key = i % kPageTokens;
      ptx::Multiply<T, kDim, true>(d_q, a + (block * sizeof(Panel) + key * sizeof(T)),
                                   b + (block * sizeof(Panels) + key * kPanelRowBytes), i > 0);
    }
    ptx::WaitProducts();
    ptx::Pin(d_q);
  }

  __device__ void Finish(const Job& job) const {
    const int key = (job.tile.first_block + block_) * kPageTokens + kWarpRows * Warp();
    const int64_t offset = work_.KeyIndex(job.sequence, job.tile.kv_head, key) * kDim * sizeof(T);
    Write(d_v_, 1, job.sequence.keys - key, work_.gradients.d_v + offset);
    Write(d_k_, work_.scale(), job.sequence.keys - key, work_.gradients.d_k + offset);
  }

  // Writes the first `count` of this warp's rows, a panel at a time.
  __device__ void Write(const Sums& sums, float scale, int count, std::byte* to) const {
    const int lane = ptx::LaneIndex();
    const int stride = work_.forward.geometry.kv_heads * kDim * sizeof(T);
    const auto vector = [&](int row, int index) -> uint4& {
      return shared_.outgoing[block_].rows[kWarpRows * Warp() + row][index ^ row % 8];
    };
#pragma unroll
    for (int panel = 0; panel < kDim / kPanelDims; ++panel) {
      Packed pairs;
      const float* own = &sums[panel * kBlockScores];
#pragma unroll
      for (int i = 0; i < kBlockScores; i += 2) {
        pairs[i / 2] = PackPair<T>(own[i] * scale, own[i + 1] * scale);
      }
      __syncwarp();
#pragma unroll
      for (int i = 0; i < kVectors; i += 2) {
        ptx::StoreMatrices(ptx::SharedAddress(&vector(lane % 16, i + lane / 16)), &pairs[2 * i]);
      }
      __syncwarp();
#pragma unroll
      for (int first = 0; first < kWarpRows; first += ptx::kWarpThreads / kVectors) {
        const int row = first + lane / kVectors;
        const uint4 value = vector(row, lane % kVectors);
        auto* line = reinterpret_cast<uint4*>(to + (row * stride + panel * kPanelRowBytes));
        if (row < count) __stcs(line + lane % kVectors, value);
      }
    }
  }

  const softmax::BackwardWork& work_;
  Shared<kDim>& shared_;
  const int block_;
  ptx::Cursor<Shared<kDim>::kStages> at_;
  ptx::Cursor<1> keys_at_;

  Sums d_k_;
  Sums d_v_;
};

}  // namespace attnd::cuda::hopper::backward

#endif  // ATTND_KERNELS_CUDA_SOFTMAX_HOPPER_BACKWARD_CONSUMER_CUH_
