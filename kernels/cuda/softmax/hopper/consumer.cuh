// A warpgroup of the Hopper kernel, which computes one slice of each tile.

#ifndef ATTND_KERNELS_CUDA_SOFTMAX_HOPPER_CONSUMER_CUH_
#define ATTND_KERNELS_CUDA_SOFTMAX_HOPPER_CONSUMER_CUH_

#include "kernels/cuda/element.cuh"
#include "kernels/cuda/ptx/wgmma.cuh"
#include "kernels/cuda/softmax/epilogue.cuh"
#include "kernels/cuda/softmax/hopper/rotation.cuh"
#include "kernels/cuda/softmax/hopper/shared.cuh"
#include "kernels/cuda/softmax/hopper/widening.cuh"
#include "kernels/cuda/softmax/merge.cuh"

namespace attnd::cuda::hopper {

template <typename C>
class Consumer {
 public:
  __device__ Consumer(const Parameters& parameters, Shared<C>& shared, int slice)
      : parameters_(parameters), work_(parameters.work), shared_(shared), slice_(slice) {}

  __device__ void Run() {
    if (C::kTakesTurns && slice_ == 1) PassTurn();
    shared_.jobs.ForEach([&](const Job& job) {
      shared_.q_ring.WaitFull(q_at_);
      if (C::kSlices == 1 || work_.RowOf(job.sequence, job.tile, slice_ * softmax::kSliceRows).real)
          [[likely]] {
        Begin(job);
        if constexpr (C::kOverlaps) {
          OverlappedSteps(job);
        } else {
          Steps(job);
        }
        Finish(job);
        if (C::kDecodes && parameters_.merges && job.tile.parts > 1) MergeIfLast(job);
      } else {
        PassBy();
      }
      q_at_.Advance();
    });
  }

 private:
  using T = typename C::Element;
  using Note = Step<C::kBlocks>;
  using Scores = float[C::kKeys / 2];
  using Weights = uint32_t[C::kKeys / 4];
  static_assert(C::kBlocks <= 2, "Masks has room for two blocks.");
  static constexpr int kDepth = 16;  // Elements that one product sums over.

  // The keys that this thread's two rows see, where a step is not whole.
  struct Masks {
    bool needed = false;
    uint64_t blocks = 0;  // A ThreadMask for each.
  };

  // A step's two products and its softmax follow each other. Other warpgroups fill the gaps.
  __device__ void Steps(const Job& job) {
    [[maybe_unused]] int steps_in_part = 0;
    // Short sequences and decode leave whole warps without a row. Those only join in the products.
    const bool has_rows = C::kResident == 1 || __any_sync(ptx::kAllLanes, RowAt(job, 0).real);
    for (bool done = false; !done; at_.Advance()) {
      const Note step = AwaitKeys();
      done = step.is_last;
      if (C::kBlocks > 1 || step.visits[0].SeenBy(slice_)) {
        Scores scores;
        const Masks masks = Prepare(job, step);
        StartScores(scores);
        WidenOwnValues(step);
        Await(scores);
        ReleaseKeys(step);
        if (has_rows) Weigh(step, masks, scores);
        if (C::kSlicesWiden && step.has_holes) [[unlikely]]
          ZeroHoles(job, step);
        Weights weights;
        Round(scores, weights);
        StartValues(weights, at_);
        Await(out_);
      } else {
        WidenOwnValues(step);
        ReleaseKeys(step);
        shared_.v_ring.WaitFull(at_);  // Or the release could count towards the slot's last lap.
      }
      shared_.v_ring.Release(at_);
      if constexpr (C::kFolds) {
        if (FoldsParts(job) && (++steps_in_part == job.tile.part_steps || done)) {
          Fold();
          steps_in_part = 0;
        }
      }
    }
  }

  // Two warpgroups leave gaps, but have the registers to start on a step's weights while the last
  // step's values are being added.
  __device__ void OverlappedSteps(const Job& job) {
    Scores scores;
    Weights weights;
    const bool are_both_real = work_.RowOf(job.sequence, job.tile, softmax::kSliceRows).real;
    Note step = AwaitKeys();
    const Masks first_masks = Prepare(job, step);
    StartScores(scores);
    Await(scores);
    ReleaseKeys(step);
    Weigh(step, first_masks, scores);
    Round(scores, weights);
    while (!step.is_last) {
      const auto last = at_;
      at_.Advance();
      step = AwaitKeys();
      const Masks masks = Prepare(job, step);
      if (C::kTakesTurns && are_both_real) AwaitTurn();
      StartScores(scores);
      StartValues(weights, last);
      if (C::kTakesTurns && are_both_real) PassTurn();
      Await<1>(scores);
      ReleaseKeys(step);
      Adjust(step, masks, scores);
      const auto raised = [&](const float(&decay)[2]) {
        Await(out_);
        OnlineSoftmax::Rescale(decay, out_);
      };
      // The last step's product has all but ended by the exponentials. Waiting for it there frees
      // the registers of its weights, so that the new ones are rounded as they come.
      softmax_.WeighAnd</*kScreens=*/true>(scores, work_.logits.factor, raised, [&] {
        Await(out_);
        shared_.v_ring.Release(last);
      });
      Drop(step, scores);
      Round(scores, weights);
    }
    StartValues(weights, at_);
    Await(out_);
    shared_.v_ring.Release(at_);
    at_.Advance();
  }

