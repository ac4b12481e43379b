// Matrices of 16-bit elements in shared memory, and a warp's products of them.
//
// A warp's sums are bands of 16 rows, each laid out as in online_softmax.cuh.

#ifndef ATTND_KERNELS_CUDA_SOFTMAX_PORTABLE_MATRIX_CUH_
#define ATTND_KERNELS_CUDA_SOFTMAX_PORTABLE_MATRIX_CUH_

#include <cstdint>

#include "kernels/cuda/element.cuh"
#include "kernels/cuda/ptx/async_copy.cuh"
#include "kernels/cuda/ptx/mma.cuh"
#include "kernels/cuda/ptx/warp.cuh"
#include "kernels/plan/softmax/key_mask.h"
#include "kernels/plan/softmax/sequence.h"

namespace attnd::cuda::portable {

// Products go by squares with this side.
inline constexpr int kSide = 16;
inline constexpr int kCopyElements = ptx::kCopyBytes / 2;

// A kernel's dims. If `kExact` both are kDim, and otherwise the call's are padded to that.
template <int kDim, bool kExact>
struct Dims {
  __device__ static int Key(const Geometry& g) { return kExact ? kDim : g.key_dim; }
  __device__ static int Value(const Geometry& g) { return kExact ? kDim : g.value_dim; }
};

// Calls f(element, kDim, kExact), the last two as types. Dims that are known only at run time cost
// registers and up to a tenth of the time, so the commonest has kernels of its own.
template <typename F>
auto WithDims(const Geometry& g, F f) {
  return WithTunedShape(g.dtype, g.larger_dim(), [&](auto element, auto dim) {
    if constexpr (dim() == 128) {
      if (g.key_dim == 128 && g.value_dim == 128) return f(element, dim, std::true_type{});
    }
    return f(element, dim, std::false_type{});
  });
}

struct Place {
  int row;
  int column;
};

// Of this thread's element i of a band.
__device__ inline Place PlaceOfSum(int i) {
  return {ptx::LaneIndex() / 4 + i / 2 % 2 * 8, i / 4 * 8 + ptx::LaneIndex() % 4 * 2 + i % 2};
}

// What this lane names to ldmatrix, for an `a` as it is stored or a `b` to be transposed.
__device__ inline Place RowsFirst() { return {ptx::LaneIndex() % 16, ptx::LaneIndex() / 16 * 8}; }

// And for a `b` as it is stored or an `a` to be transposed.
__device__ inline Place ColumnsFirst() {
  return {ptx::LaneIndex() % 8 + ptx::LaneIndex() / 16 * 8, ptx::LaneIndex() / 8 % 2 * 8};
}

// Elements `column`, which is even, and the next of a row of `dim`, with zeros past its end.
__device__ inline uint32_t LoadPair(const std::byte* row, int column, int dim) {
  if (column >= dim) return 0;
  if (dim % 2 == 0) return reinterpret_cast<const uint32_t*>(row)[column / 2];
  const auto* elements = reinterpret_cast<const uint16_t*>(row);
  return elements[column] | (column + 1 < dim ? uint32_t{elements[column + 1]} << 16 : 0);
}

// sums[0..8) += a b', for a square `b`.
template <typename T>
__device__ void AddSquare(float* sums, const uint32_t* a, const uint32_t (&b)[4]) {
  ptx::Mma<T>(sums, a, b[0], b[1]);
  ptx::Mma<T>(sums + 4, a, b[2], b[3]);
}

// A square of sums, rounded to be an `a`.
template <typename T>
__device__ void PackSquare(uint32_t* a, const float* sums) {
#pragma unroll
  for (int i = 0; i < 4; ++i) a[i] = PackPair<T>(sums[2 * i], sums[2 * i + 1]);
}

// Rows follow each other, and the 16-byte pieces of each are shuffled by its number, so that
// ldmatrix meets no bank conflict. Padding would do that too, but cp.async reads half as much again
// from L2 for a line that does not land on one.
template <int kRows, int kColumns>
class alignas(128) Matrix {
 public:
  // `row` is a multiple of 8, and `column` of more than the place's.
  __device__ uint32_t Address(int row, int column, Place place) const {
    return ptx::SharedAddress(this) + Moved(Offset(place), row, column);
  }

  // Starts to copy the rows that are `real`, and clears the others and the columns from `dim` on.
  // For kThreads threads.
  template <int kThreads>
  __device__ void Fetch(const softmax::Rows& from, softmax::KeyMask real, int dim) {
    static_assert(kRows <= 64, "A mask has 64 rows.");
    constexpr int kRowCopies = kColumns / kCopyElements;
    constexpr int kRowsAtOnce = kThreads / kRowCopies;
    const Place own{static_cast<int>(threadIdx.x / kRowCopies),
                    static_cast<int>(threadIdx.x % kRowCopies * kCopyElements)};
    const auto to = [&](int row) {
      return Address(row / 8 * 8, 0, {own.row + row % 8, own.column});
    };
    const auto stride = static_cast<uint32_t>(from.stride);
    if (real == softmax::kAllKeys && dim % kCopyElements == 0) [[likely]] {
      const std::byte* source = from.first + (own.row * stride + 2 * own.column);
#pragma unroll
      for (int row = 0; row < kRows; row += kRowsAtOnce) {
        ptx::CopyAsyncOrZero(to(row), source + uint64_t{stride} * row, own.column < dim);
      }
      return;
    }
#pragma unroll 1
    for (int row = 0; row < kRows; row += kRowsAtOnce) {
      ptx::CopyFromRow(to(row), from.first + (own.row + row) * stride, 2 * own.column, 2 * dim,
                       (real >> (row + own.row) & 1) != 0);
    }
  }

