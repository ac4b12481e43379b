// The gradients of a scan in true fp32, without tensor cores: any float types, any dims, any GPU.
//
// With D the decay and G the state's gradient, one token forward and one back are
//
//   P = D S        u = v - P'k      w = beta u      S <- P + k w'      read = S'q
//
//   G <- G + q d_read'     d_q = S d_read     d_w = G'k      d_v = beta d_w      d_beta = u . d_w
//   d_k = G w - P d_v      G <- G - k d_v'    d_g = the row sums of G * P        G <- D G
//
// Without the delta rule w is v, and the terms after a minus sign are absent.
//
// Going back needs each token's S, and undoing a step would divide by a decay, which may be zero.
// So a strip is replayed three times: over the sequence, saving it before each chunk; over a chunk,
// saving it before each group; and over a group, saving it before each token. Only the first grows
// with the call, since thread blocks stay, and reuse their room for the other two.
//
// strip.cuh says who does what. Warps add their columns' share of d_q, d_k, d_g and d_beta to fp32
// sums, and a second kernel takes those through the features and rounds them. Every gradient is
// linear in d_read, so each copy of the normaliser needs only its own warp's share of that.
//
// If the work is deterministic, a thread block sums its warps' shares in order before it adds them,
// and strips that add to the same sums are in launches of their own.

#include <algorithm>
#include <numeric>

#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/recurrent/kernels.h"
#include "kernels/cuda/recurrent/strip.cuh"
#include "kernels/plan/recurrent/checkpoints.h"

namespace attnd::cuda {
namespace plain_scan {
namespace {

using recurrent::kChunkTokens;

constexpr int kChunkGroups = kChunkTokens / kGroupTokens;
constexpr int kBlocksPerMultiprocessor = 2;

// The parts of the workspace, as offsets in floats. A saved strip is [slots, threads, columns].
struct Layout {
  Layout(const recurrent::Work& work, const PlainScanRoom& room) {
    const ScanGeometry& g = work.geometry;
    const int64_t strip_floats =
        WithSlots(g.key_dim, [](auto slots) { return slots() * kThreads * kColumns; });
    const int64_t strips = StripsInSequence(work);
    const int64_t tokens = room.tokens;
    blocks =
        std::min<int64_t>(room.sequences * strips, kBlocksPerMultiprocessor * room.multiprocessors);
    replays = recurrent::CheckpointCount(room.tokens) * strips * strip_floats;
    d_q = replays + blocks * (kChunkGroups + kGroupTokens) * strip_floats;
    d_k = d_q + tokens * g.query_heads * g.key_dim;
    d_g = d_k + tokens * g.key_heads * g.key_dim;
    d_beta = d_g + tokens * g.value_heads * g.gate_dim();
    end = d_beta + (work.rule.delta ? tokens * g.value_heads : 0);
    floats = reinterpret_cast<float*>(room.workspace);
  }

  float* floats;                  // It opens with the checkpoints, [count, strips in a sequence].
  int64_t blocks;                 // The most that a launch has.
  int64_t replays;                // [blocks, groups in a chunk + tokens in a group]
  int64_t d_q, d_k, d_g, d_beta;  // The sums.
  int64_t end;
};

template <int kSlots>
struct BackwardStrip : Strip<kSlots> {
  using Row = WarpRow<kSlots>;
  using State = Tile<kSlots>;
  using Strip<kSlots>::work, Strip<kSlots>::group, Strip<kSlots>::sequence;

  const Layout& layout;
  float (&shares)[kWarps][kSlots * ptx::kWarpThreads];

  // This thread's first element of a saved strip.
  __device__ Scalars* Saved(int64_t part, int64_t index) const {
    return reinterpret_cast<Scalars*>(layout.floats + part) + index * kSlots * kThreads +
           threadIdx.x;
  }
  __device__ Scalars* BeforeChunk(int chunk) const {
    return Saved(0, recurrent::CheckpointBefore(sequence, chunk) * StripsInSequence(work) +
                        this->head * StripsInHead(work) + this->strip);
  }
  __device__ Scalars* BeforeGroup(int index) const {
    return Saved(layout.replays, blockIdx.x * (kChunkGroups + kGroupTokens) + index);
  }
  __device__ Scalars* BeforeToken(int index) const { return BeforeGroup(kChunkGroups + index); }

