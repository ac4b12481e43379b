// A warpgroup of the Hopper backward kernel at a dim up to 192, which has one block of each tile.

#ifndef ATTND_KERNELS_CUDA_SOFTMAX_HOPPER_BACKWARD_CONSUMER_CUH_
#define ATTND_KERNELS_CUDA_SOFTMAX_HOPPER_BACKWARD_CONSUMER_CUH_

#include "kernels/cuda/softmax/hopper/backward_modifiers.cuh"
#include "kernels/cuda/softmax/hopper/backward_scores.cuh"

namespace attnd::cuda::hopper::backward {

template <typename T, typename Shared>
class Consumer {
 public:
  __device__ Consumer(const softmax::BackwardWork& work, Shared& shared, int block)
      : work_(work),
        shared_(shared),
        block_(block),
        weigher_(work),
        modifying_(work, shared.bias[block * ptx::kWarpgroupWarps + Warp()], block) {}

  __device__ void Run() {
    shared_.jobs.ForEach([&](const Job& job) {
      Begin(job);
      Steps(job);
      shared_.key_ring.Release(keys_at_);
      keys_at_.Advance();
      if constexpr (Shared::kModifies) QueryModifiers::Rescale(work_.forward, d_v_);
      Finish(job);
    });
  }

 private:
  static constexpr int kDim = Shared::kKeyDim;  // With an adder, the value dim too.
  using Sums = float[kDim / 2];

  __device__ auto& keys() const { return shared_.keys[keys_at_.slot]; }
  __device__ auto& stage() const { return shared_.stages[at_.slot]; }

  __device__ void Begin(const Job& job) {
#pragma unroll
    for (float& sum : d_k_) sum = 0;
#pragma unroll
    for (float& sum : d_v_) sum = 0;
    if constexpr (Shared::kModifies) modifying_.Begin(job);
    const softmax::KeyMask filled =
        work_.forward.pattern.Filled(job.sequence, job.tile.first_block + block_);
    shared_.key_ring.WaitFull(keys_at_);
    if (filled != softmax::kAllKeys) ZeroHoles(filled, keys().k[block_], keys().v[block_], block_);
  }

  __device__ void Steps(const Job& job) {
    for (bool done = false; !done; at_.Advance()) {
      shared_.step_ring.WaitFull(at_);
      const Step& step = shared_.steps[at_.slot];
      const softmax::SliceVisit visit = step.visit;
      done = step.is_last;
      if (visit.Sees(block_)) {
        // A warpgroup that is alone arrives for the other too.
        const uint32_t arrivals = visit.Sees(1 - block_) ? 1 : 2;
        const uint32_t mask = MaskOf(work_.forward.pattern, job, step, block_, stage().in);
        if constexpr (Shared::kHasAdder) {
          AddToKeys(job, step, mask, arrivals);
          if (step.owner == block_) SumQueries(visit);
        } else {
          AddToKeysInTurn(mask, arrivals);
          if (step.owner == block_) AddToQueries(step);
        }
      }
      shared_.step_ring.Release(at_);
    }
  }

  // Each product runs while the next one's operand is worked out.
  __device__ void AddToKeys(const Job& job, const Step& step, uint32_t mask, uint32_t arrivals) {
    Scores scores;
    Scores d_weights;
    Packed weights;
    Packed d_scores;
    Statistic lse;
    const softmax::Statistics& statistics = shared_.statistics[at_.slot];
    if constexpr (Shared::kModifies) {
      modifying_.Prepare(job, step);
    } else {
      Read(statistics.lse, lse);  // Behind the products, it would wait for their reads.
    }
    ptx::BeginProducts();
    Score<T, kDim>(keys().k[block_], stage().in.q, scores);
    Score<T, kDim>(keys().v[block_], stage().in.d_out, d_weights);

    ptx::WaitCommitted<1>();
    ptx::Pin(scores);
    if constexpr (Shared::kModifies) {
      modifying_.Weigh(job, step, shared_.next[at_.slot], mask, statistics, scores, weights);
    } else {
      weigher_.Weigh(mask, statistics, lse, scores, weights);
    }
    AddRows<T>(weights, stage().in.d_out, d_v_);

    ptx::WaitCommitted<1>();
    ptx::Pin(d_weights);
    if constexpr (Shared::kModifies) {
      modifying_.Differentiate(statistics, scores, d_weights, d_scores);
    } else {
      Differentiate<T>(statistics, scores, d_weights, d_scores);
    }
    Share(d_scores, stage().d_scores[block_]);
    AddRows<T>(d_scores, stage().in.q, d_k_);
    ptx::FenceAsyncProxy();
    shared_.scored[at_.slot].ArriveAsWarp(arrivals);

    ptx::WaitCommitted<0>();
    ptx::Pin(d_k_);
    ptx::Pin(d_v_);
    shared_.spent[at_.slot].ArriveAsWarp(arrivals);
  }

  // The same where the registers hold only one of S and dP at a time.
  __device__ void AddToKeysInTurn(uint32_t mask, uint32_t arrivals) {
    const softmax::Statistics& statistics = shared_.statistics[at_.slot];
    Scores scores;
    Packed packed;
    Statistic lse;
    Read(statistics.lse, lse);
    ptx::BeginProducts();
    Score<T, kDim>(keys().k[block_], stage().in.q, scores);
    ptx::WaitCommitted<0>();
    ptx::Pin(scores);
    weigher_.Weigh(mask, statistics, lse, scores, packed);
    Park(scores, shared_.weights[block_]);

    AddRows<T>(packed, stage().in.d_out, d_v_);
    ptx::WaitCommitted<0>();
    ptx::Pin(d_v_);

    Scores d_weights;
    ptx::BeginProducts();
    Score<T, Shared::kValueDim>(keys().v[block_], stage().in.d_out, d_weights);
    ptx::WaitCommitted<0>();
    ptx::Pin(d_weights);
    Differentiate<T>(statistics, shared_.weights[block_], d_weights, packed);
    Share(packed, stage().d_scores[block_]);
    AddRows<T>(packed, stage().in.q, d_k_);
    ptx::FenceAsyncProxy();
    shared_.scored[at_.slot].ArriveAsWarp(arrivals);
    ptx::WaitCommitted<0>();
    ptx::Pin(d_k_);
  }

