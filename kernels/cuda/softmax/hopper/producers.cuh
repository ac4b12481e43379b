// The warps that feed the Hopper kernel. Which blocks a tile visits, and whether they lie in
// pages or in packed tensors, is known here alone.

#ifndef ATTND_KERNELS_CUDA_SOFTMAX_HOPPER_PRODUCERS_CUH_
#define ATTND_KERNELS_CUDA_SOFTMAX_HOPPER_PRODUCERS_CUH_

#include "kernels/cuda/ptx/tma.cuh"
#include "kernels/cuda/softmax/hopper/shared.cuh"

namespace attnd::cuda::hopper {

// A tile is found through three tables in turn, and a short decode tile has little time to hide
// their misses. So each thread of the grid first asks L2 for an entry of each, and for a
// sector of the page table, which may be in the host's memory.
__device__ inline void PrefetchTables(const softmax::Work& work) {
  const int index = threadIdx.x * gridDim.x + blockIdx.x;
  if (index < work.tile_count) ptx::Prefetch(&work.order[index]);
  if (index < work.sequence_count) {
    ptx::Prefetch(&work.tiles[index]);
    ptx::Prefetch(&work.sequences[index]);
  }
  if (index * 8 < work.store.page_count) ptx::Prefetch(&work.store.pages[index * 8]);
}

// The scheduler, one thread: claims tiles, announces them, and loads their queries.
template <typename C>
__device__ void Schedule(const Parameters& parameters, Shared<C>& shared) {
  const softmax::Work& work = parameters.work;
  const int slice_tokens = work.TokenOfRow(softmax::kSliceRows);
  ptx::Cursor<C::kQueryStages> q_at;
  const auto describe = [&](int index, Job& job) {
    job.tile = work.TileAt(index);
    job.sequence = work.sequences[job.tile.sequence];
    job.visits = work.VisitsOf(job.tile);
  };
  shared.jobs.Serve(work.tile_count, &parameters.counters->tiles_claimed, describe,
                    [&](const Job& job) {
                      const int first_query = job.sequence.first_query + job.tile.first_query +
                                              work.q_strides.Skipped(job.sequence.first_query);
                      const auto for_each_box = [&](auto f) {
#pragma unroll 1
                        for (int slice = 0; slice < C::kSlices; ++slice) {
                          const int token = first_query + slice * slice_tokens;
                          for (int panel = 0; panel < C::kKeyPanels; ++panel) {
                            f(shared.q[q_at.slot][slice][panel], panel * kPanelDims, token);
                          }
                        }
                      };
                      // Until there is room for them, the queries wait in L2.
                      if (C::kQueryStages == 1) {
                        for_each_box([&](Panel&, int column, int token) {
                          ptx::PrefetchBox(parameters.maps.q, column, job.tile.head, token);
                        });
                      }
                      shared.q_ring.WaitEmpty(q_at);
                      ptx::Barrier& loaded = shared.q_ring.full[q_at.slot];
                      loaded.ArriveExpecting(C::kSlices * C::kKeyPanels * slice_tokens *
                                             work.tiling.packed_heads * kPanelRowBytes);
                      for_each_box([&](Panel& to, int column, int token) {
                        ptx::LoadBox(&to, parameters.maps.q, column, job.tile.head, token, loaded);
                      });
                      q_at.Advance();
                    });
}

// The keys that a decode job must store before it loads them: the new ones in its blocks.
__device__ inline KeyRange KeysToStore(const softmax::Work& work, const Job& job) {
  if (work.store.new_k == nullptr || job.visits.size() == 0) return {};
  const int first_block = job.tile.runs[job.visits.start].block();
  const int last_block = job.tile.runs[job.visits.end - 1].block();
  return {max(job.sequence.settled_keys, first_block * kPageTokens),
          min(job.sequence.keys, (last_block + 1) * kPageTokens)};
}

// The writer, one warp. Half of its lanes copy a key and half its value.
template <typename C>
__device__ void StoreNewKeys(const softmax::Work& work, const softmax::KeyStore& store,
                             Shared<C>& shared) {
  constexpr int kHalf = ptx::kWarpThreads / 2;
  const Geometry& g = work.geometry;
  const bool of_keys = ptx::LaneIndex() < kHalf;
  const int vectors = (of_keys ? g.key_dim : g.value_dim) * 2 / int{sizeof(uint4)};
  const std::byte* source = of_keys ? work.store.new_k : work.store.new_v;
  const Strides& strides = of_keys ? work.store.k_strides : work.store.v_strides;
  ptx::Cursor<1> at;
  shared.jobs.ForEach([&](const Job& job) {
    const KeyRange keys = KeysToStore(work, job);
    if (keys.start >= keys.end) return;
    const int head = job.tile.head / g.group();
    const int64_t in_page = of_keys ? g.PageKeys(head) : g.PageValues(head);
#pragma unroll 1
    for (int key = keys.start; key < keys.end;) {
      auto* page = reinterpret_cast<uint4*>(const_cast<std::byte*>(work.store.k) +
                                            store.PageOf(job.sequence, key) + in_page);
      const int count = min(keys.end, RoundUp(key + 1, kPageTokens)) - key;
      const int64_t token = job.sequence.first_new_key + key - job.sequence.settled_keys;
      const softmax::Rows from{source + token * strides.token + head * strides.head, strides.token};
#pragma unroll 2
      for (int i = ptx::LaneIndex() % kHalf; i < count * vectors; i += kHalf) {
        page[key % kPageTokens * vectors + i] =
            __ldg(reinterpret_cast<const uint4*>(from[i / vectors]) + i % vectors);
      }
      key += count;
    }
    ptx::FenceGlobalForTma();
    shared.stored.WaitEmpty(at);
    shared.stored.full[0].ArriveAsWarp();
    at.Advance();
  });
}

// The loader, one warp: streams keys and values. Its lanes look up 32 blocks at once, so that the
// latency of lists and page tables is paid once for all of them.
template <typename C>
class Loader {
 public:
  __device__ Loader(const Parameters& parameters, const softmax::KeyStore& store, Shared<C>& shared)
      : maps_(parameters.maps), work_(parameters.work), store_(store), shared_(shared) {}