  __device__ static void Save(const State& state, Scalars* to) {
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) to[slot * kThreads] = state.rows[slot];
  }
  __device__ static State Restore(const Scalars* from) {
    State state;
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) state.rows[slot] = from[slot * kThreads];
    return state;
  }

  // The group from `first` is whole.
  __device__ void AdvanceGroup(State& state, int first) const {
    this->Stage(first, false);
#pragma unroll 1
    for (int i = 0; i < kGroupTokens; ++i) this->Advance(state, group[i]);
  }

  __device__ void SaveCheckpoints() const {
    State state = this->InitialState();
    for (int end = kGroupTokens; end <= (sequence.chunks() - 1) * kChunkTokens;
         end += kGroupTokens) {
      AdvanceGroup(state, end - kGroupTokens);
      if (end % kChunkTokens == 0) Save(state, BeforeChunk(end / kChunkTokens));
    }
  }

  __device__ void RetreatChunk(State& d_state, int chunk) const {
    const int first = chunk * kChunkTokens;
    const int groups = CeilDiv(min(kChunkTokens, sequence.tokens - first), kGroupTokens);
    State state = chunk == 0 ? this->InitialState() : Restore(BeforeChunk(chunk));
    for (int index = 0; index < groups; ++index) {
      Save(state, BeforeGroup(index));
      if (index + 1 < groups) AdvanceGroup(state, first + index * kGroupTokens);
    }
    for (int index = groups - 1; index >= 0; --index) {
      const int position = first + index * kGroupTokens;
      const int count = this->Stage(position, true);
      state = Restore(BeforeGroup(index));
#pragma unroll 1
      for (int i = 0; i < count; ++i) {
        Save(state, BeforeToken(i));
        this->Advance(state, group[i]);
      }
#pragma unroll 1
      for (int i = count - 1; i >= 0; --i) {
        const State before = Restore(BeforeToken(i));
        RetreatToken(d_state, before, state, group[i], position + i);
        state = before;
      }
    }
  }

  __device__ Scalars ReadGradient(const State& after, const StagedToken<kSlots>& token) const {
    const Scalars read = work.rule.normalises() ? after.Read(Row::Get(token.q)) : Scalars{};
    const float factor = work.rule.OutFactor(read.x[kNormaliser]);
    Scalars d_read = ForColumns([&](int c) { return token.d_out[this->warp].x[c] * factor; });
    if (work.rule.normalises() && !(read.x[kNormaliser] < recurrent::kLeastNormaliser)) {
      d_read.x[kNormaliser] = -factor * State::Dot(d_read, read);
    }
    return d_read;
  }

  __device__ void RetreatToken(State& d_state, State decayed, const State& after,
                               const StagedToken<kSlots>& token, int position) const {
    const TokenReader<kSlots> place = this->TokenAt(position);
    const Row k = Row::Get(token.k);

    // The read.
    const Scalars d_read = ReadGradient(after, token);
    AddRow(layout.d_q, place.query_row(), after.Times(d_read));
    d_state.Add(Row::Get(token.q), d_read);

    // The write, and the recall before it.
    const Scalars u = this->Decay(decayed, token);
    const Scalars d_w = d_state.Read(k);
    const Scalars d_v = ForColumns([&](int c) { return token.beta * d_w.x[c]; });
    this->StoreColumns(work.gradients.d_v, position, d_v);
    Row d_k = d_state.Times(ForColumns([&](int c) { return token.beta * u.x[c]; }));
    if (work.rule.delta) {
      const Row by_recall = decayed.Times(d_v);
      d_k = Row::Of([&](int slot) { return d_k.x[slot] - by_recall.x[slot]; });
      d_state.Add(k, ForColumns([&](int c) { return -d_v.x[c]; }));
      AddScalar(layout.d_beta, place.value_row(), State::Dot(u, d_w));
    }
    AddRow(layout.d_k, place.key_row(), d_k);

    // The decay.
    if (work.geometry.gate == Gate::kNone) return;
    const Row d_g =
        Row::Of([&](int slot) { return State::Dot(d_state.rows[slot], decayed.rows[slot]); });
    if (work.geometry.gate == Gate::kPerChannel) {
      AddRow(layout.d_g, place.value_row(), d_g);
    } else {
      AddScalar(layout.d_g, place.value_row(), d_g.Dot(Row::Of([](int) { return 1.F; })));
    }
    d_state.Shrink(Row::Get(token.decay));
  }

