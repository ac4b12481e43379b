// A warpgroup of the Hopper backward kernel at dim 256. Its registers hold only one of dK and
// dV, so a tile is one block of keys, and the two warpgroups share each step:
//
//   that of the values   S' = K Q'     P   dV += P' dO    dQ = dS K, up to column 128
//   that of the keys     dP' = V dO'   dS  dK += dS' Q    dQ = dS K, from there on
//
// P passes from the first to the second in shared memory, and dS back. Each leaves its half of dQ
// for the adder.

#ifndef ATTND_KERNELS_CUDA_SOFTMAX_HOPPER_BACKWARD_WIDE_CONSUMER_CUH_
#define ATTND_KERNELS_CUDA_SOFTMAX_HOPPER_BACKWARD_WIDE_CONSUMER_CUH_

#include "kernels/cuda/softmax/epilogue.cuh"
#include "kernels/cuda/softmax/hopper/backward_scores.cuh"

namespace attnd::cuda::hopper::backward {

template <typename T, typename Shared, bool kOfValues>
class WideConsumer {
 public:
  __device__ WideConsumer(const softmax::BackwardWork& work, Shared& shared)
      : work_(work), shared_(shared), weigher_(work) {}

  __device__ void Run() {
    shared_.jobs.ForEach([&](const Job& job) {
      Begin(job);
      for (bool done = false; !done; at_.Advance()) {
        shared_.step_ring.WaitFull(at_);
        const Step& step = shared_.steps[at_.slot];
        done = step.is_last;
        if (step.visit.seen()) {
          if constexpr (kOfValues) {
            StepOfValues(job, step);
          } else {
            StepOfKeys(step);
          }
        }
        shared_.step_ring.Release(at_);
      }
      shared_.key_ring.Release(keys_at_);
      keys_at_.Advance();
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        WriteKeyGradient<T>(work_, job.sequence, job.tile, kOfValues, Row() + 8 * row, 0, sums_,
                            row);
      }
    });
  }

 private:
  static constexpr int kConsumer = kOfValues ? 0 : 1;
  // Numbered barriers, after each warpgroup's own.
  static constexpr int kWeighed = 1 + kConsumers;
  static constexpr int kDifferentiated = kWeighed + 1;
  static constexpr int kBoth = kConsumers * ptx::kWarpgroupThreads;
  static constexpr int kColumns = Shared::kKeyDim / kConsumers;  // Of its dQ.
  using QuerySums = float[kColumns / 2];

  __device__ auto& keys() const { return shared_.keys[0]; }
  __device__ auto& in() const { return shared_.stages[at_.slot].in; }
  __device__ Panel& shared_d_scores() const { return shared_.stages[at_.slot].d_scores[0]; }

  __device__ void Begin(const Job& job) {
#pragma unroll
    for (float& sum : sums_) sum = 0;
    const softmax::KeyMask filled =
        work_.forward.pattern.Filled(job.sequence, job.tile.first_block);
    shared_.key_ring.WaitFull(keys_at_);
    if (filled != softmax::kAllKeys) ZeroHoles(filled, keys().k[0], keys().v[0], kConsumer);
  }

  __device__ void StepOfValues(const Job& job, const Step& step) {
    const uint32_t mask = MaskOf(work_.forward.pattern, job, step, 0, in());
    Scores scores;
    Statistic lse;
    Packed weights;
    Read(shared_.statistics[at_.slot].lse, lse);
    ptx::BeginProducts();
    Score<T, Shared::kKeyDim>(keys().k[0], in().q, scores);
    ptx::WaitCommitted<0>();
    ptx::Pin(scores);
    weigher_.Weigh(mask, shared_.statistics[at_.slot], lse, scores, weights);
    Park(scores, shared_.weights[0]);
    ptx::ArriveNamed(kWeighed, kBoth);
    AddRows<T>(weights, in().d_out, sums_);
    ptx::WaitCommitted<0>();
    ptx::Pin(sums_);

    QuerySums d_q;
    StartQueries(d_q);
    EndStep(d_q);
  }

  __device__ void StepOfKeys(const Step& step) {
    if (step.rows < softmax::kSliceRows) [[unlikely]] {
      ZeroHoles(softmax::KeysBefore(step.rows, 0), in().q, in().d_out, kConsumer);
    }
    Scores d_weights;
    Packed d_scores;
    ptx::BeginProducts();
    Score<T, Shared::kValueDim>(keys().v[0], in().d_out, d_weights);
    ptx::WaitCommitted<0>();
    ptx::Pin(d_weights);
    ptx::SyncNamed(kWeighed, kBoth);
    Differentiate<T>(shared_.statistics[at_.slot], shared_.weights[0], d_weights, d_scores);
    Share(d_scores, shared_d_scores());
    ptx::FenceAsyncProxy();

    QuerySums d_q;
    ptx::Pin(sums_);
    StartQueries(d_q);
    StartKeys();
    EndStep(d_q);
  }

  __device__ void EndStep(QuerySums& d_q) {
    ptx::WaitCommitted<0>();
    ptx::Pin(d_q);
    ptx::Pin(sums_);
    shared_.spent[at_.slot].ArriveAsWarp();
    LeaveForAdder(shared_, at_, work_.sum_dim, kConsumer * kColumns, d_q);
  }

  // dK += dS' Q. It reads dS from shared memory, since dQ needs the registers.
  __device__ void StartKeys() {
    const ptx::SharedMatrix a(&shared_d_scores());
    const ptx::SharedMatrix b(in().q, sizeof(Panel));
#pragma unroll
    for (int row = 0; row < softmax::kSliceRows; row += kDepth) {
      const uint32_t offset = row * kPanelRowBytes;
      ptx::Multiply<T, kColumns, true, true>(sums_, a + offset, b + offset, true);
      ptx::Multiply<T, kColumns, true, true>(&sums_[kColumns / 2], a + offset,
                                             b + (2 * sizeof(Panel) + offset), true);
    }
    ptx::CommitProducts();
  }

  __device__ void StartQueries(QuerySums& d_q) const {
    ptx::SyncNamed(kDifferentiated, kBoth);
    MultiplyKeys<T, 1>(&shared_d_scores(), &keys().k[0][kConsumer * kColumns / kPanelDims], 0, d_q);
  }

  const softmax::BackwardWork& work_;
  Shared& shared_;
  const Weigher<T> weigher_;
  ptx::Cursor<Shared::kStages> at_;
  ptx::Cursor<Shared::kKeyStages> keys_at_;

  float sums_[(kOfValues ? Shared::kValueDim : Shared::kKeyDim) / 2];  // dV, or dK.
};

}  // namespace attnd::cuda::hopper::backward

#endif  // ATTND_KERNELS_CUDA_SOFTMAX_HOPPER_BACKWARD_WIDE_CONSUMER_CUH_
