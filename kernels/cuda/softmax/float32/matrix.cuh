// Matrices of floats in shared memory, and a warp's products of them at float32's accuracy.
//
// TF32 has 11 bits, so each element is split in two, and a product is three on the tensor cores:
//
//   a b = a.high b.high + a.low b.high + a.high b.low
//
// Tensor cores round their sums towards zero, which would add up over a long sequence. So each
// product starts from zeros, and is then added in the ordinary way. Sums are laid out as in
// online_softmax.cuh.

#ifndef ATTND_KERNELS_CUDA_SOFTMAX_FLOAT32_MATRIX_CUH_
#define ATTND_KERNELS_CUDA_SOFTMAX_FLOAT32_MATRIX_CUH_

#include "kernels/cuda/softmax/portable/matrix.cuh"

namespace attnd::cuda::float32 {

using portable::kSide;
using portable::PlaceOfSum;

inline constexpr int kThreads = 4 * ptx::kWarpThreads;
inline constexpr int kDepth = 8;  // Elements that one instruction sums over.

// Four registers of an operand.
struct Split {
  uint32_t high[4];
  uint32_t low[4];

  __device__ explicit Split(const uint32_t (&bits)[4]) {
    constexpr uint32_t kLastPlace = 1U << 13;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      high[i] = bits[i] + kLastPlace / 2 & -kLastPlace;
      low[i] = __float_as_uint(__uint_as_float(bits[i]) - __uint_as_float(high[i]));
    }
  }
};

// Adds a b', for 16 rows of each, to sums[0..8) and small[0..8), which may be the same. With
// kTransposed the sums have the bits of b a'.
template <bool kTransposed = false>
__device__ void AddSquare(float* sums, float* small, const Split& a, const Split& b) {
#pragma unroll
  for (int n = 0; n < 2; ++n) {
    if (!kTransposed) ptx::MmaTf32(small + 4 * n, a.low, b.high + 2 * n);
    ptx::MmaTf32(small + 4 * n, a.high, b.low + 2 * n);
    if (kTransposed) ptx::MmaTf32(small + 4 * n, a.low, b.high + 2 * n);
    ptx::MmaTf32(sums + 4 * n, a.high, b.high + 2 * n);
  }
}

template <int kRows, int kColumns>
struct alignas(16) Matrix {
  float rows[kRows][kColumns + 4];  // Padded against bank conflicts.

  // Starts to copy row_at(row), which is null for zeros, to each row. For the whole thread block.
  template <typename F>
  __device__ void Fetch(int dim, F row_at) {
    constexpr int kRowCopies = kColumns / 4;
    const int column = threadIdx.x % kRowCopies * 4;
#pragma unroll 1
    for (int row = threadIdx.x / kRowCopies; row < kRows; row += kThreads / kRowCopies) {
      const std::byte* from = row_at(row);
      ptx::CopyFromRow(ptx::SharedAddress(&rows[row][column]), from, 4 * column, 4 * dim,
                       from != nullptr);
    }
  }

  __device__ void Fetch(const softmax::Rows& from, softmax::KeyMask real, int dim) {
    Fetch(dim, [&](int row) { return (real >> row & 1) != 0 ? from[row] : nullptr; });
  }

  // ldmatrix takes a float for two of its elements.
  __device__ Split Load(int row, int column, portable::Place place) const {
    uint32_t bits[4];
    ptx::LoadMatrices(bits, ptx::SharedAddress(&rows[row + place.row][column + place.column / 2]));
    return Split(bits);
  }
};

// sums = a b', for 16 rows of `a` from `a_row` on, and all those of `b`.
template <int kRowsA, int kRowsB, int kColumns>
__device__ void MultiplyRows(float (&sums)[kRowsB / 2], const Matrix<kRowsA, kColumns>& a,
                             int a_row, const Matrix<kRowsB, kColumns>& b, int dim) {
  float small[kRowsB / 2] = {};
#pragma unroll
  for (float& sum : sums) sum = 0;
#pragma unroll 2
  for (int d = 0; d < dim; d += kDepth) {
    const Split left = a.Load(a_row, d, portable::RowsFirst());
#pragma unroll
    for (int n = 0; n < kRowsB; n += kSide) {
      AddSquare(&sums[n / 2], &small[n / 2], left, b.Load(n, d, portable::ColumnsFirst()));
    }
  }
#pragma unroll
  for (int i = 0; i < kRowsB / 2; ++i) sums[i] += small[i];
}

// sums += weights b, for the columns of `b` from `column` on that are below `dim`. A lane has the
// weights of two neighbouring rows, and so takes those rows of `b` too.
template <int kCount, int kRows, int kColumns>
__device__ void AddWeightedRows(float (&sums)[kCount], const float (&weights)[kRows / 2],
                                const Matrix<kRows, kColumns>& b, int column, int dim) {
  constexpr int kAtOnce = 2 * kSide;
  const float* own = &b.rows[PlaceOfSum(0).column][column + PlaceOfSum(0).row];
  const auto at = [&](int row, int n) { return __float_as_uint(own[row * (kColumns + 4) + n]); };
#pragma unroll
  for (int first = 0; first < 2 * kCount; first += kAtOnce) {
    if (column + first >= dim) break;
    float added[kAtOnce / 2] = {};
#pragma unroll
    for (int k = 0; k < kRows; k += kDepth) {
      const auto weight = [&](int i) { return __float_as_uint(weights[k / 2 + i]); };
      const Split left({weight(0), weight(2), weight(1), weight(3)});
#pragma unroll
      for (int n = 0; n < kAtOnce; n += kSide) {
        const int c = first + n;
        AddSquare(&added[n / 2], &added[n / 2], left,
                  Split({at(k, c), at(k + 1, c), at(k, c + 8), at(k + 1, c + 8)}));
      }
    }
#pragma unroll
    for (int i = 0; i < kAtOnce / 2; ++i) sums[first / 2 + i] += added[i];
  }
}

}  // namespace attnd::cuda::float32

#endif  // ATTND_KERNELS_CUDA_SOFTMAX_FLOAT32_MATRIX_CUH_