  __device__ void Run() {
    shared_.jobs.ForEach([&](const Job& job) { Load(job); });
  }

 private:
  // The next tile is claimed this long before it is needed. Any sooner, and a multiprocessor that
  // has just begun a long tile would take one that another could start first.
  static constexpr int kClaimAheadSteps = 4;
  // A token, or a place in the pool, outside every tensor, for which TMA reads nothing and writes
  // zeros. It stays so when a tensor's gaps are added.
  static constexpr int kNowhere = -(1 << 30);

  struct Located {
    softmax::Visit visit{0};
    int k_row = kNowhere;
    bool has_holes = false;
  };

  __device__ Located Locate(const Job& job, int index) const {
    if (index >= job.visits.end) return {};
    const softmax::Visit visit = work_.VisitAt(job.tile, index);
    const int key = visit.block() * kPageTokens;
    const int row = work_.store.paged
                        ? static_cast<int>(static_cast<uint64_t>(store_.PageOf(job.sequence, key)) /
                                           kPageAlignment)
                        : job.sequence.first_key + job.sequence.Stored(key);
    return {visit, row, work_.pattern.Filled(job.sequence, visit.block()) != softmax::kAllKeys};
  }

  // When to load this lane's block, among the warp's 32; the low bits are the lane. Slices that
  // each have their own blocks can only work at once if their turns alternate, so each slice's
  // blocks are spread evenly. Otherwise the order stays as it is.
  __device__ static uint32_t TurnOf(softmax::Visit visit) {
    const uint32_t lane = ptx::LaneIndex();
    if (C::kForm != Form::kSparse) return lane;
    float progress = 0;
    float takers = 0;
#pragma unroll
    for (int slice = 0; slice < C::kSlices; ++slice) {
      const uint32_t own = __ballot_sync(ptx::kAllLanes, visit.SeenBy(slice));
      if (!visit.SeenBy(slice)) continue;
      progress += __fdividef(ptx::CountLanesBelow(own) + 0.5F, __popc(own));
      takers += 1;
    }
    const auto turn =
        static_cast<uint32_t>(1024 * (takers == 0 ? 1 : __fdividef(progress, takers)));
    return turn * ptx::kWarpThreads + lane;
  }

