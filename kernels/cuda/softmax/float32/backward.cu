// The backward main loop in float32 on the tensor cores, at dims up to 256, on any GPU.
// kernels/plan/softmax/backward_work.h has its maths and its duties.
//
// A thread block of four warps takes a block of keys, and steps through 32 queries at a time, or 16
// beyond dim 64. A step has two phases, and the next queries arrive during the second:
//
//   S' = K Q'    dP' = V dO'    dV += P' dO    dK += dS' Q      A warp has 16 keys.
//   dQ = dS K                                                   A warp has 16 rows and 32 columns.
//
// At dim 256 it takes the block's halves in turn, and two warps each have half of a key's columns.
// Shared memory is then so full that dS takes the place of dO, and the next queries wait.

#include "kernels/cuda/softmax/backward_kernels.h"
#include "kernels/cuda/softmax/epilogue.cuh"
#include "kernels/cuda/softmax/float32/matrix.cuh"
#include "kernels/cuda/softmax/float32/shapes.h"
#include "kernels/cuda/softmax/fragment_modifiers.cuh"
#include "kernels/cuda/softmax/rounds.cuh"

namespace attnd::cuda {
namespace float32 {
namespace {

using softmax::BackwardWork;

// A query's Statistics, and the keys that it sees.
struct QueryNote {
  float lse;
  float delta;
  float shift;
  softmax::KeyMask visible;
};

template <int kDim>
struct Shared {
  static constexpr bool kWide = kDim == 256;
  static constexpr int kQueries = kDim == 64 ? 32 : 16;  // In a step.
  static constexpr int kKeys = kWide ? kPageTokens / 2 : kPageTokens;
  using Scores = Matrix<kQueries, kKeys>;

  __device__ Scores& d_s() {
    if constexpr (kWide) {
      return reinterpret_cast<Scores&>(d_out);
    } else {
      return scores;
    }
  }

  Matrix<kKeys, kDim> k;
  Matrix<kKeys, kDim> v;
  Matrix<kQueries, kDim> q;
  Matrix<kQueries, kDim> d_out;
  std::conditional_t<kWide, std::byte, Scores> scores;
  QueryNote notes[kQueries];
  // These would take up registers.
  softmax::KeyTile tile;
  softmax::Sequence sequence;
};

template <int kDim, bool kModifies>
class KeyWarp {
 public:
  // It takes the keys of the block from `first_slot` on.
  __device__ KeyWarp(const BackwardWork& work, Shared<kDim>& shared, int first_slot)
      : work_(work),
        g_(work.forward.geometry),
        shared_(shared),
        warp_(ptx::WarpIndex()),
        first_slot_(first_slot) {}

  __device__ void Run() {
    FetchKeys();
    if constexpr (kModifies) {
      modifiers_.Begin(work_.forward,
                       shared_.tile.first_block * kPageTokens + first_slot_ + first_row());
    }
#pragma unroll 1
    for (int member = 0; member < g_.group(); ++member) {
      const int count = work_.VisitCount(shared_.tile, member);
#pragma unroll 1
      for (int index = 0; index < count; ++index)
        Visit(member, work_.VisitAt(shared_.tile, member, index));
    }
    AddToQueries();
    ptx::WaitCopies();
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int key = first_slot_ + first_row() + PlaceOfSum(2 * row).row;
      WriteKeyGradient<float>(work_, shared_.sequence, shared_.tile, /*of_values=*/true, key,
                              first_column(), d_v_, row);
      WriteKeyGradient<float>(work_, shared_.sequence, shared_.tile, /*of_values=*/false, key,
                              first_column(), d_k_, row);
    }
  }

 private:
  static constexpr int kQueries = Shared<kDim>::kQueries;
  static constexpr bool kWide = Shared<kDim>::kWide;
  static constexpr int kKeys = Shared<kDim>::kKeys;
  static constexpr int kOwnColumns = kWide ? kDim / 2 : kDim;
  static constexpr int kPatchColumns = 2 * kSide;

  // Of this warp's part of d_k and d_v.
  __device__ int first_row() const { return (kWide ? warp_ / 2 : warp_) * kSide; }
  __device__ int first_column() const { return kWide ? warp_ % 2 * kOwnColumns : 0; }

