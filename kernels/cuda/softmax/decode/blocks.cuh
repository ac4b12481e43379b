// Blocks of keys or values in the decode kernel's shared memory, and the loads that fill them.

#ifndef ATTND_KERNELS_CUDA_SOFTMAX_DECODE_BLOCKS_CUH_
#define ATTND_KERNELS_CUDA_SOFTMAX_DECODE_BLOCKS_CUH_

#include "kernels/cuda/ptx/async_copy.cuh"
#include "kernels/cuda/ptx/stream.cuh"
#include "kernels/cuda/softmax/decode/job.cuh"

namespace attnd::cuda::decode {

inline constexpr int kWarpKeys = kPageTokens / kWarps;

// The rows of 64 tokens. The 16-byte vectors of each are shuffled by its number, so that ldmatrix
// meets no bank conflict.
template <int kRowBytes>
struct Block {
  static constexpr int kBytes = kPageTokens * kRowBytes;
  static constexpr int kLineVectors = std::min(8, kRowBytes / ptx::kCopyBytes);

  uint32_t address;

  __device__ uint32_t At(int row, int vector) const {
    const int shuffle = (row & 7) / (8 / kLineVectors);
    return address + row * kRowBytes + (vector ^ shuffle) * ptx::kCopyBytes;
  }

  // A warp copies its own 16 rows, in whole lines. This is a lane's first row, and its place there.
  __device__ static int OwnRow() {
    return threadIdx.x / ptx::kWarpThreads * kWarpKeys + ptx::LaneIndex() / kLineVectors;
  }
  __device__ static int OwnBytes() { return ptx::LaneIndex() % kLineVectors * ptx::kCopyBytes; }

  // `from` is that place in the source. Rows from `tokens` on, and bytes from `row_bytes` on,
  // become zeros: a weight of zero does not stop a NaN.
  __device__ void Fetch(const std::byte* from, uint32_t stride, int tokens, int row_bytes) const {
    const int rows_left = tokens - OwnRow();
    const int bytes_left = row_bytes - OwnBytes();
#pragma unroll
    for (int down = 0; down < kWarpKeys; down += ptx::kWarpThreads / kLineVectors) {
      const uint32_t to =
          At(OwnRow() + down % 8, OwnBytes() / ptx::kCopyBytes) + down / 8 * 8 * kRowBytes;
#pragma unroll
      for (int along = 0; along < kRowBytes; along += kLineVectors * ptx::kCopyBytes) {
        ptx::StreamAsyncOrZero(to + along, from + uint64_t{stride} * down + along,
                               down < rows_left && along < bytes_left);
      }
    }
  }
};

// Which block each of a job's steps has, in a form that stays in a few registers.
struct StepBlocks {
  int first;  // Less the step, as is the next.
  int second;
  int first_steps;
  softmax::BlockRun whole;

  __device__ explicit StepBlocks(const Job& job)
      : first(job.tile.runs.first.start + job.first_visit),
        second(job.tile.runs.second.start + job.first_visit - job.tile.runs.first.size()),
        first_steps(job.tile.runs.first.size() - job.first_visit),
        whole(job.tile.runs.whole) {}

  __device__ int operator[](int step) const { return step + (step < first_steps ? first : second); }
};

// Where one head's blocks are: in pages, or in tensors.
struct BlockSource {
  const std::byte* first;
  uint32_t place_bytes;
  uint32_t stride;

  __device__ static BlockSource Of(const softmax::Work& work, const Job& job, bool values) {
    const Geometry& g = work.geometry;
    const softmax::KeyStore& store = work.store;
    if (store.paged) {
      return {store.k + (values ? g.PageValues(job.kv_head) : g.PageKeys(job.kv_head)),
              kPageAlignment,
              static_cast<uint32_t>(values ? g.PageValueStride() : g.PageKeyStride())};
    }
    const softmax::Rows rows =
        softmax::HeadRows(values ? store.v : store.k, values ? store.v_strides : store.k_strides,
                          job.sequence.first_key, job.kv_head);
    const auto stride = static_cast<uint32_t>(rows.stride);
    return {rows.first, stride, stride};
  }

  template <typename Block>
  __device__ BlockSource ForThisLane() const {
    return {first + Block::OwnRow() * stride + Block::OwnBytes(), place_bytes, stride};
  }

  // A block's place is its page's, or else its first token.
  __device__ static uint32_t PlaceOf(const softmax::Work& work, const Job& job, int step) {
    const int key = job.VisitAt(step).block() * kPageTokens;
    return work.store.paged ? job.PlaceOf(key) : job.sequence.Stored(key);
  }

  __device__ const std::byte* At(uint32_t place) const {
    return first + uint64_t{place} * place_bytes;
  }
};

}  // namespace attnd::cuda::decode

#endif  // ATTND_KERNELS_CUDA_SOFTMAX_DECODE_BLOCKS_CUH_
