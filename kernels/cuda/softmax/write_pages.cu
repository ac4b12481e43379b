// Copies a step's keys and values into pages. A warp takes one head's keys, or values, of one page.

#include "kernels/cuda/kernels.h"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/sweep.cuh"

namespace attnd::cuda {
namespace {

using ptx::kWarpThreads;

constexpr int kWarps = 4;

template <typename T>
__global__ void __launch_bounds__(kWarps* kWarpThreads, 8)
    WritePagesKernel(const __grid_constant__ softmax::WriteSource source,
                     const softmax::PageWrite* writes, int count) {
  const Geometry& g = source.geometry;
  const unsigned index = blockIdx.x * kWarps + ptx::WarpIndex();
  const unsigned write_index = index / (2 * g.kv_heads);
  const int head = index % g.kv_heads;
  const bool keys = index / g.kv_heads % 2 == 0;
  const softmax::PageWrite write = writes[min(write_index, count - 1)];
  AwaitEarlierKernels();
  if (write_index >= count || (!keys && source.v == nullptr)) return;

  std::byte* page = source.pool + write.page;
  const softmax::Rows from = keys ? source.Keys(write, head) : source.Values(write, head);
  const int dim = keys ? g.key_dim : g.value_dim;
  std::byte* rows = page + (keys ? g.PageKeys(head) : g.PageValues(head));
  auto* mean = reinterpret_cast<float*>(page + g.PageMean(head));
  Sweep<T>(from, write.tokens, dim,
           {.copy = rows + write.first_slot * dim * sizeof(T),
            .mean = keys && source.keeps_means ? mean : nullptr});
}

}  // namespace

cudaError_t WritePages(const softmax::WriteSource& source, const softmax::PageWrite* writes,
                       int count, Chain& chain) {
  const Grid grid{dim3(CeilDiv(int64_t{2} * count * source.geometry.kv_heads, kWarps)),
                  kWarps * kWarpThreads, 0, /*shares_multiprocessor=*/source.keeps_means};
  return WithElement(source.geometry.dtype, [&]<typename T>(T) {
    return Launch(chain, WritePagesKernel<T>, grid, source, writes, count);
  });
}

}  // namespace attnd::cuda
