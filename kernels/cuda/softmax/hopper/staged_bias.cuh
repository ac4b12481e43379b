// Brings a bias to a warp of a Hopper kernel through shared memory of its own. A bias can be more
// bytes than all the other tensors, and is read once, so each step's is asked for a step ahead.

#ifndef ATTND_KERNELS_CUDA_SOFTMAX_HOPPER_STAGED_BIAS_CUH_
#define ATTND_KERNELS_CUDA_SOFTMAX_HOPPER_STAGED_BIAS_CUH_

#include "kernels/cuda/softmax/fragment_modifiers.cuh"
#include "kernels/cuda/softmax/portable/matrix.cuh"

namespace attnd::cuda::hopper {

using portable::kSide;

// Any other bias is read from global memory, an element at a time.
__device__ inline bool IsStaged(const softmax::Work& work) {
  const Bias& bias = work.modifiers.bias;
  return bias.present && bias.dtype == work.geometry.dtype &&
         bias.keys % portable::kCopyElements == 0;
}

// scores = gain * scores + bias, for a square.
template <typename T>
__device__ void AddSquareOfBias(const uint32_t (&pairs)[4], float gain, float* scores) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    float2 pair;
    if constexpr (std::is_same_v<T, __half>) {
      pair = __half22float2(reinterpret_cast<const __half2&>(pairs[i]));
    } else {
      pair = {__uint_as_float(pairs[i] << 16), __uint_as_float(pairs[i] & 0xffff0000)};
    }
    scores[2 * i] = fmaf(scores[2 * i], gain, pair.x);
    scores[2 * i + 1] = fmaf(scores[2 * i + 1], gain, pair.y);
  }
}

// Before a warp reads what its lanes have copied.
__device__ inline void AwaitBias() {
  ptx::CommitCopies();
  ptx::WaitCopies();
  __syncwarp();
}

// The forward pass's: a warp's 16 queries by a block of keys.
class QueryBias {
 public:
  // Each quad copies its own two rows.
  __device__ void Fetch(const softmax::Work& work, const QueryModifiers& rows, int block) {
    const portable::Place own{ptx::LaneIndex() / kQuadLanes,
                              ptx::LaneIndex() % kQuadLanes * portable::kCopyElements};
    const int key = block * kPageTokens + own.column;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
#pragma unroll
      for (int column = 0; column < kPageTokens; column += kQuadLanes * portable::kCopyElements) {
        ptx::CopyAsyncOrZero(matrix_.Address(8 * row, column, own),
                             rows.BiasRow(row) + 2 * int64_t{key} + 2 * column,
                             key + column < work.modifiers.bias.keys);
      }
    }
  }

  template <typename T>
  __device__ void AddTo(float gain, float* scores) const {
#pragma unroll
    for (int column = 0; column < kPageTokens; column += kSide) {
      uint32_t pairs[4];
      ptx::LoadMatrices(pairs, matrix_.Address(0, column, portable::RowsFirst()));
      AddSquareOfBias<T>(pairs, gain, &scores[column / 2]);
    }
  }

 private:
  portable::Matrix<kSide, kPageTokens> matrix_;
};

// The backward pass's: a slice of queries by a warp's 16 keys.
class KeyBias {
 public:
  __device__ void Fetch(const softmax::Work& work, const KeyModifiers::Queries& queries,
                        int first_key) {
    const Bias& bias = work.modifiers.bias;
    const portable::Place own{ptx::LaneIndex() / 2, ptx::LaneIndex() % 2 * portable::kCopyElements};
    const int query = queries.first + own.row;
    const int key = first_key + own.column;
    const std::byte* from =
        bias.data + 2 * (bias.RowAt(queries.sequence.index, queries.head, query) + key);
    const int64_t stride = bias.queries == 1 ? 0 : int64_t{2} * bias.keys;
    const int rows_left = key < bias.keys ? queries.sequence.queries - query : 0;
#pragma unroll
    for (int row = 0; row < softmax::kSliceRows; row += kSide) {
      ptx::CopyAsyncOrZero(matrix_.Address(row, 0, own), from + row * stride, row < rows_left);
    }
  }

  template <typename T>
  __device__ void AddTo(float gain, float* scores) const {
#pragma unroll
    for (int row = 0; row < softmax::kSliceRows; row += kSide) {
      uint32_t pairs[4];
      ptx::LoadMatricesTransposed(pairs, matrix_.Address(row, 0, portable::ColumnsFirst()));
      AddSquareOfBias<T>(pairs, gain, &scores[row / 2]);
    }
  }

 private:
  portable::Matrix<softmax::kSliceRows, kSide> matrix_;
};

}  // namespace attnd::cuda::hopper

#endif  // ATTND_KERNELS_CUDA_SOFTMAX_HOPPER_STAGED_BIAS_CUH_
