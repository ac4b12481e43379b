// 16 x 16 matrices in the registers of a warp, laid out as ptx/mma.cuh says.

#ifndef ATTND_KERNELS_CUDA_RECURRENT_CHUNKED_BLOCK_CUH_
#define ATTND_KERNELS_CUDA_RECURRENT_CHUNKED_BLOCK_CUH_

#include "kernels/cuda/element.cuh"
#include "kernels/cuda/ptx/mma.cuh"
#include "kernels/cuda/ptx/warp.cuh"
#include "kernels/cuda/recurrent/chunked/job.h"

namespace attnd::cuda::chunked {

__device__ inline uint32_t TeamThread() { return threadIdx.x % kThreads; }

// In fp32. A lane has four columns of two rows.
struct Block {
  static constexpr int kElements = 8;

  __device__ static int RowOf(int e) { return ptx::LaneIndex() / 4 + e / 2 % 2 * 8; }
  __device__ static int ColumnOf(int e) { return ptx::LaneIndex() % 4 * 2 + e / 4 * 8 + e % 2; }

  // Element e is f(e).
  template <typename F>
  __device__ static Block Of(F f) {
    Block block;
#pragma unroll
    for (int e = 0; e < kElements; ++e) block.x[e] = f(e);
    return block;
  }

  float x[kElements];
};

// A row of blocks, with a column for each token of a chunk or each channel of a tile.
using Tokens = Block[kBlocks];

// These work element by element.
__device__ inline Block operator+(const Block& a, const Block& b) {
  return Block::Of([&](int e) { return a.x[e] + b.x[e]; });
}
__device__ inline Block operator-(const Block& a, const Block& b) {
  return Block::Of([&](int e) { return a.x[e] - b.x[e]; });
}
__device__ inline Block operator*(const Block& a, const Block& b) {
  return Block::Of([&](int e) { return a.x[e] * b.x[e]; });
}

__device__ inline Block Constant(float value) {
  return Block::Of([&](int) { return value; });
}
// Row r is filled with values[16 block + r].
__device__ inline Block ByRow(const float* values, int block) {
  return Block::Of([&](int e) { return values[block * kBlockSize + Block::RowOf(e)]; });
}
// Column c is.
__device__ inline Block ByColumn(const float* values, int block) {
  const auto* pairs = reinterpret_cast<const float2*>(values + block * kBlockSize);
  const float2 low = pairs[ptx::LaneIndex() % 4];
  const float2 high = pairs[ptx::LaneIndex() % 4 + 4];
  return {low.x, low.y, low.x, low.y, high.x, high.y, high.x, high.y};
}

// The sums of the rows of some blocks.
class RowSums {
 public:
  __device__ void Add(const Block& block) {
#pragma unroll
    for (int e = 0; e < Block::kElements; ++e) own_[e / 2 % 2] += block.x[e];
  }

  // Of the upper or the lower of this lane's rows.
  __device__ float Total(int half) const { return ptx::SumAcross<4>(own_[half]); }

  // Calls f(row, sum) from one lane for each row.
  template <typename F>
  __device__ void ForEach(F f) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float sum = Total(half);
      if (ptx::LaneIndex() % 4 == 0) f(Block::RowOf(2 * half), sum);
    }
  }

 private:
  float own_[2] = {};
};

// Writes to[16 block + c] for each column c.
__device__ inline void StoreFirstRow(const Block& from, float* to, int block) {
  if (Block::RowOf(0) != 0) return;
  auto* pairs = reinterpret_cast<float2*>(to + block * kBlockSize);
  pairs[ptx::LaneIndex()] = {from.x[0], from.x[1]};
  pairs[ptx::LaneIndex() + 4] = {from.x[4], from.x[5]};
}

// Writes to[16 block + r] for each row r.
__device__ inline void StoreDiagonal(const Block& from, float* to, int block) {
  const int row = Block::RowOf(0);
  if (Block::ColumnOf(0) / 2 != row / 2) return;
  to[block * kBlockSize + row] = row % 2 == 0 ? from.x[0] : from.x[1];
  to[block * kBlockSize + row + 8] = row % 2 == 0 ? from.x[6] : from.x[7];
}

// This lane's share of the sum of the diagonal.
__device__ inline float DiagonalShare(const Block& block) {
  float sum = 0;
#pragma unroll
  for (int e = 0; e < Block::kElements; ++e) {
    if (Block::RowOf(e) == Block::ColumnOf(e)) sum += block.x[e];
  }
  return sum;
}

// The two operands of a product, in 16 bits. They differ in the order of their registers.
template <typename T>
struct alignas(16) Left {
  uint32_t r[4];
};
template <typename T>
struct alignas(16) Right {
  uint32_t r[4];
};

