// What the chunked scan's kernels are told, and what they leave for each other.
//
// In a chunk of 64 tokens that starts from state S, with G the running sum of g, a query or key i
// reads what key j <= i wrote with the weight
//
//   P[i, j] = q_scale[i] k_write[j] exp(G[i] - G[j]) q[i].k[j]
//   A[i, j] = k_scale[i] k_write[j] exp(G[i] - G[j]) k[i].k[j],  for j < i only
//
// and the 64 steps of recurrent/work.h become
//
//   U = V, or under the delta rule N (V - k_carry K S), where N = (I + A)^-1
//   O = q_carry Q S + P U
//   S <- exp(G[63]) S + (k_tail K)' U
//
// The scale, beta, the norms and the decay are all in those factors, which stay in fp32. So q and k
// reach the tensor cores with the bits that they came with.

#ifndef ATTND_KERNELS_CUDA_RECURRENT_CHUNKED_JOB_H_
#define ATTND_KERNELS_CUDA_RECURRENT_CHUNKED_JOB_H_

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>

#include "kernels/cuda/chain.h"
#include "kernels/plan/recurrent/work.h"

namespace attnd::cuda::chunked {

using recurrent::kChunkTokens;

// Matrices are worked on in square blocks, and cross shared memory in square tiles.
inline constexpr int kBlockSize = 16;
inline constexpr int kTileSize = 64;
inline constexpr int kBlocks = kTileSize / kBlockSize;  // Along a tile, and along a chunk.
static_assert(kChunkTokens == kTileSize, "A tile has a row for each token of a chunk.");

// Warps work in teams, with one for each row of blocks.
inline constexpr int kThreads = 32 * kBlocks;

// A token's factors. With a gate per channel, G is zero here: the decay is in Job's own matrices.
struct alignas(16) Factors {
  float decay[kChunkTokens];    // G, in base 2.
  float q_scale[kChunkTokens];  // scale / |q|
  float k_scale[kChunkTokens];  // 1 / |k|
  float k_write[kChunkTokens];  // beta / |k|
  float q_carry[kChunkTokens];  // q_scale exp(G)
  float k_carry[kChunkTokens];  // k_scale exp(G)
  float k_tail[kChunkTokens];   // k_write exp(G[63] - G)
  // For `linear`: the column of O that comes from its values of one, and later that of d_out.
  float normaliser[kChunkTokens];
};

// The blocks on and below the diagonal of a [64, 64] matrix, each as four 8 x 8 squares of 16-bit
// elements, which ldmatrix can read either way round.
struct alignas(16) Triangle {
  static constexpr int kCount = kBlocks * (kBlocks + 1) / 2;
  ATTND_HOST_DEVICE static constexpr int IndexOf(int i, int j) { return i * (i + 1) / 2 + j; }

  uint32_t registers[kCount][4][32];
};

// Arrays with an entry for each chunk and value head. Those that a job has no use for are null.
struct Records {
  Factors* factors = nullptr;
  Triangle* inverses = nullptr;  // N

  // With a gate per channel.
  Triangle* pairs = nullptr;     // P
  std::byte* q_carry = nullptr;  // [64, key_dim]: Q exp(G)
  std::byte* k_carry = nullptr;  // [64, key_dim]: K exp(G)
  std::byte* k_tail = nullptr;   // [64, key_dim]: K exp(G[63] - G)
  float* decays = nullptr;       // [key_dim]: exp(G[63])

  // For a backward pass.
  std::byte* states = nullptr;    // S' as the chunk starts, in StateTiles, row by row.
  std::byte* d_states = nullptr;  // The same of its gradient as the chunk ends.
  float* sums = nullptr;          // [key_dim]: the normaliser's column of those two.
  float* d_sums = nullptr;
  std::byte* written = nullptr;  // [64, value_dim]: U under the delta rule, and O for `linear`.
  std::byte* d_q = nullptr;      // [64, key_dim]: a value head's share, where heads are grouped.
  std::byte* d_k = nullptr;
};

struct Gpu {
  bool hopper = false;       // Whether to use Hopper's own kernels.
  int32_t shared_bytes = 0;  // The most that a thread block may have.
  int32_t multiprocessors = 0;
};

// Keys are padded with zeros to one of the three dims that the scans are built for.
ATTND_HOST_DEVICE int PaddedKeyDim(const ScanGeometry& g) {
  if (g.key_dim <= 64) return 64;
  return g.key_dim <= 128 ? 128 : 256;
}

inline constexpr int kTileBytes = 2 * kTileSize * kTileSize;
ATTND_HOST_DEVICE int StateRecordBytes(const ScanGeometry& g) {
  return 2 * RoundUp(g.value_dim, kTileSize) * PaddedKeyDim(g);
}

inline constexpr int kFusedKeyDim = 128;

// A forward scan with multiprocessors to spare cuts each sequence into segments, and gives each its
// own thread blocks. Those first carry the state through the earlier segments without answering
// their queries, which is quicker, and leaves every bit as it would have been.
struct Cuts {
  static constexpr int kMost = 3;

  int32_t count = 1;
  float starts[kMost] = {};  // As shares of a sequence.
};

struct Job {
  recurrent::Work work;
  Records records;
  Gpu gpu;
  Cuts cuts;

  // Whether one kernel gives all the gradients but d_v. It has the commonest shapes.
  bool fuses_gradients() const {
    const ScanGeometry& g = work.geometry;
    return gpu.hopper && !per_channel() && !work.rule.normalises() &&
           g.query_heads == g.key_heads && PaddedKeyDim(g) == kFusedKeyDim;
  }
  ATTND_HOST_DEVICE bool per_channel() const { return work.geometry.gate == Gate::kPerChannel; }
  ATTND_HOST_DEVICE bool backward() const { return records.states != nullptr; }
  ATTND_HOST_DEVICE int64_t entries() const {
    return int64_t{work.chunk_count} * work.geometry.value_heads;
  }
};

enum class Direction : uint8_t { kForward, kReverse };

// runner.cc has the order of these. Of two that are listed together, a job takes one.
cudaError_t Prepare(const Job& job, Chain& chain);
cudaError_t PrepareChannels(const Job& job, Chain& chain);

cudaError_t ScanHopper(const Job& job, Direction direction, Chain& chain);
cudaError_t ScanPortable(const Job& job, Direction direction, Chain& chain);

cudaError_t DivideGradients(const Job& job, Chain& chain);

cudaError_t ChunkGradients(const Job& job, Chain& chain);
cudaError_t ChunkChannelGradients(const Job& job, Chain& chain);

cudaError_t FeatureGradients(const Job& job, Chain& chain);

// In place of the last three.
cudaError_t FusedGradients(const Job& job, Chain& chain);

}  // namespace attnd::cuda::chunked

#endif  // ATTND_KERNELS_CUDA_RECURRENT_CHUNKED_JOB_H_
