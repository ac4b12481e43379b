// N = (I - B)^-1 for a strictly lower triangular [64, 64] B, by one warp on the tensor cores.
//
// The diagonal blocks are inverted by doubling: if X inverts segments of n rows, X + X B X inverts
// those of 2 n, where B is just what links the halves. The rest is substitution by blocks. Operands
// are fp16 for either input type: entries are of order one, and it has three more bits than bf16.

#ifndef ATTND_KERNELS_CUDA_RECURRENT_CHUNKED_INVERT_CUH_
#define ATTND_KERNELS_CUDA_RECURRENT_CHUNKED_INVERT_CUH_

#include "kernels/cuda/recurrent/chunked/block.cuh"

namespace attnd::cuda::chunked {

__device__ inline Block InvertDiagonalBlock(const Left<__half>& packed) {
  const Block b = Unpack(packed);
  Block x = PartedAt(0, b) +
            Block::Of([](int e) { return Block::RowOf(e) == Block::ColumnOf(e) ? 1.F : 0.F; });
#pragma unroll
  for (int level = 1; level < kLevels; ++level) {
    const Left<__half> halves = Pack<__half>(x);
    const Block linked = Product(halves, Times(Pack<__half>(PartedAt(level, b))));
    AddProduct(x, Pack<__half>(linked), Times(halves));
  }
  return x;
}

template <typename T>
__device__ void Invert(const Left<__half> (&b)[Triangle::kCount], Triangle& inverse) {
  Left<__half> diagonal[kBlocks];
#pragma unroll
  for (int i = 0; i < kBlocks; ++i) {
    const Block x = InvertDiagonalBlock(b[Triangle::IndexOf(i, i)]);
    Put(inverse, i, i, Pack<T>(x));
    diagonal[i] = Pack<__half>(x);
  }
#pragma unroll
  for (int j = 0; j < kBlocks - 1; ++j) {
    Right<__half> column[kBlocks];
    column[j] = Times(diagonal[j]);
#pragma unroll
    for (int i = j + 1; i < kBlocks; ++i) {
      Block sum{};
#pragma unroll
      for (int k = j; k < i; ++k) AddProduct(sum, b[Triangle::IndexOf(i, k)], column[k]);
      const Block x = Product(diagonal[i], Times(Pack<__half>(sum)));
      Put(inverse, i, j, Pack<T>(x));
      if (i + 1 < kBlocks) column[i] = Times(Pack<__half>(x));
    }
  }
}

}  // namespace attnd::cuda::chunked

#endif  // ATTND_KERNELS_CUDA_RECURRENT_CHUNKED_INVERT_CUH_
