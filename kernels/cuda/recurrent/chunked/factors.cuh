// Works out a chunk's Factors, and the decay between its tokens.

#ifndef ATTND_KERNELS_CUDA_RECURRENT_CHUNKED_FACTORS_CUH_
#define ATTND_KERNELS_CUDA_RECURRENT_CHUNKED_FACTORS_CUH_

#include <numbers>

#include "kernels/cuda/recurrent/chunked/chunk.cuh"

namespace attnd::cuda::chunked {

// The gates and betas of two tokens, 32 apart. A warp holds a chunk's. They stay as they came until
// they are asked for, so that nothing waits for their loads.
class TokenGates {
 public:
  __device__ TokenGates(const recurrent::Work& work, const Chunk& chunk) : tokens_(chunk.tokens()) {
    const ScanGeometry& geometry = work.geometry;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int64_t index = chunk.IndexOf(min(TokenOf(half), tokens_ - 1));
      if (geometry.gate == Gate::kPerHead) g_[half] = Load(geometry.g_dtype, work.tensors.g, index);
      if (work.rule.delta) beta_[half] = Load(geometry.beta_dtype, work.tensors.beta, index);
    }
  }

  __device__ static int TokenOf(int half) { return half * ptx::kWarpThreads + ptx::LaneIndex(); }

  __device__ float g(const recurrent::Work& work, int half) const {
    return TokenOf(half) < tokens_ ? ValueOf(work.geometry.g_dtype, g_[half]) : 0;
  }
  __device__ float beta(const recurrent::Work& work, int half) const {
    return work.rule.delta && TokenOf(half) < tokens_
               ? ValueOf(work.geometry.beta_dtype, beta_[half])
               : 1;
  }

 private:
  __device__ static uint32_t Load(DType dtype, const std::byte* tensor, int64_t index) {
    return dtype == DType::kFloat32 ? reinterpret_cast<const uint32_t*>(tensor)[index]
                                    : reinterpret_cast<const uint16_t*>(tensor)[index];
  }
  __device__ static float ValueOf(DType dtype, uint32_t bits) {
    if (dtype == DType::kFloat16) return UnpackTwo<__half>(bits).x;
    return __uint_as_float(dtype == DType::kFloat32 ? bits : bits << 16);
  }

  int tokens_;
  uint32_t g_[2] = {};
  uint32_t beta_[2] = {};
};

struct SquaredLengths {
  float q[kChunkTokens];
  float k[kChunkTokens];
};

// From one warp. It reads `squares` only if q and k are normalised.
__device__ inline void FillFactors(const Job& job, const TokenGates& gates,
                                   const SquaredLengths& squares, Factors& factors) {
  // Two to this power is zero, and yet a sum of 64 keeps enough of its fraction.
  constexpr float kSteepest = -128;
  float decay[2];
  float total = 0;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float step = gates.g(job.work, half) * std::numbers::log2e_v<float>;
    decay[half] = total + ptx::SumUpToLane(step < kSteepest ? kSteepest : step);
    total = __shfl_sync(ptx::kAllLanes, decay[half], ptx::kWarpThreads - 1);
  }

#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int i = TokenGates::TokenOf(half);
    float q_scale = job.work.rule.scale;
    float k_scale = 1;
    if (job.work.rule.features == recurrent::Features::kUnitLength) {
      q_scale *= rsqrtf(squares.q[i] + recurrent::kNormEpsilon);
      k_scale = rsqrtf(squares.k[i] + recurrent::kNormEpsilon);
    }
    const float k_write = k_scale * gates.beta(job.work, half);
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

// Row r is exp(G[63] - G[16 i + r]).
__device__ inline Block DecayToEnd(const Factors& factors, int i) {
  const Block decay = ByRow(factors.decay, i);
  return Block::Of([&](int e) { return ptx::Exp2(factors.decay[kChunkTokens - 1] - decay.x[e]); });
}

}  // namespace attnd::cuda::chunked

#endif  // ATTND_KERNELS_CUDA_RECURRENT_CHUNKED_FACTORS_CUH_
