// Some positions of one head in shared memory, and a warp's products of them. The dim is a run-time
// value: these kernels wait for device memory, and have instructions to spare.

#ifndef ATTND_KERNELS_CUDA_SOFTMAX_BAND_PANEL_CUH_
#define ATTND_KERNELS_CUDA_SOFTMAX_BAND_PANEL_CUH_

#include "kernels/cuda/softmax/band/work.h"
#include "kernels/cuda/softmax/epilogue.cuh"
#include "kernels/cuda/softmax/portable/matrix.cuh"

namespace attnd::cuda::band {

using portable::kSide;
using portable::PlaceOfSum;

inline constexpr int kThreads = kWarps * ptx::kWarpThreads;

// A thread's share of 16 x 16 sums, and of a warp's results. See online_softmax.cuh.
inline constexpr int kSquareSums = kSide * kSide / ptx::kWarpThreads;
inline constexpr int kResultSums = kWarpPositions * kWarpColumns / ptx::kWarpThreads;
using Square = float[kSquareSums];
using Results = float[kResultSums];

// Where a line's positions are among the [tokens, heads] of a tensor.
struct Line {
  int64_t origin;
  int64_t stride;

  __device__ Line(const Work& work, int token, int heads, int head)
      : origin(int64_t{token} * heads + head), stride(int64_t{work.dilation} * heads) {}

  __device__ int64_t operator[](int position) const { return origin + position * stride; }
};

// This warp's part of a strip. It is empty if the line ends sooner.
struct Share {
  int first;
  int last;
  int column;

  __device__ Share(const Work& work, const Strip& strip) {
    const int columns_before = ptx::WarpIndex() * kWarpColumns;
    first = strip.start + (columns_before >> (__ffs(work.geometry.key_dim) - 1)) * kWarpPositions;
    last = min(first + kWarpPositions, strip.length) - 1;
    column = columns_before & (work.geometry.key_dim - 1);
  }

  // Writes `scale` times one of this thread's two rows, unless its position is before `least`.
  template <typename T>
  __device__ void Write(std::byte* tensor, const Line& line, int dim, const Results& results,
                        int row, float scale, int least = 0) const {
    const int position = first + PlaceOfSum(2 * row).row;
    WriteRow(reinterpret_cast<T*>(tensor) + line[position] * dim + column,
             position >= least && position <= last, results, row, scale);
  }
};

class Panel {
 public:
  // Takes `room` rows of shared memory at `free`, and moves that on.
  __device__ Panel(const Work& work, KeyRange positions, int room, uint32_t& free)
      : row_bytes_(work.row_bytes()), positions_(positions), address_(free) {
    free += room * row_bytes_;
  }

  // Starts the copy, with the whole thread block.
  __device__ void Fetch(const std::byte* tensor, const Line& line) const {
    const int shift = __ffs(row_bytes_) - 1;
    const int rows_at_once = kThreads * ptx::kCopyBytes >> shift;
    const int within = threadIdx.x * ptx::kCopyBytes & (row_bytes_ - 1);
    int position = positions_.start + (threadIdx.x * ptx::kCopyBytes >> shift);
    const std::byte* from = tensor + line[position] * row_bytes_ + within;
#pragma unroll 1
    for (; position < positions_.end; position += rows_at_once) {
      ptx::CopyAsync(Address(position - positions_.start, within), from);
      from += line.stride * (kThreads * ptx::kCopyBytes);
    }
  }

  // square = the 16 rows from `position` here, times those from `other_position` in `other`.
  template <typename T>
  __device__ void Multiply(Square& square, int position, const Panel& other,
                           int other_position) const {
    const uint32_t left_row = Address(position, portable::RowsFirst());
    const uint32_t right_row = other.Address(other_position, portable::ColumnsFirst());
#pragma unroll
    for (int i = 0; i < kSquareSums; ++i) square[i] = 0;
#pragma unroll 1
    for (int column = 0; 2 * column < row_bytes_; column += kWarpColumns) {
#pragma unroll
      for (int d = 0; d < kWarpColumns; d += kSide) {
        uint32_t left[4];
        uint32_t right[4];
        ptx::LoadMatrices(left, (left_row ^ 2 * d) + 2 * column);
        ptx::LoadMatrices(right, (right_row ^ 2 * d) + 2 * column);
        portable::AddSquare<T>(square, left, right);
      }
    }
  }

  // results += weights times the 16 rows from `position`, in the columns from `column`.
  template <typename T>
  __device__ void AddWeighted(Results& results, const Square& weights, int position,
                              int column) const {
    const uint32_t row = Address(position, portable::RowsFirst()) + 2 * column;
    uint32_t left[4];
    portable::PackSquare<T>(left, weights);
#pragma unroll
    for (int d = 0; d < kWarpColumns; d += kSide) {
      uint32_t right[4];
      ptx::LoadMatricesTransposed(right, row ^ 2 * d);
      portable::AddSquare<T>(&results[d / 2], left, right);
    }
  }

 private:
  // Rows are shuffled as in portable::Matrix, so a move within 64 columns is an exclusive or.
  __device__ uint32_t Address(uint32_t row, uint32_t byte) const {
    return address_ + row * row_bytes_ + (byte ^ row % 8 * ptx::kCopyBytes);
  }

  // The nearest row stands in for one that is not here, so nothing stale gets into a product.
  __device__ uint32_t Address(int position, portable::Place place) const {
    const int row = max(min(position + place.row, positions_.end - 1) - positions_.start, 0);
    return Address(row, 2 * place.column);
  }

  int row_bytes_;
  KeyRange positions_;
  uint32_t address_;
};

}  // namespace attnd::cuda::band

#endif  // ATTND_KERNELS_CUDA_SOFTMAX_BAND_PANEL_CUH_