  // Rounds a band of sums into the part from `row` and `column` on.
  template <typename T, int kCount>
  __device__ void Store(const float (&sums)[kCount], int row, int column) {
    const uint32_t own = Offset(PlaceOfSum(0));
#pragma unroll
    for (int i = 0; i < kCount; i += 2) {
      const uint32_t at = Moved(own, row + i / 2 % 2 * 8, column + i / 4 * 8);
      *reinterpret_cast<uint32_t*>(&bytes_[at]) = PackPair<T>(sums[i], sums[i + 1]);
    }
  }

 private:
  static constexpr int kRowBytes = 2 * kColumns;
  static constexpr int kLineBytes = 128;
  static constexpr int kRowsInLine = CeilDiv(kLineBytes, kRowBytes);

  __device__ static uint32_t Offset(Place place) {
    const auto row = static_cast<uint32_t>(place.row);
    return row * kRowBytes + (2 * place.column ^ row % 8 / kRowsInLine * ptx::kCopyBytes);
  }

  // Most of a move is a constant to add, which takes no register.
  __device__ static uint32_t Moved(uint32_t offset, int row, int column) {
    asm volatile("" : "+r"(offset));  // Or each result would be kept across the main loop.
    const auto bytes = static_cast<uint32_t>(2 * column);
    return (offset ^ bytes % kLineBytes) + bytes / kLineBytes * kLineBytes + row * kRowBytes;
  }

  std::byte bytes_[kRows * kRowBytes];
};

template <int kBands, int kCount>
__device__ void Clear(float (&sums)[kBands][kCount]) {
#pragma unroll
  for (int i = 0; i < kBands * kCount; ++i) sums[i / kCount][i % kCount] = 0;
}

// sums = a b', for the rows of each from `a_row` and `b_row` on. It stops at column `dim`, a
// constant.
template <typename T, int kBands, int kCount, int kRowsA, int kRowsB, int kDepth>
__device__ void MultiplyRows(float (&sums)[kBands][kCount], const Matrix<kRowsA, kDepth>& a,
                             int a_row, const Matrix<kRowsB, kDepth>& b, int b_row,
                             int dim = kDepth) {
  Clear(sums);
#pragma unroll
  for (int d = 0; d < kDepth; d += kSide) {
    if (d >= dim) break;
    uint32_t left[kBands][4];
#pragma unroll
    for (int band = 0; band < kBands; ++band) {
      ptx::LoadMatrices(left[band], a.Address(a_row + band * kSide, d, RowsFirst()));
    }
#pragma unroll
    for (int n = 0; n < 2 * kCount; n += kSide) {
      uint32_t right[4];
      ptx::LoadMatrices(right, b.Address(b_row + n, d, ColumnsFirst()));
#pragma unroll
      for (int band = 0; band < kBands; ++band) AddSquare<T>(&sums[band][n / 2], left[band], right);
    }
  }
}

// The same for one band, whose `a` is in registers.
template <typename T, int kCount, int kRows, int kDepth>
__device__ void MultiplyRows(float (&sums)[1][kCount], const uint32_t (&a)[kDepth / kSide][4],
                             const Matrix<kRows, kDepth>& b, int b_row) {
  Clear(sums);
#pragma unroll
  for (int d = 0; d < kDepth; d += kSide) {
#pragma unroll
    for (int n = 0; n < 2 * kCount; n += kSide) {
      uint32_t right[4];
      ptx::LoadMatrices(right, b.Address(b_row + n, d, ColumnsFirst()));
      AddSquare<T>(&sums[0][n / 2], a[d / kSide], right);
    }
  }
}

// sums += left b, for the 16 rows of `b` from `row`, and its columns from `column` on.
template <typename T, int kBands, int kCount, typename B>
__device__ void AddStrip(float (&sums)[kBands][kCount], const uint32_t (&left)[kBands][4],
                         const B& b, int row, int column) {
#pragma unroll
  for (int n = 0; n < 2 * kCount; n += kSide) {
    uint32_t right[4];
    ptx::LoadMatricesTransposed(right, b.Address(row, column + n, RowsFirst()));
#pragma unroll
    for (int band = 0; band < kBands; ++band) AddSquare<T>(&sums[band][n / 2], left[band], right);
  }
}

// sums += weights b, for the part of `b` from `row` and `column` on.
template <typename T, int kBands, int kCount, int kWeights, typename B>
__device__ void AddWeightedRows(float (&sums)[kBands][kCount],
                                const float (&weights)[kBands][kWeights], const B& b, int row,
                                int column) {
#pragma unroll
  for (int k = 0; k < 2 * kWeights; k += kSide) {
    uint32_t left[kBands][4];
#pragma unroll
    for (int band = 0; band < kBands; ++band) PackSquare<T>(left[band], &weights[band][k / 2]);
    AddStrip<T>(sums, left, b, row + k, column);
  }
}

// sums += a' b, for the columns of each from `a_column` and `b_column` on.
template <typename T, int kBands, int kCount, int kDepth, int kColumnsA, int kColumnsB>
__device__ void AddColumnProducts(float (&sums)[kBands][kCount], const Matrix<kDepth, kColumnsA>& a,
                                  int a_column, const Matrix<kDepth, kColumnsB>& b, int b_column) {
#pragma unroll
  for (int k = 0; k < kDepth; k += kSide) {
    uint32_t left[kBands][4];
#pragma unroll
    for (int band = 0; band < kBands; ++band) {
      ptx::LoadMatricesTransposed(left[band],
                                  a.Address(k, a_column + band * kSide, ColumnsFirst()));
    }
    AddStrip<T>(sums, left, b, k, b_column);
  }
}

}  // namespace attnd::cuda::portable

#endif  // ATTND_KERNELS_CUDA_SOFTMAX_PORTABLE_MATRIX_CUH_
