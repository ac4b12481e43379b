// What the plain kernels share: a thread block that takes a strip of one head's state through its
// sequence, token by token, in true fp32.
//
// A state's columns are independent. Each of eight warps keeps four in registers, with its lanes
// along the key channels. With a normaliser the fourth is the warp's own copy of that column, so no
// warp waits for another. Tokens come through shared memory in groups of eight, of which each warp
// prepares one.

#ifndef ATTND_KERNELS_CUDA_RECURRENT_STRIP_CUH_
#define ATTND_KERNELS_CUDA_RECURRENT_STRIP_CUH_

#include "kernels/cuda/recurrent/rows.cuh"

namespace attnd::cuda::plain_scan {

inline constexpr int kWarps = 8;
inline constexpr int kThreads = kWarps * ptx::kWarpThreads;
inline constexpr int kGroupTokens = kWarps;
inline constexpr int kColumns = 4;                // Of a warp.
inline constexpr int kNormaliser = kColumns - 1;  // Among those.
inline constexpr int kNoColumn = -1;

static_assert(kWarps * kColumns == ptx::kWarpThreads, "A lane prepares each column of a strip");

using Scalars = Quad<float>;  // One for each of a warp's columns.

ATTND_HOST_DEVICE int ValuesInWarp(const recurrent::Work& work) {
  return work.rule.normalises() ? kColumns - 1 : kColumns;
}
ATTND_HOST_DEVICE int StripsInHead(const recurrent::Work& work) {
  return CeilDiv(work.geometry.value_dim, kWarps * ValuesInWarp(work));
}
ATTND_HOST_DEVICE int64_t StripsInSequence(const recurrent::Work& work) {
  return work.geometry.value_heads * StripsInHead(work);
}

template <typename F>
__device__ Scalars ForColumns(F f) {
  return {{f(0), f(1), f(2), f(3)}};
}

// A warp's columns of a state, or of its gradient.
template <int kSlots>
struct Tile {
  using Row = WarpRow<kSlots>;

  Scalars rows[kSlots];

  // S'x
  __device__ Scalars Read(const Row& x) const {
    return ForColumns(
        [&](int c) { return x.Dot(Row::Of([&](int slot) { return rows[slot].x[c]; })); });
  }

  // S y, over these columns alone.
  __device__ Row Times(const Scalars& y) const {
    return Row::Of([&](int slot) { return Dot(rows[slot], y); });
  }

  // S <- S + x y'
  __device__ void Add(const Row& x, const Scalars& y) {
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      rows[slot] = ForColumns([&](int c) { return fmaf(x.x[slot], y.x[c], rows[slot].x[c]); });
    }
  }

  __device__ void Shrink(const Row& decay) {
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      rows[slot] = ForColumns([&](int c) { return rows[slot].x[c] * decay.x[slot]; });
    }
  }

  __device__ static float Dot(const Scalars& a, const Scalars& b) {
    return a.x[0] * b.x[0] + a.x[1] * b.x[1] + a.x[2] * b.x[2] + a.x[3] * b.x[3];
  }
};

template <int kSlots>
struct StagedToken {
  float q[WarpRow<kSlots>::kChannels];
  float k[WarpRow<kSlots>::kChannels];
  float decay[WarpRow<kSlots>::kChannels];
  Scalars v[kWarps];
  Scalars d_out[kWarps];
  float beta;
};

template <int kSlots>
struct Strip {
  using Row = WarpRow<kSlots>;
  using State = Tile<kSlots>;
  using Group = StagedToken<kSlots>[kGroupTokens];

  // `index` counts the strips of all the work's sequences.
  __device__ Strip(const recurrent::Work& work, Group& group, int64_t index)
      : work(work),
        group(group),
        sequence(work.sequences[index / StripsInSequence(work)]),
        head(index % StripsInSequence(work) / StripsInHead(work)),
        strip(index % StripsInHead(work)),
        warp(ptx::WarpIndex()) {}

