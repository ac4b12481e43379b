// A scan of sequences that have one token each, in fp32: any float types, any dims, any GPU. Its
// time is that of reading each state once and writing it once.
//
//   P = exp(g) S      w = v, or beta (v - P'k)      S <- P + k w'      read = P'q + (q . k) w
//
// In this form one sum over the rows of P serves both w and `read`. A thread block takes 64 columns
// of one head, and a thread four columns of every sixteenth row. It asks for all of those first,
// and while they are on their way each of five warps prepares one of the token's inputs. The
// normaliser's column is the first warp's.

#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/recurrent/kernels.h"
#include "kernels/cuda/recurrent/rows.cuh"

namespace attnd::cuda {
namespace {

using ptx::kWarpThreads;

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpThreads;
constexpr int kQuads = 16;  // Threads across a row.
constexpr int kColumns = 4 * kQuads;
constexpr int kBands = kThreads / kQuads;  // Threads down a column.

template <int kSlots>
struct Shared {
  float q[WarpRow<kSlots>::kChannels];
  float k[WarpRow<kSlots>::kChannels];
  float decay[WarpRow<kSlots>::kChannels];
  float normaliser[WarpRow<kSlots>::kChannels];
  float v[kColumns];
  float beta;
  // Each warp's share of P'k and of P'q.
  Quad<float> recalled[kWarps][kQuads];
  Quad<float> read[kWarps][kQuads];
};

template <int kSlots>
struct TokenBlock {
  using Row = WarpRow<kSlots>;
  static constexpr int kRows = Row::kChannels / kBands;  // Of a thread.

  const recurrent::Work& work;
  Shared<kSlots>& shared;
  const TokenReader<kSlots> token;
  const float* const before;  // This head's states. Either may be null.
  float* const after;
  const int first_column;

  const int quad = threadIdx.x % kQuads;
  const int band = threadIdx.x / kQuads;
  const int warp = ptx::WarpIndex();
  const bool reads = work.tensors.q != nullptr;
  // Whether a thread's columns are neighbours that move in one instruction. If not they are spread,
  // so that those of a warp are neighbours. A column's arithmetic is the same either way.
  const bool aligned =
      work.state_columns() % 4 == 0 && work.geometry.value_dim % 4 == 0 &&
      (reinterpret_cast<uintptr_t>(before) | reinterpret_cast<uintptr_t>(after)) % 16 == 0;
  Quad<float> state[kRows] = {};

  __device__ int RowAt(int i) const { return i * kBands + band; }
  __device__ int ColumnAt(int c) const {
    return first_column + (aligned ? 4 * quad + c : quad + c * kQuads);
  }
  __device__ bool Has(int i, int c) const {
    return RowAt(i) < work.geometry.key_dim && ColumnAt(c) < work.geometry.value_dim;
  }
  __device__ int Offset(int i, int c) const {
    return RowAt(i) * work.state_columns() + ColumnAt(c);
  }

  // Without these intrinsics the compiler merges the two branches into one of single floats.
  __device__ void LoadState() {
    if (before == nullptr) return;
    if (aligned) {
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        if (!Has(i, 0)) continue;
        const float4 x = __ldcs(reinterpret_cast<const float4*>(before + Offset(i, 0)));
        state[i] = {{x.x, x.y, x.z, x.w}};
      }
      return;
    }
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
#pragma unroll
      for (int c = 0; c < 4; ++c) {
        if (Has(i, c)) state[i].x[c] = before[Offset(i, c)];
      }
    }
  }

  __device__ void StoreState() const {
    if (after == nullptr) return;
    if (aligned) {
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        const float* x = state[i].x;
        if (!Has(i, 0)) continue;
        __stcs(reinterpret_cast<float4*>(after + Offset(i, 0)), {x[0], x[1], x[2], x[3]});
      }
      return;
    }
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
#pragma unroll
      for (int c = 0; c < 4; ++c) {
        if (Has(i, c)) after[Offset(i, c)] = state[i].x[c];
      }
    }
  }

  __device__ int NormaliserOffset(int slot) const {
    return Row::Channel(slot) * work.state_columns() + work.geometry.value_dim;
  }

  __device__ void Stage() const {
    if (warp == 0) {
      const bool has_one = before != nullptr && work.rule.normalises();
      Row::Of([&](int slot) {
        const bool real = has_one && Row::Channel(slot) < work.geometry.key_dim;
        return real ? before[NormaliserOffset(slot)] : 0;
      }).Put(shared.normaliser);
      if (threadIdx.x == 0) shared.beta = token.Beta();
    } else if (warp == 1) {
      (reads ? token.Query() : Row{}).Put(shared.q);
    } else if (warp == 2) {
      token.Key().Put(shared.k);
    } else if (warp == 3) {
      token.Decay().Put(shared.decay);
    } else if (warp == 4) {
      for (int c = ptx::LaneIndex(); c < kColumns; c += kWarpThreads) {
        const bool real = first_column + c < work.geometry.value_dim;
        shared.v[c] = real ? token.Element(work.tensors.v, first_column + c) : 0;
      }
    }
  }

  __device__ void DecayAndSum() {
    Quad<float> recalled{};
    Quad<float> read{};
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
#pragma unroll
      for (int c = 0; c < 4; ++c) {
        state[i].x[c] *= shared.decay[RowAt(i)];
        recalled.x[c] = fmaf(state[i].x[c], shared.k[RowAt(i)], recalled.x[c]);
        read.x[c] = fmaf(state[i].x[c], shared.q[RowAt(i)], read.x[c]);
      }
    }
