// Works out a chunk's Factors, and the decay between its tokens.

#ifndef ATTND_KERNELS_CUDA_RECURRENT_CHUNKED_FACTORS_CUH_
#define ATTND_KERNELS_CUDA_RECURRENT_CHUNKED_FACTORS_CUH_

#include <numbers>

#include "kernels/cuda/recurrent/chunked/chunk.cuh"

namespace attnd::cuda::chunked {

// The gates and betas of two tokens, 32 apart. A warp holds a chunk's.
struct TokenGates {
  __device__ TokenGates(const recurrent::Work& work, const Chunk& chunk) {
    const ScanGeometry& geometry = work.geometry;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int token = half * ptx::kWarpThreads + ptx::LaneIndex();
      if (token >= chunk.tokens()) continue;
      const int64_t index = chunk.IndexOf(token);
      if (geometry.gate == Gate::kPerHead) {
        g[half] = LoadFloat(geometry.g_dtype, work.tensors.g, index);
      }
      if (work.rule.delta) beta[half] = LoadFloat(geometry.beta_dtype, work.tensors.beta, index);
    }
  }

  float g[2] = {0, 0};
  float beta[2] = {1, 1};
};

// From one warp. Where q and k are normalised, q_scale and k_scale come with their squared lengths.
__device__ inline void FillFactors(const Job& job, const TokenGates& gates, Factors& factors) {
  // Two to this power is zero, and yet a sum of 64 keeps enough of its fraction.
  constexpr float kSteepest = -128;
  float decay[2];
  float total = 0;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float step = gates.g[half] * std::numbers::log2e_v<float>;
    decay[half] = total + ptx::SumUpToLane(step < kSteepest ? kSteepest : step);
    total = __shfl_sync(ptx::kAllLanes, decay[half], ptx::kWarpThreads - 1);
  }

#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int i = half * ptx::kWarpThreads + ptx::LaneIndex();
    float q_scale = job.work.rule.scale;
    float k_scale = 1;
    if (job.work.rule.features == recurrent::Features::kUnitLength) {
      q_scale *= rsqrtf(factors.q_scale[i] + recurrent::kNormEpsilon);
      k_scale = rsqrtf(factors.k_scale[i] + recurrent::kNormEpsilon);
    }
    const float k_write = k_scale * gates.beta[half];
    factors.decay[i] = decay[half];
    factors.q_scale[i] = q_scale;
    factors.k_scale[i] = k_scale;
    factors.k_write[i] = k_write;
    factors.q_carry[i] = q_scale * ptx::Exp2(decay[half]);
    factors.k_carry[i] = k_scale * ptx::Exp2(decay[half]);
    factors.k_tail[i] = k_write * ptx::Exp2(total - decay[half]);
    factors.normaliser[i] = 0;
  }
  __syncwarp();
}

// From one warp.
__device__ inline void CopyFactors(const Factors& from, Factors& to) {
#pragma unroll
  for (int i = 0; i < sizeof(Factors) / sizeof(uint4); i += ptx::kWarpThreads) {
    reinterpret_cast<uint4*>(&to)[i + ptx::LaneIndex()] =
        reinterpret_cast<const uint4*>(&from)[i + ptx::LaneIndex()];
  }
}

// Block (i, j) of exp(G[row] - G[column]). Where the column is the later token it may be infinite.
__device__ inline Block DecayBetween(const Factors& factors, int i, int j) {
  const Block exponents = ByRow(factors.decay, i) - ByColumn(factors.decay, j);
  return Block::Of([&](int e) { return ptx::Exp2(exponents.x[e]); });
}

}  // namespace attnd::cuda::chunked

#endif  // ATTND_KERNELS_CUDA_RECURRENT_CHUNKED_FACTORS_CUH_
