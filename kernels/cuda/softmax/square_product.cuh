// A warp's product of two squares of 16 tokens, read straight from global memory, for the passes
// around the backward main loop. Each sum is made just as the main loop makes it: tensor cores give
// the same bits for the same terms in the same groups.

#ifndef ATTND_KERNELS_CUDA_SOFTMAX_SQUARE_PRODUCT_CUH_
#define ATTND_KERNELS_CUDA_SOFTMAX_SQUARE_PRODUCT_CUH_

#include "kernels/cuda/softmax/float32/matrix.cuh"
#include "kernels/cuda/softmax/portable/matrix.cuh"

namespace attnd::cuda {

// Up to 16 tokens of one head. Bit i says whether row i is there.
struct SquareRows {
  softmax::Rows rows;
  uint32_t real;
};

// A thread's share of a square, laid out as in online_softmax.cuh.
inline constexpr int kSquareSums = 8;
using SquareSums = float[kSquareSums];

template <typename T>
class SquareProduct {
 public:
  __device__ SquareProduct(int dim, bool on_tensor_cores)
      : dim_(dim), on_tensor_cores_(on_tensor_cores) {}

  // sums = q k'
  __device__ void operator()(const SquareRows& q, const SquareRows& k, SquareSums& sums) const {
#pragma unroll
    for (float& sum : sums) sum = 0;
    on_tensor_cores_ ? Multiply(q, k, sums) : MultiplyPlainly(q, k, sums);
  }

 private:
  __device__ float At(const SquareRows& from, int row, int d) const {
    return (from.real >> row & 1) != 0 && d < dim_ ? LoadElement<T>(from.rows[row], d) : 0;
  }

  // This lane's register of the 8-row matrix whose corner is at `row` and `d`.
  __device__ uint32_t Register(const SquareRows& from, int row, int d) const {
    row += ptx::LaneIndex() / kQuadLanes;
    d += ptx::LaneIndex() % kQuadLanes * (4 / sizeof(T));
    if constexpr (sizeof(T) == 4) {
      return __float_as_uint(At(from, row, d));
    } else {
      return (from.real >> row & 1) != 0 ? portable::LoadPair(from.rows[row], d, dim_) : 0;
    }
  }

  __device__ void Multiply(const SquareRows& q, const SquareRows& k, SquareSums& scores) const {
    constexpr int kHalf = ptx::kCopyBytes / sizeof(T);
    float small[kSquareSums] = {};
#pragma unroll 1
    for (int d = 0; d < dim_; d += 2 * kHalf) {
      uint32_t a[4];
      uint32_t b[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        a[i] = Register(q, i % 2 * 8, d + i / 2 * kHalf);
        b[i] = Register(k, i / 2 * 8, d + i % 2 * kHalf);
      }
      if constexpr (sizeof(T) == 4) {
        float32::AddSquare</*kTransposed=*/true>(scores, small, float32::Split(a),
                                                 float32::Split(b));
      } else {
        portable::AddSquare<T>(scores, a, b);
      }
    }
#pragma unroll
    for (int i = 0; i < kSquareSums; ++i) scores[i] += small[i];
  }

  __device__ void MultiplyPlainly(const SquareRows& q, const SquareRows& k,
                                  SquareSums& scores) const {
#pragma unroll 1
    for (int d = 0; d < dim_; ++d) {
#pragma unroll
      for (int i = 0; i < kSquareSums; ++i) {
        const portable::Place place = portable::PlaceOfSum(i);
        scores[i] = fmaf(At(q, place.row, d), At(k, place.column, d), scores[i]);
      }
    }
  }

  const int dim_;
  const bool on_tensor_cores_;
};

}  // namespace attnd::cuda

#endif  // ATTND_KERNELS_CUDA_SOFTMAX_SQUARE_PRODUCT_CUH_
