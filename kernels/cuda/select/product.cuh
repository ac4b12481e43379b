// A 64 by 64 tile of a matrix product in true fp32, by a thread block of eight warps. A warp has
// eight columns, and a thread four rows of four. The factors come through shared memory in strips,
// and each strip is fetched while the one before it is multiplied.

#ifndef ATTND_KERNELS_CUDA_SELECT_PRODUCT_CUH_
#define ATTND_KERNELS_CUDA_SELECT_PRODUCT_CUH_

#include "kernels/cuda/ptx/warp.cuh"
#include "kernels/plan/softmax/means.h"

namespace attnd::cuda {

inline constexpr int kProductTile = 64;
inline constexpr int kProductThreads = 256;
inline constexpr int kStripDepth = 32;

// Some rows of the left factor, or some columns of the right one.
template <typename T>
struct Lines {
  const T* first;
  int stride;  // From a line to the next, or if they lie `across`, from an element to the next.
  bool across;
  int count;  // Lines past these are zeros.
};

using Strip = float[kStripDepth][kProductTile + 8];

// A thread's share of each strip of a factor: every fourth element of one line. Neighbouring
// threads take neighbouring elements, whichever way those run.
template <typename T>
class StripLoader {
 public:
  __device__ StripLoader(const Lines<T>& lines, int depth)
      : line_(lines.across ? threadIdx.x % kProductTile : threadIdx.x / kSpacing),
        d_(lines.across ? threadIdx.x / kProductTile : threadIdx.x % kSpacing),
        step_(kSpacing * (lines.across ? lines.stride : 1)),
        left_(line_ < lines.count ? depth - d_ : 0),
        next_(lines.first + (lines.across ? int64_t{d_} * lines.stride + line_
                                          : int64_t{line_} * lines.stride + d_)) {}

  __device__ void Fetch() {
#pragma unroll
    for (int i = 0; i < kHeld; ++i, next_ += step_) {
      held_[i] = i * kSpacing < left_ ? *next_ : T{0.F};
    }
    left_ -= kStripDepth;
  }

  __device__ void Put(Strip& strip) const {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) strip[d_ + i * kSpacing][line_] = held_[i];
  }

 private:
  static constexpr int kSpacing = kProductThreads / kProductTile;
  static constexpr int kHeld = kStripDepth / kSpacing;

  const int line_;
  const int d_;
  const int step_;
  int left_;
  const T* next_;
  T held_[kHeld];
};

// A matrix's rows, or its columns, from the `first` on.
__device__ inline Lines<float> LinesOf(const softmax::Matrix& matrix, bool columns, int64_t first) {
  const int64_t left = (columns ? matrix.columns : matrix.rows) - first;
  return {columns ? matrix.data + first : matrix[first], matrix.stride(), columns,
          static_cast<int>(min(left, int64_t{kProductTile}))};
}

// Writes the tile to `c`, whose rows are `stride` floats apart and padded to whole vectors.
template <typename T>
__device__ void MultiplyTile(const Lines<T>& a, const Lines<float>& b, int depth, float* c,
                             int stride) {
  __shared__ __align__(16) Strip a_strip;
  __shared__ __align__(16) Strip b_strip;
  const int row = threadIdx.x % 16 * 4;
  const int column = threadIdx.x / 16 * 4;
  float sums[4][4] = {};
  StripLoader<T> a_loader(a, depth);
  StripLoader<float> b_loader(b, depth);
  a_loader.Fetch();
  b_loader.Fetch();
#pragma unroll 1
  for (int start = 0; start < depth; start += kStripDepth) {
    __syncthreads();
    a_loader.Put(a_strip);
    b_loader.Put(b_strip);
    __syncthreads();
    a_loader.Fetch();
    b_loader.Fetch();
    if (column >= b.count) continue;
#pragma unroll 4
    for (int d = 0; d < kStripDepth; ++d) {
      const float4 x = *reinterpret_cast<const float4*>(&a_strip[d][row]);
      const float4 y = *reinterpret_cast<const float4*>(&b_strip[d][column]);
      const float left[] = {x.x, x.y, x.z, x.w};
      const float right[] = {y.x, y.y, y.z, y.w};
#pragma unroll
      for (int i = 0; i < 16; ++i) sums[i / 4][i % 4] += left[i / 4] * right[i % 4];
    }
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (row + i >= a.count || column >= b.count) continue;
    *reinterpret_cast<float4*>(c + int64_t{row + i} * stride + column) = {sums[i][0], sums[i][1],
                                                                          sums[i][2], sums[i][3]};
  }
}

}  // namespace attnd::cuda

#endif  // ATTND_KERNELS_CUDA_SELECT_PRODUCT_CUH_