  __device__ void AddRow(int64_t sums, int64_t row, const Row& share) const {
    const int dim = work.geometry.key_dim;
    float* to = layout.floats + sums + row * dim;
    if (work.deterministic) return AddInOrder(to, dim, 1, share);
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      if (Row::Channel(slot) < dim) atomicAdd(to + Row::Channel(slot), share.x[slot]);
    }
  }
  __device__ void AddScalar(int64_t sums, int64_t row, float share) const {
    float* to = layout.floats + sums + row;
    if (work.deterministic) return AddInOrder(to, 1, 1, Row::Of([&](int) { return share; }));
    if (ptx::LaneIndex() == 0) atomicAdd(to, share);
  }

  // Adds the first `count` channels of every warp's share to floats that are `stride` apart.
  __device__ void AddInOrder(float* to, int count, int stride, const Row& share) const {
    __syncthreads();
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot)
      shares[this->warp][Row::Channel(slot)] = share.x[slot];
    __syncthreads();
    static_assert(kMaxScanDim <= kThreads, "A thread has one channel.");
    if (threadIdx.x >= count) return;
    float sum = 0;
#pragma unroll
    for (const auto& own : shares) sum += own[threadIdx.x];
    atomicAdd(to + threadIdx.x * stride, sum);
  }

  __device__ void Run() const {
    const ScanGradients& gradients = work.gradients;
    const int64_t own = sequence.index * work.state_floats() * work.geometry.value_heads;
    SaveCheckpoints();

    State d_state{};
    if (gradients.d_state != nullptr) {
      this->ForElements([&](int64_t offset, int slot, int c) {
        if (this->IsNormaliser(c) && !this->is_first_warp()) return;
        d_state.rows[slot].x[c] = gradients.d_state[own + offset];
      });
    }
    for (int chunk = sequence.chunks() - 1; chunk >= 0; --chunk) RetreatChunk(d_state, chunk);
    if (gradients.d_initial_state == nullptr) return;
    this->ForElements([&](int64_t offset, int slot, int c) {
      if (!this->IsNormaliser(c)) gradients.d_initial_state[own + offset] = d_state.rows[slot].x[c];
    });
    if (!work.rule.normalises()) return;
    const ScanGeometry& g = work.geometry;
    AddInOrder(gradients.d_initial_state + own + this->head * work.state_floats() + g.value_dim,
               g.key_dim, g.value_dim + 1,
               Row::Of([&](int slot) { return d_state.rows[slot].x[kNormaliser]; }));
  }
};

template <int kSlots>
__global__ void __launch_bounds__(kThreads, kSlots <= 4 ? kBlocksPerMultiprocessor : 1)
    BackwardKernel(const __grid_constant__ recurrent::Work work,
                   const __grid_constant__ Layout layout, int round, int rounds) {
  __shared__ StagedToken<kSlots> group[kGroupTokens];
  __shared__ float shares[kWarps][kSlots * ptx::kWarpThreads];
  AwaitEarlierKernels();
  if (work.IsDone(0)) return;
  const int64_t strips = work.sequence_count * StripsInSequence(work);
  for (int64_t index = int64_t{blockIdx.x} * rounds + round; index < strips;
       index += int64_t{gridDim.x} * rounds) {
    BackwardStrip<kSlots>{{work, group, index}, layout, shares}.Run();
  }
}

