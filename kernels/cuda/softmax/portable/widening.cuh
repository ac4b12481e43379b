// Brings a block of an int8 page to the portable kernel, as bfloat16.

#ifndef ATTND_KERNELS_CUDA_SOFTMAX_PORTABLE_WIDENING_CUH_
#define ATTND_KERNELS_CUDA_SOFTMAX_PORTABLE_WIDENING_CUH_

#include "kernels/cuda/softmax/int8/widen.cuh"
#include "kernels/cuda/softmax/portable/matrix.cuh"

namespace attnd::cuda::portable {

// As Matrix::Fetch, but through the registers, so it has ended when it returns.
template <int kThreads, int kDim>
__device__ void FetchWidened(Matrix<kPageTokens, kDim>& to, const std::byte* rows,
                             const std::byte* scales, softmax::KeyMask real, int dim) {
  constexpr int kRowCopies = kDim / kCopyElements;
  constexpr int kRowsAtOnce = kThreads / kRowCopies;
  constexpr int kInFlight = 4;
  const int column = threadIdx.x % kRowCopies * kCopyElements;
#pragma unroll 1
  for (int first = threadIdx.x / kRowCopies; first < kPageTokens;
       first += kInFlight * kRowsAtOnce) {
    uint64_t bytes[kInFlight] = {};
    uint16_t row_scales[kInFlight] = {};
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int row = first + i * kRowsAtOnce;
      if ((real >> row & 1) == 0 || column >= dim) continue;
      row_scales[i] = reinterpret_cast<const uint16_t*>(scales)[row];
      const std::byte* from = rows + row * dim + column;
      if (dim % kCopyElements == 0) {
        bytes[i] = *reinterpret_cast<const uint64_t*>(from);
        continue;
      }
#pragma unroll 1
      for (int d = 0; d < min(kCopyElements, dim - column); ++d) {
        bytes[i] |= static_cast<uint64_t>(from[d]) << 8 * d;
      }
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const uint32_t address = to.Address(0, 0, {first + i * kRowsAtOnce, column});
      *static_cast<uint4*>(__cvta_shared_to_generic(address)) =
          int8::Widen(bytes[i], bytes[i] >> 32, row_scales[i]);
    }
  }
}

}  // namespace attnd::cuda::portable

#endif  // ATTND_KERNELS_CUDA_SOFTMAX_PORTABLE_WIDENING_CUH_