  // Two warpgroups take turns to start their products, so that one's run during the other's
  // softmax.
  static constexpr int kFirstTurnBarrier = 1 + C::kSlices;
  __device__ void AwaitTurn() const {
    ptx::SyncNamed(kFirstTurnBarrier + slice_, 2 * ptx::kWarpgroupThreads);
  }
  __device__ void PassTurn() const {
    ptx::ArriveNamed(kFirstTurnBarrier + 1 - slice_, 2 * ptx::kWarpgroupThreads);
  }

  // For a slice past the sequence's last query.
  __device__ void PassBy() {
    for (bool done = false; !done; at_.Advance()) {
      const Note step = AwaitKeys();
      done = step.is_last;
      WidenOwnValues(step);
      ReleaseKeys(step);
      shared_.v_ring.WaitFull(at_);
      shared_.v_ring.Release(at_);
    }
  }

  __device__ void Begin(const Job& job) {
    if constexpr (C::kModifies) {
      modifiers_.Begin(work_, job.sequence, {RowAt(job, 0), RowAt(job, 1)});
      bias_block_ = -1;
    }
    if constexpr (C::kInt8) {
      if (work_.tiling.rotates) {
        RotateQueries(shared_.q[q_at_.slot][slice_]);
        ptx::SyncNamed(1 + slice_, ptx::kWarpgroupThreads);
      }
    }
    BeginPart();
    if constexpr (C::kFolds) folded_ = {};
  }

  __device__ void BeginPart() {
    softmax_ = {};
#pragma unroll
    for (float& x : out_) x = 0;
  }

  __device__ static bool FoldsParts(const Job& job) {
    return C::kFolds && job.tile.parts == 1 && job.tile.part_steps > 0;
  }

  // Does to the part that has just ended what a merge would, and starts the next.
  __device__ void Fold() {
    RowScale::Weights weights[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      weights[row] = folded_.scales[row].Fold(softmax_.ScaleOf(row), work_.logits.factor);
    }
#pragma unroll
    for (int i = 0; i < C::kValueDim / 2; ++i) {
      folded_.out[i] = weights[RowOfElement(i)].Add(folded_.out[i], out_[i]);
    }
    BeginPart();
  }

  __device__ Note AwaitKeys() {
    if constexpr (C::kSkips) {
      auto& call = shared_.calls[slice_][call_at_.slot];
      call.made.Wait(call_at_.parity);
      at_ = call.to;
      call_at_.Advance();
    }
    if constexpr (C::kSlicesWiden) {
      shared_.narrow_k[at_.slot].arrived.Wait(at_.parity);
      const Note step = shared_.steps[at_.slot];
      if (WidenerOf<C>(step.visits[0]) == slice_) WidenKeys(shared_, step, at_.slot);
    }
    shared_.k_ring.WaitFull(at_);
    return shared_.steps[at_.slot];
  }

  __device__ void WidenOwnValues(const Note& step) {
    if constexpr (C::kSlicesWiden) {
      if (WidenerOf<C>(step.visits[0]) == slice_) WidenValues(shared_, step, at_);
    }
  }

  __device__ void ReleaseKeys(const Note& step) {
    shared_.k_ring.Release(at_);
    if (step.is_last) shared_.q_ring.Release(q_at_);
  }

  // Steps at an edge ask the policy here, before the scores take up their registers.
  __device__ Masks Prepare(const Job& job, const Note& step) {
    if constexpr (C::kModifies) FetchBiasUnlessAhead(step);
    Masks masks;
#pragma unroll
    for (int block = 0; block < C::kBlocks; ++block) {
      masks.needed |= !step.visits[block].WholeFor(slice_);
    }
    if (masks.needed) [[unlikely]] {
      if (!C::kSlicesWiden && step.has_holes) ZeroHoles(job, step);
#pragma unroll 1  // One copy of the policies' code is enough.
      for (int i = 0; i < 2 * C::kBlocks; ++i) {
        const softmax::Visit visit = i < 2 ? step.visits[0] : step.visits[C::kBlocks - 1];
        const softmax::Row place = RowAt(job, i % 2);
        if (!place.real || !visit.SeenBy(slice_)) continue;
        const softmax::KeyMask visible =
            visit.WholeFor(slice_)
                ? softmax::kAllKeys
                : work_.pattern.Visible(job.sequence, place.head, place.query, visit.block());
        masks.blocks |= uint64_t{ThreadMaskOf(i % 2, visible)} << i / 2 * 32;
      }
    }
    return masks;
  }

