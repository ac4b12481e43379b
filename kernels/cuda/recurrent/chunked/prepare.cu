// What a chunk needs that does not depend on its state: its factors, and under the delta rule N.
//
// A warp takes a chunk of a few value heads that share q and k. Keys go from global memory straight
// to the tensor cores: a product sums over channels in any order, so a lane's operands are
// whichever 16 bytes it loaded.

#include <numeric>

#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/recurrent/chunked/factors.cuh"
#include "kernels/cuda/recurrent/chunked/invert.cuh"

namespace attnd::cuda::chunked {
namespace {

constexpr int kWarps = 4;

// Of a warp.
struct Shared {
  Factors factors;
  SquaredLengths squares;
};

// Calls f(blocks) for every 16 channels, with the four blocks that hold them for all 64 tokens. The
// wait for each round of loads is most of the time, so a round has as many as the registers hold.
template <typename T, typename F>
__device__ void ForEachStrip(const Matrix& matrix, F f) {
  constexpr int kHalves = 2;
  constexpr int kHalfColumns = 4 * kVectorElements;
#pragma unroll 1
  for (int first = 0; first < matrix.columns; first += kHalves * kHalfColumns) {
    const Matrix own = matrix.From(Block::RowOf(0), first + ptx::LaneIndex() % 4 * kVectorElements);
    uint4 rows[2 * kBlocks][kHalves];
#pragma unroll
    for (int i = 0; i < 2 * kBlocks * kHalves; ++i) {
      rows[i / kHalves][i % kHalves] = own.Load<uint4>(i / kHalves * 8, i % kHalves * kHalfColumns);
    }
#pragma unroll
    for (int part = 0; part < 2 * kHalves; ++part) {
      Left<T> strip[kBlocks];
#pragma unroll
      for (int i = 0; i < kBlocks; ++i) {
        const uint4& upper = rows[2 * i][part / 2];
        const uint4& lower = rows[2 * i + 1][part / 2];
        strip[i] = part % 2 == 0 ? Left<T>{upper.x, lower.x, upper.y, lower.y}
                                 : Left<T>{upper.z, lower.z, upper.w, lower.w};
      }
      f(strip);
    }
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
__device__ void InvertOverlaps(const Block (&overlaps)[Triangle::kCount], const Factors& factors,
                               Triangle& inverse) {
  Left<__half> negated[Triangle::kCount];
#pragma unroll
  for (int i = 0; i < kBlocks; ++i) {
    const Block scale = Constant(-1) * ByRow(factors.k_scale, i);
#pragma unroll
    for (int j = 0; j <= i; ++j) {
      const Block scaled = overlaps[Triangle::IndexOf(i, j)] * scale *
                           ByColumn(factors.k_write, j) * DecayBetween(factors, i, j);
      negated[Triangle::IndexOf(i, j)] = Pack<__half>(i == j ? StrictlyLower(scaled) : scaled);
    }
  }
  Invert<T>(negated, inverse);
}

template <typename T>
__device__ void PrepareDelta(const Job& job, const Chunk& first, int heads, Shared& shared) {
  const recurrent::Work& work = job.work;
  const Matrix keys = first.LikeKeys(work.tensors.k);
  Matrix queries = first.LikeQueries(work.tensors.q);
  const bool normalised = work.rule.features == recurrent::Features::kUnitLength;
  if (work.tensors.q == nullptr || !normalised) queries.columns = 0;
  TokenGates gates(work, first);
  SquareLengths<T>(queries, shared.squares.q);

  Block overlaps[Triangle::kCount] = {};
  ForEachStrip<T>(keys, [&](const Left<T>* strip) {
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
    StoreDiagonal(overlaps[Triangle::IndexOf(i, i)], shared.squares.k, i);
  }

#pragma unroll 1
  for (int head = 0; head < heads; ++head) {
    __syncwarp();
    FillFactors(job, gates, shared.squares, shared.factors);
    if (head + 1 < heads) gates = TokenGates(work, first.Sibling(head + 1));
    CopyFactors(shared.factors, job.records.factors[first.entry() + head]);
    InvertOverlaps<T>(overlaps, shared.factors, job.records.inverses[first.entry() + head]);
  }
}

template <typename T>
__global__ void __launch_bounds__(kWarps* ptx::kWarpThreads, 3)
    PrepareKernel(const __grid_constant__ Job job, int heads) {
  __shared__ Shared all_shared[kWarps];
  AwaitEarlierKernels();
  const int entry = (blockIdx.x * kWarps + ptx::WarpIndex()) * heads;
  if (entry >= job.entries()) return;
  const Chunk chunk = Chunk::Find(job, entry);
  Shared& shared = all_shared[ptx::WarpIndex()];
  if (job.work.rule.delta) return PrepareDelta<T>(job, chunk, heads, shared);
  FillFactors(job, TokenGates(job.work, chunk), shared.squares, shared.factors);
  CopyFactors(shared.factors, job.records.factors[entry]);
}

}  // namespace

cudaError_t Prepare(const Job& job, Chain& chain) {
  const ScanGeometry& g = job.work.geometry;
  constexpr int kMostHeads = 4;
  const int siblings = std::gcd(g.value_heads / g.query_heads, g.value_heads / g.key_heads);
  const int heads = job.work.rule.delta ? std::gcd(siblings, kMostHeads) : 1;
  const Grid grid{dim3(CeilDiv(job.entries() / heads, kWarps)), kWarps * ptx::kWarpThreads};
  return WithTunedElement(
      g.dtype, [&]<typename T>(T) { return Launch(chain, PrepareKernel<T>, grid, job, heads); });
}

}  // namespace attnd::cuda::chunked
