// The backward main loop with mma.sync and cp.async, for bf16 and fp16 at dims up to 256.
// kernels/plan/softmax/backward_work.h has its maths and its duties.
//
// A thread block of eight warps takes a tile of 128 keys, and steps through 64 queries at a time;
// at dim 256 both are halved. K, Q, dO and dS fill 99 KB of shared memory, so V stays in registers,
// with dK and dV. A step has two phases, each ending at a barrier:
//
//   S' = K Q'    dP' = V dO'    dV += P' dO    A warp has 16 keys, and stores their dS'.
//   dQ = dS K    dK += dS' Q                   A warp has a patch of 32 rows of each.
//
// At dim 256 two warps have the same 16 keys, and half the columns of dV each. The next Q and dO
// arrive during the second phase. dQ is added to global memory a little at a time, between the
// products for dK, since the way out of a multiprocessor is narrow.

#include "kernels/cuda/softmax/backward_kernels.h"
#include "kernels/cuda/softmax/epilogue.cuh"
#include "kernels/cuda/softmax/fragment_modifiers.cuh"
#include "kernels/cuda/softmax/portable/query_feed.cuh"
#include "kernels/cuda/softmax/rounds.cuh"

namespace attnd::cuda {
namespace portable::backward {
namespace {

template <typename T, int kDim, bool kGathers, bool kExact, bool kModifies>
class KeyWarp : QueryFeed<kDim, kGathers, kExact> {
  using Feed = QueryFeed<kDim, kGathers, kExact>;
  using Feed::kBlocks, Feed::kQueries, Feed::kStepsInSlice, Feed::shared_, Feed::work_;
  using Feed::key_dim, Feed::sum_dim, Feed::value_dim;
  using typename Feed::Step;

 public:
  __device__ KeyWarp(const BackwardWork& work, Shared<kDim>& shared)
      : Feed(work, shared),
        warp_(ptx::WarpIndex()),
        adjusts_(kModifies || work.forward.logits.reshaped || shared.has_shifts) {}

  __device__ void Run() {
    LoadKeys();
    if constexpr (kModifies) {
      modifiers_.Begin(work_.forward, (shared_.tile.first_block + block()) * kPageTokens + key());
    }
    Clear(d_k_);
    Clear(d_v_);
    while (shared_.member < work_.forward.geometry.group()) {
      Steps(kGathers ? CeilDiv(this->LookUpPickers(), kQueries) : this->LookUp() * kStepsInSlice);
    }
    ptx::WaitCopies();
    Write(/*of_values=*/true, d_v_[0], key(), column());
#pragma unroll
    for (int band = 0; band < kPatchBands; ++band) {
      const Place patch = KeyPatch();
      Write(/*of_values=*/false, d_k_[band], patch.row + band * kSide, patch.column);
    }
  }

 private:
  static constexpr int kBlockWarps = kWarps / kBlocks;
  static constexpr int kColumns = std::min(kDim, 128);  // Of this warp's dV.
  // The first phase takes this many queries at a time, for want of registers.
  static constexpr int kChunk = kDim == 64 ? kQueries : kQueries / 2;
  static constexpr int kPatchBands = 2;
  static constexpr int kPatchRows = kPatchBands * kSide;
  static constexpr int kQueryPatchColumns = kDim * (kQueries / kPatchRows) / kWarps;
  static constexpr int kKeyPatchColumns = kColumns / kPatchBands;

  using Chunk = float[1][kChunk / 2];

  // This warp's block of the tile, its first key in that, and its first column.
  __device__ int block() const { return warp_ / kBlockWarps; }
  __device__ int key() const { return warp_ * kSide % kPageTokens; }
  __device__ int column() const { return warp_ % kBlockWarps / (kPageTokens / kSide) * kColumns; }

  // The corners of this warp's patches: of the step's dQ, and of its block's dK.
  __device__ Place QueryPatch() const { return PatchOf(warp_, kQueryPatchColumns); }
  __device__ Place KeyPatch() const { return PatchOf(warp_ % kBlockWarps, kKeyPatchColumns); }
  __device__ static Place PatchOf(uint32_t index, uint32_t columns) {
    return {static_cast<int>(index * columns / kDim * kPatchRows),
            static_cast<int>(index * columns % kDim)};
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
          forward.store.Keys(forward.geometry, sequence, tile.kv_head, at * kPageTokens), filled,
          key_dim());
      if (i == block()) own = filled;
    }

