// The passes around a launch over int8 pages: one rounds a step's keys and values into them, and
// one rotates queries or results. The decode kernel does all that itself.

#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/softmax/int8/passes.h"
#include "kernels/cuda/softmax/int8/row.cuh"
#include "kernels/cuda/sweep.cuh"

namespace attnd::cuda::int8 {
namespace {

using ptx::kWarpThreads;

constexpr int kWarps = 4;

// A thread block takes one head's keys, or values, of one page. A further warp finds the mean key.
template <typename T>
__global__ void __launch_bounds__((kWarps + 1) * kWarpThreads, 7)
    WriteKernel(const __grid_constant__ softmax::WriteSource source,
                const softmax::PageWrite* writes) {
  __shared__ __align__(16) float lines[kWarps][softmax::int8::kMaxDim];
  const Geometry& g = source.geometry;
  const softmax::PageWrite write = writes[blockIdx.x];
  const int head = blockIdx.y;
  const bool keys = blockIdx.z == 0;
  const int warp = ptx::WarpIndex();
  AwaitEarlierKernels();

  std::byte* page = source.pool + write.page;
  const softmax::Rows from = keys ? source.Keys(write, head) : source.Values(write, head);
  const int dim = keys ? g.key_dim : g.value_dim;
  if (warp == kWarps) {
    auto* mean = reinterpret_cast<float*>(page + g.PageMean(head));
    if (keys) Sweep<T>(from, write.tokens, dim, {.mean = mean});
    return;
  }
  std::byte* rows = page + (keys ? g.PageKeys(head) : g.PageValues(head));
  auto* scales =
      reinterpret_cast<uint16_t*>(page + (keys ? g.PageKeyScales(head) : g.PageValueScales(head)));
  RowPiece piece(dim);
  const int at_once = RowPiece::RowsInWarp(dim);
  for (int first = warp * at_once; first < write.tokens; first += kWarps * at_once) {
    const int token = first + piece.row();
    const int slot = write.first_slot + token;
    const bool real = token < write.tokens;
    piece.Load(g.dtype, real ? from[token] : nullptr);
    piece.Rotate(Direction::kForth, lines[warp]);
    piece.Encode(real ? rows + slot * dim : nullptr, scales + slot);
  }
}

__global__ void __launch_bounds__(kWarps* kWarpThreads, 12)
    RotateKernel(const __grid_constant__ Rotation rotation, const softmax::Sequence* sequences) {
  __shared__ __align__(16) float lines[kWarps][softmax::int8::kMaxDim];
  const softmax::Sequence& sequence = sequences[blockIdx.y];
  const int warp = ptx::WarpIndex();
  RowPiece piece(rotation.dim);
  const uint32_t row =
      (blockIdx.x * kWarps + warp) * RowPiece::RowsInWarp(rotation.dim) + piece.row();
  const int query = row / rotation.heads;
  const int head = row % rotation.heads;
  const int token = sequence.first_query + query;
  const bool real = query < sequence.queries;
  AwaitEarlierKernels();
  if (!__any_sync(ptx::kAllLanes, real)) return;

  piece.Load(rotation.from_type,
             real ? rotation.from + rotation.from_strides.Offset(token, head) : nullptr);
  piece.Rotate(rotation.direction, lines[warp]);
  const int64_t index = (int64_t{token} * rotation.heads + head) * rotation.dim;
  piece.Store(rotation.to_type, real ? rotation.to + index * SizeOf(rotation.to_type) : nullptr);
}

}  // namespace

cudaError_t WritePages(const softmax::WriteSource& source, const softmax::PageWrite* writes,
                       int count, Chain& chain) {
  const Grid grid{dim3(count, source.geometry.kv_heads, source.v == nullptr ? 1 : 2),
                  (kWarps + source.keeps_means) * kWarpThreads, 0,
                  /*shares_multiprocessor=*/source.keeps_means};
  return WithElement(source.geometry.dtype, [&]<typename T>(T) {
    return Launch(chain, WriteKernel<T>, grid, source, writes);
  });
}

cudaError_t Rotate(const softmax::Work& work, const Rotation& rotation, Chain& chain) {
  const int64_t rows = int64_t{work.most_queries} * rotation.heads;
  const Grid grid{
      dim3(CeilDiv(rows, kWarps * RowPiece::RowsInWarp(rotation.dim)), work.sequence_count),
      kWarps * kWarpThreads};
  return Launch(chain, RotateKernel, grid, rotation, work.sequences);
}

}  // namespace attnd::cuda::int8