  // Slots that hold no key become zeros, since a weight of zero does not stop a NaN.
  __device__ void FetchKeys() {
    const softmax::KeyStore& store = work_.forward.store;
    const softmax::Sequence& sequence = shared_.sequence;
    const softmax::KeyTile& tile = shared_.tile;
    const softmax::KeyMask filled =
        work_.forward.pattern.Filled(sequence, tile.first_block) >> first_slot_;
    const int key = tile.first_block * kPageTokens;
    const softmax::Rows k = store.Keys(g_, sequence, tile.kv_head, key);
    const softmax::Rows v = store.Values(g_, sequence, tile.kv_head, key);
    shared_.k.Fetch({k[first_slot_], k.stride}, filled, g_.key_dim);
    shared_.v.Fetch({v[first_slot_], v.stride}, filled, g_.value_dim);
    ptx::CommitCopies();
  }

  __device__ void Visit(int member, softmax::SliceVisit visit) {
    if (!visit.seen()) return;
    const int head = shared_.tile.kv_head * g_.group() + member;
    const int end = min(visit.first_query() + softmax::kSliceRows, shared_.sequence.queries);
#pragma unroll 1
    for (int first = visit.first_query(); first < end; first += kQueries) {
      if constexpr (kWide) {
        AddToQueries();
        __syncthreads();
      }
      FetchQueries(head, visit, first);
      if constexpr (!kWide) AddToQueries();
      ptx::WaitCopies();
      __syncthreads();
      AddToKeys({shared_.sequence, head, first});
      __syncthreads();
      sums_ = work_.QuerySum(shared_.sequence, head, first) +
              work_.CopyOffset(shared_.tile.first_block);
      rows_ = end - first;
    }
  }

  __device__ void FetchQueries(int head, softmax::SliceVisit visit, int first) {
    const softmax::Sequence& sequence = shared_.sequence;
    const softmax::KeyMask real = softmax::KeysBefore(sequence.queries - first, 0);
    shared_.q.Fetch(work_.forward.Queries(sequence, head, first), real, g_.key_dim);
    shared_.d_out.Fetch(work_.OutGradients(sequence, head, first), real, g_.value_dim);
    if (threadIdx.x < kQueries) {
      const int query = first + threadIdx.x;
      const int row = query % softmax::kSliceRows;
      const auto& from = work_.StatisticsOf(shared_.tile.first_slice + visit.slice(), head);
      QueryNote& note = shared_.notes[threadIdx.x];
      ptx::CopyWordAsyncOrZero(ptx::SharedAddress(&note.lse), &from.lse[row], true);
      ptx::CopyWordAsyncOrZero(ptx::SharedAddress(&note.delta), &from.delta[row], true);
      ptx::CopyWordAsyncOrZero(ptx::SharedAddress(&note.shift), &from.shift[row], true);
      note.visible = query < sequence.queries ? work_.forward.pattern.Visible(
                                                    sequence, head, query, shared_.tile.first_block)
                                              : 0;
    }
    ptx::CommitCopies();
  }

  // The first phase.
  __device__ void AddToKeys(const KeyModifiers::Queries& queries) {
    const softmax::Logits& logits = work_.forward.logits;
    float p[kQueries / 2];
    float d_s[kQueries / 2];
    MultiplyRows(p, shared_.k, first_row(), shared_.q, g_.key_dim);
    MultiplyRows(d_s, shared_.v, first_row(), shared_.d_out, g_.value_dim);
    if (logits.reshaped) [[unlikely]] {
#pragma unroll
      for (float& score : p) score = logits.Reshape(score);
    }
    const float bend = logits.capped ? -1 : 0;
    float slopes[kQueries / 2];
#pragma unroll
    for (int i = 0; i < kQueries / 2; ++i) slopes[i] = fmaf(bend * p[i], p[i], 1);
    KeyModifiers::Factors factors;
    if constexpr (kModifies) {
      modifiers_.AddTerms(work_.forward, queries, p);
      factors = modifiers_.template FactorsOf<kQueries / 2>(work_.forward, queries);
      factors.Apply(d_s);
    }
#pragma unroll
    for (int i = 0; i < kQueries / 2; ++i) {
      const int key = first_slot_ + first_row() + PlaceOfSum(i).row;
      const QueryNote& note = shared_.notes[PlaceOfSum(i).column];
      const float exponent =
          fmaf(__fsub_rn(p[i], note.shift), logits.factor * softmax::kLog2E, -note.lse);
      const bool seen = (note.visible >> key & 1) != 0;
      p[i] = seen ? ptx::Exp2(fminf(exponent, 0)) : 0;
      d_s[i] = seen ? p[i] * (d_s[i] - note.delta) * slopes[i] : 0;
    }
    if constexpr (kModifies) factors.Apply(p);
    AddWeightedRows(d_v_, p, shared_.d_out, first_column(), g_.value_dim);
    AddWeightedRows(d_k_, d_s, shared_.q, first_column(), g_.key_dim);
    if constexpr (kWide) __syncthreads();
    if (first_column() != 0) return;
#pragma unroll
    for (int i = 0; i < kQueries / 2; ++i) {
      shared_.d_s().rows[PlaceOfSum(i).column][first_row() + PlaceOfSum(i).row] = d_s[i];
    }
  }