  // A weight of zero does not stop a NaN. Warpgroups that share the step all write the same zeros.
  __device__ void ZeroHoles(const Job& job, const Note& step) {
    constexpr int kVectors = kPanelRowBytes / sizeof(uint4);
    const uint32_t thread = threadIdx.x % ptx::kWarpgroupThreads;
    shared_.v_ring.WaitFull(at_);
#pragma unroll
    for (int block = 0; block < C::kBlocks; ++block) {
      const softmax::KeyMask filled =
          work_.pattern.Filled(job.sequence, step.visits[block].block()) >> thread / kVectors;
#pragma unroll
      for (int row = 0; row < kPageTokens; row += ptx::kWarpgroupThreads / kVectors) {
        if ((filled >> row & 1) != 0) continue;
        for (auto& panels : shared_.v[at_.slot])
          panels[block].rows[row + thread / kVectors][thread % kVectors] = {};
      }
    }
    ptx::FenceAsyncProxy();
    ptx::SyncNamed(1 + slice_, ptx::kWarpgroupThreads);
  }

  // Starts scores = Q K'. Q stays in shared memory: if it is kept in registers across steps,
  // ptxas 13.0 gives the same registers to the weights.
  __device__ void StartScores(Scores& scores) {
    const ptx::SharedMatrix q(shared_.q[q_at_.slot][slice_]);
    const ptx::SharedMatrix k(shared_.k[at_.slot]);
    ptx::BeginProducts();
#pragma unroll
    for (int d = 0; d < C::kKeyDim; d += kDepth) {
      const uint32_t panel = d / kPanelDims * sizeof(Panel);
      const uint32_t within = d % kPanelDims * sizeof(T);
      ptx::Multiply<T, C::kKeys>(scores, q + (panel + within), k + (panel * C::kBlocks + within),
                                 d > 0);
    }
    ptx::CommitProducts();
  }

  // Waits for the product that gives `sums`, which kLater others have been started after.
  template <int kLater = 0, typename Sums>
  __device__ static void Await(Sums& sums) {
    ptx::WaitCommitted<kLater>();
    ptx::Pin(sums);
  }

  __device__ void Weigh(const Note& step, const Masks& masks, Scores& scores) {
    Adjust(step, masks, scores);
    softmax_.Weigh</*kScreens=*/C::kSkips>(scores, out_, work_.logits.factor);
    Drop(step, scores);
  }

  __device__ auto& OwnBias() const {
    return shared_.bias[threadIdx.x / ptx::kWarpThreads - ptx::kWarpgroupWarps];
  }

  __device__ void FetchBias(int first_block, int second_block) {
    __syncwarp();
    OwnBias()[0].Fetch(work_, modifiers_, first_block);
    OwnBias()[1].Fetch(work_, modifiers_, second_block);
    bias_block_ = first_block;
  }

  // What was fetched ahead is a guess: the two blocks after the last step's.
  __device__ void FetchBiasUnlessAhead(const Note& step) {
    const int first = step.visits[0].block();
    const int second = step.visits[1].seen() ? step.visits[1].block() : first + 1;
    if (!IsStaged(work_) || (first == bias_block_ && second == first + 1)) return;
    AwaitBias();
    FetchBias(first, second);
  }

  __device__ void AddTerms(const Note& step, Scores& scores) {
    if (IsStaged(work_)) {
      AwaitBias();
      OwnBias()[0].template AddTo<T>(work_.logits.gain, &scores[0]);
      OwnBias()[1].template AddTo<T>(work_.logits.gain, &scores[kBlockScores]);
      const int last = step.visits[1].block();
      if (!step.is_last) FetchBias(last + 1, last + 2);
    } else {
      ForEachBlock(step, scores, [&](int key, float* own) {
        modifiers_.template AddBias<kBlockScores>(work_, key, own);
      });
    }
    ForEachBlock(step, scores, [&](int key, float* own) {
      modifiers_.template AddPenalty<kBlockScores>(work_, key, own);
    });
  }

  __device__ void Drop(const Note& step, Scores& weights) const {
    if constexpr (C::kModifies) {
      ForEachBlock(step, weights, [&](int key, float* own) {
        modifiers_.template Drop<kBlockScores>(work_, key, own);
      });
    }
  }

