// Warps, and single instructions that CUDA C++ has no name for.

#ifndef ATTND_KERNELS_CUDA_PTX_WARP_CUH_
#define ATTND_KERNELS_CUDA_PTX_WARP_CUH_

#include <cstdint>

namespace attnd::cuda::ptx {

inline constexpr int kWarpThreads = 32;
inline constexpr int kWarpgroupWarps = 4;
inline constexpr int kWarpgroupThreads = kWarpgroupWarps * kWarpThreads;
inline constexpr uint32_t kAllLanes = 0xffffffff;

__device__ inline int LaneIndex() { return threadIdx.x % kWarpThreads; }

// The shuffle tells the compiler that the result is the same in every lane.
__device__ inline int WarpIndex() { return __shfl_sync(kAllLanes, threadIdx.x / kWarpThreads, 0); }

// How many of `lanes` come before this one.
__device__ inline int CountLanesBelow(uint32_t lanes) {
  return __popc(lanes & ((1U << LaneIndex()) - 1));
}

// Over each group of kLanes neighbouring lanes.
template <int kLanes = kWarpThreads>
__device__ float MaxAcross(float x) {
#pragma unroll
  for (int step = 1; step < kLanes; step *= 2) x = fmaxf(x, __shfl_xor_sync(kAllLanes, x, step));
  return x;
}

template <int kLanes = kWarpThreads>
__device__ float SumAcross(float x) {
#pragma unroll
  for (int step = 1; step < kLanes; step *= 2) x += __shfl_xor_sync(kAllLanes, x, step);
  return x;
}

// Over this lane and those before it, in each group of kLanes.
template <int kLanes = kWarpThreads, typename Number>
__device__ Number SumUpToLane(Number x) {
#pragma unroll
  for (int step = 1; step < kLanes; step *= 2) {
    const Number below = __shfl_up_sync(kAllLanes, x, step);
    if (LaneIndex() % kLanes >= step) x += below;
  }
  return x;
}

__device__ inline uint32_t SharedAddress(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// The same pointer to shared memory, from a whole warp. The compiler would otherwise work it out
// again in every loop, from a special register that is slow to read.
__device__ inline void* KeepInRegister(void* shared) {
  return __cvta_shared_to_generic(__shfl_sync(kAllLanes, SharedAddress(shared), 0));
}

__device__ inline void Prefetch(const void* global) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(global));
}

// The compiler would branch around the store, and could then not interleave it with other work.
__device__ inline void StoreIf(bool wanted, void* global, uint2 value) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v2.b32 [%1], {%2, %3}; }"
               :
               : "r"(int{wanted}), "l"(global), "r"(value.x), "r"(value.y)
               : "memory");
}

// One instruction each, good to two units in the last place.
__device__ inline float Exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ inline float Reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// True in one lane of a whole warp. sm_90.
__device__ inline bool ElectOne() {
  uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected != 0;
}

// Hand registers from one warpgroup to another. sm_90a.
template <int kRegisters>
__device__ void ShrinkRegisters() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}
template <int kRegisters>
__device__ void GrowRegisters() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

}  // namespace attnd::cuda::ptx

#endif  // ATTND_KERNELS_CUDA_PTX_WARP_CUH_
