// What the warps of the Hopper kernel share: its configuration, parameters and shared memory.

#ifndef ATTND_KERNELS_CUDA_SOFTMAX_HOPPER_SHARED_CUH_
#define ATTND_KERNELS_CUDA_SOFTMAX_HOPPER_SHARED_CUH_

#include "kernels/cuda/ptx/barrier.cuh"
#include "kernels/cuda/softmax/hopper/shapes.h"
#include "kernels/cuda/softmax/hopper/staged_bias.cuh"
#include "kernels/cuda/softmax/hopper/tensor_maps.h"
#include "kernels/plan/softmax/work.h"

namespace attnd::cuda::hopper {

// 64 tokens by 64 dims, swizzled: what one TMA copy brings.
inline constexpr int kPanelRowBytes = 2 * kPanelDims;
struct alignas(1024) Panel {
  uint4 rows[kPageTokens][kPanelRowBytes / sizeof(uint4)];
};

template <typename T, int kPaddedKeyDim, int kPaddedValueDim, Form kTileForm, bool kHasInt8 = false>
struct Config {
  using Element = T;
  static constexpr int kKeyDim = kPaddedKeyDim;
  static constexpr int kValueDim = kPaddedValueDim;
  static constexpr Form kForm = kTileForm;
  static constexpr Shape kShape = ShapeOf(kForm, {kKeyDim, kValueDim});
  static constexpr bool kFolds = Folds(kForm, {kKeyDim, kValueDim});
  static constexpr bool kDecodes = kForm == Form::kDecode;
  static constexpr bool kModifies = kForm == Form::kModified;
  static constexpr bool kInt8 = kHasInt8;
  static constexpr bool kSkips = kForm == Form::kSparse;  // Slices wait only for their own steps.
  // A step's softmax starts during the last step's product.
  static constexpr bool kOverlaps =
      kShape.slices == 2 && (kShape.blocks_per_step == 2 || kForm == Form::kWide);
  // The slices start their products in turn, which pays only where a step is one block.
  static constexpr bool kTakesTurns = kOverlaps && kShape.blocks_per_step == 1;
  static constexpr int kSlices = kShape.slices;
  static constexpr int kBlocks = kShape.blocks_per_step;
  static constexpr int kStages = kShape.stages;
  static constexpr int kResident = kShape.resident;
  static constexpr int kQueryStages = kShape.query_stages;

  static constexpr int kKeyPanels = CeilDiv(kKeyDim, kPanelDims);
  static constexpr int kValuePanels = CeilDiv(kValueDim, kPanelDims);
  static constexpr int kKeys = kBlocks * kPageTokens;
  // Who widens int8: a further warpgroup, or else the slices, which have time between products.
  static constexpr bool kHasWideners = kInt8 && kOverlaps;
  static constexpr bool kSlicesWiden = kInt8 && !kOverlaps;
  static constexpr int kThreads = (kSlices + 1 + kHasWideners) * ptx::kWarpgroupThreads;

  static_assert(kSlices <= softmax::kMaxSlices, "A Visit has flags for only so many slices.");
};

struct Parameters {
  TensorMaps maps;
  softmax::Work work;
  Counters* counters;
  bool merges;  // As MergesItself says.
};

// A short page table travels with a decode launch, which is the quickest way to the GPU.
template <bool kDecodes>
struct FewPages {
  static constexpr int kMost = kDecodes ? 512 : 0;
  uint32_t pages[std::max(kMost, 1)];
};

// A tile, from the scheduler to everyone else.
struct Job {
  softmax::Tile tile;
  softmax::Sequence sequence;
  softmax::BlockRun visits;
  bool none_left;
};

// A step, from the loader to the warpgroups. Blocks past the tile's last are zeros that nobody
// sees.
template <int kBlocks>
struct alignas(8 * kBlocks) Step {
  softmax::Visit visits[kBlocks];
  uint32_t has_holes : 1;  // Some slots hold no key, and what came in their place may be NaN.
  uint32_t is_last : 1;
};

// Hands out a persistent kernel's tiles. A Job has a bool `none_left`.
template <typename Job>
class JobQueue {
 public:
  __device__ void Init(uint32_t reading_warps) {
    ring_.Init(reading_warps);
    wanted_.Init(1);
  }

