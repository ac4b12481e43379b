// One chunk of one value head, and where its matrices lie in global memory.

#ifndef ATTND_KERNELS_CUDA_RECURRENT_CHUNKED_CHUNK_CUH_
#define ATTND_KERNELS_CUDA_RECURRENT_CHUNKED_CHUNK_CUH_

#include "kernels/cuda/recurrent/chunked/block.cuh"

namespace attnd::cuda::chunked {

// Rows of 16-bit elements. Their length is a multiple of kVectorElements.
inline constexpr int kVectorElements = 8;
struct Matrix {
  std::byte* first;
  int stride;
  int rows;
  int columns;

  __device__ bool Holds(int row, int column) const { return row < rows && column < columns; }
  __device__ std::byte* At(int row, int column) const {
    return first + (row * stride + 2 * column);
  }
  // What is left without the rows and columns before these.
  __device__ Matrix From(int row, int column) const {
    return {At(row, column), stride, rows - row, columns - column};
  }

  // Zeros outside the matrix.
  template <typename Vector>
  __device__ Vector Load(int row, int column) const {
    return Holds(row, column) ? *reinterpret_cast<const Vector*>(At(row, column)) : Vector{};
  }

  // Block (i, j). Neighbouring lanes trade pairs, so that four write a whole 32-byte sector.
  template <typename T>
  __device__ void Store(int i, int j, const Left<T>& block) const {
    const bool odd = ptx::LaneIndex() % 2 != 0;
    const int row = i * kBlockSize + Block::RowOf(0);
    const int column = (odd ? 8 : 0) + ptx::LaneIndex() % 4 / 2 * 4;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint32_t low = block.r[half];
      const uint32_t high = block.r[half + 2];
      const uint32_t traded = __shfl_xor_sync(ptx::kAllLanes, odd ? low : high, 1);
      ptx::StoreIf(Holds(row + 8 * half, j * kBlockSize + column),
                   At(row + 8 * half, column) + 2 * j * kBlockSize,
                   {odd ? traded : low, odd ? high : traded});
    }
  }
};

class Chunk {
 public:
  // A sequence's first.
  __device__ Chunk(const Job& job, const recurrent::Sequence& sequence, int head)
      : g_(job.work.geometry),
        entry_(sequence.first_chunk * g_.value_heads + head),
        first_token_(sequence.first_token),
        tokens_left_(sequence.tokens),
        head_(head),
        query_head_(g_.QueryHead(head)),
        key_head_(g_.KeyHead(head)) {}

  __device__ Chunk Later(int chunks) const {
    Chunk later = *this;
    later.entry_ += chunks * g_.value_heads;
    later.first_token_ += chunks * kChunkTokens;
    later.tokens_left_ -= chunks * kChunkTokens;
    return later;
  }

  // The same tokens of a later value head that has the same query head and key head.
  __device__ Chunk Sibling(int heads) const {
    Chunk sibling = *this;
    sibling.entry_ += heads;
    sibling.head_ += heads;
    return sibling;
  }

  // The one with this entry in the job's records.
  __device__ static Chunk Find(const Job& job, int entry) {
    const recurrent::Work& work = job.work;
    const int chunk = entry / work.geometry.value_heads;
    int low = 0;
    for (int high = work.sequence_count; high - low > 1;) {
      const int middle = (low + high) / 2;
      (work.sequences[middle].first_chunk <= chunk ? low : high) = middle;
    }
    const recurrent::Sequence& sequence = work.sequences[low];
    return Chunk(job, sequence, entry % work.geometry.value_heads)
        .Later(chunk - sequence.first_chunk);
  }

  __device__ int entry() const { return entry_; }
  __device__ int tokens() const { return min(tokens_left_, kChunkTokens); }

  // A token's place among the [tokens, value_heads] of g and beta.
  __device__ int64_t IndexOf(int token) const {
    return int64_t{first_token_ + token} * g_.value_heads + head_;
  }

  // Its rows of one head of a call's tensor.
  __device__ Matrix Rows(const std::byte* tensor, int heads, int head, int dim) const {
    return {const_cast<std::byte*>(tensor) + (int64_t{first_token_} * heads + head) * (2 * dim),
            heads * 2 * dim, tokens(), dim};
  }
  __device__ Matrix LikeQueries(const std::byte* tensor) const {
    return Rows(tensor, g_.query_heads, query_head_, g_.key_dim);
  }
  __device__ Matrix LikeKeys(const std::byte* tensor) const {
    return Rows(tensor, g_.key_heads, key_head_, g_.key_dim);
  }
  __device__ Matrix LikeValues(const std::byte* tensor) const {
    return Rows(tensor, g_.value_heads, head_, g_.value_dim);
  }

  // Its entry in one of the records.
  __device__ Matrix KeyRecord(std::byte* record) const { return Record(record, g_.key_dim); }
  __device__ Matrix ValueRecord(std::byte* record) const { return Record(record, g_.value_dim); }
  // The StateTile that starts at this column and this channel.
  __device__ std::byte* StateRecord(std::byte* record, int column, int channel) const {
    return record + int64_t{entry_} * StateRecordBytes(g_) +
           2 * (column * PaddedKeyDim(g_) + channel * kTileSize);
  }
  __device__ float* ChannelRecord(float* record) const {
    return record + int64_t{entry_} * g_.key_dim;
  }

 private:
  __device__ Matrix Record(std::byte* record, int columns) const {
    return {record + int64_t{entry_} * (kChunkTokens * 2 * columns), 2 * columns, tokens(),
            columns};
  }

  const ScanGeometry& g_;
  int entry_;
  int first_token_;
  int tokens_left_;
  int head_;
  int query_head_;
  int key_head_;
};

}  // namespace attnd::cuda::chunked

#endif  // ATTND_KERNELS_CUDA_RECURRENT_CHUNKED_CHUNK_CUH_
