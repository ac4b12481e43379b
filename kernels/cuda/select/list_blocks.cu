// Lists, in rising order, the blocks of keys that each tile sees, or for a backward launch the
// slices that see each tile in each head. A warp makes one list, and each lane asks the policy
// about every 32nd candidate.

#include "kernels/cuda/kernels.h"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/ptx/warp.cuh"
#include "kernels/cuda/softmax/backward_kernels.h"

namespace attnd::cuda {
namespace {

using ptx::kWarpThreads;

constexpr int kWarps = 2;

// Keeps each cover(candidate) that is seen.
template <typename Policy, typename Visit, typename Cover>
__device__ void List(softmax::BlockRun candidates, Cover cover, Visit* list, int32_t* size) {
  constexpr int kInFlight = requires { Policy::kBranchFree; }
  ? 8 : 1;
  const int lane = ptx::LaneIndex();
  const int end = candidates.end;
  int count = 0;
#pragma unroll 1
  for (int first = candidates.start; first < end; first += kInFlight * kWarpThreads) {
    Visit visits[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      visits[i] = cover(min(first + i * kWarpThreads + lane, end - 1));
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const bool seen = visits[i].seen() && first + i * kWarpThreads + lane < end;
      const uint32_t lanes = __ballot_sync(ptx::kAllLanes, seen);
      if (seen) list[count + ptx::CountLanesBelow(lanes)] = visits[i];
      count += __popc(lanes);
    }
  }
  if (lane == 0) *size = count;
}

__global__ void __launch_bounds__(kWarps* kWarpThreads)
    ListBlocksKernel(const __grid_constant__ softmax::Work work) {
  const int index = blockIdx.x * kWarps + ptx::WarpIndex();
  const softmax::Tile tile = work.TileAt(min(index, work.tile_count - 1));
  const softmax::Sequence sequence = work.sequences[tile.sequence];
  AwaitEarlierKernels();
  if (index >= work.tile_count || tile.part != 0) return;  // A tile's parts share one list.
  work.pattern.WithListedPolicy([&]<typename Policy>(const Policy& policy) {
    const auto cover = [&](int block) { return work.Cover(policy, sequence, tile, block); };
    List<Policy>(tile.runs.first, cover, work.List(tile), work.ListCount(tile));
  });
}

__global__ void __launch_bounds__(kWarps* kWarpThreads)
    ListSlicesKernel(const __grid_constant__ softmax::BackwardWork work) {
  const int index = blockIdx.x * kWarps + ptx::WarpIndex();
  const softmax::KeyTile tile = work.TileAt(min(index, work.forward.tile_count - 1));
  const softmax::Sequence sequence = work.forward.sequences[tile.sequence];
  const int member = blockIdx.y;
  const int head = tile.kv_head * gridDim.y + member;
  AwaitEarlierKernels();
  if (index >= work.forward.tile_count) return;
  work.forward.pattern.WithListedPolicy([&]<typename Policy>(const Policy& policy) {
    const auto cover = [&](int slice) { return work.Cover(policy, sequence, tile, head, slice); };
    List<Policy>(tile.slices, cover, work.List(tile, member), work.ListCount(tile, member));
  });
}

}  // namespace

cudaError_t ListBlocks(const softmax::Work& work, Chain& chain) {
  const Grid grid{dim3(CeilDiv(work.tile_count, kWarps)), kWarps * kWarpThreads};
  return Launch(chain, ListBlocksKernel, grid, work);
}

cudaError_t ListSlices(const softmax::BackwardWork& work, Chain& chain) {
  const Grid grid{dim3(CeilDiv(work.forward.tile_count, kWarps), work.forward.geometry.group()),
                  kWarps * kWarpThreads};
  return Launch(chain, ListSlicesKernel, grid, work);
}

}  // namespace attnd::cuda
