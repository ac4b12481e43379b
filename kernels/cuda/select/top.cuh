#ifndef ATTND_KERNELS_CUDA_SELECT_TOP_CUH_
#define ATTND_KERNELS_CUDA_SELECT_TOP_CUH_

#include <cstdint>

#include "kernels/cuda/ptx/warp.cuh"

namespace attnd::cuda {

// An integer that sorts as the score does. It is zero for -inf and NaN, and the same for both
// zeros.
__device__ inline uint32_t RankOf(float score) {
  if (!(score > -INFINITY)) return 0;
  const uint32_t bits = score == 0 ? 0 : __float_as_uint(score);
  return bits >> 31 != 0 ? ~bits : bits | 1U << 31;
}

// A warp finds the `count` highest of `n` scores, and calls mark(i, taken) for
// each. Ties go to the lower index; -inf and NaN are never taken. The first kFast scores are held
// in registers.
template <int kFast, typename Mark>
__device__ void WarpTop(const float* scores, int n, int count, Mark mark) {
  using ptx::kAllLanes;
  using ptx::kWarpThreads;
  const int lane = ptx::LaneIndex();
  constexpr int kHeld = kFast / kWarpThreads;
  uint32_t held[kHeld];
#pragma unroll
  for (int j = 0; j < kHeld; ++j) {
    const int i = j * kWarpThreads + lane;
    held[j] = i < n ? RankOf(scores[i]) : 0;
  }
  const auto count_from = [&](uint32_t least) {
    int found[4] = {};  // Independent sums, since a lone warp waits on each add.
#pragma unroll
    for (int j = 0; j < kHeld; ++j) found[j % 4] += held[j] >= least;
#pragma unroll 1
    for (int i = kFast + lane; i < n; i += kWarpThreads) found[0] += RankOf(scores[i]) >= least;
    return __reduce_add_sync(kAllLanes, (found[0] + found[1]) + (found[2] + found[3]));
  };

  // Raise a bar, bit by bit, for as long as `count` scores reach it.
  uint32_t bar = 0;
#pragma unroll 1
  for (uint32_t bit = 1U << 31; bit != 0; bit >>= 1) {
    const int found = count_from(bar | bit);
    if (found >= count) bar |= bit;
    if (found == count) break;
  }

  int ties_wanted = count - count_from(bar + 1);
  const auto decide = [&](int i, uint32_t rank) {
    const uint32_t ties = __ballot_sync(kAllLanes, rank == bar);
    const bool wins_tie = rank == bar && ptx::CountLanesBelow(ties) < ties_wanted;
    if (i < n) mark(i, rank != 0 && (rank > bar || wins_tie));
    ties_wanted -= __popc(ties);
  };
#pragma unroll
  for (int j = 0; j < kHeld; ++j) decide(j * kWarpThreads + lane, held[j]);
#pragma unroll 1
  for (int i = kFast + lane; i - lane < n; i += kWarpThreads)
    decide(i, i < n ? RankOf(scores[i]) : 0);
  __syncwarp();
}

}  // namespace attnd::cuda

#endif  // ATTND_KERNELS_CUDA_SELECT_TOP_CUH_