  // From one thread. In the pool, `head` is how many places into its page the head's block starts.
  // In a tensor, `skipped` is the gaps before the sequence.
  template <int kPanels>
  __device__ void Fetch(const CUtensorMap& map, int head, int skipped,
                        const int (&rows)[C::kBlocks], Panel (&to)[kPanels][C::kBlocks],
                        ptx::Barrier& loaded) const {
    const bool paged = work_.store.paged;
    loaded.ArriveExpecting(sizeof(to));
#pragma unroll
    for (int block = 0; block < C::kBlocks; ++block) {
      const bool in_page = paged && rows[block] != kNowhere;
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        ptx::LoadBox(&to[panel][block], map, panel * kPanelDims,
                     in_page ? rows[block] + head : head, in_page ? 0 : rows[block] + skipped,
                     loaded);
      }
    }
  }

  // The same from int8 pages, whose head has its scales `scales_at` bytes into each. A block that
  // is nowhere gets scales from the pool's start, which aren't used.
  template <int kPanels>
  __device__ void FetchNarrow(const CUtensorMap& map, int head, int scales_at,
                              const int (&rows)[C::kBlocks], Panel (&to)[kPanels][C::kBlocks],
                              NarrowStage<C>& narrow) const {
    constexpr int kBoxes = CeilDiv(kPanels, 2);
    narrow.arrived.ArriveExpecting(kBoxes * sizeof(to[0]) + sizeof(narrow.scales));
#pragma unroll
    for (int block = 0; block < C::kBlocks; ++block) {
#pragma unroll
      for (int box = 0; box < kBoxes; ++box) {
        ptx::LoadBox(&to[NarrowPanel(box, kPanels)][block], map, box * kPanelDims,
                     rows[block] + head, 0, narrow.arrived);
      }
      ptx::LoadBytes(narrow.scales[block],
                     work_.store.k + max(rows[block], 0) * kPageAlignment + scales_at,
                     sizeof(narrow.scales[block]), narrow.arrived);
    }
  }

  // Where slices skip steps, a lane for each slice calls it to those that it sees, and to a tile's
  // last. False if this lane has a slice that is not called, and must release the step for it.
  __device__ bool Call(const Step<C::kBlocks>& note) {
    const int slice = ptx::LaneIndex();
    if (slice >= C::kSlices) return true;
    if (!note.is_last && !note.visits[0].SeenBy(slice)) return false;
    auto& call = shared_.calls[slice][call_at_.slot];
    call.to = at_;
    call.made.Arrive();
    call_at_.Advance();
    return true;
  }

  // The first step that loads what the writer stores, or -1. Those blocks are a job's last.
  __device__ int FirstNewStep(const Job& job) const {
    const KeyRange keys = KeysToStore(work_, job);
    if (keys.start >= keys.end) return -1;
    const int blocks = CeilDiv(keys.end, kPageTokens) - keys.start / kPageTokens;
    return (job.visits.size() - blocks) / C::kBlocks;
  }

