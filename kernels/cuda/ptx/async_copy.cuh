// Copies from global to shared memory that pass by the registers. sm_80.

#ifndef ATTND_KERNELS_CUDA_PTX_ASYNC_COPY_CUH_
#define ATTND_KERNELS_CUDA_PTX_ASYNC_COPY_CUH_

#include <cstddef>
#include <cstdint>

namespace attnd::cuda::ptx {

// What one copy moves, and the alignment of both its ends.
inline constexpr int kCopyBytes = 16;

__device__ inline void CopyAsync(uint32_t shared, const void* global) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;" ::"r"(shared), "l"(global)
               : "memory");
}

// Unless `real`, reads nothing and writes zeros.
__device__ inline void CopyAsyncOrZero(uint32_t shared, const void* global, bool real) {
  asm volatile(
      "{ .reg .pred ignored; setp.eq.b32 ignored, %2, 0;"
      " cp.async.cg.shared.global.L2::128B [%0], [%1], 16, ignored; }" ::"r"(shared),
      "l"(global), "r"(int{real})
      : "memory");
}

// The same for one 32-bit word.
__device__ inline void CopyWordAsyncOrZero(uint32_t shared, const void* global, bool real) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(shared), "l"(global),
               "r"(real ? 4 : 0)
               : "memory");
}

// Fills kCopyBytes of shared memory with the bytes from `first` on of a row that has `row_bytes`,
// and zeros past its end. Rows may have any even size, but only whole words are copied in the
// background.
__device__ inline void CopyFromRow(uint32_t shared, const std::byte* row, int first, int row_bytes,
                                   bool real) {
  const int left = real ? row_bytes - first : 0;
  if (row_bytes % kCopyBytes == 0) [[likely]] {
    CopyAsyncOrZero(shared, row + first, left > 0);
  } else if (row_bytes % 4 == 0) {
#pragma unroll
    for (int i = 0; i < kCopyBytes; i += 4)
      CopyWordAsyncOrZero(shared + i, row + first + i, i < left);
  } else {
#pragma unroll 4
    for (int i = 0; i < kCopyBytes; i += 2) {
      *static_cast<uint16_t*>(__cvta_shared_to_generic(shared + i)) =
          i < left ? *reinterpret_cast<const uint16_t*>(row + first + i) : 0;
    }
  }
}

// Closes a group: this thread's copies since the last one, if any.
__device__ inline void CommitCopies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all this thread's groups but the latest kPending. Other threads need a barrier as well.
template <int kPending = 0>
__device__ void WaitCopies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

}  // namespace attnd::cuda::ptx

#endif  // ATTND_KERNELS_CUDA_PTX_ASYNC_COPY_CUH_
