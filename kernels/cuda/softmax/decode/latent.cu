// Dense attention over latent pages on Hopper. Up to 128 heads share each key, so even decode needs
// wgmma. A thread block takes 64 rows, and a step is a block of 64 keys, which is also its values:
//
//   warpgroup 0         the scorer  S = Q K', with Q in its registers, and P = exp(factor (S -
//   max)) warpgroups 1 and 2  the adders  O = decay O + P V, each for half of the columns
//
// Shared memory has a ring of three blocks' values, through which most of the queries pass first.
// That leaves room for only one block's last 64 dims, its tail, which waits its turn in L2 and is
// scored last. One of the adders' warps asks for all the loads.

#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/ptx/mma.cuh"
#include "kernels/cuda/ptx/tma.cuh"
#include "kernels/cuda/ptx/wgmma.cuh"
#include "kernels/cuda/softmax/decode/job.cuh"
#include "kernels/cuda/softmax/decode/kernels.h"
#include "kernels/cuda/softmax/epilogue.cuh"
#include "kernels/cuda/softmax/hopper/shared.cuh"

namespace attnd::cuda {
namespace decode {
namespace {

using hopper::kPanelDims;
using hopper::kPanelRowBytes;
using hopper::Panel;

constexpr int kStages = 3;
constexpr int kAdders = 2;
constexpr int kPanels = kLatentKeyDim / kPanelDims;
constexpr int kValuePanels = kLatentValueDim / kPanelDims;
constexpr int kAdderColumns = kLatentValueDim / kAdders;
constexpr int kDepth = 16;  // Elements that one product sums over.
// The scorer has no registers for the queries' other panels.
constexpr int kHeldPanels = 7;
constexpr int kAllThreads = (1 + kAdders) * kThreads;

constexpr int kFinished = 1;  // A named barrier.

struct Parameters {
  hopper::TensorMaps maps;
  softmax::Work work;
};

struct Shared {
  Panel stages[kStages][kValuePanels];
  Panel tail;
  Panel weights;
  Panel queries[kPanels - kHeldPanels];
  float2 decays[kThreads / kQuadLanes];  // For the two rows of each quad.
  RowScale scales[kThreads / kQuadLanes][2];
  Job job;
  ptx::Ring<kStages> ring;
  int places[kStages];  // Of the blocks in the ring.
  ptx::Barrier has_tail;
  ptx::Barrier weighed;
  ptx::Barrier stored;  // The step's new keys are in their pages.
};

__device__ int QuadIndex() { return threadIdx.x % kThreads / kQuadLanes; }

// One of this thread's two rows.
__device__ softmax::Row RowAt(const softmax::Work& work, const Job& job, int row) {
  return work.RowOf(job.sequence, job.tile, QuadIndex() / 8 * 16 + QuadIndex() % 8 + 8 * row);
}

// What this lane names to ldmatrix or stmatrix, for a square of its warp's rows.
__device__ uint32_t SquareAddress(const Panel& panel, int square) {
  const int lane = ptx::LaneIndex();
  const int row = threadIdx.x % kThreads / ptx::kWarpThreads * 16 + lane % 16;
  return ptx::SharedAddress(&panel.rows[row][(2 * square + lane / 16) ^ lane % 8]);
}

template <typename T>
class Scorer {
 public:
  __device__ Scorer(const softmax::Work& work, Shared& shared)
      : work_(work), shared_(shared), job_(shared.job) {}

  __device__ void Run() {
    ptx::Cursor<kStages> at;
    shared_.ring.WaitFull(at);
#pragma unroll
    for (int square = 0; square < kHeldPanels * kPanelDims / kDepth; ++square) {
      ptx::LoadMatrices(&q_[4 * square], SquareAddress(shared_.stages[0][square / 4], square % 4));
    }
    ptx::Pin(q_);
    shared_.ring.empty[0].ArriveAsWarp(kAdders);
#pragma unroll 1
    for (int step = 0; step < job_.steps; ++step) {
      Step(step, at);
      at.Advance();
    }
#pragma unroll
    for (int row = 0; row < 2; ++row) shared_.scales[QuadIndex()][row] = softmax_.ScaleOf(row);
    ptx::ArriveNamed(kFinished, kAllThreads);
  }

