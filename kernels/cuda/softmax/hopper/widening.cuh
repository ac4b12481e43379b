// Turns blocks of int8 pages into bfloat16 for the Hopper kernel.
//
// TMA brings each 128 bytes of a row to the second of the two panels that they will fill, so a
// block is widened in place and takes no more shared memory than any other.

#ifndef ATTND_KERNELS_CUDA_SOFTMAX_HOPPER_WIDENING_CUH_
#define ATTND_KERNELS_CUDA_SOFTMAX_HOPPER_WIDENING_CUH_

#include "kernels/cuda/softmax/hopper/shared.cuh"
#include "kernels/cuda/softmax/int8/widen.cuh"

namespace attnd::cuda::hopper {

// From a warpgroup: a step's keys, or its values. Two lanes of a warp share a row, and both read
// before either writes. Blocks that nobody sees become zeros.
template <typename C, int kPanels>
__device__ void WidenStep(const Step<C::kBlocks>& step, Panel (&panels)[kPanels][C::kBlocks],
                          const NarrowStage<C>& narrow, ptx::Barrier& full) {
  constexpr uint32_t kPanelVectors = kPanelRowBytes / sizeof(uint4);
  constexpr uint32_t kVectors = kPanels * kPanelVectors / 4;  // Of bytes, for a lane.
  const uint32_t row =
      threadIdx.x % ptx::kWarpgroupThreads / ptx::kWarpThreads * 16 + threadIdx.x % 16;
  const uint32_t first = threadIdx.x / 16 % 2 * kVectors;
  const auto at = [&](int block, uint32_t panel, uint32_t vector) -> uint4& {
    return panels[panel][block].rows[row][(vector ^ row) % kPanelVectors];
  };
  uint4 bytes[C::kBlocks][kVectors];
  float scales[C::kBlocks];
#pragma unroll
  for (int block = 0; block < C::kBlocks; ++block) {
    scales[block] = step.visits[block].seen()
                        ? softmax::int8::ValueOfScale(narrow.scales[block][row]) / kInt8Shrinkage
                        : 0;
#pragma unroll
    for (uint32_t i = 0; i < kVectors; ++i) {
      bytes[block][i] = at(block, NarrowPanel(first / kPanelVectors, kPanels), first + i);
    }
  }
  __syncwarp();
#pragma unroll
  for (int block = 0; block < C::kBlocks; ++block) {
    const bool is_huge = scales[block] >= int8::Widener::kScaleLimit;
    const int8::Widener widener(is_huge ? int8::kStandInScale : scales[block]);
#pragma unroll
    for (uint32_t i = 0; i < kVectors; ++i) {
      const uint32_t wide = 2 * (first + i);
      const uint4 own = bytes[block][i];
      at(block, wide / kPanelVectors, wide) = widener.Widen(own.x, own.y);
      at(block, wide / kPanelVectors, wide + 1) = widener.Widen(own.z, own.w);
    }
    if (!is_huge) [[likely]]
      continue;
#pragma unroll 1
    for (uint32_t wide = 2 * first; wide < 2 * (first + kVectors); ++wide) {
      uint4& own = at(block, wide / kPanelVectors, wide);
      own = int8::Widener::Multiply(own, scales[block] / int8::kStandInScale);
    }
  }
  ptx::FenceAsyncProxy();
  full.ArriveAsWarp();
}

template <typename C>
__device__ void WidenKeys(Shared<C>& shared, const Step<C::kBlocks>& step, uint32_t slot) {
  WidenStep<C>(step, shared.k[slot], shared.narrow_k[slot], shared.k_ring.full[slot]);
}

template <typename C>
__device__ void WidenValues(Shared<C>& shared, const Step<C::kBlocks>& step,
                            ptx::Cursor<C::kStages> at) {
  shared.narrow_v[at.slot].arrived.Wait(at.parity);
  WidenStep<C>(step, shared.v[at.slot], shared.narrow_v[at.slot], shared.v_ring.full[at.slot]);
}

// The wideners' warpgroup, in the forms that have one.
template <typename C>
__device__ void WidenAll(Shared<C>& shared) {
  ptx::Cursor<C::kStages> at;
  shared.jobs.ForEach([&](const Job&) {
    for (bool done = false; !done; at.Advance()) {
      shared.narrow_k[at.slot].arrived.Wait(at.parity);
      const Step<C::kBlocks> step = shared.steps[at.slot];
      done = step.is_last;
      WidenKeys(shared, step, at.slot);
      WidenValues(shared, step, at);
    }
  });
}

// In the other forms a block is widened by one of the slices that see it. They take turns.
template <typename C>
__device__ int WidenerOf(softmax::Visit visit) {
  const int first = static_cast<uint32_t>(visit.block()) % C::kSlices;
  int chosen = first;
#pragma unroll
  for (int slice = 0; slice < C::kSlices; ++slice) {
    if (!visit.SeenBy(chosen) && visit.SeenBy(slice)) chosen = slice;
  }
  return chosen;
}

}  // namespace attnd::cuda::hopper

#endif  // ATTND_KERNELS_CUDA_SOFTMAX_HOPPER_WIDENING_CUH_
