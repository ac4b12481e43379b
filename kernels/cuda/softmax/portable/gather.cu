// moba's forward pass with mma.sync, in time that follows the picks: bf16 and fp16 at dims up
// to 256, on any GPU.
//
// A tile is one chunk of one head, and up to 128 of the queries that picked it (64 at dim 256). The
// host can't know how many tiles there are, so thread blocks stay and claim them in order. A tile
// is attended as in attend.cu, and each row is then joined to its query's running sums:
//
//   a, b = exp(factor (each max - the greater))
//   out = a out + b own      sum = a sum + b own sum
//
// A query's chunks are joined in rising order, which fixes the bits of its result: a row waits for
// its turn, which the query's previous chunk gives it. That tile was claimed earlier, so it is
// running or done. The first chunk reads no sums, and the last writes the result instead.

#include <cuda/atomic>

#include "kernels/cuda/kernels.h"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/select/pickers.cuh"
#include "kernels/cuda/softmax/epilogue.cuh"
#include "kernels/cuda/softmax/portable/matrix.cuh"
#include "kernels/cuda/softmax/portable/shapes.h"

namespace attnd::cuda {
namespace portable {
namespace {

using ptx::kWarpThreads;
using softmax::MobaView;
using Turn = ::cuda::atomic_ref<int32_t, ::cuda::thread_scope_device>;

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpThreads;

// A bin is a head and a chunk.
struct Bin {
  int head;
  int chunk;
  int round;  // The heads of one round have their running sums at the same time.
};

// A round's heads take turns, so that a query's chunks are seldom in flight together.
__device__ Bin BinAt(const MobaView& view, int index) {
  const int round = index / (view.heads_in_round() * view.chunks());
  const int first_head = round * view.heads_in_round();
  const int heads = min(view.heads_in_round(), view.work.geometry.query_heads - first_head);
  const int within = index - first_head * view.chunks();
  return {first_head + within % heads, within / heads, round};
}

template <int kDim>
struct Shared {
  static constexpr int kBands = kDim == 256 ? 1 : 2;
  static constexpr int kRows = kWarps * kBands * kSide;

  Matrix<kRows, kDim> q;
  Matrix<kPageTokens, kDim> k;
  Matrix<kPageTokens, kDim> v;
  int32_t queries[kRows];
  int32_t previous[kRows];  // The query's pick before this chunk, or -1.
  bool is_last[kRows];

  softmax::Sequence sequence;
  int bin_index;     // The search for the next tile goes on from this bin,
  int tiles_before;  // which has this many before it.
  Bin bin;
  int first_picker;
  int rows;  // Zero once no tile is left.
};

template <typename T, int kDim, bool kExact>
class Gatherer {
 public:
  __device__ Gatherer(const softmax::Work& work, Shared<kDim>& shared)
      : work_(work), shared_(shared), first_row_(ptx::WarpIndex() * kWarpRows) {}

  __device__ void Run() {
    while (true) {
      if (first_row_ == 0) Claim();
      __syncthreads();
      if (shared_.rows == 0) return;
      ListPickers(view(), shared_.bin.head, shared_.bin.chunk, shared_.first_picker, shared_.rows,
                  shared_.queries);
      __syncthreads();
      Attend();
      Join();
      __syncthreads();
    }
  }

 private:
  static constexpr int kBands = Shared<kDim>::kBands;
  static constexpr int kRows = Shared<kDim>::kRows;
  static constexpr int kRowsInFlight = kDim == 256 ? 1 : 2;  // Of a thread's running sums.
  static constexpr int kWarpRows = kBands * kSide;

  __device__ int key_dim() const { return Dims<kDim, kExact>::Key(work_.geometry); }
  __device__ int value_dim() const { return Dims<kDim, kExact>::Value(work_.geometry); }

  __device__ MobaView view() const { return {work_, shared_.sequence}; }

