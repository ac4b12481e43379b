// A forward scan in true fp32, without tensor cores: any float types, any dims, any GPU. It also
// checks the tuned kernels at sizes that the CPU can't reach.
//
// It follows the rule of kernels/plan/recurrent/work.h token by token. strip.cuh says who does
// what.

#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/recurrent/kernels.h"
#include "kernels/cuda/recurrent/strip.cuh"

namespace attnd::cuda {
namespace plain_scan {
namespace {

template <int kSlots>
__global__ void __launch_bounds__(kThreads, 2)
    ForwardKernel(const __grid_constant__ recurrent::Work work) {
  __shared__ StagedToken<kSlots> group[kGroupTokens];
  AwaitEarlierKernels();
  if (work.IsDone(blockIdx.x / StripsInSequence(work))) return;
  const Strip<kSlots> strip(work, group, blockIdx.x);
  const bool reads = work.tensors.q != nullptr;

  Tile<kSlots> state = strip.InitialState();
  for (int first = 0; first < strip.sequence.tokens; first += kGroupTokens) {
    const int count = strip.Stage(first, reads);
#pragma unroll 1
    for (int i = 0; i < count; ++i) {
      strip.Advance(state, group[i]);
      if (!reads) continue;
      const Scalars read = state.Read(WarpRow<kSlots>::Get(group[i].q));
      const float factor = work.rule.OutFactor(read.x[kNormaliser]);
      strip.StoreColumns(work.tensors.out, first + i,
                         ForColumns([&](int c) { return read.x[c] * factor; }));
    }
  }

  if (strip.sequence.final_state == nullptr) return;
  strip.ForElements([&](int64_t offset, int slot, int c) {
    if (strip.IsNormaliser(c) && !strip.is_first_warp()) return;
    strip.sequence.final_state[offset] = state.rows[slot].x[c];
  });
}

}  // namespace
}  // namespace plain_scan

cudaError_t ScanPlain(const recurrent::Work& work, Chain& chain) {
  const Grid grid{dim3(work.sequence_count * plain_scan::StripsInSequence(work)),
                  plain_scan::kThreads};
  return WithSlots(work.geometry.key_dim, [&](auto slots) {
    return Launch(chain, plain_scan::ForwardKernel<slots()>, grid, work);
  });
}

}  // namespace attnd::cuda
