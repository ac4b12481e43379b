// 64 x 64 pieces of 16-bit matrices in shared memory.

#ifndef ATTND_KERNELS_CUDA_RECURRENT_CHUNKED_TILE_CUH_
#define ATTND_KERNELS_CUDA_RECURRENT_CHUNKED_TILE_CUH_

#include "kernels/cuda/ptx/async_copy.cuh"
#include "kernels/cuda/ptx/wgmma.cuh"
#include "kernels/cuda/recurrent/chunked/chunk.cuh"
#include "kernels/cuda/recurrent/chunked/linear.cuh"

namespace attnd::cuda::chunked {

// A row's 16-byte vectors are permuted by the row's number, so that any 8 x 8 matrix spans all the
// banks. Tiles that follow each other make a wider matrix: a block's column may run past the first.
template <typename T>
class alignas(128) Tile {
 public:
  // From a whole team. What lies outside the matrix becomes zeros.
  __device__ void StartLoad(const Matrix& from) {
    const std::byte* source = from.At(OwnRow(0), OwnColumn());
#pragma unroll
    for (int i = 0; i < kOwnVectors; ++i, source += kRowsAtOnce * from.stride) {
      ptx::CopyAsyncOrZero(ptx::SharedAddress(&Own(i)), source, from.Holds(OwnRow(i), OwnColumn()));
    }
  }

  // From a whole team. Each thread stores what it would load.
  __device__ void Store(const Matrix& to, int32_t* overflow) {
    Left<T> vectors[kOwnVectors];
#pragma unroll
    for (int i = 0; i < kOwnVectors; ++i) vectors[i] = Own(i);
    std::byte* target = to.At(OwnRow(0), OwnColumn());
#pragma unroll
    for (int i = 0; i < kOwnVectors; ++i, target += kRowsAtOnce * to.stride) {
      if (to.Holds(OwnRow(i), OwnColumn())) *reinterpret_cast<Left<T>*>(target) = vectors[i];
    }
    if (overflow == nullptr) return;
#pragma unroll
    for (int i = 0; i < kOwnVectors; ++i) CheckFinite(vectors[i], overflow);
  }

  // Applies `linear`'s feature map to what this thread loaded, so it needs no barrier first.
  __device__ void EluPlusOne(int rows, int columns) {
    Left<T> vectors[kOwnVectors];
#pragma unroll
    for (int i = 0; i < kOwnVectors; ++i) vectors[i] = Own(i);
#pragma unroll
    for (int i = 0; i < kOwnVectors; ++i) {
      const Left<T> mapped = chunked::EluPlusOne(vectors[i]);
      if (OwnRow(i) < rows && OwnColumn() < columns) Own(i) = mapped;
    }
  }

  // Block (i, j), or its transpose, as either operand.
  __device__ Left<T> LeftAt(int i, int j) const {
    Left<T> block;
    ptx::LoadMatrices(block.r, DownThenAcross(i, j));
    return block;
  }
  __device__ Right<T> RightAt(int i, int j) const {
    Right<T> block;
    ptx::LoadMatrices(block.r, AcrossThenDown(i, j));
    return block;
  }
  __device__ Left<T> TransposedLeftAt(int i, int j) const {
    Left<T> block;
    ptx::LoadMatricesTransposed(block.r, AcrossThenDown(i, j));
    return block;
  }
  __device__ Right<T> TransposedRightAt(int i, int j) const {
    Right<T> block;
    ptx::LoadMatricesTransposed(block.r, DownThenAcross(i, j));
    return block;
  }

  // The reverse of LeftAt. sm_90.
  __device__ void Set(int i, int j, const Left<T>& block) {
    ptx::StoreMatrices(DownThenAcross(i, j), block.r);
  }

  // The reverse of TransposedLeftAt, for the first tile's blocks.
  template <bool kHopper>
  __device__ void SetTransposed(int i, int j, const Left<T>& block) {
    if constexpr (kHopper) {
      ptx::StoreMatricesTransposed(AcrossThenDown(i, j), block.r);
    } else {
      const Left<T> upright = Transposed(block);
      const int row = Block::RowOf(0);
#pragma unroll
      for (int m = 0; m < 4; ++m) {
        rows_[i * kBlockSize + m % 2 * 8 + row][(2 * j + m / 2) ^ row].r[ptx::LaneIndex() % 4] =
            upright.r[m];
      }
    }
  }

