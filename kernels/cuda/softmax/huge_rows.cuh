// Works out the totals of rows whose lse IsHuge, for a backward pass. A score's own rounding then
// matters too, so each has the bits that the main loop will give it. Such rows are rare.

#ifndef ATTND_KERNELS_CUDA_SOFTMAX_HUGE_ROWS_CUH_
#define ATTND_KERNELS_CUDA_SOFTMAX_HUGE_ROWS_CUH_

#include "kernels/cuda/softmax/modifiers.cuh"
#include "kernels/cuda/softmax/online_softmax.cuh"
#include "kernels/cuda/softmax/square_product.cuh"
#include "kernels/plan/softmax/backward_work.h"

namespace attnd::cuda {

// The totals of 16 queries, for a whole warp. A thread has two rows, as in online_softmax.cuh.
template <typename T>
class HugeRows {
 public:
  __device__ HugeRows(const softmax::Logits& logits, SquareRows q, int dim, bool on_tensor_cores)
      : logits_(logits), q_(q), multiply_(dim, on_tensor_cores) {}

  // Bit j of visible[row] says whether that row sees key j. with_terms(row, j, reshaped score) adds
  // any RowTerms.
  __device__ void Add(SquareRows k, const uint32_t (&visible)[2]) {
    Add(k, visible, [](int /*row*/, int /*key*/, float score) { return score; });
  }
  template <typename F>
  __device__ void Add(SquareRows k, const uint32_t (&visible)[2], F with_terms) {
    if (!__any_sync(ptx::kAllLanes, (visible[0] | visible[1]) != 0)) return;
    SquareSums products;
    multiply_(q_, k, products);
#pragma unroll
    for (int i = 0; i < kSquareSums; ++i) {
      const int row = RowOfElement(i);
      const int column = portable::PlaceOfSum(i).column;
      if ((visible[row] >> column & 1) == 0) continue;
      totals_[row].Add({with_terms(row, column, ReshapeExactly(logits_, products[i])), 1},
                       logits_.factor);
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
  const softmax::Logits logits_;
  const SquareRows q_;
  const SquareProduct<T> multiply_;
  softmax::RowTotal totals_[2];
};

}  // namespace attnd::cuda

#endif  // ATTND_KERNELS_CUDA_SOFTMAX_HUGE_ROWS_CUH_