  // From one thread: for each tile that it claims, calls describe(index, job), announces the job,
  // and calls start(job). There are as many claims as tiles, so the last leaves the counter at
  // zero.
  template <typename Describe, typename Start>
  __device__ void Serve(int32_t tiles, uint32_t* tiles_claimed, Describe describe, Start start) {
    ptx::Cursor<kSlots> at;
    ptx::Cursor<1> wanted_at;
    for (int index = blockIdx.x;; index = gridDim.x + atomicInc(tiles_claimed, tiles - 1)) {
      Job& job = jobs_[at.slot];
      ring_.WaitEmpty(at);
      job.none_left = index >= tiles;
      if (!job.none_left) describe(index, job);
      ring_.full[at.slot].Arrive();
      if (job.none_left) return;
      start(job);
      wanted_.Wait(wanted_at.parity);
      at.Advance();
      wanted_at.Advance();
    }
  }

  // From one whole warp, once in each job: lets the next tile be claimed.
  __device__ void AskForNext() { wanted_.ArriveAsWarp(); }

  // From a whole warp: calls `f` with each job in turn.
  template <typename F>
  __device__ void ForEach(F f) {
    for (ptx::Cursor<kSlots> at;; at.Advance()) {
      ring_.WaitFull(at);
      if (jobs_[at.slot].none_left) return;
      f(jobs_[at.slot]);
      ring_.Release(at);
    }
  }

 private:
  static constexpr int kSlots = 4;

  Job jobs_[kSlots];
  ptx::Ring<kSlots> ring_;
  ptx::Barrier wanted_;
};

// The keys or the values of a step in int8, until they are widened.
template <typename C>
struct alignas(16) NarrowStage {
  uint16_t scales[C::kBlocks][kPageTokens];
  ptx::Barrier arrived;
};

// The panel to which a block's bytes come, for each 128 of a row.
__device__ constexpr int NarrowPanel(int index, int panels) {
  return std::min(2 * index + 1, panels - 1);
}

template <typename C>
struct Shared {
  Panel q[C::kQueryStages][C::kSlices][C::kKeyPanels];
  Panel k[C::kStages][C::kKeyPanels][C::kBlocks];
  Panel v[C::kStages][C::kValuePanels][C::kBlocks];
  std::conditional_t<C::kModifies, QueryBias[C::kSlices * ptx::kWarpgroupWarps][C::kBlocks], char>
      bias;
  Step<C::kBlocks> steps[C::kStages];  // These travel with the keys.
  JobQueue<Job> jobs;
  // If slices skip steps, each has a ring that names the stages of its own steps. It can't
  // overflow, since each entry's stage is held until the slice has read it.
  struct {
    ptx::Cursor<C::kStages> to;
    ptx::Barrier made;
  } calls[C::kSkips ? C::kSlices : 1][C::kStages];

  ptx::Ring<C::kQueryStages> q_ring;
  ptx::Ring<C::kStages> k_ring;
  ptx::Ring<C::kStages> v_ring;
  ptx::Ring<1> stored;  // Full once a job's new keys and values are in their pages.
  std::conditional_t<C::kInt8, NarrowStage<C>[C::kStages], char> narrow_k, narrow_v;

  __device__ void InitBarriers() {
    constexpr int kComputingWarps = C::kSlices * ptx::kWarpgroupWarps;
    q_ring.Init(kComputingWarps);
    k_ring.Init(kComputingWarps, C::kInt8 ? ptx::kWarpgroupWarps : 1);
    v_ring.Init(kComputingWarps, C::kInt8 ? ptx::kWarpgroupWarps : 1);
    if constexpr (C::kInt8) {
      for (NarrowStage<C>& stage : narrow_k) stage.arrived.Init(1);
      for (NarrowStage<C>& stage : narrow_v) stage.arrived.Init(1);
    }
    if constexpr (C::kDecodes) stored.Init(1);
    if constexpr (C::kSkips) {
      for (auto& ring : calls) {
        for (auto& call : ring) call.made.Init(1);
      }
    }
    jobs.Init(kComputingWarps + 1 + C::kDecodes + C::kHasWideners * ptx::kWarpgroupWarps);
  }
};

}  // namespace attnd::cuda::hopper

#endif  // ATTND_KERNELS_CUDA_SOFTMAX_HOPPER_SHARED_CUH_
