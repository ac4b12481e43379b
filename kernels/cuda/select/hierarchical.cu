// Hierarchical selection, in fp32: from queries and mean keys to a block map.
//
// A thread block takes eight query cells of one head, so that it reads each mean key once for all
// eight. Each warp pools one cell; all warps share the scoring; then each warp picks its cell's
// frames and blocks. Sums rank as means do, since the cells of a frame, and the units of a cell,
// are all full. In a stateless call means.cu has pooled the keys; pages bring their own means.

#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/select/selectors.h"
#include "kernels/cuda/select/top.cuh"
#include "kernels/cuda/sweep.cuh"
#include "kernels/plan/softmax/selection_view.h"

namespace attnd::cuda {
namespace {

using ptx::kWarpThreads;
using softmax::SelectionView;
using softmax::Work;

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpThreads;
// Longer rows of scores go to scratch memory.
constexpr int kSharedScores = 960;

// Starts the mean keys on their way from device memory to L2, while the queries are pooled.
__device__ void PrefetchMeans(const SelectionView& view, int kv_head) {
  constexpr int kLineFloats = 32;
  const int units = min(view.work.selection.KeyUnits(view.sequence), kSharedScores);
  for (int unit = threadIdx.x; unit < units; unit += kThreads) {
    const float* mean = view.KeyMean(kv_head, unit);
    for (int d = 0; d < view.work.geometry.mean_dim(); d += kLineFloats) ptx::Prefetch(mean + d);
  }
}

// Each of eight neighbouring lanes has a share of eight sums. Returns to lane i the whole of sum i.
__device__ float SumEach(float (&shares)[kWarps]) {
#pragma unroll
  for (int half = kWarps / 2; half > 0; half /= 2) {
    const bool upper = (ptx::LaneIndex() & half) != 0;
#pragma unroll
    for (int i = 0; i < half; ++i) {
      const float kept = upper ? shares[i + half] : shares[i];
      const float sent = upper ? shares[i] : shares[i + half];
      shares[i] = kept + __shfl_xor_sync(ptx::kAllLanes, sent, half);
    }
  }
  return shares[0];
}

// Eight lanes split the dims of four units between them. `scores` is the row that this lane ends up
// with, that of cell lane % 8, or null if there is no such cell. The first `early_units` are scored
// while the kernel before this one may still be running.
template <int kMostDim>
__device__ void ScoreUnits(const SelectionView& view, int kv_head,
                           const float (&queries)[kWarps][kMostDim], int early_units,
                           float* scores) {
  constexpr int kUnitsAtOnce = 4;
  constexpr int kVectorsAtOnce = 4;
  constexpr int kTeamDims = 4 * kWarps;
  const int dim = view.work.geometry.mean_dim();
  constexpr int kTeams = kThreads / kWarps;
  const int units = view.work.selection.KeyUnits(view.sequence);
  const int team = threadIdx.x / kWarps;
#pragma unroll 1
  for (int base = 0; base < units; base += kTeams * kUnitsAtOnce) {
    const int first = base + team * kUnitsAtOnce;
    const float* means[kUnitsAtOnce];
#pragma unroll
    for (int u = 0; u < kUnitsAtOnce; ++u)
      means[u] = view.KeyMean(kv_head, min(first + u, units - 1));

    if (base + kTeams * kUnitsAtOnce > early_units) AwaitEarlierKernels();

    float sums[kUnitsAtOnce][kWarps] = {};
#pragma unroll 1
    for (int d = threadIdx.x % kWarps * 4; d < dim; d += kVectorsAtOnce * kTeamDims) {
      float4 keys[kVectorsAtOnce][kUnitsAtOnce];
#pragma unroll
      for (int i = 0; i < kVectorsAtOnce * kUnitsAtOnce; ++i) {
        const int at = min(d + i / kUnitsAtOnce * kTeamDims, dim - 4);
        keys[i / kUnitsAtOnce][i % kUnitsAtOnce] =
            *reinterpret_cast<const float4*>(means[i % kUnitsAtOnce] + at);
      }
#pragma unroll
      for (int i = 0; i < kVectorsAtOnce * kWarps; ++i) {
        const int at = d + i / kWarps * kTeamDims;
        const float4 q =
            at < dim ? *reinterpret_cast<const float4*>(&queries[i % kWarps][at]) : float4{};
#pragma unroll
        for (int u = 0; u < kUnitsAtOnce; ++u) {
          const float4 k = keys[i / kWarps][u];
          float& sum = sums[u][i % kWarps];
          sum = fmaf(q.w, k.w, fmaf(q.z, k.z, fmaf(q.y, k.y, fmaf(q.x, k.x, sum))));
        }
      }
    }
#pragma unroll
    for (int u = 0; u < kUnitsAtOnce; ++u) {
      const float score = SumEach(sums[u]);
      if (scores != nullptr && first + u < units) scores[first + u] = score;
    }
  }
}

// sums[i] = the sum of scores[i * width, (i + 1) * width), by a warp. The two may start together.
__device__ void SumRuns(const float* scores, int width, int count, float* sums) {
  for (int first = 0; first < count; first += kWarpThreads) {
    const int i = first + ptx::LaneIndex();
    float sum = 0;
#pragma unroll 8
    for (int j = 0; j < width; ++j) sum += scores[min(i, count - 1) * width + j];
    __syncwarp();
    if (i < count) sums[i] = sum;
  }
  __syncwarp();
}

__device__ void PickCells(const SelectionView& view, float* scores, uint8_t* map) {
  const softmax::Selection& selection = view.work.selection;
  const int cells = selection.KeyCells(view.sequence);
  if (selection.units_per_cell() > 1) SumRuns(scores, selection.units_per_cell(), cells, scores);

  if (const int frames = selection.ContestedFrames(view.sequence); frames > 0) {
    const int per_frame = selection.cells_per_frame();
    float* frame_scores = scores + cells;
    SumRuns(scores, per_frame, frames, frame_scores);
    for (int frame = ptx::LaneIndex(); frame < frames; frame += kWarpThreads) {
      if (selection.AlwaysPicked(frame, frames)) frame_scores[frame] = INFINITY;
    }
    WarpTop<32>(frame_scores, frames, selection.keep_frames, [&](int frame, bool taken) {
      for (int i = 0; !taken && i < per_frame; ++i) scores[frame * per_frame + i] = -INFINITY;
    });
  }
  const int kept = selection.CellsToKeep(view.sequence);
  const auto mark = [&](int cell, bool taken) { map[cell] = taken; };
  cells <= 256 ? WarpTop<256>(scores, cells, kept, mark) : WarpTop<512>(scores, cells, kept, mark);
}

template <typename T, int kMostDim>
__global__ void __launch_bounds__(kThreads, 2) SelectKernel(const __grid_constant__ Work work) {
  __shared__ __align__(16) float queries[kWarps][kMostDim];
  constexpr int kRoom = kMostDim < kMaxDim ? kSharedScores : kSharedScores / 4;
  __shared__ float shared_scores[kWarps][kRoom];
  const Geometry& g = work.geometry;
  const SelectionView view{work, work.sequences[blockIdx.y]};
  const int warp = ptx::WarpIndex();
  const int head = blockIdx.x % g.query_heads;
  const int first_cell = blockIdx.x / g.query_heads * kWarps;
  const int cells = work.selection.QueryCells(view.sequence) - first_cell;

  if (cells > 0) PrefetchMeans(view, head / g.group());
  if (const int cell = first_cell + warp; warp < cells) {
    Sweep<T, 64>(work.Queries(view.sequence, head, cell * work.selection.cell_tokens),
                 view.QueriesIn(cell), g.key_dim, {.mean = queries[warp]});
  }
  __syncthreads();

  const bool on_chip = work.selection.ScoresPerRow(view.sequence) <= kRoom;
  const auto scores_of = [&](int index) -> float* {
    if (index >= cells) return nullptr;
    return on_chip ? shared_scores[index] : view.Scores(head, first_cell + index);
  };
  if (cells > 0) {
    ScoreUnits(view, head / g.group(), queries,
               on_chip ? view.sequence.settled_keys / kPageTokens : 0,
               scores_of(threadIdx.x % kWarps));
  }
  AwaitEarlierKernels();
  __syncthreads();
  if (warp < cells) PickCells(view, scores_of(warp), view.Map(head, first_cell + warp));
}

}  // namespace

cudaError_t SelectFrames(const Work& work, Chain& chain) {
  const Geometry& g = work.geometry;
  const int cells = CeilDiv(work.most_queries, work.selection.cell_tokens);
  const Grid select{dim3(CeilDiv(cells, kWarps) * g.query_heads, work.sequence_count), kThreads, 0,
                    /*shares_multiprocessor=*/true};
  // Room for the largest dim would leave too little for the kernel beside this one.
  constexpr int kUsualDim = kMaxDim / 2;
  return WithElement(g.dtype, [&]<typename T>(T) {
    return Launch(chain,
                  g.key_dim <= kUsualDim ? SelectKernel<T, kUsualDim> : SelectKernel<T, kMaxDim>,
                  select, work);
  });
}

}  // namespace attnd::cuda