    const softmax::Rows v = forward.store.Values(forward.geometry, sequence, tile.kv_head,
                                                 (tile.first_block + block()) * kPageTokens);
#pragma unroll
    for (int i = 0; i < kDim / 4; ++i) {
      const Place place = PlaceOfSum(2 * i);
      const int row = key() + place.row;
      v_[i / 4][i % 4] = (own >> row & 1) != 0 ? LoadPair(v[row], place.column, value_dim()) : 0;
    }
  }

  // The round before the first step sees nothing, and so only fetches.
  __device__ void Steps(int count) {
#pragma unroll 1
    for (Step step{-1, SliceVisit(0)}; step.number < count;) {
      const Step next{step.number + 1,
                      kGathers
                          ? shared_.pickers.visit
                          : shared_.visits[(step.number + 1) / kStepsInSlice % kVisitsLookedUp]};
      FirstPhase(step);
      __syncthreads();
      if (next.number < count && next.visit.seen())
        kGathers ? this->Gather(next) : this->Fetch(next);
      ptx::CommitCopies();
      if (step.visit.seen()) SecondPhase(step);
      step = next;
      ptx::WaitCopies();
      __syncthreads();
    }
  }

  __device__ void FirstPhase(const Step& step) {
    const SliceVisit visit = step.visit;
    const auto& q = shared_.q[step.number & 1];
    if (!visit.Sees(block())) return;
#pragma unroll 1
    for (int query = 0; query < kQueries; query += kChunk) {
      Chunk p;
      Chunk d_s;
      MultiplyRows<T>(p, shared_.k[block()], key(), q, query);
      MultiplyRows<T>(d_s, v_, shared_.d_out, query);
      if constexpr (kModifies) {
        const auto factors =
            modifiers_.template FactorsOf<kChunk / 2>(work_.forward, QueriesOf(step, query));
        factors.Apply(d_s[0]);
        Differentiate(p[0], d_s[0], step, query);
        factors.Apply(p[0]);
      } else {
        Differentiate(p[0], d_s[0], step, query);
      }
      if (column() == 0) shared_.d_s[block()].template Store<T>(d_s[0], key(), query);
      AddWeightedRows<T>(d_v_, p, shared_.d_out, query, column());
    }
  }

  __device__ KeyModifiers::Queries QueriesOf(const Step& step, int query) const {
    return {shared_.sequence, shared_.head.index, step.first_query() + query};
  }

  // Turns S' and dP' into P' and dS'.
  __device__ void Differentiate(float (&p)[kChunk / 2], float (&d_s)[kChunk / 2], const Step& step,
                                int query) const {
    const int first_row = step.first_row();
    const bool whole = step.visit.SeesWhole(block());
    const softmax::Logits& logits = work_.forward.logits;
    const auto of_query = [&](const float* values, int i) {
      const float2 pair = *reinterpret_cast<const float2*>(
          &values[first_row + query + PlaceOfSum(i / 2 * 2).column]);
      return i % 2 == 0 ? pair.x : pair.y;
    };
#pragma unroll
    for (int i = 0; i < kChunk / 2; ++i) d_s[i] -= of_query(shared_.statistics.delta, i);

    if (!whole || adjusts_) [[unlikely]] {
      if (logits.reshaped) Reshape(logits, p);
#pragma unroll
      for (int i = 0; i < kChunk / 2; ++i) {
        if (logits.capped) d_s[i] *= 1 - p[i] * p[i];
      }
      if constexpr (kModifies) modifiers_.AddTerms(work_.forward, QueriesOf(step, query), p);
#pragma unroll
      for (int i = 0; i < kChunk / 2; ++i) {
        const Place place = PlaceOfSum(i);
        const auto* visible = reinterpret_cast<const uint16_t*>(
            kGathers ? &shared_.pickers.visible[block()]
                     : &shared_.visible[block()][query + place.column]);
        if (!whole && (visible[key() / kSide] >> place.row & 1) == 0) p[i] = -INFINITY;
      }
      if (shared_.has_shifts) {
#pragma unroll
        for (int i = 0; i < kChunk / 2; ++i)
          p[i] = __fsub_rn(p[i], of_query(shared_.statistics.shift, i));
      }
    }

    // No weight is over 1, but an lse from other arithmetic could make one overflow.
    const float slope = logits.factor * softmax::kLog2E;
#pragma unroll
    for (int i = 0; i < kChunk / 2; ++i) {
      p[i] = ptx::Exp2(fminf(fmaf(p[i], slope, -of_query(shared_.statistics.lse, i)), 0));
      d_s[i] *= p[i];
    }
  }

