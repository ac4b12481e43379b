// Barriers in shared memory, and rings of buffers guarded by them, for sm_90. The numbered
// barriers are on any GPU.

#ifndef ATTND_KERNELS_CUDA_PTX_BARRIER_CUH_
#define ATTND_KERNELS_CUDA_PTX_BARRIER_CUH_

#include <cstdint>
#include <cuda/ptx>

#include "kernels/cuda/ptx/warp.cuh"

namespace attnd::cuda::ptx {

// An mbarrier. A phase ends when all its arrivals, and all the bytes that they announced, have
// come.
class Barrier {
 public:
  __device__ void Init(uint32_t arrivals) { ::cuda::ptx::mbarrier_init(&state_, arrivals); }

  __device__ void Arrive() { (void)::cuda::ptx::mbarrier_arrive(&state_); }
  __device__ void Arrive(uint32_t times) { (void)::cuda::ptx::mbarrier_arrive(&state_, times); }

  // One arrival for the whole warp, once all its lanes are here.
  __device__ void ArriveAsWarp() {
    __syncwarp();
    if (LaneIndex() == 0) Arrive();
  }
  __device__ void ArriveAsWarp(uint32_t times) {
    __syncwarp();
    if (LaneIndex() == 0) Arrive(times);
  }

  __device__ void ArriveExpecting(uint32_t bytes) {
    (void)::cuda::ptx::mbarrier_arrive_expect_tx(::cuda::ptx::sem_release, ::cuda::ptx::scope_cta,
                                                 ::cuda::ptx::space_shared, &state_, bytes);
  }

  // Arrives once this thread's cp.async copies so far have.
  __device__ void ArriveAfterCopies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(SharedAddress(this))
                 : "memory");
  }

  // Waits for the end of the latest phase with this parity.
  __device__ void Wait(uint32_t parity) {
    while (!::cuda::ptx::mbarrier_try_wait_parity(&state_, parity)) {
    }
  }

 private:
  uint64_t state_;
};

// A thread's place in a ring.
template <int kSlots>
struct Cursor {
  uint32_t slot = 0;
  uint32_t parity = 0;

  __device__ void Advance() {
    if (++slot == kSlots) {
      slot = 0;
      parity ^= 1;
    }
  }
};

// Guards kSlots buffers that some threads fill and some warps read, in order.
template <int kSlots>
struct Ring {
  Barrier full[kSlots];
  Barrier empty[kSlots];

  __device__ void Init(uint32_t reading_warps, uint32_t filling_threads = 1) {
    for (int slot = 0; slot < kSlots; ++slot) {
      full[slot].Init(filling_threads);
      empty[slot].Init(reading_warps);
    }
  }

  // A fresh barrier counts as having ended a phase of parity 1, so the first lap does not wait.
  __device__ void WaitEmpty(Cursor<kSlots> at) { empty[at.slot].Wait(at.parity ^ 1); }
  __device__ void WaitFull(Cursor<kSlots> at) { full[at.slot].Wait(at.parity); }
  __device__ void Release(Cursor<kSlots> at) { empty[at.slot].ArriveAsWarp(); }
};

// The hardware's numbered barriers. Number 0 is __syncthreads'.
__device__ inline void SyncNamed(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// SyncNamed, which also returns whether `flag` was true in any of the threads.
__device__ inline bool SyncNamedAny(int id, int threads, bool flag) {
  uint32_t any;
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %3, 0; bar.red.or.pred p, %1, %2, p; selp.u32 %0, 1, 0, p; }"
      : "=r"(any)
      : "r"(id), "r"(threads), "r"(int{flag})
      : "memory");
  return any != 0;
}

// Counts towards one, and goes on.
__device__ inline void ArriveNamed(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// Counts one of `arrivals` at a counter in global memory. The last sees what the others' thread
// blocks had written, and leaves the counter at zero.
__device__ inline bool IsLastOf(uint32_t arrivals, uint32_t& counter) {
  uint32_t before;
  asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
               : "=r"(before)
               : "l"(&counter), "r"(arrivals - 1)
               : "memory");
  return before == arrivals - 1;
}

// Orders this thread's writes to shared memory before later work of TMA and the tensor cores.
__device__ inline void FenceAsyncProxy() {
  ::cuda::ptx::fence_proxy_async(::cuda::ptx::space_shared);
}

}  // namespace attnd::cuda::ptx

#endif  // ATTND_KERNELS_CUDA_PTX_BARRIER_CUH_
