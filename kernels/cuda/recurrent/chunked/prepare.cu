// What a chunk needs that does not depend on its state: its factors, and under the delta rule N.
//
// A warp takes a chunk of one head. Keys go from global memory straight to the tensor cores: a
// product sums over channels in any order, so a lane's operands are whichever 16 bytes it loaded.

#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/recurrent/chunked/factors.cuh"
#include "kernels/cuda/recurrent/chunked/invert.cuh"

namespace attnd::cuda::chunked {
namespace {

constexpr int kWarps = 4;

// Calls f(blocks) for every 16 channels, with the four blocks that hold them for all 64 tokens.
template <typename T, typename F>
__device__ void ForEachStrip(const Matrix& matrix, F f) {
#pragma unroll 1
  for (int first = 0; first < matrix.columns; first += 2 * kBlockSize) {
    Left<T> strips[2][kBlocks];
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) {
      const int column = first + ptx::LaneIndex() % 4 * kVectorElements;
      const auto upper = matrix.Load<uint4>(i * kBlockSize + Block::RowOf(0), column);
      const auto lower = matrix.Load<uint4>(i * kBlockSize + Block::RowOf(2), column);
      strips[0][i] = {upper.x, lower.x, upper.y, lower.y};
      strips[1][i] = {upper.z, lower.z, upper.w, lower.w};
    }
    f(strips[0]);
    f(strips[1]);
  }
}

template <typename T>
__device__ void SquareLengths(const Matrix& matrix, float* lengths) {
  Block squares[kBlocks] = {};
  ForEachStrip<T>(matrix, [&](const Left<T>* strip) {
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) AddProduct(squares[i], strip[i], AsRight(strip[i]));
  });
#pragma unroll
  for (int i = 0; i < kBlocks; ++i) StoreDiagonal(squares[i], lengths, i);
}

template <typename T>
__device__ void PrepareDelta(const Job& job, const Chunk& chunk, const TokenGates& gates,
                             Factors& factors) {
  const recurrent::Work& work = job.work;
  if (work.rule.features == recurrent::Features::kUnitLength) {
    Matrix queries = chunk.LikeQueries(work.tensors.q);
    if (work.tensors.q == nullptr) queries.columns = 0;
    SquareLengths<T>(queries, factors.q_scale);
  }

  Block overlaps[Triangle::kCount] = {};
  ForEachStrip<T>(chunk.LikeKeys(work.tensors.k), [&](const Left<T>* strip) {
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) {
#pragma unroll
      for (int j = 0; j <= i; ++j) {
        AddProduct(overlaps[Triangle::IndexOf(i, j)], strip[i], AsRight(strip[j]));
      }
    }
  });
#pragma unroll
  for (int i = 0; i < kBlocks; ++i) {
    StoreDiagonal(overlaps[Triangle::IndexOf(i, i)], factors.k_scale, i);
  }
  __syncwarp();
  FillFactors(job, gates, factors);

  Left<__half> negated[Triangle::kCount];
#pragma unroll
  for (int i = 0; i < kBlocks; ++i) {
#pragma unroll
    for (int j = 0; j <= i; ++j) {
      const Block scaled = overlaps[Triangle::IndexOf(i, j)] * Constant(-1) *
                           ByRow(factors.k_scale, i) * ByColumn(factors.k_write, j) *
                           DecayBetween(factors, i, j);
      negated[Triangle::IndexOf(i, j)] = Pack<__half>(i == j ? StrictlyLower(scaled) : scaled);
    }
  }
  Invert<T>(negated, job.records.inverses[chunk.entry()]);
}

template <typename T>
__global__ void __launch_bounds__(kWarps* ptx::kWarpThreads, 3)
    PrepareKernel(const __grid_constant__ Job job) {
  __shared__ Factors all_factors[kWarps];
  AwaitEarlierKernels();
  const int entry = blockIdx.x * kWarps + ptx::WarpIndex();
  if (entry >= job.entries()) return;
  const Chunk chunk = Chunk::Find(job, entry);
  const TokenGates gates(job.work, chunk);
  Factors& factors = all_factors[ptx::WarpIndex()];
  if (job.work.rule.delta) {
    PrepareDelta<T>(job, chunk, gates, factors);
  } else {
    FillFactors(job, gates, factors);
  }
  CopyFactors(factors, job.records.factors[entry]);
}

}  // namespace

cudaError_t Prepare(const Job& job, Chain& chain) {
  const Grid grid{dim3(CeilDiv(job.entries(), kWarps)), kWarps * ptx::kWarpThreads};
  return WithTunedElement(job.work.geometry.dtype, [&]<typename T>(T) {
    return Launch(chain, PrepareKernel<T>, grid, job);
  });
}

}  // namespace attnd::cuda::chunked
