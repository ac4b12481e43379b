// What a thread block of a decode kernel does before and after its main loop. It runs once, so it
// is compiled once, for any type and dim. A warpgroup's worth of threads calls each function.

#ifndef ATTND_KERNELS_CUDA_SOFTMAX_DECODE_JOB_CUH_
#define ATTND_KERNELS_CUDA_SOFTMAX_DECODE_JOB_CUH_

#include <algorithm>

#include "kernels/cuda/ptx/barrier.cuh"
#include "kernels/cuda/softmax/decode/shapes.h"
#include "kernels/cuda/softmax/int8/row.cuh"
#include "kernels/cuda/softmax/merge.cuh"
#include "kernels/cuda/softmax/modifiers.cuh"

namespace attnd::cuda::decode {

inline constexpr int kWarps = ptx::kWarpgroupWarps;
inline constexpr int kThreads = ptx::kWarpgroupThreads;

// A short page table travels with the launch, which is the quickest way to the GPU.
class FewPages {
 public:
  // `pages` is the host's copy of the work's table.
  FewPages(const softmax::Work& work, const uint32_t* pages) {
    if (work.store.page_count <= kMost) std::copy_n(pages, work.store.page_count, pages_);
  }

  __device__ const uint32_t* OrTable(const softmax::KeyStore& store) const {
    return store.page_count <= kMost ? pages_ : store.pages;
  }

 private:
  static constexpr int kMost = 512;

  uint32_t pages_[kMost];
};

// A thread block's tile, or its part of one. A step is a block of keys.
struct Job {
  softmax::Tile tile;
  softmax::Sequence sequence;
  const uint32_t* pages;
  int first_visit;
  int steps;
  int kv_head;
  int rows;

  // The tile is found through three tables in turn, so each is first asked into L2, as is each
  // sector of the page table.
  __device__ static Job Find(const softmax::Work& work, const FewPages& few) {
    const int64_t index = int64_t{threadIdx.x} * gridDim.x + blockIdx.x;
    if (index < 2 * work.sequence_count + 1) {
      ptx::Prefetch(&work.tiles[index]);
      ptx::Prefetch(&work.sequences[index / 2]);
    }
    if (index < CeilDiv(work.store.page_count, 8)) ptx::Prefetch(&work.store.pages[index * 8]);
    const softmax::Tile tile = work.TileAt(blockIdx.x);
    const softmax::Sequence sequence = work.sequences[tile.sequence];
    const softmax::BlockRun visits = work.VisitsOf(tile);
    return {.tile = tile,
            .sequence = sequence,
            .pages = few.OrTable(work.store) + sequence.first_key,
            .first_visit = visits.start,
            .steps = visits.size(),
            .kv_head = tile.head / work.geometry.group(),
            .rows = work.RealRows(sequence, tile)};
  }

  __device__ softmax::Visit VisitAt(int step) const { return tile.runs[first_visit + step]; }

  // Where the page with a key is, in units of kPageAlignment.
  __device__ uint32_t PlaceOf(int key) const { return pages[sequence.Stored(key) / kPageTokens]; }

  // The keys that it must store before it loads them: the new ones in its blocks.
  __device__ KeyRange NewKeys(const softmax::Work& work) const {
    if (work.store.new_k == nullptr || steps == 0) return {};
    return {max(sequence.settled_keys, VisitAt(0).block() * kPageTokens),
            min(sequence.keys, (VisitAt(steps - 1).block() + 1) * kPageTokens)};
  }

