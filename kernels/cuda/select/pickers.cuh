// moba: finds the queries that picked a chunk, in rising order, from the picks and their ranks.

#ifndef ATTND_KERNELS_CUDA_SELECT_PICKERS_CUH_
#define ATTND_KERNELS_CUDA_SELECT_PICKERS_CUH_

#include <cstdint>

#include "kernels/cuda/ptx/warp.cuh"
#include "kernels/softmax/moba_view.h"

namespace attnd::cuda {

// Over this lane and those before it.
__device__ inline int SumUpToLane(int x) {
#pragma unroll
  for (int step = 1; step < ptx::kWarpThreads; step *= 2) {
    const int below = __shfl_up_sync(ptx::kAllLanes, x, step);
    if (ptx::LaneIndex() >= step) x += below;
  }
  return x;
}

// A thread block writes pickers [first, first + count) to `queries`. The caller adds the barriers.
__device__ inline void ListPickers(const softmax::MobaView& view, int head, int chunk, int first,
                                   int count, int32_t* queries) {
  const int32_t* ranks = view.Ranks(head, chunk);
#pragma unroll 2
  for (int group = threadIdx.x; group < view.groups(); group += blockDim.x) {
    int place = ranks[group] - first;
    if (place >= count || ranks[group + 1] <= first) continue;
    auto word = view.work.pattern.picks.Words(view.sequence, head, group)[chunk];
#pragma unroll 1
    for (; word != 0 && place < count; word &= word - 1, ++place) {
      if (place >= 0) queries[place] = group * softmax::PickPolicy::kGroup + __ffsll(word) - 1;
    }
  }
}

}  // namespace attnd::cuda

#endif  // ATTND_KERNELS_CUDA_SELECT_PICKERS_CUH_
