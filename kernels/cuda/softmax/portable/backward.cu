// The backward main loop with mma.sync and cp.async, for bf16 and fp16 at dims 64, 128 and 256.
// kernels/softmax/backward_work.h has its maths and its duties.
//
// A thread block of eight warps takes a tile of 128 keys, and steps through 64 queries at a time;
// at dim 256 both are halved. A warp keeps V, dK and dV for 16 keys in registers, since K, Q, dO
// and dS fill 99 KB of shared memory. At dim 256 two warps have the same keys, and half the columns
// of dK and dV each. A step has two phases, each ending at a barrier:
//
//   by key    S' = K Q'    dP' = V dO'    dV += P' dO    dK += dS' Q    and dS' to shared memory
//   by query  dS K, in patches of 32 queries, is added to the sums in global memory
//
// The next Q arrives during the whole step, and the next dO during its second phase.

#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/softmax/backward_kernels.h"
#include "kernels/cuda/softmax/epilogue.cuh"
#include "kernels/cuda/softmax/portable/matrix.cuh"
#include "kernels/cuda/softmax/portable/shapes.h"

namespace attnd::cuda {
namespace portable {
namespace {

using softmax::BackwardWork;
using softmax::SliceVisit;

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * ptx::kWarpThreads;
constexpr int kVisitsLookedUp = 128;

template <int kDim>
struct Shared {
  static constexpr int kBlocks = BackwardKeyBlocks(kDim);
  static constexpr int kQueries = 32 * kBlocks;  // In a step.

  Matrix<kPageTokens, kDim> k[kBlocks];
  Matrix<kQueries, kDim> q[2];
  Matrix<kQueries, kDim> d_out;
  Matrix<kPageTokens, kQueries> d_s[kBlocks];
  softmax::Statistics statistics;
  softmax::KeyMask visible[kBlocks][kQueries];  // Where the step is not whole.
  SliceVisit visits[kVisitsLookedUp];
  // These would take up registers.
  softmax::KeyTile tile;
  softmax::Sequence sequence;
};

// To two neighbouring floats in global memory.
__device__ void AddPair(float* to, float first, float second) {
#if __CUDA_ARCH__ >= 900
  atomicAdd(reinterpret_cast<float2*>(to), {first, second});
#else
  atomicAdd(to, first);
  atomicAdd(to + 1, second);
#endif
}

template <typename T, int kDim>
class KeyWarp {
 public:
  __device__ KeyWarp(const BackwardWork& work, Shared<kDim>& shared)
      : work_(work), shared_(shared), warp_(ptx::WarpIndex()) {}

  __device__ void Run() {
    LoadKeys();
    Clear(d_k_);
    Clear(d_v_);
    const int group = work_.forward.geometry.group();
    for (int member = 0; member < group; ++member) {
      const int visits = work_.VisitCount(shared_.tile, member);
      for (int first = 0; first < visits; first += kVisitsLookedUp) {
        const int count = min(kVisitsLookedUp, visits - first);
        __syncthreads();
        if (threadIdx.x < count) {
          shared_.visits[threadIdx.x] = work_.VisitAt(shared_.tile, member, first + threadIdx.x);
        }
        __syncthreads();
        Steps(shared_.tile.kv_head * group + member, count * kStepsInSlice);
      }
    }
    ptx::WaitCopies();
    Write(work_.gradients.d_k, d_k_[0], work_.scale());
    Write(work_.gradients.d_v, d_v_[0], 1);
  }

 private:
  static constexpr int kBlocks = Shared<kDim>::kBlocks;
  static constexpr int kQueries = Shared<kDim>::kQueries;
  static constexpr int kStepsInSlice = softmax::kSliceRows / kQueries;
  static constexpr int kBlockWarps = kWarps / kBlocks;
  static constexpr int kColumns = std::min(kDim, 128);  // Of this warp's dK and dV.
  // The first phase takes this many queries at a time, for want of registers.
  static constexpr int kChunk = kDim == 64 ? kQueries : kQueries / 2;
  static constexpr int kPatchRows = 32;
  static constexpr int kPatchColumns = kDim * (kQueries / kPatchRows) / kWarps;

  using Chunk = float[1][kChunk / 2];

  // This warp's block of the tile, its first key in that, and its first column.
  __device__ int block() const { return warp_ / kBlockWarps; }
  __device__ int key() const { return warp_ * kSide % kPageTokens; }
  __device__ int column() const { return warp_ % kBlockWarps / (kPageTokens / kSide) * kColumns; }

  __device__ SliceVisit VisitOf(int step) const { return shared_.visits[step / kStepsInSlice]; }
  __device__ static int RowInSlice(int step) { return step % kStepsInSlice * kQueries; }
  __device__ int FirstQuery(int step) const {
    return VisitOf(step).first_query() + RowInSlice(step);
  }

