// Rotates and rounds rows in a warp's registers. kernels/plan/softmax/int8.h has the arithmetic.

#ifndef ATTND_KERNELS_CUDA_SOFTMAX_INT8_ROW_CUH_
#define ATTND_KERNELS_CUDA_SOFTMAX_INT8_ROW_CUH_

#include "kernels/cuda/element.cuh"
#include "kernels/cuda/ptx/warp.cuh"
#include "kernels/plan/softmax/int8.h"

namespace attnd::cuda::int8 {

using softmax::int8::Direction;

// From a warp: the same operations as softmax::int8::Hadamard, on rows that `lanes` lanes share. An
// element's index gives the other bits of its column, but for `kRowBit`, which tells two rows
// apart.
template <int kRowBit = 0, int kCount>
__device__ void Hadamard(float (&x)[kCount], int lanes, int dim) {
#pragma unroll
  for (int half = 1; half < kCount; half *= 2) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (half == kRowBit || (i & half) != 0) continue;
      const float sum = x[i] + x[i + half];
      x[i + half] = x[i] - x[i + half];
      x[i] = sum;
    }
  }
#pragma unroll 1
  for (int half = 1; half < lanes; half *= 2) {
    const float sign = (ptx::LaneIndex() & half) != 0 ? -1 : 1;
#pragma unroll
    for (float& each : x) each = fmaf(each, sign, __shfl_xor_sync(ptx::kAllLanes, each, half));
  }
  const float norm = softmax::int8::HadamardNorm(dim);
#pragma unroll
  for (float& each : x) each = __fmul_rn(each, norm);
}

// A lane's 16 elements of a row. If the dim is a power of two a warp has several rows, and
// otherwise one. Whole warps call everything here, with null for a row that isn't there.
class RowPiece {
 public:
  static constexpr int kElements = 16;

  __host__ __device__ static int RowsInWarp(int dim) {
    return IsInRegisters(dim) ? ptx::kWarpThreads * kElements / dim : 1;
  }

  __device__ explicit RowPiece(int dim)
      : dim_(dim),
        lanes_(IsInRegisters(dim) ? dim / kElements : ptx::kWarpThreads),
        first_((ptx::LaneIndex() & (lanes_ - 1)) * kElements) {}

  // Which of the warp's rows this lane has.
  __device__ int row() const { return ptx::LaneIndex() >> (__ffs(lanes_) - 1); }

  __device__ void Load(DType dtype, const void* row) {
    OnElement(dtype, [&]<typename T>(T) {
      Columns<T, kElements> piece{};
      if (row != nullptr) Move(piece.x, static_cast<const T*>(row) + first_);
#pragma unroll
      for (int i = 0; i < kElements; ++i) x_[i] = static_cast<float>(piece.x[i]);
    });
  }

  __device__ void Store(DType dtype, void* row) const {
    OnElement(dtype, [&]<typename T>(T) {
      Columns<T, kElements> piece;
#pragma unroll
      for (int i = 0; i < kElements; ++i) piece.x[i] = static_cast<T>(x_[i]);
      if (row != nullptr) Move(static_cast<T*>(row) + first_, piece.x);
    });
  }

  // `line` is the warp's own shared memory for a row, aligned to 16 bytes.
  __device__ void Rotate(Direction direction, float* line) {
    if (IsInRegisters(dim_)) return Hadamard(x_, lanes_, dim_);
    Store(DType::kFloat32, line);
    RotateLine(line, dim_, direction);
    Load(DType::kFloat32, line);
    __syncwarp();
  }

  __device__ void Encode(std::byte* row, uint16_t* scale) const {
    uint32_t largest = 0;
#pragma unroll
    for (const float x : x_) largest = max(largest, softmax::int8::MagnitudeBits(x));
    for (int step = 1; step < lanes_; step *= 2) {
      largest = max(largest, __shfl_xor_sync(ptx::kAllLanes, largest, step));
    }
    if (row == nullptr) return;
    const uint16_t own_scale = softmax::int8::ScaleFor(largest);
    const float inverse = 1 / softmax::int8::ValueOfScale(own_scale);
    Columns<uint8_t, kElements> piece;
#pragma unroll
    for (int i = 0; i < kElements; ++i) piece.x[i] = softmax::int8::Encode(x_[i], inverse);
    Move(reinterpret_cast<uint8_t*>(row) + first_, piece.x);
    if (first_ == 0) *scale = own_scale;
  }

 private:
  struct Warp {
    static constexpr int32_t kSize = ptx::kWarpThreads;
    __device__ static int32_t rank() { return ptx::LaneIndex(); }
    __device__ static void Sync() { __syncwarp(); }
  };

  __host__ __device__ static bool IsInRegisters(int dim) {
    return dim >= kElements && (dim & (dim - 1)) == 0;
  }

  __device__ __noinline__ static void RotateLine(float* line, int dim, Direction direction) {
    __syncwarp();
    softmax::int8::Rotate<Warp>(line, dim, direction);
  }

  // Copies as many of the lane's elements as the row has.
  template <typename T>
  __device__ void Move(T* to, const T* from) const {
    if (dim_ % kElements == 0) {
      if (first_ >= dim_) return;
#pragma unroll
      for (int i = 0; i < sizeof(T); ++i) {
        reinterpret_cast<uint4*>(to)[i] = reinterpret_cast<const uint4*>(from)[i];
      }
      return;
    }
#pragma unroll
    for (int i = 0; i < kElements; ++i) {
      if (first_ + i < dim_) to[i] = from[i];
    }
  }

  const int dim_;
  const int lanes_;  // That share the row.
  const int first_;
  float x_[kElements];
};

}  // namespace attnd::cuda::int8

#endif  // ATTND_KERNELS_CUDA_SOFTMAX_INT8_ROW_CUH_
