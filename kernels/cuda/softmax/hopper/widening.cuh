// The warps that turn blocks of int8 pages into bfloat16 for the Hopper kernel.
//
// TMA brings each 128 bytes of a row to the second of the two panels that they will fill, so a
// block is widened in place and takes no more shared memory than any other. A lane has one row.

#ifndef ATTND_KERNELS_CUDA_SOFTMAX_HOPPER_WIDENING_CUH_
#define ATTND_KERNELS_CUDA_SOFTMAX_HOPPER_WIDENING_CUH_

#include "kernels/cuda/softmax/hopper/shared.cuh"
#include "kernels/cuda/softmax/int8/widen.cuh"

namespace attnd::cuda::hopper {

// These two stay in the order in which they are written.
__device__ inline uint4 LoadVector(uint32_t address) {
  uint4 x;
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(x.x), "=r"(x.y), "=r"(x.z), "=r"(x.w)
               : "r"(address)
               : "memory");
  return x;
}

__device__ inline void StoreVector(uint32_t address, uint4 x) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(x.x), "r"(x.y),
               "r"(x.z), "r"(x.w)
               : "memory");
}

// With loads for kAhead vectors in flight. Each address is worked out where it is used, from one
// register, since the wideners have few.
template <int kAhead, int kPanels, int kBlocks>
__device__ void WidenRow(Panel (&panels)[kPanels][kBlocks], int block, int row, uint16_t scale) {
  constexpr int kPanelVectors = kPanelRowBytes / sizeof(uint4);
  constexpr int kVectors = kPanels * kPanelVectors / 2;
  uint32_t first = ptx::SharedAddress(&panels[0][block].rows[row][row & 7]);
  const auto at = [&](int panel, int vector) {
    asm volatile("" : "+r"(first));
    const uint32_t address =
        (first ^ vector % kPanelVectors * sizeof(uint4)) + panel * sizeof(panels[0]);
    return address;
  };
  // In this order each vector has been read before it is overwritten.
  const auto vector_at = [](int turn) { return kPanels == 1 ? kVectors - 1 - turn : turn; };
  uint4 ahead[kAhead];
  const int8::Widener widener(scale);
#pragma unroll
  for (int turn = -kAhead; turn < kVectors; ++turn) {
    uint4& bytes = ahead[(turn + kAhead) % kAhead];
    if (turn >= 0) {
      const int wide = 2 * vector_at(turn);
      StoreVector(at(wide / kPanelVectors, wide), widener.Widen(bytes.x, bytes.y));
      StoreVector(at(wide / kPanelVectors, wide + 1), widener.Widen(bytes.z, bytes.w));
    }
    if (const int next = vector_at(turn + kAhead); turn + kAhead < kVectors) {
      bytes = LoadVector(at(NarrowPanel(next / kPanelVectors, kPanels), next));
    }
  }
}

template <typename C, int kRegisters>
__device__ void Widen(Shared<C>& shared) {
  constexpr int kAhead = kRegisters > 40 ? 4 : 2;
  const int row = threadIdx.x % kPageTokens;
  constexpr int kBlocksAtOnce = C::kWideningWarps * ptx::kWarpThreads / kPageTokens;
  const int first_block = threadIdx.x / kPageTokens % kBlocksAtOnce;
  ptx::Cursor<C::kStages> at;
  shared.jobs.ForEach([&](const Job&) {
    for (bool done = false; !done; at.Advance()) {
      shared.narrow_k[at.slot].arrived.Wait(at.parity);
      const Step<C::kBlocks>& step = shared.steps[at.slot];
      done = step.is_last;
      const int real_blocks =
          step.visits[C::kBlocks - 1].seen() ? C::kBlocks : step.visits[0].seen();
      const auto widen = [&](auto& panels, NarrowStage<C>& narrow, ptx::Barrier& full) {
#pragma unroll 1
        for (int block = first_block; block < C::kBlocks; block += kBlocksAtOnce) {
          WidenRow<kAhead>(panels, block, row, block < real_blocks ? narrow.scales[block][row] : 0);
        }
        ptx::FenceAsyncProxy();
        full.ArriveAsWarp();
      };
      widen(shared.k[at.slot], shared.narrow_k[at.slot], shared.k_ring.full[at.slot]);
      shared.narrow_v[at.slot].arrived.Wait(at.parity);
      widen(shared.v[at.slot], shared.narrow_v[at.slot], shared.v_ring.full[at.slot]);
    }
  });
}

}  // namespace attnd::cuda::hopper

#endif  // ATTND_KERNELS_CUDA_SOFTMAX_HOPPER_WIDENING_CUH_
