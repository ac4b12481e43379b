// The rotations of int8 pages, within the Hopper kernel, where a row is a power of two.

#ifndef ATTND_KERNELS_CUDA_SOFTMAX_HOPPER_ROTATION_CUH_
#define ATTND_KERNELS_CUDA_SOFTMAX_HOPPER_ROTATION_CUH_

#include "kernels/cuda/element.cuh"
#include "kernels/cuda/softmax/hopper/shared.cuh"
#include "kernels/cuda/softmax/int8/row.cuh"
#include "kernels/cuda/softmax/online_softmax.cuh"

namespace attnd::cuda::hopper {

// From a warp: rotates each row of a tensor core's accumulators.
template <int kCount>
__device__ void RotateRows(float (&x)[kCount]) {
  int8::Hadamard</*kRowBit=*/2>(x, kQuadLanes, 2 * kCount);
}

// From a warpgroup, which must then meet: a slice of queries in bfloat16, in place.
template <int kPanels>
__device__ void RotateQueries(Panel (&panels)[kPanels]) {
  constexpr int kCount = kPanels * kPanelDims / 2;
  const uint32_t top =
      threadIdx.x % ptx::kWarpgroupThreads / ptx::kWarpThreads * 16 + ptx::LaneIndex() / kQuadLanes;
  const auto pair_at = [&](int i) -> uint32_t& {
    uint4& vector = panels[i / 32].rows[top + 8 * RowOfElement(i)][(i / 4 ^ top) % 8];
    return reinterpret_cast<uint32_t*>(&vector)[ptx::LaneIndex() % kQuadLanes];
  };
  float x[kCount];
#pragma unroll
  for (int i = 0; i < kCount; i += 2) {
    const uint32_t pair = pair_at(i);
    x[i] = __uint_as_float(pair << 16);
    x[i + 1] = __uint_as_float(pair & 0xffff0000);
  }
  RotateRows(x);
#pragma unroll
  for (int i = 0; i < kCount; i += 2) pair_at(i) = PackPair<__nv_bfloat16>(x[i], x[i + 1]);
  ptx::FenceAsyncProxy();
}

}  // namespace attnd::cuda::hopper

#endif  // ATTND_KERNELS_CUDA_SOFTMAX_HOPPER_ROTATION_CUH_