 private:
  __device__ void Step(int step, ptx::Cursor<kStages> before) {
    ptx::Cursor<kStages> at = before;
    at.Advance();
    Panel(&stage)[kValuePanels] = shared_.stages[at.slot];
    const softmax::Visit visit = job_.VisitAt(step);
    const ThreadMask mask = visit.WholeFor(0) ? ~ThreadMask{0} : MaskOf(visit.block());
    float scores[kBlockScores];
    shared_.ring.WaitFull(at);
    ptx::BeginProducts();
#pragma unroll
    for (int d = 0; d < kLatentKeyDim; d += kDepth) {
      const int panel = d / kPanelDims;
      const uint32_t within = d % kPanelDims * sizeof(T);
      if (d == kLatentValueDim) {
        shared_.has_tail.Wait(step % 2);
        ptx::BeginProducts();
      }
      const ptx::SharedMatrix k = panel < kValuePanels
                                      ? ptx::SharedMatrix(stage) + (panel * sizeof(Panel) + within)
                                      : ptx::SharedMatrix(&shared_.tail) + within;
      if (panel < kHeldPanels) {
        ptx::AddProduct<T, kPageTokens, false>(scores, &q_[d / 4], k, d > 0);
      } else {
        const ptx::SharedMatrix q(&shared_.queries[panel - kHeldPanels]);
        ptx::Multiply<T, kPageTokens>(scores, q + within, k, true);
      }
    }
    ptx::WaitProducts();
    ptx::Pin(scores);
    ptx::Pin(q_);

    if (work_.logits.reshaped) [[unlikely]]
      Reshape(work_.logits, scores);
    if (mask != ~ThreadMask{0}) [[unlikely]]
      ApplyMask(mask, scores);
    float2 decays = {1, 1};
    const auto raised = [&](const float(&needed)[2]) { decays = {needed[0], needed[1]}; };
    softmax_.WeighAnd(scores, work_.logits.factor, raised, [] {});

    shared_.ring.empty[before.slot].Wait(before.parity);  // The last weights have been used.
    shared_.decays[QuadIndex()] = decays;
#pragma unroll
    for (int square = 0; square < kPageTokens / kDepth; ++square) {
      uint32_t weights[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        weights[i] = PackPair<T>(scores[8 * square + 2 * i], scores[8 * square + 2 * i + 1]);
      }
      ptx::StoreMatrices(SquareAddress(shared_.weights, square), weights);
    }
    ZeroHoles(stage, job_.sequence.keys - visit.block() * kPageTokens);
    ptx::FenceAsyncProxy();
    shared_.weighed.ArriveAsWarp();
  }

  __device__ ThreadMask MaskOf(int block) const {
    ThreadMask mask = 0;
#pragma unroll 1
    for (int row = 0; row < 2; ++row) {
      const softmax::Row place = RowAt(work_, job_, row);
      if (!place.real) continue;
      mask |= ThreadMaskOf(
          row, work_.pattern.ranges.Visible(job_.sequence, place.head, place.query, block));
    }
    return mask;
  }

  // A weight of zero does not stop a NaN.
  __device__ static void ZeroHoles(Panel (&stage)[kValuePanels], int tokens) {
    constexpr int kVectors = kPanelRowBytes / sizeof(uint4);
    constexpr int kRowThreads = kValuePanels * kVectors;
#pragma unroll 1
    for (int row = tokens + threadIdx.x / kRowThreads; row < kPageTokens;
         row += kThreads / kRowThreads) {
      stage[threadIdx.x % kRowThreads / kVectors].rows[row][threadIdx.x % kVectors] = {};
    }
  }