  // Slots that hold no key become zeros, since a weight of zero does not stop a NaN.
  __device__ void LoadKeys() {
    const softmax::Work& forward = work_.forward;
    const softmax::Sequence& sequence = shared_.sequence;
    const softmax::KeyTile& tile = shared_.tile;
    softmax::KeyMask own = 0;
#pragma unroll 1
    for (int i = 0; i < kBlocks; ++i) {
      const int at = tile.first_block + i;
      const softmax::KeyMask filled =
          at < sequence.key_blocks() ? forward.pattern.Filled(sequence, at) : 0;
      shared_.k[i].template Fetch<kThreads>(
          forward.store.Keys(forward.geometry, sequence, tile.kv_head, at * kPageTokens), filled);
      if (i == block()) own = filled;
    }

    const softmax::Rows v = forward.store.Values(forward.geometry, sequence, tile.kv_head,
                                                 (tile.first_block + block()) * kPageTokens);
#pragma unroll
    for (int i = 0; i < kDim / 4; ++i) {
      const Place place = PlaceOfSum(2 * i);
      const int row = key() + place.row;
      v_[i / 4][i % 4] = (own >> row & 1) != 0
                             ? *reinterpret_cast<const uint32_t*>(v[row] + place.column * sizeof(T))
                             : 0;
    }
  }

  // The round before the first step only fetches.
  __device__ void Steps(int head, int count) {
#pragma unroll 1
    for (int step = -1; step < count; ++step) {
      const int next = step + 1;
      if (next < count) FetchQueries(head, next);
      if (step >= 0) ByKey(step);
      __syncthreads();
      if (next < count) FetchRest(head, next);
      ptx::CommitCopies();
      if (step >= 0) ByQuery(head, step);
      ptx::WaitCopies();
      __syncthreads();
    }
  }

  __device__ softmax::KeyMask RealRows(int step) const {
    return softmax::KeysBefore(shared_.sequence.queries - FirstQuery(step), 0);
  }

  __device__ void FetchQueries(int head, int step) {
    shared_.q[step & 1].template Fetch<kThreads>(
        work_.forward.Queries(shared_.sequence, head, FirstQuery(step)), RealRows(step));
  }

  __device__ void FetchRest(int head, int step) {
    const softmax::Sequence& sequence = shared_.sequence;
    const SliceVisit visit = VisitOf(step);
    shared_.d_out.template Fetch<kThreads>(work_.OutGradients(sequence, head, FirstQuery(step)),
                                           RealRows(step));
    if (const int at = threadIdx.x * ptx::kCopyBytes; at < sizeof(softmax::Statistics)) {
      const auto& from = work_.StatisticsOf(shared_.tile.first_slice + visit.slice(), head);
      ptx::CopyAsync(ptx::SharedAddress(&shared_.statistics) + at,
                     reinterpret_cast<const std::byte*>(&from) + at);
    }

    const int i = threadIdx.x / kQueries;
    if (i < kBlocks && visit.Sees(i) && !visit.SeesWhole(i)) [[unlikely]] {
      const int query = FirstQuery(step) + threadIdx.x % kQueries;
      shared_.visible[i][threadIdx.x % kQueries] =
          query < sequence.queries
              ? work_.forward.pattern.Visible(sequence, head, query, shared_.tile.first_block + i)
              : 0;
    }
  }

  __device__ void ByKey(int step) {
    const SliceVisit visit = VisitOf(step);
    const auto& q = shared_.q[step & 1];
    const int queries = visit.Sees(block()) ? kQueries : 0;
#pragma unroll 1
    for (int query = 0; query < queries; query += kChunk) {
      Chunk p;
      Chunk d_s;
      MultiplyRows<T>(p, shared_.k[block()], key(), q, query);
      MultiplyRows<T>(d_s, v_, shared_.d_out, query);
      Differentiate(p[0], d_s[0], RowInSlice(step), query, visit.SeesWhole(block()));
      if (column() == 0) shared_.d_s[block()].template Store<T>(d_s[0], key(), query);
      AddWeightedRows<T>(d_v_, p, shared_.d_out, query, column());
      AddWeightedRows<T>(d_k_, d_s, q, query, column());
    }
  }

