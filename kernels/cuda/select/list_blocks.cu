// Lists the blocks of keys that each tile sees, in rising order. A warp takes a tile, and each lane
// asks the policy about every 32nd block.

#include "kernels/cuda/kernels.h"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/ptx/warp.cuh"

namespace attnd::cuda {
namespace {

using ptx::kWarpThreads;

constexpr int kWarps = 2;

template <typename Policy>
__device__ void ListTile(const softmax::Work& work, const Policy& policy,
                         const softmax::Sequence& sequence, const softmax::Tile& tile) {
  constexpr int kInFlight = requires { Policy::kBranchFree; }
  ? 8 : 1;
  const int lane = ptx::LaneIndex();
  const int blocks = tile.runs.first.end;
  int count = 0;
#pragma unroll 1
  for (int first = tile.runs.first.start; first < blocks; first += kInFlight * kWarpThreads) {
    softmax::Visit visits[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      visits[i] =
          work.Cover(policy, sequence, tile, min(first + i * kWarpThreads + lane, blocks - 1));
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const bool seen = visits[i].seen() && first + i * kWarpThreads + lane < blocks;
      const uint32_t lanes = __ballot_sync(ptx::kAllLanes, seen);
      if (seen) work.List(tile)[count + ptx::CountLanesBelow(lanes)] = visits[i];
      count += __popc(lanes);
    }
  }
  if (lane == 0) *work.ListCount(tile) = count;
}

__global__ void __launch_bounds__(kWarps* kWarpThreads)
    ListBlocksKernel(const __grid_constant__ softmax::Work work) {
  const int index = blockIdx.x * kWarps + ptx::WarpIndex();
  const softmax::Tile tile = work.tiles[min(index, work.tile_count - 1)];
  const softmax::Sequence sequence = work.sequences[tile.sequence];
  AwaitEarlierKernels();
  if (index >= work.tile_count || tile.part != 0) return;  // A tile's parts share one list.
  work.pattern.WithListedPolicy(
      [&](const auto& policy) { ListTile(work, policy, sequence, tile); });
}

}  // namespace

cudaError_t ListBlocks(const softmax::Work& work, Chain& chain) {
  const Grid grid{dim3(CeilDiv(work.tile_count, kWarps)), kWarps * kWarpThreads};
  return Launch(chain, ListBlocksKernel, grid, work);
}

}  // namespace attnd::cuda
