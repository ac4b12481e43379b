// The warps that move the Hopper backward kernel's data. Which slices a tile visits, and in
// what order, is known here alone.

#ifndef ATTND_KERNELS_CUDA_SOFTMAX_HOPPER_BACKWARD_PRODUCERS_CUH_
#define ATTND_KERNELS_CUDA_SOFTMAX_HOPPER_BACKWARD_PRODUCERS_CUH_

#include <cuda/atomic>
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
    // A tile that waits for its turn must not wait for one whose thread block has yet to start.
    if (work.turns != nullptr) index = atomicAdd(&parameters.counters->tiles_begun, 1);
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
      held_ = {softmax::SliceVisit(0)};
      asked_ = false;
      const int group = work_.forward.geometry.group();
      const bool is_long = job.sequence.queries >= kLeastQueriesToShare;
      const bool shares = work_.turns != nullptr || (is_long && !work_.forward.pattern.listed());
      const int together = shares ? group : 1;
      for (int member = 0; member < group; member += together) Walk(job, member, together);
      AskForJob();
      Load(job, {softmax::SliceVisit(0)});
    });
  }

 private:
  static constexpr int kClaimAheadSteps = 4;
  // A causal tile that walks its heads together ends on steps that only one warpgroup sees.
  static constexpr int kLeastQueriesToShare = 4096;
  // A head with more slices than this does not stay in L2, with its sums, while tiles roam over it.
  static constexpr int kCachedSlices = 16384 / Shared::kKeyDim;

  __device__ void AskForJob() {
    if (!asked_) shared_.jobs.AskForNext();
    asked_ = true;
  }

  // Long lists are walked in a circle, from the point that the other multiprocessors have reached
  // in theirs. All then read and add to much the same slices at any time, and those stay in L2.
  //
  // Each slice is visited in `together` heads before the next. If that is all the group's, every
  // tile goes the same way and only stops sooner or later, so they share L2, and few wait
  // for their turns.
  __device__ void Walk(const Job& job, int member, uint32_t together) {
    const int count = work_.VisitCount(job.tile, member) * together;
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
        const int place = index + start - (index + start < count ? 0 : count);
        mine = work_.VisitAt(job.tile, member, place / together);
      }
      const int later = max(0, count - first - ptx::kWarpThreads);
      uint32_t left = __ballot_sync(ptx::kAllLanes, mine.seen());
#pragma unroll 1
      while (left != 0) {
        if (member + together == members && later + __popc(left) <= kClaimAheadSteps) AskForJob();
        // The warpgroups work at once only if their turns alternate. That hangs on earlier tiles,
        // so it has no say in the order of a deterministic walk.
        const uint32_t open = work_.turns != nullptr ? left & -left : left;
        const uint32_t suitable = open & __ballot_sync(ptx::kAllLanes, mine.Sees(owner_ ^ 1));
        const int lane = __ffs(suitable == 0 ? open : suitable) - 1;
        left &= ~(1U << lane);
        const HeadVisit next{
            softmax::SliceVisit::FromBits(__shfl_sync(ptx::kAllLanes, mine.bits(), lane)),
            job.tile.kv_head * members + member + static_cast<int>((first + lane) % together)};
        if (held_.visit.seen()) Load(job, next);
        held_ = next;
        if (suitable != 0) owner_ ^= 1;
        if (stride != 0 && ptx::LaneIndex() == 0) atomicAdd(lap, stride);
      }
    }
  }

  // Loads the step that is held back.
  __device__ void Load(const Job& job, HeadVisit next) {
    shared_.step_ring.WaitEmpty(at_);
    if (ptx::ElectOne()) {
      const auto [visit, head] = held_;
      const int query = visit.first_query();
      const uint32_t rows = visit.seen() ? work_.QueriesFrom(job.sequence, query) : 0;
      shared_.steps[at_.slot] = {work_.QuerySum(job.sequence, head, query),
                                 visit,
                                 static_cast<uint32_t>(head),
                                 rows,
                                 owner_,
                                 !next.visit.seen()};
      if constexpr (Shared::kModifies) shared_.next[at_.slot] = next;
      if (visit.seen()) {
        Fetch(job.sequence.first_query + query, job.tile.first_slice + visit.slice());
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
      ptx::LoadBox(&to.q[i], parameters_.maps.q, i * kPanelDims, held_.head, q_token, loaded);
    }
#pragma unroll
    for (int i = 0; i < std::size(to.d_out); ++i) {
      ptx::LoadBox(&to.d_out[i], parameters_.d_out, i * kPanelDims, held_.head, token, loaded);
    }
    ptx::LoadBytes(&shared_.statistics[at_.slot], &work_.StatisticsOf(slice, held_.head),
                   sizeof(softmax::Statistics), loaded);
  }

  const Parameters& parameters_;
  const softmax::BackwardWork& work_;
  Shared& shared_;
  ptx::Cursor<Shared::kStages> at_;
  bool asked_ = false;

  // The step that is held back, if its visit is seen.
  HeadVisit held_;
  uint32_t owner_ = 0;
};