  // One warp takes the next tile's number, and counts through the bins to it, 32 at a time.
  __device__ void Claim() {
    const MobaView moba = view();
    const int lane = ptx::LaneIndex();
    const int bins = work_.geometry.query_heads * moba.chunks();
    int index = shared_.bin_index + lane;
    int before = shared_.tiles_before;
    int tile = 0;
    if (lane == 0) tile = atomicAdd(moba.TilesClaimed(), 1);
    tile = __shfl_sync(ptx::kAllLanes, tile, 0);
    for (; index - lane < bins; index += kWarpThreads) {
      const Bin bin = BinAt(moba, min(index, bins - 1));
      const int pickers = index < bins ? moba.Pickers(bin.head, bin.chunk) : 0;
      const int tiles = CeilDiv(pickers, kRows);
      const int end = before + ptx::SumUpToLane(tiles);
      const bool found = tile >= end - tiles && tile < end;
      if (found) {
        shared_.bin_index = index;
        shared_.tiles_before = end - tiles;
        shared_.bin = bin;
        shared_.first_picker = (tile - (end - tiles)) * kRows;
        shared_.rows = min(kRows, pickers - shared_.first_picker);
      }
      if (__any_sync(ptx::kAllLanes, found)) return;
      before = __shfl_sync(ptx::kAllLanes, end, kWarpThreads - 1);
    }
    shared_.rows = 0;
  }

  __device__ int64_t IndexOf(int row) const {
    return work_.IndexOf(shared_.sequence, {shared_.bin.head, shared_.queries[row], true});
  }

  __device__ void FetchQueries() {
    constexpr int kRowCopies = kDim / kCopyElements;
    const int column = ptx::LaneIndex() % kRowCopies * kCopyElements;
    const softmax::Rows queries = work_.Queries(shared_.sequence, shared_.bin.head, 0);
#pragma unroll 4
    for (int row = ptx::LaneIndex() / kRowCopies; row < kWarpRows;
         row += kWarpThreads / kRowCopies) {
      const bool real = first_row_ + row < shared_.rows;
      const std::byte* query = queries[shared_.queries[real ? first_row_ + row : 0]];
      const int row_bytes = key_dim() * sizeof(T);
      ptx::CopyFromRow(shared_.q.Address(first_row_, column, {row, 0}), query, column * sizeof(T),
                       row_bytes, real);
    }
  }

  // The row that this lane keeps the books for, or -1.
  __device__ int OwnRow() const {
    const int row = first_row_ + ptx::LaneIndex();
    return ptx::LaneIndex() < kWarpRows && row < shared_.rows ? row : -1;
  }

  // Finds the query's picks on either side of this chunk, and starts its sums on their way to L2.
  __device__ void FindNeighbours(int row) {
    constexpr int kGroup = softmax::PickPolicy::kGroup;
    const int query = shared_.queries[row];
    const int chunks = view().chunks();
    const float* sums = view().SumsOf(shared_.bin.head)[query].values;
    for (int d = 0; d <= value_dim(); d += 32) ptx::Prefetch(sums + d);

    const auto* words =
        work_.pattern.picks.Words(shared_.sequence, shared_.bin.head, query / kGroup);
    const auto nearest = [&](int step) {
      constexpr int kInFlight = 8;
      for (int from = shared_.bin.chunk + step;; from += kInFlight * step) {
        uint32_t found = 0;
#pragma unroll
        for (int i = 0; i < kInFlight; ++i) {
          const int chunk = from + i * step;
          const bool inside = chunk >= 0 && chunk < chunks;
          found |= (inside ? words[chunk] >> query % kGroup & 1 : 1) << i;
        }
        if (found != 0) return from + (__ffs(found) - 1) * step;
      }
    };
    shared_.previous[row] = nearest(-1);
    shared_.is_last[row] = nearest(1) == chunks;
  }