  // Turns S' and dP' into P' and dS'.
  __device__ void Differentiate(float (&p)[kChunk / 2], float (&d_s)[kChunk / 2], int first_row,
                                int query, bool whole) const {
    const softmax::Logits& logits = work_.forward.logits;
    const auto of_query = [&](const float* values, int i) {
      const float2 pair = *reinterpret_cast<const float2*>(
          &values[first_row + query + PlaceOfSum(i / 2 * 2).column]);
      return i % 2 == 0 ? pair.x : pair.y;
    };
#pragma unroll
    for (int i = 0; i < kChunk / 2; ++i) d_s[i] -= of_query(shared_.statistics.delta, i);

    if (!whole || logits.reshaped) [[unlikely]] {
      if (logits.reshaped) Reshape(logits, p);
#pragma unroll
      for (int i = 0; i < kChunk / 2; ++i) {
        if (logits.capped) d_s[i] *= 1 - p[i] * p[i];
        const Place place = PlaceOfSum(i);
        const auto* visible =
            reinterpret_cast<const uint16_t*>(&shared_.visible[block()][query + place.column]);
        if (!whole && (visible[key() / kSide] >> place.row & 1) == 0) p[i] = -INFINITY;
      }
    }

    // No weight is over 1, but the rounding of a huge lse could make one overflow.
    const float slope = logits.factor * softmax::kLog2E;
#pragma unroll
    for (int i = 0; i < kChunk / 2; ++i) {
      p[i] = ptx::Exp2(fminf(fmaf(p[i], slope, -of_query(shared_.statistics.lse, i)), 0));
      d_s[i] *= p[i];
    }
  }

  __device__ void ByQuery(int head, int step) const {
    const SliceVisit visit = VisitOf(step);
    if (!visit.seen()) return;
    const int first_row = warp_ * kPatchColumns / kDim * kPatchRows;
    const int first_column = warp_ * kPatchColumns % kDim;
    float sums[kPatchRows / kSide][kPatchColumns / 2];
    Clear(sums);
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) {
      if (visit.Sees(i)) {
        AddColumnProducts<T>(sums, shared_.d_s[i], first_row, shared_.k[i], first_column);
      }
    }

    const int query = FirstQuery(step) + first_row + PlaceOfSum(0).row;
    const int rows_left = shared_.sequence.queries - query;
    float* to = work_.QuerySum(shared_.sequence, head, query) + first_column + PlaceOfSum(0).column;
#pragma unroll
    for (int row = 0; row < kPatchRows; row += 8) {
      if (row >= rows_left) break;
#pragma unroll
      for (int n = 0; n < kPatchColumns; n += 8) {
        const float* pair = &sums[row / kSide][n / 2 + row % kSide / 4];
        AddPair(to + row * kDim + n, pair[0], pair[1]);
      }
    }
  }

  __device__ void Write(std::byte* tensor, const float (&sums)[kColumns / 2], float scale) const {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int at =
          (shared_.tile.first_block + block()) * kPageTokens + key() + PlaceOfSum(2 * row).row;
      const int64_t index = work_.KeyIndex(shared_.sequence, shared_.tile.kv_head, at);
      WriteRow(reinterpret_cast<T*>(tensor) + index * kDim + column(), at < shared_.sequence.keys,
               sums, row, scale);
    }
  }

  const BackwardWork& work_;
  Shared<kDim>& shared_;
  const uint32_t warp_;

  uint32_t v_[kDim / kSide][4];
  float d_k_[1][kColumns / 2];
  float d_v_[1][kColumns / 2];
};

template <typename T, int kDim>
__global__ void __launch_bounds__(kThreads, 1)
    BackwardKernel(const __grid_constant__ BackwardWork work) {
  extern __shared__ __align__(128) std::byte memory[];
  auto& shared = *reinterpret_cast<Shared<kDim>*>(memory);
  if (threadIdx.x == 0) {
    shared.tile = work.tiles[blockIdx.x];
    shared.sequence = work.forward.sequences[shared.tile.sequence];
  }
  AwaitEarlierKernels();
  __syncthreads();
  KeyWarp<T, kDim>(work, shared).Run();
}

template <typename T, int kDim>
cudaError_t LaunchDim(const BackwardWork& work, Chain& chain) {
  static_assert(sizeof(Shared<kDim>) <= kMostSharedBytes, "Some GPUs have no more.");
  const Grid grid{dim3(work.tile_count), kThreads, sizeof(Shared<kDim>)};
  return Launch(chain, BackwardKernel<T, kDim>, grid, work);
}

template <typename T>
cudaError_t LaunchElement(const BackwardWork& work, Chain& chain) {
  const int dim = work.forward.geometry.key_dim;
  if (dim == 64) return LaunchDim<T, 64>(work, chain);
  if (dim == 256) return LaunchDim<T, 256>(work, chain);
  return LaunchDim<T, 128>(work, chain);
}

}  // namespace
}  // namespace portable

cudaError_t BackwardPortable(const softmax::BackwardWork& work, Chain& chain) {
  if (work.forward.geometry.dtype == DType::kFloat16)
    return portable::LaunchElement<__half>(work, chain);
  return portable::LaunchElement<__nv_bfloat16>(work, chain);
}

}  // namespace attnd::cuda