// sum += a b'
template <typename T>
__device__ void AddProduct(Block& sum, const Left<T>& a, const Right<T>& b) {
  ptx::Mma<T>(&sum.x[0], a.r, b.r[0], b.r[1]);
  ptx::Mma<T>(&sum.x[4], a.r, b.r[2], b.r[3]);
}

template <typename T>
__device__ Block Product(const Left<T>& a, const Right<T>& b) {
  Block product{};
  AddProduct(product, a, b);
  return product;
}

template <typename T>
__device__ Left<T> Pack(const Block& block) {
  Left<T> packed;
#pragma unroll
  for (int i = 0; i < 4; ++i) packed.r[i] = PackPair<T>(block.x[2 * i], block.x[2 * i + 1]);
  return packed;
}

template <typename T>
__device__ float2 UnpackTwo(uint32_t pair) {
  if constexpr (std::is_same_v<T, __half>) {
    return __half22float2(reinterpret_cast<const __half2&>(pair));
  } else {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
  }
}

template <typename T>
__device__ Block Unpack(const Left<T>& packed) {
  return Block::Of([&](int e) {
    const float2 pair = UnpackTwo<T>(packed.r[e / 2]);
    return e % 2 == 0 ? pair.x : pair.y;
  });
}

// Raises the flag, if there is one, for an infinity or a NaN.
template <typename T>
__device__ void CheckFinite(const Left<T>& block, int32_t* overflow) {
  constexpr uint32_t kExponents = std::is_same_v<T, __half> ? 0x7c007c00 : 0x7f807f80;
  constexpr uint32_t kLowest = kExponents & ~(kExponents << 1);
  uint32_t carries = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) carries |= (block.r[i] & kExponents) + kLowest;
  if ((carries & 0x80008000) != 0 && overflow != nullptr) *overflow = recurrent::kOverflowed;
}

template <typename T>
__device__ Right<T> AsRight(const Left<T>& m) {
  return {m.r[0], m.r[2], m.r[1], m.r[3]};
}
template <typename T>
__device__ Left<T> AsLeft(const Right<T>& m) {
  return {m.r[0], m.r[2], m.r[1], m.r[3]};
}

// For a Left or a Right.
template <typename Operand>
__device__ Operand Transposed(const Operand& m) {
  return {ptx::Transpose(m.r[0]), ptx::Transpose(m.r[2]), ptx::Transpose(m.r[1]),
          ptx::Transpose(m.r[3])};
}

// What makes AddProduct add a m, rather than a m'.
template <typename T>
__device__ Right<T> Times(const Left<T>& m) {
  return Transposed(AsRight(m));
}

// Block (i, j) of a triangle in shared memory, for i >= j.
__device__ inline uint32_t AddressIn(const Triangle& triangle, int i, int j) {
  return ptx::SharedAddress(triangle.registers[Triangle::IndexOf(i, j)]);
}
template <typename T>
__device__ Right<T> Get(const Triangle& triangle, int i, int j) {
  Right<T> block;
  ptx::LoadMatrices(block.r, AddressIn(triangle, i, j) + ptx::LaneIndex() * sizeof(uint4));
  return block;
}
template <typename T>
__device__ Right<T> GetTransposed(const Triangle& triangle, int i, int j) {
  Left<T> block;
  ptx::LoadMatricesTransposed(block.r,
                              AddressIn(triangle, i, j) + ptx::LaneIndex() * sizeof(uint4));
  return AsRight(block);
}

// The triangle may be in any memory.
template <typename T>
__device__ void Put(Triangle& triangle, int i, int j, const Left<T>& block) {
#pragma unroll
  for (int m = 0; m < 4; ++m) {
    triangle.registers[Triangle::IndexOf(i, j)][m][ptx::LaneIndex()] = AsRight(block).r[m];
  }
}

// Zeroes what is above the diagonal, and in the second, the diagonal too.
__device__ inline Block Lower(const Block& block) {
  return Block::Of([&](int e) { return Block::ColumnOf(e) <= Block::RowOf(e) ? block.x[e] : 0; });
}
__device__ inline Block StrictlyLower(const Block& block) {
  return Block::Of([&](int e) { return Block::ColumnOf(e) < Block::RowOf(e) ? block.x[e] : 0; });
}

// Halving a block again and again parts every row r from every column c < r exactly once, into
// neighbouring segments of 2^level. This says whether element e is parted at that level.
inline constexpr int kLevels = 4;
__device__ inline bool IsPartedAt(int level, int e) {
  return Block::RowOf(e) > Block::ColumnOf(e) &&
         (Block::RowOf(e) ^ Block::ColumnOf(e)) >> level == 1;
}
__device__ inline Block PartedAt(int level, const Block& block) {
  return Block::Of([&](int e) { return IsPartedAt(level, e) ? block.x[e] : 0; });
}

}  // namespace attnd::cuda::chunked

#endif  // ATTND_KERNELS_CUDA_RECURRENT_CHUNKED_BLOCK_CUH_