  // Each barrier says both that one buffer is full and that the other is free.
  __device__ void Attend() {
    const Geometry& g = work_.geometry;
    const KeyRange range = work_.pattern.picks.KeysOf(shared_.sequence, shared_.bin.chunk);
    const int head = shared_.bin.head / g.group();
    const softmax::KeyStore& store = work_.store;
    const int first = shared_.sequence.first_key + range.start;
    softmax::Rows keys = softmax::HeadRows(store.k, store.k_strides, first, head);
    softmax::Rows values = softmax::HeadRows(store.v, store.v_strides, first, head);
    // Moves `from` on to its next block.
    const auto fetch = [&](Matrix<kPageTokens, kDim>& to, softmax::Rows& from, int dim, int count) {
      to.template Fetch<kThreads>(from, softmax::KeysBefore(count, 0), dim);
      from.first = from[kPageTokens];
      ptx::CommitCopies();
    };
    FetchQueries();
    fetch(shared_.k, keys, key_dim(), range.end - range.start);
    if (OwnRow() >= 0) FindNeighbours(OwnRow());

    Clear(out_);
#pragma unroll
    for (int band = 0; band < kBands; ++band) softmax_[band] = {};
#pragma unroll 1
    for (int left = range.end - range.start; left > 0; left -= kPageTokens) {
      ptx::WaitCopies();
      __syncthreads();
      fetch(shared_.v, values, value_dim(), left);
      float scores[kBands][kBlockScores];
      MultiplyRows<T>(scores, shared_.q, first_row_, shared_.k, 0);

      ptx::WaitCopies();
      __syncthreads();
      if (left > kPageTokens) fetch(shared_.k, keys, key_dim(), left - kPageTokens);
      if (left < kPageTokens || work_.logits.reshaped) [[unlikely]] {
        const softmax::KeyMask real = softmax::KeysBefore(left, 0);
#pragma unroll
        for (int band = 0; band < kBands; ++band) {
          if (work_.logits.reshaped) Reshape(work_.logits, scores[band]);
          ApplyMask(ThreadMaskOf(0, real) | ThreadMaskOf(1, real), scores[band]);
        }
      }
#pragma unroll
      for (int band = 0; band < kBands; ++band) {
        softmax_[band].Weigh(scores[band], out_[band], work_.logits.factor);
      }
      AddWeightedRows<T>(out_, scores, shared_.v, 0, 0);
    }
  }

  // A turn names the bin that was joined last. Between rounds it is minus the next round.
  __device__ void Join() {
    const MobaView moba = view();
    const Bin bin = shared_.bin;
    const auto turn_after = [&](int chunk) { return bin.head * moba.chunks() + chunk + 1; };
    const softmax::RunningSums sums = moba.SumsOf(bin.head);
    const int own = OwnRow();
    if (own >= 0) {
      const int awaited =
          shared_.previous[own] < 0 ? -bin.round : turn_after(shared_.previous[own]);
      const Turn turn(sums.Turn(shared_.queries[own]));
      while (turn.load(::cuda::memory_order_acquire) != awaited) __nanosleep(100);
    }
    __syncwarp();
#pragma unroll
    for (int first = 0; first < 2 * kBands; first += kRowsInFlight) {
      Earlier earlier[kRowsInFlight];
#pragma unroll
      for (int i = first; i < first + kRowsInFlight; ++i)
        earlier[i - first] = Load(sums, i / 2, i % 2);
      __syncwarp();
#pragma unroll
      for (int i = first; i < first + kRowsInFlight; ++i)
        JoinRow(sums, earlier[i - first], i / 2, i % 2);
    }
    __syncwarp();
    if (own >= 0) {
      Turn(sums.Turn(shared_.queries[own]))
          .store(shared_.is_last[own] ? -bin.round - 1 : turn_after(bin.chunk),
                 ::cuda::memory_order_release);
    }
  }

  // This thread's share of a row's running sums. They keep its columns in the order that it has.
  struct Earlier {
    float2 max_and_sum = {-INFINITY, 0};
    float4 columns[kDim / 16] = {};
  };

  // One of this thread's two rows in a band.
  __device__ int RowIn(int band, int half) const {
    return first_row_ + band * kSide + PlaceOfSum(2 * half).row;
  }