  // d_q = dS K, from one of K's panels on, over the blocks that the slice sees.
  template <int kCount>
  __device__ void MultiplySeenKeys(softmax::SliceVisit visit, int panel,
                                   float (&d_q)[kCount]) const {
    if (visit.Sees(1 - block_)) {
      MultiplyKeys<T, kConsumers>(stage().d_scores, &keys().k[0][panel], sizeof(keys().k[0]), d_q);
      ptx::WaitCommitted<0>();
      ptx::Pin(d_q);
    } else {
      MultiplyKeys<T, 1>(&stage().d_scores[block_], &keys().k[block_][panel], 0, d_q);
      ptx::WaitCommitted<0>();
      ptx::Pin(d_q);
    }
  }

  // Adds the step's d_q to the sums, a panel at a time.
  __device__ void AddToQueries(const Step& step) const {
    shared_.scored[at_.slot].Wait(at_.parity);
#pragma unroll 1
    for (int panel = 0; panel < kDim / kPanelDims; ++panel) {
      float d_q[kPanelDims / 2];
      MultiplySeenKeys(step.visit, panel, d_q);
      AddColumns(step, work_.sum_dim, panel * kPanelDims, d_q);
    }
  }

  // Leaves the step's d_q for the adder.
  __device__ void SumQueries(softmax::SliceVisit visit) {
    Sums d_q;
    shared_.scored[at_.slot].Wait(at_.parity);
    MultiplySeenKeys(visit, 0, d_q);
    LeaveForAdder(shared_, at_, work_.sum_dim, 0, d_q);
  }

  __device__ void Finish(const Job& job) const {
    if (!Shared::kHasAdder || job.tile.parts > 1) {
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const int key = block_ * kPageTokens + Row() + 8 * row;
        WriteKeyGradient<T>(work_, job.sequence, job.tile, /*of_values=*/true, key, 0, d_v_, row);
        WriteKeyGradient<T>(work_, job.sequence, job.tile, /*of_values=*/false, key, 0, d_k_, row);
      }
    } else if constexpr (Shared::kHasAdder) {
      WriteInLines(job);
    }
  }

  __device__ void WriteInLines(const Job& job) const {
    const Geometry& g = work_.forward.geometry;
    const int key = (job.tile.first_block + block_) * kPageTokens + kWarpRows * Warp();
    const int64_t offset = work_.KeyIndex(job.sequence, job.tile.kv_head, key) * sizeof(T);
    const int count = job.sequence.keys - key;
    Write(d_v_, 1, count, g.value_dim, work_.gradients.d_v + offset * g.value_dim);
    Write(d_k_, work_.scale(), count, g.key_dim, work_.gradients.d_k + offset * g.key_dim);
  }

  // Writes the first `count` of this warp's rows, a panel at a time.
  __device__ void Write(const Sums& sums, float scale, int count, int dim, std::byte* to) const {
    const int lane = ptx::LaneIndex();
    const int stride = work_.forward.geometry.kv_heads * dim * sizeof(T);
    const auto vector = [&](int row, int index) -> uint4& {
      return shared_.outgoing[block_].rows[kWarpRows * Warp() + row][index ^ row % 8];
    };
#pragma unroll
    for (int panel = 0; panel < CeilDiv(kDim, kPanelDims); ++panel) {
      const int columns = kDim - panel * kPanelDims;
      Packed pairs;
      const float* own = &sums[panel * kBlockScores];
#pragma unroll
      for (int i = 0; i < kBlockScores; i += 2) {
        if (2 * i < columns) pairs[i / 2] = PackPair<T>(own[i] * scale, own[i + 1] * scale);
      }
      __syncwarp();
#pragma unroll
      for (int i = 0; i < kVectors; i += 2) {
        if (8 * i < columns)
          ptx::StoreMatrices(ptx::SharedAddress(&vector(lane % 16, i + lane / 16)), &pairs[2 * i]);
      }
      __syncwarp();
#pragma unroll
      for (int first = 0; first < kWarpRows; first += ptx::kWarpThreads / kVectors) {
        const int row = first + lane / kVectors;
        const uint4 value = vector(row, lane % kVectors);
        auto* line = reinterpret_cast<uint4*>(to + (row * stride + panel * kPanelRowBytes));
        if (row < count && panel * kPanelDims + lane % kVectors * 8 < dim)
          __stcs(line + lane % kVectors, value);
      }
    }
  }

  const softmax::BackwardWork& work_;
  Shared& shared_;
  const int block_;
  const Weigher<T> weigher_;
  ModifyingWeigher<T> modifying_;  // In its place, if the kernel has modifiers.
  ptx::Cursor<Shared::kStages> at_;
  ptx::Cursor<Shared::kKeyStages> keys_at_;

  Sums d_k_;
  float d_v_[Shared::kValueDim / 2];
};

}  // namespace attnd::cuda::hopper::backward

#endif  // ATTND_KERNELS_CUDA_SOFTMAX_HOPPER_BACKWARD_CONSUMER_CUH_