  __device__ void Load(const Job& job) {
    const Geometry& g = work_.geometry;
    const int kv_head = job.tile.head / g.group();
    int key_head = kv_head;
    int value_head = kv_head;
    const int keys_skipped = work_.store.k_strides.Skipped(job.sequence.first_key);
    const int values_skipped = work_.store.v_strides.Skipped(job.sequence.first_key);
    if (work_.store.paged) {
      key_head = static_cast<int>(g.PageKeys(kv_head) / kPageAlignment);
      value_head = static_cast<int>(g.PageValues(kv_head) / kPageAlignment);
    }
    const auto key_scales = static_cast<int>(g.PageKeyScales(kv_head));
    const auto value_scales = static_cast<int>(g.PageValueScales(kv_head));
    // A tile that sees nothing still takes a step, so that there is one to mark as its last.
    const int steps = max(1, CeilDiv(job.visits.size(), C::kBlocks));
    const int first_new_step = C::kDecodes ? FirstNewStep(job) : -1;

    Located mine;
    uint32_t holes = 0;
    uint32_t turn = 0;
#pragma unroll 1
    for (int step = 0; step < steps; ++step, at_.Advance()) {
      if (step * C::kBlocks % ptx::kWarpThreads == 0) {
        mine = Locate(job, job.visits.start + step * C::kBlocks + ptx::LaneIndex());
        holes = __ballot_sync(ptx::kAllLanes, mine.has_holes);
        turn = TurnOf(mine.visit);
      }
      const int lane = __reduce_min_sync(ptx::kAllLanes, turn) % ptx::kWarpThreads;
      if (ptx::LaneIndex() / C::kBlocks == lane / C::kBlocks) turn = UINT32_MAX;
      if (step == max(0, steps - kClaimAheadSteps)) shared_.jobs.AskForNext();

      Step<C::kBlocks> note;
      note.has_holes = (holes >> lane & ((1 << C::kBlocks) - 1)) != 0;
      note.is_last = step == steps - 1;
      int rows[C::kBlocks];
#pragma unroll
      for (int block = 0; block < C::kBlocks; ++block) {
        note.visits[block] =
            softmax::Visit::FromBits(__shfl_sync(ptx::kAllLanes, mine.visit.bits(), lane + block));
        rows[block] = __shfl_sync(ptx::kAllLanes, mine.k_row, lane + block);
      }

      if (step == first_new_step) {
        shared_.stored.WaitFull(stored_at_);
        shared_.stored.Release(stored_at_);
        stored_at_.Advance();
      }
      const int slot = at_.slot;
      shared_.k_ring.WaitEmpty(at_);
      if (ptx::ElectOne()) {
        shared_.steps[slot] = note;
        if constexpr (C::kInt8) {
          FetchNarrow(maps_.k, key_head, key_scales, rows, shared_.k[slot], shared_.narrow_k[slot]);
        } else {
          Fetch(maps_.k, key_head, keys_skipped, rows, shared_.k[slot], shared_.k_ring.full[slot]);
        }
      }
      shared_.v_ring.WaitEmpty(at_);
      if (ptx::ElectOne()) {
        if constexpr (C::kInt8) {
          FetchNarrow(maps_.v, value_head, value_scales, rows, shared_.v[slot],
                      shared_.narrow_v[slot]);
        } else {
          Fetch(maps_.v, value_head, values_skipped, rows, shared_.v[slot],
                shared_.v_ring.full[slot]);
        }
      }
      // Only now, or a slice that skipped the stage's last lap could take its values for this
      // one's.
      if (C::kSkips && !Call(note)) {
        shared_.k_ring.empty[slot].Arrive(ptx::kWarpgroupWarps);
        shared_.v_ring.empty[slot].Arrive(ptx::kWarpgroupWarps);
      }
    }
  }

  const TensorMaps& maps_;
  const softmax::Work& work_;
  const softmax::KeyStore& store_;
  Shared<C>& shared_;
  ptx::Cursor<C::kStages> at_;
  ptx::Cursor<C::kStages> call_at_;
  ptx::Cursor<1> stored_at_;
};

}  // namespace attnd::cuda::hopper

#endif  // ATTND_KERNELS_CUDA_SOFTMAX_HOPPER_PRODUCERS_CUH_
