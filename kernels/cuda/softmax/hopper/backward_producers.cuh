// The warps that move the Hopper backward kernel's data. Which slices a tile visits, and in
// what order, is known here alone.

#ifndef ATTND_KERNELS_CUDA_SOFTMAX_HOPPER_BACKWARD_PRODUCERS_CUH_
#define ATTND_KERNELS_CUDA_SOFTMAX_HOPPER_BACKWARD_PRODUCERS_CUH_

#include <iterator>

#include "kernels/cuda/ptx/tma.cuh"
#include "kernels/cuda/softmax/hopper/backward_shared.cuh"

namespace attnd::cuda::hopper::backward {

// Calls f(panel of shared memory, map, column, token) with each box of a tile's keys and values.
template <typename Keys, typename F>
__device__ void ForEachKeyBox(const Job& job, const Parameters& parameters, Keys& keys, F f) {
  const TensorMaps& maps = parameters.maps;
  const softmax::KeyStore& store = parameters.work.forward.store;
  const int keys_skipped = store.k_strides.Skipped(job.sequence.first_key);
  const int values_skipped = store.v_strides.Skipped(job.sequence.first_key);
#pragma unroll 1
  for (int block = 0; block < std::size(keys.k); ++block) {
    const int token =
        job.sequence.first_key + job.sequence.Stored((job.tile.first_block + block) * kPageTokens);
    for (int i = 0; i < std::size(keys.k[0]); ++i)
      f(keys.k[block][i], maps.k, i * kPanelDims, token + keys_skipped);
    for (int i = 0; i < std::size(keys.v[0]); ++i)
      f(keys.v[block][i], maps.v, i * kPanelDims, token + values_skipped);
  }
}

// The scheduler, one thread: claims tiles, announces them, and loads their keys and values. Until
// there is room for those, they wait in L2.
template <typename Shared>
__device__ void Schedule(const Parameters& parameters, Shared& shared) {
  const softmax::BackwardWork& work = parameters.work;
  ptx::Cursor<Shared::kKeyStages> at;
  const auto describe = [&](int index, Job& job) {
    job.tile = work.TileAt(index);
    job.sequence = work.forward.sequences[job.tile.sequence];
  };
  const auto load = [&](const Job& job) {
    auto& keys = shared.keys[at.slot];
    ForEachKeyBox(job, parameters, keys,
                  [&](Panel&, const CUtensorMap& map, int column, int token) {
                    ptx::PrefetchBox(map, column, job.tile.kv_head, token);
                  });
    shared.key_ring.WaitEmpty(at);
    ptx::Barrier& loaded = shared.key_ring.full[at.slot];
    loaded.ArriveExpecting(sizeof(keys));
    ForEachKeyBox(job, parameters, keys,
                  [&](Panel& to, const CUtensorMap& map, int column, int token) {
                    ptx::LoadBox(&to, map, column, job.tile.kv_head, token, loaded);
                  });
    at.Advance();
  };
  shared.jobs.Serve(work.forward.tile_count, &parameters.counters->tiles_claimed, describe, load);
}

// The loader, one warp: streams slices. Its lanes look up 32 visits at once. It holds each step
// back until it has found the next, so that it can mark the last.
template <typename Shared>
class Loader {
 public:
  __device__ Loader(const Parameters& parameters, Shared& shared)
      : parameters_(parameters), work_(parameters.work), shared_(shared) {}

  __device__ void Run() {
    shared_.jobs.ForEach([&](const Job& job) {
      held_ = softmax::SliceVisit(0);
      asked_ = false;
      for (int member = 0; member < work_.forward.geometry.group(); ++member) Walk(job, member);
      AskForJob();
      Load(job, true);
    });
  }

 private:
  static constexpr int kClaimAheadSteps = 4;
  // A head with more slices than this does not stay in L2, with its sums, while tiles roam over it.
  static constexpr int kCachedSlices = 16384 / Shared::kKeyDim;

  __device__ void AskForJob() {
    if (!asked_) shared_.jobs.AskForNext();
    asked_ = true;
  }