  __device__ void SecondPhase(const Step& step) {
    const Place patch = QueryPatch();
    float d_q[kPatchBands][kQueryPatchColumns / 2];
    Clear(d_q);
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) {
      if (step.visit.Sees(i)) {
        AddColumnProducts<T>(d_q, shared_.d_s[i], patch.row, shared_.k[i], patch.column);
      }
    }

    const int query = kGathers ? 0 : step.first_query() + patch.row + PlaceOfSum(0).row;
    const int rows_left = shared_.sequence.queries - query;
    const bool kept = kExact || patch.column < sum_dim();
    float* sums = shared_.head.sums + int64_t{query} * sum_dim() + patch.column;
#pragma unroll
    for (int row = 0; row < kPatchRows; row += 8) {
      const int64_t ahead =
          kGathers ? this->Picker(step, patch.row + PlaceOfSum(0).row + row) : row;
#pragma unroll
      for (int n = 0; n < kQueryPatchColumns; n += kSide) {
        AddToRow(sums + ahead * sum_dim() + n, &d_q[row / kSide][n / 2 + row % kSide / 4],
                 kept && (kGathers ? ahead >= 0 : row < rows_left));
      }
      const int depth = row * kQueries / kPatchRows;
      if (depth % kSide == 0 && step.visit.Sees(block())) AddToKeys(step, depth);
    }
  }

  // dK += dS' Q, over the 16 queries from `query`.
  __device__ void AddToKeys(const Step& step, int query) {
    const Place patch = KeyPatch();
    uint32_t d_s[kPatchBands][4];
#pragma unroll
    for (int band = 0; band < kPatchBands; ++band) {
      ptx::LoadMatrices(d_s[band],
                        shared_.d_s[block()].Address(patch.row + band * kSide, query, RowsFirst()));
    }
    AddStrip<T>(d_k_, d_s, shared_.q[step.number & 1], query, patch.column);
  }

  // A band of this warp's block.
  template <int kCount>
  __device__ void Write(bool of_values, const float (&sums)[kCount], int key, int column) const {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      WriteKeyGradient<T>(work_, shared_.sequence, shared_.tile, of_values,
                          block() * kPageTokens + key + PlaceOfSum(2 * row).row, column, sums, row);
    }
  }

  const uint32_t warp_;
  const bool adjusts_;  // Whether even a whole step's scores need more than their factor.

  KeyModifiers modifiers_;
  uint32_t v_[kDim / kSide][4];
  float d_k_[kPatchBands][kKeyPatchColumns / 2];
  float d_v_[1][kColumns / 2];
};

template <typename T, int kDim, bool kGathers, bool kExact, bool kModifies = false>
__global__ void __launch_bounds__(kThreads, 1)
    BackwardKernel(const __grid_constant__ BackwardWork work) {
  extern __shared__ __align__(128) std::byte memory[];
  auto& shared = *reinterpret_cast<Shared<kDim>*>(memory);
  if (threadIdx.x == 0) {
    shared.member = shared.visits_done = shared.chunks_done = 0;
    shared.tile = work.TileAt(blockIdx.x);
    shared.sequence = work.forward.sequences[shared.tile.sequence];
  }
  AwaitEarlierKernels();
  if (threadIdx.x == 0) shared.has_shifts = *work.has_shifts != 0;
  __syncthreads();
  if (!work.IsInRound(work.PlaceOf(shared.tile))) return;
  KeyWarp<T, kDim, kGathers, kExact, kModifies>(work, shared).Run();
}

template <typename T, int kDim, bool kExact>
cudaError_t LaunchDim(const BackwardWork& work, Chain& chain) {
  static_assert(sizeof(Shared<kDim>) <= kPortableSharedBytes, "Some GPUs have no more.");
  const Grid grid{dim3(work.forward.tile_count), kThreads, sizeof(Shared<kDim>)};
  auto* kernel = work.forward.tiling.gathers ? BackwardKernel<T, kDim, true, kExact>
                                             : BackwardKernel<T, kDim, false, kExact>;
  if (work.forward.modifiers.any()) kernel = BackwardKernel<T, kDim, false, false, true>;
  return LaunchRounds(chain, kernel, grid, work, Shared<kDim>::kBlocks * kPageTokens);
}

}  // namespace
}  // namespace portable::backward

cudaError_t BackwardPortable(const softmax::BackwardWork& work, Chain& chain) {
  return portable::WithDims(work.forward.geometry, [&]<typename T>(T, auto dim, auto exact) {
    return portable::backward::LaunchDim<T, dim(), exact()>(work, chain);
  });
}

}  // namespace attnd::cuda