// A warp takes one row of each sum at a time. d_g and d_beta have the most.
__global__ void __launch_bounds__(kThreads)
    FinishKernel(const __grid_constant__ recurrent::Work work,
                 const __grid_constant__ Layout layout, int64_t tokens) {
  using Row = WarpRow<kMaxScanDim / ptx::kWarpThreads>;
  AwaitEarlierKernels();
  if (work.IsDone(0)) return;
  const ScanGeometry& g = work.geometry;
  const ScanGradients& to = work.gradients;
  for (int64_t row = blockIdx.x * kWarps + ptx::WarpIndex(); row < tokens * g.value_heads;
       row += gridDim.x * kWarps) {
    const auto sum = [&](int64_t sums, int dim) {
      return Row::Load(DType::kFloat32, reinterpret_cast<std::byte*>(layout.floats + sums), row,
                       dim);
    };
    const auto chain = [&](int64_t sums, const std::byte* raw, std::byte* gradient) {
      Row::Load(g.dtype, raw, row, g.key_dim)
          .Chained(work.rule.features, sum(sums, g.key_dim))
          .Store(g.dtype, gradient, row, g.key_dim);
    };
    if (row < tokens * g.query_heads) chain(layout.d_q, work.tensors.q, to.d_q);
    if (row < tokens * g.key_heads) chain(layout.d_k, work.tensors.k, to.d_k);
    sum(layout.d_g, g.gate_dim()).Store(g.g_dtype, to.d_g, row, g.gate_dim());
    if (work.rule.delta) sum(layout.d_beta, 1).Store(g.beta_dtype, to.d_beta, row, 1);
  }
}

__global__ void __launch_bounds__(kThreads)
    ClearKernel(const __grid_constant__ recurrent::Work work, float* floats, int64_t count) {
  AwaitEarlierKernels();
  if (work.IsDone(0)) return;
  for (int64_t i = blockIdx.x * kThreads + threadIdx.x; i < count; i += gridDim.x * kThreads) {
    floats[i] = 0;
  }
}

// For a kernel whose thread blocks stay, and share out their work.
Grid GridOf(const PlainScanRoom& room) {
  constexpr int kResident = 8;
  return {dim3(kResident * room.multiprocessors), kThreads};
}

}  // namespace
}  // namespace plain_scan

int64_t PlainScanWorkspaceBytes(const recurrent::Work& work, const PlainScanRoom& room) {
  return plain_scan::Layout(work, room).end * int64_t{sizeof(float)};
}

cudaError_t BeginBackwardPlain(const recurrent::Work& work, const PlainScanRoom& room,
                               Chain& chain) {
  const plain_scan::Layout layout(work, room);
  const auto clear = [&](float* floats, int64_t count) {
    return Launch(chain, plain_scan::ClearKernel, plain_scan::GridOf(room), work, floats, count);
  };
  if (work.rule.normalises() && work.gradients.d_initial_state != nullptr) {
    const int64_t floats = room.sequences * work.state_floats() * work.geometry.value_heads;
    const cudaError_t error = clear(work.gradients.d_initial_state, floats);
    if (error != cudaSuccess) return error;
  }
  return clear(layout.floats + layout.d_q, layout.end - layout.d_q);
}

cudaError_t BackwardPlain(const recurrent::Work& work, const PlainScanRoom& room, Chain& chain) {
  const plain_scan::Layout layout(work, room);
  const ScanGeometry& g = work.geometry;
  const int sharing_heads = g.value_heads / std::gcd(g.query_heads, g.key_heads);
  const int rounds = work.deterministic ? sharing_heads * plain_scan::StripsInHead(work) : 1;
  return WithSlots(g.key_dim, [&](auto slots) {
    cudaError_t error = cudaSuccess;
    for (int round = 0; round < rounds && error == cudaSuccess; ++round) {
      error = Launch(chain, plain_scan::BackwardKernel<slots()>,
                     {dim3(layout.blocks), plain_scan::kThreads}, work, layout, round, rounds);
    }
    return error;
  });
}

cudaError_t FinishBackwardPlain(const recurrent::Work& work, const PlainScanRoom& room,
                                Chain& chain) {
  return Launch(chain, plain_scan::FinishKernel, plain_scan::GridOf(room), work,
                plain_scan::Layout(work, room), int64_t{room.tokens});
}

}  // namespace attnd::cuda