  // Long lists are walked in a circle, from the point that the other multiprocessors have reached
  // in theirs. All then read and add to much the same slices at any time, and those stay in L2.
  __device__ void Walk(const Job& job, int member) {
    const int count = work_.VisitCount(job.tile, member);
    const int members = work_.forward.geometry.group();
    uint32_t* lap = &parameters_.counters->lap;
    int start = 0;
    uint32_t stride = 0;
    if (work_.forward.pattern.listed() && job.tile.slices.size() > kCachedSlices && count > 0) {
      start = __shfl_sync(ptx::kAllLanes, __umulhi(__ldcg(lap), count), 0);
      stride = UINT32_MAX / gridDim.x / count;
    }

#pragma unroll 1
    for (int first = 0; first < count; first += ptx::kWarpThreads) {
      softmax::SliceVisit mine(0);
      if (const int index = first + ptx::LaneIndex(); index < count) {
        mine = work_.VisitAt(job.tile, member, index + start - (index + start < count ? 0 : count));
      }
      const int later = max(0, count - first - ptx::kWarpThreads);
      uint32_t left = __ballot_sync(ptx::kAllLanes, mine.seen());
#pragma unroll 1
      while (left != 0) {
        if (member == members - 1 && later + __popc(left) <= kClaimAheadSteps) AskForJob();
        if (held_.seen()) Load(job, false);
        // The warpgroups work at once only if their turns alternate.
        owner_ ^= 1;
        uint32_t suitable = left & __ballot_sync(ptx::kAllLanes, mine.Sees(owner_));
        if (suitable == 0) {
          owner_ ^= 1;
          suitable = left;
        }
        const int lane = __ffs(suitable) - 1;
        left &= ~(1U << lane);
        held_ = softmax::SliceVisit::FromBits(__shfl_sync(ptx::kAllLanes, mine.bits(), lane));
        head_ = job.tile.kv_head * members + member;
        if (stride != 0 && ptx::LaneIndex() == 0) atomicAdd(lap, stride);
      }
    }
  }

  __device__ void Load(const Job& job, bool is_last) {
    shared_.step_ring.WaitEmpty(at_);
    if (ptx::ElectOne()) {
      const int query = held_.first_query();
      const uint32_t rows = held_.seen() ? work_.QueriesFrom(job.sequence, query) : 0;
      shared_.steps[at_.slot] = {
          work_.QuerySum(job.sequence, head_, query), held_, head_, rows, owner_, is_last};
      if (held_.seen()) {
        Fetch(job.sequence.first_query + query, job.tile.first_slice + held_.slice());
      } else {
        shared_.step_ring.full[at_.slot].Arrive();
        shared_.scored[at_.slot].Arrive(kComputingWarps);
        shared_.spent[at_.slot].Arrive(kComputingWarps);
        shared_.summed[at_.slot].Arrive(Shared::kSummingWarps);
      }
    }
    at_.Advance();
  }

  __device__ void Fetch(int token, int slice) const {
    auto& to = shared_.stages[at_.slot].in;
    ptx::Barrier& loaded = shared_.step_ring.full[at_.slot];
    loaded.ArriveExpecting(sizeof(to) + sizeof(softmax::Statistics));
    const int q_token = token + work_.forward.q_strides.Skipped(token);
#pragma unroll
    for (int i = 0; i < std::size(to.q); ++i) {
      ptx::LoadBox(&to.q[i], parameters_.maps.q, i * kPanelDims, head_, q_token, loaded);
    }
#pragma unroll
    for (int i = 0; i < std::size(to.d_out); ++i) {
      ptx::LoadBox(&to.d_out[i], parameters_.d_out, i * kPanelDims, head_, token, loaded);
    }
    ptx::LoadBytes(&shared_.statistics[at_.slot], &work_.StatisticsOf(slice, head_),
                   sizeof(softmax::Statistics), loaded);
  }

  const Parameters& parameters_;
  const softmax::BackwardWork& work_;
  Shared& shared_;
  ptx::Cursor<Shared::kStages> at_;
  bool asked_ = false;

  // The step that is held back, if its visit is seen.
  softmax::SliceVisit held_;
  uint32_t head_ = 0;
  uint32_t owner_ = 0;
};

// The adder, one warp: adds each step's d_q to the sums in global memory, and frees its stage.
template <typename Shared>
__device__ void AddToSums(Shared& shared, int sum_dim) {
  ptx::Cursor<Shared::kStages> at;
  shared.jobs.ForEach([&](const Job&) {
    for (bool done = false; !done; at.Advance()) {
      shared.step_ring.WaitFull(at);
      const Step step = shared.steps[at.slot];
      done = step.is_last;
      shared.summed[at.slot].Wait(at.parity);
      if (step.rows > 0 && ptx::LaneIndex() == 0) {
        ptx::AddFloats(step.sums, shared.stages[at.slot].d_q, step.rows * sum_dim);
        ptx::WaitUntilSourcesAreRead();
      }
      shared.step_ring.Release(at);
    }
  });
}

}  // namespace attnd::cuda::hopper::backward

#endif  // ATTND_KERNELS_CUDA_SOFTMAX_HOPPER_BACKWARD_PRODUCERS_CUH_
