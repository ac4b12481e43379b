// The backward main loop in float32 on the tensor cores, at dims up to 128, on any GPU.
// kernels/plan/softmax/backward_work.h has its maths and its duties.
//
// A thread block of four warps takes a block of keys, and steps through 32 queries at a time, or 16
// at dim 128. A step has two phases, and the next queries arrive during the second:
//
//   S' = K Q'    dP' = V dO'    dV += P' dO    dK += dS' Q      A warp has 16 keys.
//   dQ = dS K                                                   A warp has 16 rows and 32 columns.

#include "kernels/cuda/softmax/backward_kernels.h"
#include "kernels/cuda/softmax/epilogue.cuh"
#include "kernels/cuda/softmax/float32/matrix.cuh"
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
  static constexpr int kQueries = 32 * 64 / kDim;  // In a step.

  Matrix<kPageTokens, kDim> k;
  Matrix<kPageTokens, kDim> v;
  Matrix<kQueries, kDim> q;
  Matrix<kQueries, kDim> d_out;
  Matrix<kQueries, kPageTokens> d_s;
  QueryNote notes[kQueries];
  // These would take up registers.
  softmax::KeyTile tile;
  softmax::Sequence sequence;
};

template <int kDim, bool kModifies>
class KeyWarp {
 public:
  __device__ KeyWarp(const BackwardWork& work, Shared<kDim>& shared)
      : work_(work), g_(work.forward.geometry), shared_(shared), warp_(ptx::WarpIndex()) {}

  __device__ void Run() {
    FetchKeys();
    if constexpr (kModifies) {
      modifiers_.Begin(work_.forward, shared_.tile.first_block * kPageTokens + warp_ * kSide);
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
      const int key = warp_ * kSide + PlaceOfSum(2 * row).row;
      WriteKeyGradient<float>(work_, shared_.sequence, shared_.tile, /*of_values=*/true, key, 0,
                              d_v_, row);
      WriteKeyGradient<float>(work_, shared_.sequence, shared_.tile, /*of_values=*/false, key, 0,
                              d_k_, row);
    }
  }

 private:
  static constexpr int kQueries = Shared<kDim>::kQueries;
  static constexpr int kPatchColumns = 2 * kSide;

  // Slots that hold no key become zeros, since a weight of zero does not stop a NaN.
  __device__ void FetchKeys() {
    const softmax::KeyStore& store = work_.forward.store;
    const softmax::Sequence& sequence = shared_.sequence;
    const softmax::KeyTile& tile = shared_.tile;
    const softmax::KeyMask filled = work_.forward.pattern.Filled(sequence, tile.first_block);
    const int key = tile.first_block * kPageTokens;
    shared_.k.Fetch(store.Keys(g_, sequence, tile.kv_head, key), filled, g_.key_dim);
    shared_.v.Fetch(store.Values(g_, sequence, tile.kv_head, key), filled, g_.value_dim);
    ptx::CommitCopies();
  }

  __device__ void Visit(int member, softmax::SliceVisit visit) {
    if (!visit.seen()) return;
    const int head = shared_.tile.kv_head * g_.group() + member;
    const int end = min(visit.first_query() + softmax::kSliceRows, shared_.sequence.queries);
#pragma unroll 1
    for (int first = visit.first_query(); first < end; first += kQueries) {
      FetchQueries(head, visit, first);
      AddToQueries();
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
    MultiplyRows(p, shared_.k, warp_ * kSide, shared_.q, g_.key_dim);
    MultiplyRows(d_s, shared_.v, warp_ * kSide, shared_.d_out, g_.value_dim);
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
      const int key = warp_ * kSide + PlaceOfSum(i).row;
      const QueryNote& note = shared_.notes[PlaceOfSum(i).column];
      const float exponent =
          fmaf(__fsub_rn(p[i], note.shift), logits.factor * softmax::kLog2E, -note.lse);
      const bool seen = (note.visible >> key & 1) != 0;
      p[i] = seen ? ptx::Exp2(fminf(exponent, 0)) : 0;
      d_s[i] = seen ? p[i] * (d_s[i] - note.delta) * slopes[i] : 0;
      shared_.d_s.rows[PlaceOfSum(i).column][key] = d_s[i];
    }
    if constexpr (kModifies) factors.Apply(p);
    AddWeightedRows(d_v_, p, shared_.d_out, 0, g_.value_dim);
    AddWeightedRows(d_k_, d_s, shared_.q, 0, g_.key_dim);
  }

  // The second phase, of the step before.
  __device__ void AddToQueries() const {
    const int first_row = warp_ * kPatchColumns / kDim * kSide;
    const int column = warp_ * kPatchColumns % kDim;
    if (first_row >= rows_ || column >= g_.key_dim) return;
    float d_s[kBlockScores];
#pragma unroll
    for (int i = 0; i < kBlockScores; ++i) {
      d_s[i] = shared_.d_s.rows[first_row + PlaceOfSum(i).row][PlaceOfSum(i).column];
    }
    float d_q[kPatchColumns / 2] = {};
    AddWeightedRows(d_q, d_s, shared_.k, column, g_.key_dim);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = first_row + PlaceOfSum(i % 2 * 2).row;
      AddToRow(sums_ + row * work_.sum_dim + column + i / 2 * kSide, &d_q[i / 2 * 8 + i % 2 * 2],
               row < rows_);
    }
  }

  const BackwardWork& work_;
  const Geometry& g_;
  Shared<kDim>& shared_;
  const int warp_;

  // Of the step whose second phase is to come: its first query's sum, and the queries from there
  // on.
  float* sums_ = nullptr;
  int rows_ = 0;

  KeyModifiers modifiers_;
  float d_k_[kDim / 2] = {};
  float d_v_[kDim / 2] = {};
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
  KeyWarp<kDim, kModifies>(work, shared).Run();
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
  const bool small = work.forward.geometry.larger_dim() <= 64;
  return (small ? float32::LaunchDim<64> : float32::LaunchDim<128>)(work, chain);
}

}  // namespace attnd::cuda
