// Decay with a gate per channel, over a block of 16 tokens by 16 channels.
//
// The decay from token j to token i can't be taken out of their product. It can be split at any
// point between them, though, into two factors of at most one, and those go into q[i] and k[j].
// Pairs that IsPartedAt one level share their points, so a level is one product on the tensor
// cores. Nothing is divided and no logarithms are subtracted, so any gate is safe, -inf included.

#ifndef ATTND_KERNELS_CUDA_RECURRENT_CHUNKED_CHANNEL_DECAY_CUH_
#define ATTND_KERNELS_CUDA_RECURRENT_CHUNKED_CHANNEL_DECAY_CUH_

#include <numbers>

#include "kernels/cuda/recurrent/chunked/chunk.cuh"

namespace attnd::cuda::chunked {

// Block (i, j) of the chunk's gates; zeros where it has none.
__device__ inline Block LoadGates(const recurrent::Work& work, const Chunk& chunk, int i, int j) {
  const ScanGeometry& g = work.geometry;
  return OnElement(g.g_dtype, [&]<typename G>(G) {
    Block gates;
#pragma unroll
    for (int e = 0; e < Block::kElements; e += 2) {
      const int token = i * kBlockSize + Block::RowOf(e);
      const int channel = j * kBlockSize + Block::ColumnOf(e);
      const auto* row = reinterpret_cast<const Columns<G, 2>*>(work.tensors.g) +
                        chunk.IndexOf(token) * (g.key_dim / 2);
      const bool real = token < chunk.tokens() && j * kBlockSize < g.key_dim;
      const Columns<G, 2> pair = real ? row[channel / 2] : Columns<G, 2>{};
      gates.x[e] = static_cast<float>(pair.x[0]);
      gates.x[e + 1] = static_cast<float>(pair.x[1]);
    }
    return gates;
  });
}

// The block's tokens, in segments that start as one token each.
struct Segments {
  __device__ explicit Segments(const Block& gates)
      : since_start(
            Block::Of([&](int e) { return ptx::Exp2(gates.x[e] * std::numbers::log2e_v<float>); })),
        until_end(Constant(1)),
        whole(since_start) {}

  // Joins neighbours of 2^level tokens.
  __device__ void Join(int level) {
    const Block other = Block::Of([&](int e) {
      return level == kLevels - 1 ? whole.x[e ^ 2]
                                  : __shfl_xor_sync(ptx::kAllLanes, whole.x[e], 4 << level);
    });
#pragma unroll
    for (int e = 0; e < Block::kElements; ++e) {
      const bool is_second = (Block::RowOf(e) >> level & 1) != 0;
      if (is_second) since_start.x[e] *= other.x[e];
      if (!is_second) until_end.x[e] *= other.x[e];
    }
    whole = whole * other;
  }

  Block since_start;  // The token's own gate included.
  Block until_end;    // Its own left out.
  Block whole;
};

}  // namespace attnd::cuda::chunked

#endif  // ATTND_KERNELS_CUDA_RECURRENT_CHUNKED_CHANNEL_DECAY_CUH_
