// The passes around a launch over int8 pages: one rounds a step's keys and values into them, one
// rotates queries or results, and one widens pages. The decode kernel does all that itself.

#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/softmax/int8/passes.h"
#include "kernels/cuda/softmax/int8/row.cuh"
#include "kernels/cuda/softmax/int8/widen.cuh"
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
  const softmax::Rows from = keys ? source.Keys(write, head) : source.Values(write, head);
  const int dim = keys ? g.key_dim : g.value_dim;
  if (warp == 0) PrefetchRows(from, write.tokens, dim * sizeof(T));
  AwaitEarlierKernels();

  std::byte* page = source.pool + write.page;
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

constexpr int kWideningThreads = 256;

// A thread block takes one head's keys, or values, of one page. The first heads, which the main
// loop begins with, come last and so stay in L2.
__global__ void __launch_bounds__(kWideningThreads)
    WidenKernel(const __grid_constant__ Geometry g, const __grid_constant__ softmax::KeyStore from,
                std::byte* pool, int64_t page_bytes, uint32_t* pages) {
  constexpr int kInFlight = 4;
  const bool keys = blockIdx.y == 0;
  const int head = g.kv_heads - 1 - blockIdx.z;
  const std::byte* page = from.k + from.pages[blockIdx.x] * kPageAlignment;
  const int64_t in_page = keys ? g.PageKeys(head) : g.PageValues(head);
  const auto* bytes = reinterpret_cast<const uint2*>(page + in_page);
  const auto* scales = reinterpret_cast<const uint16_t*>(
      page + (keys ? g.PageKeyScales(head) : g.PageValueScales(head)));
  auto* to = reinterpret_cast<uint4*>(pool + blockIdx.x * page_bytes + 2 * in_page);
  const uint32_t in_row = (keys ? g.key_dim : g.value_dim) / sizeof(uint2);
  const uint32_t count = kPageTokens * in_row;
  AwaitEarlierKernels();

  if (threadIdx.x == 0 && keys && head == 0)
    pages[blockIdx.x] = blockIdx.x * page_bytes / kPageAlignment;
  for (uint32_t first = threadIdx.x; first < count; first += kInFlight * kWideningThreads) {
    uint2 narrow[kInFlight];
    uint16_t own_scales[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const uint32_t at = min(first + i * kWideningThreads, count - 1);
      narrow[i] = __ldcs(bytes + at);
      own_scales[i] = scales[at / in_row];
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const uint32_t at = first + i * kWideningThreads;
      if (at < count) to[at] = Widen(narrow[i].x, narrow[i].y, own_scales[i]);
    }
  }
}

}  // namespace

cudaError_t WidenPages(const softmax::Work& work, const softmax::KeyStore& to, Chain& chain) {
  const Geometry& g = work.geometry;
  const Grid grid{dim3(to.page_count, 2, g.kv_heads), kWideningThreads};
  return Launch(chain, WidenKernel, grid, g, work.store, const_cast<std::byte*>(to.k),
                softmax::WidenedPageBytes(g), const_cast<uint32_t*>(to.pages));
}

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