  // Their blocks are its last. This is `steps` if there are none.
  __device__ int FirstNewStep(const softmax::Work& work) const {
    const KeyRange keys = NewKeys(work);
    if (keys.start >= keys.end) return steps;
    return steps - (CeilDiv(keys.end, kPageTokens) - keys.start / kPageTokens);
  }
};

// Half of the warps store keys, and half values. `line` is as for RowPiece::Rotate.
template <bool kInt8>
__device__ void StoreNewKeys(const softmax::Work& work, const Job& job, float* line) {
  const Geometry& g = work.geometry;
  const softmax::KeyStore& store = work.store;
  const int warp = ptx::WarpIndex() % kWarps;
  const bool of_keys = warp % 2 == 0;
  if (!of_keys && g.is_latent()) return;
  const int head = job.kv_head;
  const int dim = of_keys ? g.key_dim : g.value_dim;
  const KeyRange keys = job.NewKeys(work);
  const softmax::Rows from = softmax::HeadRows(
      of_keys ? store.new_k : store.new_v, of_keys ? store.k_strides : store.v_strides,
      job.sequence.first_new_key + keys.start - job.sequence.settled_keys, head);
  const int at_once = kInt8 ? int8::RowPiece::RowsInWarp(dim) : 1;
#pragma unroll 1
  for (int first = keys.start + warp / 2 * at_once; first < keys.end; first += 2 * at_once) {
    int8::RowPiece piece(dim);
    const int wanted = first + (kInt8 ? piece.row() : 0);
    const int key = min(wanted, keys.end - 1);
    const int slot = key % kPageTokens;
    std::byte* page = const_cast<std::byte*>(store.k) + job.PlaceOf(key) * kPageAlignment;
    std::byte* row = page + (of_keys ? g.PageKeys(head) + slot * g.PageKeyStride()
                                     : g.PageValues(head) + slot * g.PageValueStride());
    if constexpr (kInt8) {
      auto* scales = reinterpret_cast<uint16_t*>(
          page + (of_keys ? g.PageKeyScales(head) : g.PageValueScales(head)));
      piece.Load(g.dtype, from[key - keys.start]);
      piece.Rotate(int8::Direction::kForth, line);
      piece.Encode(wanted == key ? row : nullptr, scales + slot);
    } else {
      for (int i = ptx::LaneIndex(); i < dim / 8; i += ptx::kWarpThreads) {
        reinterpret_cast<uint4*>(row)[i] =
            reinterpret_cast<const uint4*>(from[key - keys.start])[i];
      }
    }
  }
}

// A score of one of the tile's rows, with its bias and its penalty unless it has been masked.
__device__ __noinline__ inline float AddTerms(const softmax::Work& work, const Job& job, int row,
                                              int block, int slot, float score) {
  if (row >= job.rows || score == -INFINITY) return score;
  const softmax::Row place = work.RowOf(job.sequence, job.tile, row);
  return WithTerms(work, work.TermsOf(job.sequence, place.head, place.query),
                   block * kPageTokens + slot, score);
}

// Rows in shared memory, one for each of a tile's real ones.
struct StagedRows {
  std::byte* first;
  int stride;

  template <typename T>
  __device__ T* At(int row) const {
    return reinterpret_cast<T*>(first + row * stride);
  }
};

// Calls move(piece, row, place) with each of the tile's rows in turn, or with a row past its last.
template <typename Move>
__device__ void ForEachRow(const softmax::Work& work, const Job& job, int dim, Move move) {
  int8::RowPiece piece(dim);
  const int at_once = int8::RowPiece::RowsInWarp(dim);
#pragma unroll 1
  for (int first = ptx::WarpIndex() * at_once; first < job.rows; first += kWarps * at_once) {
    const int row = first + piece.row();
    softmax::Row place = work.RowOf(job.sequence, job.tile, row);
    place.real = row < job.rows;
    move(piece, row, place);
  }
}

// For int8 pages. They come out in bfloat16.
__device__ __noinline__ inline void RotateQueries(const softmax::Work& work, const Job& job,
                                                  StagedRows to, float* line) {
  const Geometry& g = work.geometry;
  ForEachRow(work, job, g.key_dim, [&](int8::RowPiece& piece, int row, softmax::Row place) {
    piece.Load(g.dtype,
               place.real ? work.Queries(job.sequence, place.head, place.query).first : nullptr);
    piece.Rotate(int8::Direction::kForth, line);
    piece.Store(DType::kBFloat16, place.real ? to.At<void>(row) : nullptr);
  });
}

// From floats that are normalised.
__device__ __noinline__ inline void WriteResults(const softmax::Work& work, const Job& job,
                                                 StagedRows from, float* line) {
  const Geometry& g = work.geometry;
  ForEachRow(work, job, g.value_dim, [&](int8::RowPiece& piece, int row, softmax::Row place) {
    piece.Load(DType::kFloat32, place.real ? from.At<void>(row) : nullptr);
    if (g.is_int8()) piece.Rotate(int8::Direction::kBack, line);
    std::byte* out = work.out + work.IndexOf(job.sequence, place) * g.Bytes(1, g.value_dim);
    piece.Store(g.dtype, place.real ? out : nullptr);
  });
}

// Once the part's results are written. If it is its tile's last to end, this folds them all into
// normalised floats, writes their lse, and returns true.
__device__ __noinline__ inline bool MergeIfLast(const softmax::Work& work, const Job& job,
                                                Counters& counters, StagedRows to) {
  __syncthreads();
  const bool is_last =
      threadIdx.x == 0 && ptx::IsLastOf(job.tile.parts, counters.parts_done[job.tile.merge]);
  if (__syncthreads_or(is_last) == 0) return false;
  const int quads = work.geometry.value_dim / 4;
#pragma unroll 1
  for (int i = threadIdx.x; i < job.rows * quads; i += kThreads) {
    const int row = i / quads;
    to.At<float4>(row)[i % quads] = FoldColumns<kPartsInRound>(
        work, job.sequence, job.tile, RealRowAt(work, job.tile, row), i % quads * 4);
  }
  return true;
}

}  // namespace attnd::cuda::decode

#endif  // ATTND_KERNELS_CUDA_SOFTMAX_DECODE_JOB_CUH_