using Turn = ::cuda::atomic_ref<int32_t, ::cuda::thread_scope_device>;

// How many tiles before this one a slice's runs reach, in tiles of kBlocks.
template <int kBlocks>
__device__ int TurnOf(const softmax::KeyTile& tile, const softmax::BlockRuns& runs) {
  const auto tiles_of = [&](softmax::BlockRun run) {
    const int end = run.size() > 0 ? min(CeilDiv(run.end, kBlocks), tile.first_block / kBlocks) : 0;
    return softmax::BlockRun{min(run.start / kBlocks, end), end};
  };
  const softmax::BlockRun a = tiles_of(runs.first);
  const softmax::BlockRun b = tiles_of(runs.second);
  return a.size() + b.size() - max(0, min(a.end, b.end) - max(a.start, b.start));
}

// An adder, one warp: adds each step's d_q to the sums in global memory, and frees its stage.
//
// If tiles take turns they add in the order of their keys, which is the order in which they begin.
// The first stores, so the sums need no zeros. A turn lasts longer than a step, since it waits for
// L2 three times, so two adders then take every other step.
template <typename Shared>
__device__ void AddToSums(const softmax::BackwardWork& work, Shared& shared, int adder) {
  ptx::Cursor<Shared::kStages> at;
  bool is_own = adder == 0;
  shared.jobs.ForEach([&](const Job& job) {
    for (bool done = false; !done; at.Advance(), is_own ^= work.turns != nullptr) {
      shared.step_ring.WaitFull(at);
      const Step step = shared.steps[at.slot];
      done = step.is_last;
      const bool adds = is_own && step.rows > 0 && ptx::LaneIndex() == 0;
      int32_t* turn = nullptr;
      int own_turn = -1;
      if (adds && work.turns != nullptr) {
        const int slice = job.tile.first_slice + step.visit.slice();
        turn = &work.turns[int64_t{slice} * work.forward.geometry.query_heads + step.head];
        own_turn = TurnOf<Shared::kBlocks>(job.tile, work.slices[slice].runs);
        while (Turn(*turn).load(::cuda::memory_order_acquire) != own_turn) {
        }
        ptx::FenceAsyncProxyInGlobal();
      }
      if (is_own) shared.summed[at.slot].Wait(at.parity);
      if (adds) {
        const float* d_q = shared.stages[at.slot].d_q;
        const int count = step.rows * work.sum_dim;
        own_turn == 0 ? ptx::StoreFloats(step.sums, d_q, count)
                      : ptx::AddFloats(step.sums, d_q, count);
        ptx::WaitUntilSourcesAreRead();
      }
      shared.step_ring.Release(at);
      if (turn != nullptr) {
        ptx::WaitUntilAdded();
        ptx::FenceAsyncProxyInGlobal();
        Turn(*turn).store(own_turn + 1, ::cuda::memory_order_release);
      }
    }
  });
}

}  // namespace attnd::cuda::hopper::backward

#endif  // ATTND_KERNELS_CUDA_SOFTMAX_HOPPER_BACKWARD_PRODUCERS_CUH_
