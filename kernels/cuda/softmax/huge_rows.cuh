// Works out the totals of rows whose lse IsHuge, for a backward pass. A score's own rounding then
// matters too, so each is summed just as the main loop will sum it: tensor cores give the same bits
// for the same terms in the same groups. Such rows are rare, and are read from global memory.

#ifndef ATTND_KERNELS_CUDA_SOFTMAX_HUGE_ROWS_CUH_
#define ATTND_KERNELS_CUDA_SOFTMAX_HUGE_ROWS_CUH_

#include "kernels/cuda/softmax/float32/matrix.cuh"
#include "kernels/cuda/softmax/online_softmax.cuh"
#include "kernels/cuda/softmax/portable/matrix.cuh"
#include "kernels/plan/softmax/backward_work.h"

namespace attnd::cuda {

// Up to 16 tokens of one head. Bit i says whether row i is there.
struct SquareRows {
  softmax::Rows rows;
  uint32_t real;
};

// The totals of 16 queries, for a whole warp. A thread has two rows, as in online_softmax.cuh.
template <typename T>
class HugeRows {
 public:
  __device__ HugeRows(const softmax::Logits& logits, SquareRows q, int dim, bool on_tensor_cores)
      : logits_(logits), q_(q), dim_(dim), on_tensor_cores_(on_tensor_cores) {}

  // Bit j of visible[row] says whether that row sees key j.
  __device__ void Add(SquareRows k, const uint32_t (&visible)[2]) {
    if (!__any_sync(ptx::kAllLanes, (visible[0] | visible[1]) != 0)) return;
    float scores[kScores] = {};
    on_tensor_cores_ ? Multiply(k, scores) : MultiplyPlainly(k, scores);
#pragma unroll
    for (int i = 0; i < kScores; ++i) {
      if ((visible[RowOfElement(i)] >> portable::PlaceOfSum(i).column & 1) == 0) continue;
      const float product = __fmul_rn(scores[i], logits_.inner);
      totals_[RowOfElement(i)].Add({logits_.capped ? tanhf(product) : product, 1}, logits_.factor);
    }
  }

  __device__ softmax::RowTotal Total(int row) const {
    softmax::RowTotal total = totals_[row];
#pragma unroll
    for (int step = 1; step < kQuadLanes; step *= 2) {
      total.Add({__shfl_xor_sync(ptx::kAllLanes, total.max, step),
                 __shfl_xor_sync(ptx::kAllLanes, total.sum, step)},
                logits_.factor);
    }
    return total;
  }

 private:
  static constexpr int kScores = 8;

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

  __device__ void Multiply(const SquareRows& k, float (&scores)[kScores]) const {
    constexpr int kHalf = ptx::kCopyBytes / sizeof(T);
    float small[kScores] = {};
#pragma unroll 1
    for (int d = 0; d < dim_; d += 2 * kHalf) {
      uint32_t a[4];
      uint32_t b[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        a[i] = Register(q_, i % 2 * 8, d + i / 2 * kHalf);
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
    for (int i = 0; i < kScores; ++i) scores[i] += small[i];
  }

  __device__ void MultiplyPlainly(const SquareRows& k, float (&scores)[kScores]) const {
#pragma unroll 1
    for (int d = 0; d < dim_; ++d) {
#pragma unroll
      for (int i = 0; i < kScores; ++i) {
        const portable::Place place = portable::PlaceOfSum(i);
        scores[i] = fmaf(At(q_, place.row, d), At(k, place.column, d), scores[i]);
      }
    }
  }

  const softmax::Logits logits_;
  const SquareRows q_;
  const int dim_;
  const bool on_tensor_cores_;
  softmax::RowTotal totals_[2];
};

}  // namespace attnd::cuda

#endif  // ATTND_KERNELS_CUDA_SOFTMAX_HUGE_ROWS_CUH_