#pragma unroll
    for (int step = kQuads; step < kWarpThreads; step *= 2) {
#pragma unroll
      for (int c = 0; c < 4; ++c) {
        recalled.x[c] += __shfl_xor_sync(ptx::kAllLanes, recalled.x[c], step);
        read.x[c] += __shfl_xor_sync(ptx::kAllLanes, read.x[c], step);
      }
    }
    if (ptx::LaneIndex() >= kQuads) return;
    shared.recalled[warp][quad] = recalled;
    shared.read[warp][quad] = read;
  }

  __device__ Quad<float> Total(const Quad<float> (&shares)[kWarps][kQuads]) const {
    Quad<float> total{};
#pragma unroll 2
    for (int each = 0; each < kWarps; ++each) {
      const Quad<float> share = shares[each][quad];
#pragma unroll
      for (int c = 0; c < 4; ++c) total.x[c] += share.x[c];
    }
    return total;
  }

  // Returns w.
  __device__ Quad<float> Write() {
    Quad<float> w = work.rule.delta ? Total(shared.recalled) : Quad<float>{};
#pragma unroll
    for (int c = 0; c < 4; ++c) {
      w.x[c] = shared.beta * (shared.v[ColumnAt(c) - first_column] - w.x[c]);
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        state[i].x[c] = fmaf(shared.k[RowAt(i)], w.x[c], state[i].x[c]);
      }
    }
    return w;
  }

  // The first warp updates the normaliser and writes `out`.
  __device__ void Finish(const Quad<float>& w) const {
    const Row q = Row::Get(shared.q);
    const Row k = Row::Get(shared.k);
    const Row normaliser = Row::Of([&](int slot) {
      const int channel = Row::Channel(slot);
      return fmaf(shared.normaliser[channel], shared.decay[channel], k.x[slot]);
    });
    if (work.rule.normalises() && after != nullptr && first_column == 0) {
#pragma unroll
      for (int slot = 0; slot < kSlots; ++slot) {
        if (Row::Channel(slot) >= work.geometry.key_dim) continue;
        after[NormaliserOffset(slot)] = normaliser.x[slot];
      }
    }
    if (!reads) return;
    const float overlap = q.Dot(k);
    const float factor = work.rule.OutFactor(q.Dot(normaliser));
    const Quad<float> read = Total(shared.read);
#pragma unroll
    for (int c = 0; c < 4; ++c) {
      if (band != 0 || ColumnAt(c) >= work.geometry.value_dim) continue;
      token.SetElement(work.tensors.out, ColumnAt(c), factor * fmaf(overlap, w.x[c], read.x[c]));
    }
  }
};

// A thread block has loads in flight for only a part of its life. So it also asks L2 for the share
// of a block that is yet to start, which keeps device memory busy.
__device__ void PrefetchLaterState(const recurrent::Work& work, uint32_t blocks_in_head) {
  constexpr uint32_t kBlocksAhead = 400;  // Somewhat fewer than run at once.
  constexpr int kLineFloats = 32;
  const uint32_t later = blockIdx.x + kBlocksAhead;
  if (later >= gridDim.x) return;
  const uint32_t heads_before = later / blocks_in_head;
  const float* heads = work.sequences[heads_before / work.geometry.value_heads].initial_state;
  if (heads == nullptr) return;
  const float* state = heads + heads_before % work.geometry.value_heads * work.state_floats();
  for (int at = (later % blocks_in_head * kThreads + threadIdx.x) * kLineFloats;
       at < work.state_floats(); at += blocks_in_head * kThreads * kLineFloats) {
    ptx::Prefetch(state + at);
  }
}

template <int kSlots>
__global__ void __launch_bounds__(kThreads, kSlots <= 4 ? 4 : 2)
    TokenKernel(const __grid_constant__ recurrent::Work work, uint32_t blocks_in_head) {
  __shared__ Shared<kSlots> shared;
  const uint32_t heads_before = blockIdx.x / blocks_in_head;
  const int head = heads_before % work.geometry.value_heads;
  const recurrent::Sequence sequence = work.sequences[heads_before / work.geometry.value_heads];
  const auto of_head = [&](auto* heads) {
    return heads == nullptr ? nullptr : heads + head * work.state_floats();
  };
  TokenBlock<kSlots> block{
      .work = work,
      .shared = shared,
      .token = {work, sequence.first_token, head},
      .before = of_head(sequence.initial_state),
      .after = of_head(sequence.final_state),
      .first_column = static_cast<int>(blockIdx.x % blocks_in_head) * kColumns};
  AwaitEarlierKernels();
  block.LoadState();
  block.Stage();
  PrefetchLaterState(work, blocks_in_head);
  __syncthreads();
  block.DecayAndSum();
  __syncthreads();
  const Quad<float> w = block.Write();
  block.StoreState();
  if (block.warp == 0) block.Finish(w);
}

}  // namespace

cudaError_t ScanToken(const recurrent::Work& work, Chain& chain) {
  const uint32_t blocks_in_head = CeilDiv(work.geometry.value_dim, kColumns);
  const Grid grid{dim3(work.sequence_count * work.geometry.value_heads * blocks_in_head), kThreads};
  return WithSlots(work.geometry.key_dim, [&](auto slots) {
    return Launch(chain, TokenKernel<slots()>, grid, work, blocks_in_head);
  });
}

}  // namespace attnd::cuda