  // The second phase, of the step before.
  __device__ void AddToQueries() const {
#pragma unroll 1
    for (int before = 0; before < (kWide ? kDim : 1); before += kOwnColumns) {
      const int patch = before + warp_ * kPatchColumns;
      AddToPatch(patch / kDim * kSide, patch % kDim);
    }
  }

  __device__ void AddToPatch(int first_query, int column) const {
    if (first_query >= rows_ || column >= g_.key_dim) return;
    float d_s[kKeys / 2];
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i) {
      d_s[i] = shared_.d_s().rows[first_query + PlaceOfSum(i).row][PlaceOfSum(i).column];
    }
    float d_q[kPatchColumns / 2] = {};
    AddWeightedRows(d_q, d_s, shared_.k, column, g_.key_dim);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = first_query + PlaceOfSum(i % 2 * 2).row;
      AddToRow(sums_ + row * work_.sum_dim + column + i / 2 * kSide, &d_q[i / 2 * 8 + i % 2 * 2],
               row < rows_);
    }
  }

  const BackwardWork& work_;
  const Geometry& g_;
  Shared<kDim>& shared_;
  const int warp_;
  const int first_slot_;

  // Of the step whose second phase is to come: its first query's sum, and the queries from there
  // on.
  float* sums_ = nullptr;
  int rows_ = 0;

  KeyModifiers modifiers_;
  float d_k_[kOwnColumns / 2] = {};
  float d_v_[kOwnColumns / 2] = {};
};

template <int kDim, bool kModifies>
__global__ void __launch_bounds__(kThreads, kDim == 64 ? 3 : 2)
    BackwardKernel(const __grid_constant__ BackwardWork work) {
  extern __shared__ __align__(128) std::byte memory[];
  auto& shared = *reinterpret_cast<Shared<kDim>*>(memory);
  if (threadIdx.x == 0) {
    shared.tile = work.TileAt(blockIdx.x);
    shared.sequence = work.forward.sequences[shared.tile.sequence];
  }
  AwaitEarlierKernels();
  __syncthreads();
  if (!work.IsInRound(shared.tile.first_block)) return;
#pragma unroll 1
  for (int slot = 0; slot < kPageTokens; slot += Shared<kDim>::kKeys) {
    if (slot > 0) __syncthreads();
    KeyWarp<kDim, kModifies>(work, shared, slot).Run();
  }
}

template <int kDim>
cudaError_t LaunchDim(const BackwardWork& work, Chain& chain) {
  static_assert(sizeof(Shared<kDim>) <= kPortableSharedBytes, "Some GPUs have no more.");
  const Grid grid{dim3(work.forward.tile_count), kThreads, sizeof(Shared<kDim>)};
  const bool modifies = work.forward.modifiers.any();
  return LaunchRounds(chain, modifies ? BackwardKernel<kDim, true> : BackwardKernel<kDim, false>,
                      grid, work, kPageTokens);
}

}  // namespace
}  // namespace float32

cudaError_t BackwardFloat32(const softmax::BackwardWork& work, Chain& chain) {
  return float32::WithDim(work.forward.geometry,
                          [&](auto dim) { return float32::LaunchDim<dim()>(work, chain); });
}

}  // namespace attnd::cuda
