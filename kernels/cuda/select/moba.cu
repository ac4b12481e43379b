// moba's selection, in fp32: from queries and the chunks' mean keys to each query's picks.
//
// A thread block takes 64 queries of one head at a time, and multiplies them by the mean keys. The
// scores go to the block's buffer in scratch memory, which stays in the cache. Four lanes then pick
// for each query. Both rules leave out the lowest chunks, up to some mass: each chunk has a mass of
// one under `top_k`, and of its share under a threshold. So both are one search for a bar.
//
// For a main loop that gathers, a second kernel counts each chunk's picks.

#include "kernels/cuda/element.cuh"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/select/pickers.cuh"
#include "kernels/cuda/select/product.cuh"
#include "kernels/cuda/select/selectors.h"
#include "kernels/cuda/select/top.cuh"
#include "kernels/plan/softmax/moba_view.h"

namespace attnd::cuda {
namespace {

using ptx::kWarpThreads;
using softmax::MobaView;
using softmax::PickPolicy;

static_assert(PickPolicy::kGroup == kProductTile, "A group of queries is one tile's rows.");
constexpr int kTeam = kProductThreads / PickPolicy::kGroup;

template <typename T, typename F>
__device__ T AcrossTeam(T x, F f) {
#pragma unroll
  for (int step = 1; step < kTeam; step *= 2) x = f(x, __shfl_xor_sync(ptx::kAllLanes, x, step));
  return x;
}

// One query's row of scores, for a team of lanes that each have every fourth vector of it. Whole
// warps call the methods, in order.
class Picker {
 public:
  __device__ Picker(const MobaView& view, float* scores, int own)
      : row_(reinterpret_cast<Quad<uint32_t>*>(scores)),
        chunks_(view.chunks()),
        own_(own),
        counts_(view.work.selection.top_k > 0) {}

  // Turns scores into keys that sort as they do: ranks, or the bits of shares. Padding has the
  // lowest. Returns the mass that is left out.
  __device__ double MakeKeys(const MobaView& view) {
    if (counts_) {
      Rewrite([&](int chunk, float score) { return RankOf(chunk == own_ ? INFINITY : score); });
      return RoundUp(chunks_, 4) - view.work.selection.top_k;
    }
    float least = INFINITY;
    ForEachKey([&](int chunk, uint32_t bits) {
      if (chunk < chunks_) least = fminf(least, __uint_as_float(bits));
    });
    least = -ptx::MaxAcross<kTeam>(-least);
    float total = 0;
    Rewrite([&](int chunk, float score) {
      const float share = fabsf(score - least);
      total += share;
      return chunk == own_ ? 0 : __float_as_uint(share);
    });
    return view.SharesToLeave(ptx::SumAcross<kTeam>(total));
  }

  // Narrows [bar, high] to the lowest key that can't be left out with all below it.
  __device__ void FindBar(double to_leave) {
    const auto greater = [](uint32_t a, uint32_t b) { return max(a, b); };
    uint32_t high = AcrossTeam(highest_, greater);
    float under_bar = 0;
    while (__any_sync(ptx::kAllLanes, bar_ < high)) {
      const uint32_t middle = high - (high - bar_) / 2;
      float mass = 0;
      uint32_t below = 0;
      uint32_t above = high;
      ForEachKey([&](int /*chunk*/, uint32_t key) {
        mass += key < middle ? MassOf(key) : 0;
        below = max(below, key < middle ? key : 0);
        above = min(above, key < middle ? high : key);
      });
      mass = ptx::SumAcross<kTeam>(mass);
      below = AcrossTeam(below, greater);
      above = ~AcrossTeam(~above, greater);
      if (bar_ == high) continue;
      if (mass > to_leave) {
        high = below;
      } else {
        bar_ = above;
        under_bar = mass;
      }
    }

    // The last of those that equal it may be left out too, but every query has some chunk.
    int ties = 0;
    ForEachKey([&](int /*chunk*/, uint32_t key) { ties += key == bar_; });
    ties = AcrossTeam(ties, [](int a, int b) { return a + b; });
    const double left = bar_ != 0                  ? (to_leave - under_bar) / MassOf(bar_)
                        : to_leave < 0 && !counts_ ? 0
                                                   : ties;
    const bool is_highest = bar_ == AcrossTeam(highest_, greater);
    ties_taken_ = max(ties - static_cast<int>(fmin(left, 1.0 * ties)), is_highest ? 1 : 0);
  }