  // Calls f(first key, its scores).
  template <typename F>
  __device__ static void ForEachBlock(const Note& step, Scores& scores, F f) {
#pragma unroll
    for (int block = 0; block < C::kBlocks; ++block) {
      f(step.visits[block].block() * kPageTokens, &scores[block * kBlockScores]);
    }
  }

  // A call that adds terms here has nothing to reshape.
  __device__ void Adjust(const Note& step, const Masks& masks, Scores& scores) {
    if constexpr (C::kModifies) {
      if (work_.modifiers.adds()) AddTerms(step, scores);
    }
    if (masks.needed || work_.logits.reshaped) [[unlikely]] {
      if (work_.logits.reshaped) Reshape(work_.logits, scores);
#pragma unroll
      for (int block = 0; block < C::kBlocks; ++block) {
        if (masks.needed) ApplyMask(masks.blocks >> block * 32, &scores[block * kBlockScores]);
      }
    }
  }

  __device__ void Round(const Scores& scores, Weights& weights) {
#pragma unroll
    for (int i = 0; i < C::kKeys / 4; ++i)
      weights[i] = PackPair<T>(scores[2 * i], scores[2 * i + 1]);
    ptx::Pin(weights);
    ptx::Pin(out_);
  }

  // Starts out += weights V, for the step at `at`.
  __device__ void StartValues(const Weights& weights, ptx::Cursor<C::kStages> at) {
    constexpr uint32_t kPanelStride = C::kBlocks * sizeof(Panel);
    const ptx::SharedMatrix v(shared_.v[at.slot], kPanelStride);
    shared_.v_ring.WaitFull(at);
    ptx::BeginProducts();
#pragma unroll
    for (int key = 0; key < C::kKeys; key += kDepth) {
      ptx::AddWideProduct<T, C::kValueDim>(out_, &weights[key / 4], v + key * kPanelRowBytes,
                                           kPanelStride);
    }
    ptx::CommitProducts();
  }

  __device__ void Finish(const Job& job) {
    if constexpr (C::kModifies) QueryModifiers::Rescale(work_, out_);
    if constexpr (C::kInt8) {
      if (work_.tiling.rotates) RotateRows(out_);
#pragma unroll
      for (float& x : out_) x *= kInt8Shrinkage;
    }
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const softmax::Row place = RowAt(job, row);
      if (FoldsParts(job)) {
        WriteTileRow<T, false>(work_, job.sequence, job.tile, place, folded_.out, row,
                               folded_.scales[row]);
      } else {
        WriteTileRow<T, false>(work_, job.sequence, job.tile, place, out_, row,
                               softmax_.ScaleOf(row));
      }
    }
  }

  // The last of a tile's parts to end merges them all.
  __device__ void MergeIfLast(const Job& job) const {
    const int thread = threadIdx.x % ptx::kWarpgroupThreads;
    ptx::SyncNamed(1, ptx::kWarpgroupThreads);
    const bool is_last =
        thread == 0 &&
        ptx::IsLastOf(job.tile.parts, parameters_.counters->parts_done[job.tile.merge]);
    if (!ptx::SyncNamedAny(1, ptx::kWarpgroupThreads, is_last)) return;
    const int quads = work_.geometry.value_dim / 4;
#pragma unroll 1
    for (int i = thread; i < work_.RealRows(job.sequence, job.tile) * quads;
         i += ptx::kWarpgroupThreads) {
      MergeColumns<T, kPartsInRound>(work_, job.sequence, job.tile,
                                     RealRowAt(work_, job.tile, i / quads), i % quads * 4);
    }
  }

  // One of this thread's two rows.
  __device__ softmax::Row RowAt(const Job& job, int row) const {
    const int warp = threadIdx.x % ptx::kWarpgroupThreads / ptx::kWarpThreads;
    return work_.RowOf(job.sequence, job.tile,
                       slice_ * softmax::kSliceRows + 16 * warp + ptx::LaneIndex() / 4 + 8 * row);
  }

  const Parameters& parameters_;
  const softmax::Work& work_;
  Shared<C>& shared_;
  const int slice_;
  ptx::Cursor<C::kStages> at_;
  ptx::Cursor<C::kStages> call_at_;
  ptx::Cursor<C::kQueryStages> q_at_;

  QueryModifiers modifiers_;
  int bias_block_;  // The first of the two whose bias was fetched ahead.
  OnlineSoftmax softmax_;
  float out_[C::kValueDim / 2];
  // The parts so far, in a form that folds.
  struct {
    RowScale scales[2];
    float out[C::kValueDim / 2];
  } folded_;
};

}  // namespace attnd::cuda::hopper

#endif  // ATTND_KERNELS_CUDA_SOFTMAX_HOPPER_CONSUMER_CUH_
