// moba's selection, in fp32: from queries and the chunks' mean keys to each query's picks.
//
// A thread block takes 64 queries of one head at a time. It multiplies them by the mean keys, a
// warp then picks for each of eight queries, and the block packs the picks into words. The scores
// stay in the block's bay of scratch memory, which is small enough to stay in the cache.
//
// For a main loop that gathers, a second kernel counts each chunk's picks.

#include "kernels/cuda/element.cuh"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/select/pickers.cuh"
#include "kernels/cuda/select/product.cuh"
#include "kernels/cuda/select/selectors.h"
#include "kernels/cuda/select/top.cuh"
#include "kernels/softmax/moba_view.h"

namespace attnd::cuda {
namespace {

using ptx::kWarpThreads;
using softmax::MobaView;
using softmax::PickPolicy;

constexpr int kWarps = kProductThreads / kWarpThreads;
static_assert(PickPolicy::kGroup == kProductTile, "A group of queries is one tile's rows.");

// A warp turns a row of scores into shares, with none for the own chunk, and returns how many of
// the highest join under the threshold rule.
__device__ int ApplyThreshold(const MobaView& view, float* scores, int own) {
  const int chunks = view.chunks();
  const auto sum_of = [&](auto term) {
    float sum = 0;
#pragma unroll 1
    for (int i = ptx::LaneIndex(); i < chunks; i += kWarpThreads) sum += term(i);
    return ptx::SumAcross(sum);
  };
  float least = INFINITY;
  for (int i = ptx::LaneIndex(); i < chunks; i += kWarpThreads) least = fminf(least, scores[i]);
  least = -ptx::MaxAcross(-least);
  const float total = sum_of([&](int i) {
    const float share = fabsf(scores[i] - least);
    scores[i] = i == own ? 0 : share;
    return share;
  });
  const double to_leave = view.SharesToLeave(total);

  // Shares sort as their bits do. Raise a bar for as long as those under it can all be left.
  const auto bits = [&](int i) { return __float_as_uint(scores[i]); };
  uint32_t bar = 0;
  float under = 0;
#pragma unroll 1
  for (uint32_t bit = 1U << 30; bit != 0; bit >>= 1) {
    const float more = sum_of([&](int i) { return bits(i) < (bar | bit) ? scores[i] : 0; });
    if (more <= to_leave) {
      bar |= bit;
      under = more;
    }
  }

  // The bar is now a share. Of those that equal it, the last few may be left as well.
  int above = 0;
  int ties = 0;
  for (int i = ptx::LaneIndex(); i < chunks; i += kWarpThreads) {
    above += bits(i) > bar;
    ties += bits(i) == bar;
  }
  above = __reduce_add_sync(ptx::kAllLanes, above);
  ties = __reduce_add_sync(ptx::kAllLanes, ties);
  if (ties > 1 && bar != 0) {
    ties -= static_cast<int>(fmin((to_leave - under) / __uint_as_float(bar), ties - 1.0));
  }
  return max(1, above + ties);
}

// A warp replaces a row of scores with ones and zeros.
__device__ void Pick(const MobaView& view, float* scores, int own) {
  int count = view.work.selection.top_k;
  if (count == 0) {
    count = ApplyThreshold(view, scores, own);
  } else if (own >= 0 && own % kWarpThreads == ptx::LaneIndex()) {
    scores[own] = INFINITY;
  }
  bool any = own >= 0;
  WarpTop<64>(scores, view.chunks(), count, [&](int chunk, bool taken) {
    scores[chunk] = taken || chunk == own ? 1 : 0;
    any |= taken;
  });
  // Scores of NaN pick nothing, but every query must have a chunk.
  if (!__any_sync(ptx::kAllLanes, any) && ptx::LaneIndex() == 0) scores[0] = 1;
}

template <typename T>
__global__ void __launch_bounds__(kProductThreads, 2)
    PickKernel(const __grid_constant__ softmax::Work work) {
  const Geometry& g = work.geometry;
  const MobaView view{work, work.sequences[blockIdx.y]};
  const softmax::Matrix scores = view.Bay(blockIdx.x);
  const int bays = min(view.bays(), static_cast<int>(gridDim.x));
  AwaitEarlierKernels();
  if (blockIdx.x >= bays) return;

  for (int64_t task = blockIdx.x; task < view.tasks(); task += bays) {
    const auto head = static_cast<int>(task % g.query_heads);
    const auto group = static_cast<int>(task / g.query_heads);
    const int first = group * PickPolicy::kGroup;
    const int queries = min(PickPolicy::kGroup, view.sequence.queries - first);
    const Lines<T> q{reinterpret_cast<const T*>(work.Queries(view.sequence, head, first).first),
                     g.query_heads * g.key_dim, /*across=*/false, queries};
    const softmax::Matrix means =
        softmax::MeansView{work, view.sequence}.Of(softmax::Array::kKeys, head / g.group());
    for (int chunk = 0; chunk < scores.columns; chunk += kProductTile) {
      MultiplyTile(q, LinesOf(means, /*columns=*/false, chunk), g.key_dim, scores.data + chunk,
                   scores.stride());
    }
    __syncthreads();
#pragma unroll 1
    for (int row = ptx::WarpIndex(); row < queries; row += kWarps) {
      Pick(view, scores[row], view.OwnChunk(first + row));
    }
    __syncthreads();
    for (int chunk = ptx::WarpIndex(); chunk < scores.columns; chunk += kWarps) {
      const auto half = [&](int row) -> PickPolicy::Word {
        return __ballot_sync(ptx::kAllLanes, row < queries && scores[row][chunk] != 0);
      };
      const PickPolicy::Word word = half(ptx::LaneIndex()) | half(ptx::LaneIndex() + kWarpThreads)
                                                                 << kWarpThreads;
      if (ptx::LaneIndex() == 0) work.pattern.picks.Words(view.sequence, head, group)[chunk] = word;
    }
  }
}

// A warp takes a head and a chunk at a time. This also clears the main loop's counter and turns.
__global__ void __launch_bounds__(kProductThreads)
    RankKernel(const __grid_constant__ softmax::Work work) {
  const MobaView view{work, work.sequences[blockIdx.y]};
  const int64_t thread = blockIdx.x * kProductThreads + threadIdx.x;
  const int threads = gridDim.x * kProductThreads;
  AwaitEarlierKernels();
  if (thread == 0) *view.TilesClaimed() = 0;
  for (int head = 0; head < view.heads_in_round(); ++head) {
    const softmax::RunningSums sums = view.SumsOf(head);
    for (int query = thread; query < view.sequence.queries; query += threads) sums.Turn(query) = 0;
  }

  for (int64_t bin = thread / kWarpThreads;
       bin < int64_t{work.geometry.query_heads} * view.chunks(); bin += threads / kWarpThreads) {
    const auto head = static_cast<int>(bin / view.chunks());
    const auto chunk = static_cast<int>(bin % view.chunks());
    int32_t* ranks = view.Ranks(head, chunk);
    int before = 0;
#pragma unroll 4
    for (int first = 0; first <= view.groups(); first += kWarpThreads) {
      const int group = first + ptx::LaneIndex();
      const int count = group < view.groups()
                            ? __popcll(work.pattern.picks.Words(view.sequence, head, group)[chunk])
                            : 0;
      const int end = before + SumUpToLane(count);
      if (group <= view.groups()) ranks[group] = end - count;
      before = __shfl_sync(ptx::kAllLanes, end, kWarpThreads - 1);
    }
  }
}

}  // namespace

cudaError_t PickChunks(const softmax::Work& work, Chain& chain) {
  const MobaView longest{work, {.queries = work.most_queries, .keys = work.most_keys}};
  const Grid grid{dim3(longest.bays(), work.sequence_count), kProductThreads};
  const cudaError_t error = WithElement(
      work.geometry.dtype, [&]<typename T>(T) { return Launch(chain, PickKernel<T>, grid, work); });
  if (error != cudaSuccess || !work.tiling.gathers) return error;
  return Launch(chain, RankKernel, grid, work);
}

}  // namespace attnd::cuda