  // The warp's eight queries are one byte of each chunk's word.
  __device__ void Write(PickPolicy::Word* words, bool real) {
    const int lane = ptx::LaneIndex();
    const int member = lane % kTeam;
    for (int base = 0; base < chunks_; base += 4 * kTeam) {
      const int first = base + 4 * member;
      const Quad<uint32_t> keys = first < chunks_ ? row_[first / 4] : Quad<uint32_t>{};
      int ties = 0;
#pragma unroll
      for (int i = 0; i < 4; ++i) ties += keys.x[i] == bar_;
      const int ties_so_far = ptx::SumUpToLane<kTeam>(ties);
      int wanted = ties_taken_ - (ties_so_far - ties);
      ties_taken_ -= __shfl_sync(ptx::kAllLanes, ties_so_far, kTeam - 1, kTeam);

      // The first four teams each write one of the four chunks that a member has.
      uint32_t bits = 0;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const bool wins_tie = keys.x[i] == bar_ && wanted-- > 0;
        const bool taken = keys.x[i] > bar_ || wins_tie || first + i == own_;
        const uint32_t lanes = __ballot_sync(ptx::kAllLanes, real && taken);
        if (lane / kTeam == i) bits = lanes >> member & 0x11111111;
      }
      bits = (bits | bits >> 3) & 0x03030303;
      bits = (bits | bits >> 6) & 0x000f000f;
      if (const int chunk = first + lane / kTeam; lane / kTeam < 4 && chunk < chunks_) {
        reinterpret_cast<uint8_t*>(&words[chunk])[threadIdx.x / kWarpThreads] = bits | bits >> 12;
      }
    }
  }

 private:
  __device__ float MassOf(uint32_t key) const { return counts_ ? 1 : __uint_as_float(key); }

  template <typename F>
  __device__ void ForEachKey(F f) const {
#pragma unroll 2
    for (int first = threadIdx.x % kTeam * 4; first < chunks_; first += 4 * kTeam) {
      const Quad<uint32_t> keys = row_[first / 4];
#pragma unroll
      for (int i = 0; i < 4; ++i) f(first + i, keys.x[i]);
    }
  }

  template <typename F>
  __device__ void Rewrite(F key_of) {
    for (int first = threadIdx.x % kTeam * 4; first < chunks_; first += 4 * kTeam) {
      Quad<uint32_t> keys = row_[first / 4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        keys.x[i] = first + i < chunks_ ? key_of(first + i, __uint_as_float(keys.x[i])) : 0;
        highest_ = max(highest_, keys.x[i]);
      }
      row_[first / 4] = keys;
    }
  }

  Quad<uint32_t>* const row_;
  const int chunks_;
  const int own_;
  const bool counts_;
  uint32_t highest_ = 0;  // Of this lane's keys.
  uint32_t bar_ = 0;
  int ties_taken_ = 0;
};

template <typename T>
__global__ void __launch_bounds__(kProductThreads, 2)
    PickKernel(const __grid_constant__ softmax::Work work) {
  const Geometry& g = work.geometry;
  const MobaView view{work, work.sequences[blockIdx.y]};
  const softmax::Matrix scores = view.ScoreBuffer(blockIdx.x);
  const int buffers = min(view.score_buffers(), static_cast<int>(gridDim.x));
  AwaitEarlierKernels();
  if (blockIdx.x >= buffers) return;

  for (int64_t task = blockIdx.x; task < view.tasks(); task += buffers) {
    const auto head = static_cast<int>(task % g.query_heads);
    const auto group = static_cast<int>(task / g.query_heads);
    const int first = group * PickPolicy::kGroup;
    const int queries = min(PickPolicy::kGroup, view.sequence.queries - first);
    const Lines<T> q{reinterpret_cast<const T*>(work.Queries(view.sequence, head, first).first),
                     work.q_strides.token / int{sizeof(T)}, /*across=*/false, queries};
    const softmax::Matrix means =
        softmax::MeansView{work, view.sequence}.Of(softmax::Array::kKeys, head / g.group());
    for (int chunk = 0; chunk < scores.columns; chunk += kProductTile) {
      MultiplyTile(q, LinesOf(means, /*columns=*/false, chunk), g.key_dim, scores.data + chunk,
                   scores.stride());
    }
    __syncthreads();
    const int row = threadIdx.x / kTeam;
    Picker picker(view, scores[row], view.OwnChunk(first + row));
    picker.FindBar(picker.MakeKeys(view));
    picker.Write(work.pattern.picks.Words(view.sequence, head, group), row < queries);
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
      const int end = before + ptx::SumUpToLane(count);
      if (group <= view.groups()) ranks[group] = end - count;
      before = __shfl_sync(ptx::kAllLanes, end, kWarpThreads - 1);
    }
  }
}

}  // namespace

cudaError_t PickChunks(const softmax::Work& work, Chain& chain) {
  const MobaView longest{work, {.queries = work.most_queries, .keys = work.most_keys}};
  const Grid grid{dim3(longest.score_buffers(), work.sequence_count), kProductThreads};
  const cudaError_t error = WithElement(
      work.geometry.dtype, [&]<typename T>(T) { return Launch(chain, PickKernel<T>, grid, work); });
  if (error != cudaSuccess || !work.tiling.gathers) return error;
  return Launch(chain, RankKernel, grid, work);
}

}  // namespace attnd::cuda