  // Where a warp's column lies in v, or kNoColumn.
  __device__ int ValueColumn(int of_warp, int c) const {
    const int column = (strip * kWarps + of_warp) * ValuesInWarp(work) + c;
    return c < ValuesInWarp(work) && column < work.geometry.value_dim ? column : kNoColumn;
  }
  __device__ bool IsNormaliser(int c) const { return work.rule.normalises() && c == kNormaliser; }
  __device__ bool is_first_warp() const { return strip == 0 && warp == 0; }

  // Calls `f(offset, slot, c)` for each of this thread's elements of a sequence's state.
  template <typename F>
  __device__ void ForElements(F f) const {
#pragma unroll
    for (int c = 0; c < kColumns; ++c) {
      const int column = IsNormaliser(c) ? work.geometry.value_dim : ValueColumn(warp, c);
#pragma unroll
      for (int slot = 0; slot < kSlots; ++slot) {
        const int row = Row::Channel(slot);
        if (column == kNoColumn || row >= work.geometry.key_dim) continue;
        f(head * work.state_floats() + row * work.state_columns() + column, slot, c);
      }
    }
  }

  __device__ State InitialState() const {
    State state{};
    if (sequence.initial_state == nullptr) return state;
    ForElements([&](int64_t offset, int slot, int c) {
      state.rows[slot].x[c] = sequence.initial_state[offset];
    });
    return state;
  }

  __device__ TokenReader<kSlots> TokenAt(int position) const {
    return {work, sequence.first_token + position, head};
  }

  // Prepares the group of tokens from `first`, and returns how many it has.
  __device__ int Stage(int first, bool with_queries) const {
    const int count = min(kGroupTokens, sequence.tokens - first);
    __syncthreads();
    if (warp < count) {
      const TokenReader<kSlots> token = TokenAt(first + warp);
      StagedToken<kSlots>& to = group[warp];
      const int of_warp = ptx::LaneIndex() / kColumns;
      const int c = ptx::LaneIndex() % kColumns;
      const int column = ValueColumn(of_warp, c);
      const bool real = column != kNoColumn;
      to.v[of_warp].x[c] = real ? token.Element(work.tensors.v, column) : IsNormaliser(c) ? 1 : 0;
      if (with_queries && work.gradients.d_out != nullptr) {
        to.d_out[of_warp].x[c] = real ? token.Element(work.gradients.d_out, column) : 0;
      }
      if (with_queries) token.Query().Put(to.q);
      token.Key().Put(to.k);
      token.Decay().Put(to.decay);
      if (ptx::LaneIndex() == 0) to.beta = token.Beta();
    }
    __syncthreads();
    return count;
  }

  // Decays the state for a staged token, and returns what its value adds to what the state recalls.
  __device__ Scalars Decay(State& state, const StagedToken<kSlots>& token) const {
    state.Shrink(Row::Get(token.decay));
    const Scalars v = token.v[warp];
    if (!work.rule.delta) return v;
    const Scalars recalled = state.Read(Row::Get(token.k));
    return ForColumns([&](int c) { return v.x[c] - recalled.x[c]; });
  }

  __device__ void Advance(State& state, const StagedToken<kSlots>& token) const {
    const Scalars u = Decay(state, token);
    state.Add(Row::Get(token.k), ForColumns([&](int c) { return token.beta * u.x[c]; }));
  }

  // Writes this warp's columns of a tensor that is laid out as v.
  __device__ void StoreColumns(std::byte* tensor, int position, const Scalars& x) const {
    const int c = ptx::LaneIndex();
    const int column = ValueColumn(warp, c);
    const float own = c == 0 ? x.x[0] : c == 1 ? x.x[1] : c == 2 ? x.x[2] : x.x[3];
    if (column != kNoColumn) TokenAt(position).SetElement(tensor, column, own);
  }

  const recurrent::Work& work;
  Group& group;
  const recurrent::Sequence sequence;
  const int head;
  const int strip;  // Of the head.
  const int warp;
};

}  // namespace attnd::cuda::plain_scan

#endif  // ATTND_KERNELS_CUDA_RECURRENT_STRIP_CUH_
