// moba: finds the queries that picked a chunk, in rising order, from the picks and their ranks.

#ifndef ATTND_KERNELS_CUDA_SELECT_PICKERS_CUH_
#define ATTND_KERNELS_CUDA_SELECT_PICKERS_CUH_

#include <cstdint>

#include "kernels/cuda/ptx/warp.cuh"
#include "kernels/plan/softmax/moba_view.h"

namespace attnd::cuda {

// A thread block writes pickers [first, first + count) to `queries`. The caller adds the barriers.
__device__ inline void ListPickers(const softmax::MobaView& view, int head, int chunk, int first,
                                   int count, int32_t* queries) {
  const int32_t* ranks = view.Ranks(head, chunk);
  // The ranks of several groups are asked for before any is looked at.
  constexpr int kInFlight = 4;
  for (int base = threadIdx.x; base < view.groups(); base += kInFlight * blockDim.x) {
    int places[kInFlight];
    bool wanted[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int group = base + i * blockDim.x;
      places[i] = ranks[min(group, view.groups())] - first;
      wanted[i] = ranks[min(group + 1, view.groups())] - first > max(places[i], 0);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (!wanted[i] || places[i] >= count) continue;
      const int group = base + i * blockDim.x;
      auto word = view.work.pattern.picks.Words(view.sequence, head, group)[chunk];
#pragma unroll 1
      for (int place = places[i]; word != 0 && place < count; word &= word - 1, ++place) {
        if (place >= 0) queries[place] = group * softmax::PickPolicy::kGroup + __ffsll(word) - 1;
      }
    }
  }
}

}  // namespace attnd::cuda

#endif  // ATTND_KERNELS_CUDA_SELECT_PICKERS_CUH_