  __device__ Earlier Load(const softmax::RunningSums& sums, int band, int half) const {
    Earlier earlier;
    const int row = RowIn(band, half);
    if (row >= shared_.rows || shared_.previous[row] < 0) return earlier;
    const softmax::Partial saved = sums[shared_.queries[row]];
    const float4* columns = reinterpret_cast<float4*>(saved.values) + ptx::LaneIndex() % kQuadLanes;
    earlier.max_and_sum = __ldcg(reinterpret_cast<float2*>(saved.max));
#pragma unroll
    for (int i = 0; i < kDim / 16; ++i) {
      if (16 * i < value_dim()) earlier.columns[i] = __ldcg(&columns[i * kQuadLanes]);
    }
    return earlier;
  }

  __device__ void JoinRow(const softmax::RunningSums& sums, const Earlier& earlier, int band,
                          int half) {
    const int dim = value_dim();
    RowScale scale{earlier.max_and_sum.x, earlier.max_and_sum.y};
    const auto [a, b] = scale.Fold(softmax_[band].ScaleOf(half), work_.logits.factor);
    float* out = &out_[band][2 * half];
#pragma unroll
    for (int i = 0; i < kDim / 2; i += 8) {
      const float4 x = earlier.columns[i / 8];
      out[i] = a * x.x + b * out[i];
      out[i + 1] = a * x.y + b * out[i + 1];
      out[i + 4] = a * x.z + b * out[i + 4];
      out[i + 5] = a * x.w + b * out[i + 5];
    }

    const bool real = RowIn(band, half) < shared_.rows;
    const int row = real ? RowIn(band, half) : 0;
    const int lane = ptx::LaneIndex() % kQuadLanes;
    const bool done = real && shared_.is_last[row];
    WriteAnyRow(reinterpret_cast<T*>(work_.out) + IndexOf(row) * dim, done, out_[band], half,
                scale.Normaliser(), dim);
    if (done && lane == 0 && work_.lse != nullptr) {
      work_.lse[IndexOf(row)] = scale.Lse(work_.logits.factor);
    }
    if (!real || done) return;
    const softmax::Partial saved = sums[shared_.queries[row]];
    float4* columns = reinterpret_cast<float4*>(saved.values) + lane;
#pragma unroll
    for (int i = 0; i < kDim / 2; i += 8) {
      if (2 * i < dim) columns[i / 8 * kQuadLanes] = {out[i], out[i + 1], out[i + 4], out[i + 5]};
    }
    if (lane == 0) *reinterpret_cast<float2*>(saved.max) = {scale.max, scale.sum};
  }

  const softmax::Work& work_;
  Shared<kDim>& shared_;
  const int first_row_;

  OnlineSoftmax softmax_[kBands];
  float out_[kBands][kDim / 2];
};

template <typename T, int kDim, bool kExact>
__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    GatherKernel(const __grid_constant__ softmax::Work work) {
  extern __shared__ __align__(128) std::byte memory[];
  auto& shared = *reinterpret_cast<Shared<kDim>*>(memory);
  if (threadIdx.x == 0) {
    shared.sequence = work.sequences[blockIdx.y];
    shared.bin_index = shared.tiles_before = 0;
  }
  AwaitEarlierKernels();
  __syncthreads();
  Gatherer<T, kDim, kExact>(work, shared).Run();
}

template <typename T, int kDim, bool kExact>
cudaError_t LaunchDim(const softmax::Work& work, Chain& chain) {
  static_assert(sizeof(Shared<kDim>) <= kPortableSharedBytes, "Some GPUs have no more.");
  const int64_t tiles = int64_t{work.geometry.query_heads} *
                        CeilDiv(work.most_queries, Shared<kDim>::kRows) *
                        CeilDiv(work.most_keys, work.pattern.picks.chunk_tokens);
  const Grid grid{dim3(std::min<int64_t>(tiles, work.tiling.workers), work.sequence_count),
                  kThreads, sizeof(Shared<kDim>)};
  return Launch(chain, GatherKernel<T, kDim, kExact>, grid, work);
}

}  // namespace
}  // namespace portable

cudaError_t AttendGathered(const softmax::Work& work, Chain& chain) {
  return portable::WithDims(work.geometry, [&]<typename T>(T, auto dim, auto exact) {
    return portable::LaunchDim<T, dim(), exact()>(work, chain);
  });
}

}  // namespace attnd::cuda