  const softmax::Work& work_;
  Shared& shared_;
  const Job& job_;
  uint32_t q_[kHeldPanels * kPanelDims / 4];
  OnlineSoftmax softmax_;
};

// From one thread.
__device__ void FetchQueries(const Parameters& parameters, Shared& shared) {
  const softmax::Work& work = parameters.work;
  const Job& job = shared.job;
  const int token = job.sequence.first_query + job.tile.first_query +
                    work.q_strides.Skipped(job.sequence.first_query);
  ptx::Barrier& loaded = shared.ring.full[0];
  loaded.ArriveExpecting(kPanels * work.tiling.slice_tokens() * work.tiling.packed_heads *
                         kPanelRowBytes);
#pragma unroll 1
  for (int panel = 0; panel < kPanels; ++panel) {
    Panel& to = panel < kHeldPanels ? shared.stages[0][panel] : shared.queries[panel - kHeldPanels];
    ptx::LoadBox(&to, parameters.maps.q, panel * kPanelDims, job.tile.head, token, loaded);
  }
}

// From a whole warp, for each step in turn. Its lanes look up 32 steps at once, into `place`.
__device__ void FetchKeys(const Parameters& parameters, Shared& shared, int step, uint32_t& place) {
  const softmax::Work& work = parameters.work;
  const Job& job = shared.job;
  if (step >= job.steps) return;
  if (step % ptx::kWarpThreads == 0) {
    const int own = min(step + ptx::LaneIndex(), job.steps - 1);
    place = job.PlaceOf(job.VisitAt(own).block() * kPageTokens) +
            work.geometry.PageKeys(job.kv_head) / kPageAlignment;
  }
  const int from = __shfl_sync(ptx::kAllLanes, place, step % ptx::kWarpThreads);
  if ((job.VisitAt(step).block() + 1) * kPageTokens > job.sequence.settled_keys)
    shared.stored.Wait(0);
  const uint32_t turn = step + 1;
  const ptx::Cursor<kStages> at{turn % kStages, turn / kStages % 2};
  shared.ring.WaitEmpty(at);
  if (ptx::LaneIndex() != 0) return;
  shared.places[at.slot] = from;
  ptx::Barrier& loaded = shared.ring.full[at.slot];
  loaded.ArriveExpecting(sizeof(shared.stages[0]));
#pragma unroll 1
  for (int panel = 0; panel < kValuePanels; ++panel) {
    ptx::LoadBox(&shared.stages[at.slot][panel], parameters.maps.k, panel * kPanelDims, from, 0,
                 loaded);
  }
  ptx::PrefetchBox(parameters.maps.k, kLatentValueDim, from, 0);
}

// From the same warp, after FetchKeys, once the step before has been scored.
__device__ void FetchTail(const Parameters& parameters, Shared& shared, int step) {
  if (step < shared.job.steps && ptx::LaneIndex() == 0) {
    shared.has_tail.ArriveExpecting(sizeof(Panel));
    ptx::LoadBox(&shared.tail, parameters.maps.k, kLatentValueDim,
                 shared.places[(step + 1) % kStages], 0, shared.has_tail);
  }
  __syncwarp();
}

template <typename T>
__device__ void WriteColumns(const softmax::Work& work, const Shared& shared,
                             const float (&out)[kAdderColumns / 2], int first) {
  const Job& job = shared.job;
  const int dim = work.geometry.value_dim;
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const softmax::Row place = RowAt(work, job, row);
    const RowScale scale = shared.scales[QuadIndex()][row];
    const bool leads = place.real && first == 0 && ptx::LaneIndex() % kQuadLanes == 0;
    if (job.tile.parts > 1) {
      const softmax::Partial partial = work.PartialOf(job.tile, place, job.tile.part);
      if (leads) *reinterpret_cast<float2*>(partial.max) = {scale.max, scale.sum};
      WriteFloats(partial.values + first, out, row, place.real ? dim - first : 0);
    } else {
      const int64_t index = work.IndexOf(job.sequence, place);
      if (leads && work.lse != nullptr) work.lse[index] = scale.Lse(work.logits.factor);
      WriteRow(reinterpret_cast<T*>(work.out) + index * dim + first, place.real, out, row,
               scale.Normaliser(), dim - first);
    }
  }
}

template <typename T>
__device__ void Add(const Parameters& parameters, Shared& shared, int adder) {
  const bool loads = ptx::WarpIndex() == kWarps;
  uint32_t place = 0;
  if (loads) {
    if (ptx::LaneIndex() == 0) FetchQueries(parameters, shared);
#pragma unroll 1
    for (int step = 0; step < kStages; ++step) {
      FetchKeys(parameters, shared, step, place);
      if (step == 0) FetchTail(parameters, shared, 0);
    }
  }
  float out[kAdderColumns / 2] = {};
  ptx::Cursor<kStages> at;
#pragma unroll 1
  for (int step = 0; step < shared.job.steps; ++step) {
    at.Advance();
    shared.weighed.Wait(step % 2);
    if (loads) FetchTail(parameters, shared, step + 1);
    const float2 decays = shared.decays[QuadIndex()];
    if (decays.x != 1 || decays.y != 1) OnlineSoftmax::Rescale({decays.x, decays.y}, out);

    const ptx::SharedMatrix weights(&shared.weights);
    const ptx::SharedMatrix v(&shared.stages[at.slot][adder * kAdderColumns / kPanelDims],
                              sizeof(Panel));
    ptx::Pin(out);
    ptx::BeginProducts();
#pragma unroll
    for (int key = 0; key < kPageTokens; key += kDepth) {
#pragma unroll
      for (int column = 0; column < kAdderColumns; column += 128) {
        ptx::Multiply<T, 128, true>(
            &out[column / 2], weights + key * sizeof(T),
            v + (column / kPanelDims * sizeof(Panel) + key * kPanelRowBytes), true);
      }
    }
    ptx::WaitProducts();
    ptx::Pin(out);
    shared.ring.Release(at);
    if (loads) FetchKeys(parameters, shared, step + kStages, place);
    __syncwarp();
  }
  ptx::SyncNamed(kFinished, kAllThreads);
  WriteColumns<T>(parameters.work, shared, out, adder * kAdderColumns);
}

template <typename T>
__global__ void __launch_bounds__(kAllThreads, 1)
    LatentKernel(const __grid_constant__ Parameters parameters,
                 const __grid_constant__ FewPages few) {
  extern __shared__ Panel memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const softmax::Work& work = parameters.work;
  const Job job = Job::Find(work, few);
  if (threadIdx.x == 0) {
    ptx::PrefetchMap(parameters.maps.q);
    ptx::PrefetchMap(parameters.maps.k);
    shared.job = job;
    shared.ring.Init(kAdders * kWarps);
    shared.has_tail.Init(1);
    shared.weighed.Init(kWarps);
    shared.stored.Init(kWarps);
    ptx::FenceAsyncProxy();
  }
  __syncthreads();
  AwaitEarlierKernels();
  const int group = ptx::WarpIndex() / kWarps;
  if (group == kAdders) {
    if (job.FirstNewStep(work) < job.steps) {
      StoreNewKeys<false>(work, shared.job, nullptr);
      ptx::FenceGlobalForTma();
    }
    shared.stored.ArriveAsWarp();
  }
  if (group == 0) {
    ptx::GrowRegisters<184>();
    Scorer<T>(work, shared).Run();
  } else {
    ptx::ShrinkRegisters<160>();
    Add<T>(parameters, shared, group - 1);
  }
}

}  // namespace
}  // namespace decode

cudaError_t AttendLatent(const softmax::Work& work, const uint32_t* pages, Chain& chain) {
  static_assert(sizeof(decode::Shared) <= 227 << 10, "This does not fit in shared memory.");
  decode::Parameters parameters{.work = work};
  if (const cudaError_t error = hopper::MakeTensorMaps(work, parameters.maps)) return error;
  const Grid grid{dim3(work.tile_count), decode::kAllThreads, sizeof(decode::Shared)};
  return WithTunedElement(work.geometry.dtype, [&]<typename T>(T) {
    return Launch(chain, decode::LatentKernel<T>, grid, parameters, decode::FewPages(work, pages));
  });
}

}  // namespace attnd::cuda