  // For wgmma, which undoes the permutation itself: the bytes to a row or a column of blocks.
  __device__ static constexpr uint32_t RowOffset(int i) { return i * sizeof(Tile) / kBlocks; }
  __device__ static constexpr uint32_t ColumnOffset(int j) {
    return j / kBlocks * sizeof(Tile) + j % kBlocks * kBlockSize * sizeof(T);
  }

 private:
  static constexpr int kRowVectors = kTileSize / kVectorElements;
  static constexpr int kRowsAtOnce = kThreads / kRowVectors;
  static constexpr int kOwnVectors = kTileSize / kRowsAtOnce;

  __device__ static int OwnRow(int i) { return TeamThread() / kRowVectors + i * kRowsAtOnce; }
  __device__ static int OwnColumn() { return threadIdx.x % kRowVectors * kVectorElements; }
  __device__ Left<T>& Own(int i) {
    return rows_[OwnRow(i)][threadIdx.x % kRowVectors ^ OwnRow(0) % kRowVectors];
  }

  // A lane's address for ldmatrix, for each order of a block's four 8 x 8 matrices.
  __device__ uint32_t DownThenAcross(int i, int j) const {
    return Address(i, j, threadIdx.x % 16, threadIdx.x / 16 % 2);
  }
  __device__ uint32_t AcrossThenDown(int i, int j) const {
    return Address(i, j, threadIdx.x % 8 + threadIdx.x / 16 % 2 * 8, threadIdx.x / 8 % 2);
  }
  __device__ uint32_t Address(uint32_t i, uint32_t j, uint32_t row, uint32_t half) const {
    const uint32_t vector = (j % kBlocks * 2 + half) ^ row % kRowVectors;
    return ptx::SharedAddress(this) + (row * kRowVectors + vector) * ptx::kCopyBytes +
           (j / kBlocks * kTileSize + i * kBlockSize) * uint32_t{sizeof(rows_[0])};
  }

  Left<T> rows_[kTileSize][kRowVectors];
};

// 64 columns by 64 channels of S', laid out alike in a record and in shared memory. Each register
// of a warp is 128 bytes in a row, so a scan writes whole lines with no shuffle.
template <typename T>
struct alignas(128) StateTile {
  __device__ void Set(int i, int j, const Left<T>& block) {
#pragma unroll
    for (int m = 0; m < 4; ++m) __stcg(&registers[i][j][m][ptx::LaneIndex()], block.r[m]);
  }

  // As Tile's.
  __device__ Right<T> TransposedRightAt(int i, int j) const {
    Right<T> block;
    ptx::LoadMatricesTransposed(
        block.r, ptx::SharedAddress(registers[i][j]) + ptx::LaneIndex() * sizeof(uint4));
    return block;
  }

  // For wgmma, as a B that sums over its rows. They are as far apart as a Tile's.
  __device__ ptx::SharedMatrix AsRight() const {
    constexpr uint32_t kSquareBytes = sizeof(registers[0][0][0]);
    return ptx::SharedMatrix::OfSquares(this, kSquareBytes, 2 * kSquareBytes);
  }

  uint32_t registers[kBlocks][kBlocks][4][ptx::kWarpThreads];
};

// wgmma runs on by itself, so the compiler must leave its registers alone until it is waited for.
template <typename Registers, int kCount>
__device__ void PinAll(Registers (&all)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    auto& [registers] = all[i];
    ptx::Pin(registers);
  }
}

// Copies whole vectors as they lie, from a whole team.
__device__ inline void StartCopy(void* shared, const void* global, int bytes) {
#pragma unroll
  for (int first = 0; first < bytes; first += kThreads * ptx::kCopyBytes) {
    const int at = first + TeamThread() * ptx::kCopyBytes;
    if (at < bytes) {
      ptx::CopyAsync(ptx::SharedAddress(shared) + at, static_cast<const std::byte*>(global) + at);
    }
  }
}

// Waits for this thread's copies.
__device__ inline void FinishCopies() {
  ptx::CommitCopies();
  ptx::WaitCopies();
}

}  // namespace attnd::cuda::chunked

#endif  // ATTND_KERNELS_CUDA_RECURRENT_CHUNKED_TILE_CUH_
