// The steps on cells' means that softmax/means.h defines, a kernel for each, in fp32. A row of the
// grid is a sequence, and its thread blocks stride over these:
//
//   Pool, Spread    a cell of one head; a warp takes eight tokens at a time
//   Multiply        a tile of one key head's product
//   Weigh, Unweigh  eight rows of scores, one to a warp

#include "kernels/cuda/element.cuh"
#include "kernels/cuda/kernels.h"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/select/product.cuh"
#include "kernels/cuda/select/selectors.h"
#include "kernels/cuda/select/top.cuh"
#include "kernels/plan/softmax/means.h"

namespace attnd::cuda {
namespace {

using ptx::kWarpThreads;
using softmax::Array;
using softmax::CellRows;
using softmax::Matrix;
using softmax::MeansView;
using softmax::Work;

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpThreads;
constexpr int kWarpTokens = 64;  // A longer cell gets more warps.
constexpr int kInFlight = 8;

// Calls f(tokens, row of the array, the lane's first column) for each cell of this thread block, as
// often as it takes to cover the row and its padding. A lane has kWidth columns: four if the dim is
// a multiple of that, and else one.
template <int kWidth, typename F>
__device__ void ForEachCell(const MeansView& view, Array array, const Strides& strides, F f) {
  const Matrix matrix = view.Of(array);
  const int heads = view.HeadsOf(array);
  for (int64_t index = blockIdx.x; index < matrix.rows; index += gridDim.x) {
    const auto head = static_cast<int>(index % heads);
    const auto cell = static_cast<int>(index / heads);
#pragma unroll 1
    for (int first = 0; first < matrix.stride(); first += kWidth * kWarpThreads) {
      f(view.RowsOf(array, head, cell, strides), matrix[int64_t{head} * view.CellsOf(array) + cell],
        first + kWidth * ptx::LaneIndex());
    }
  }
}

// Calls f(offset, x, gate) for this warp's tokens in order, with their columns from `d` of two
// tensors. The first is zeros if it is null, and the second ones.
template <typename T, int kWidth, typename F>
__device__ void ForEachToken(const CellRows& tokens, int d, const std::byte* tensor,
                             const std::byte* gate, F f) {
  using Own = Columns<T, kWidth>;
  Own zeros;
  Own ones;
#pragma unroll
  for (int i = 0; i < kWidth; ++i) zeros.x[i] = 0.F, ones.x[i] = 1.F;
#pragma unroll 1
  for (int first = threadIdx.x / kWarpThreads * kInFlight; first < tokens.count;
       first += blockDim.x / kWarpThreads * kInFlight) {
    const auto offset = [&](int i) { return tokens[first] + d * sizeof(T) + i * tokens.stride; };
    Own xs[kInFlight];
    Own gates[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const bool real = first + i < tokens.count;
      xs[i] = real && tensor != nullptr ? *reinterpret_cast<const Own*>(tensor + offset(i)) : zeros;
      gates[i] = real && gate != nullptr ? *reinterpret_cast<const Own*>(gate + offset(i)) : ones;
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (first + i < tokens.count) f(offset(i), xs[i], gates[i]);
    }
  }
}

template <typename T, int kWidth>
__global__ void __launch_bounds__(kThreads, 2)
    PoolKernel(const __grid_constant__ Work work, const softmax::Pool step) {
  using Sums = Columns<float, kWidth>;
  __shared__ Sums shares[kWarps][kWarpThreads];
  const MeansView view{work, work.sequences[blockIdx.y]};
  const Matrix shape = view.Shape(step.to);
  AwaitEarlierKernels();
  ForEachCell<kWidth>(view, step.to, step.strides, [&](const CellRows& tokens, float* row, int d) {
    Sums sum = {};
    const auto add = [&](int64_t /*offset*/, const auto& term, const auto& gate) {
#pragma unroll
      for (int i = 0; i < kWidth; ++i) sum.x[i] = fmaf(term.x[i], gate.x[i], sum.x[i]);
    };
    if (d < shape.columns) ForEachToken<T, kWidth>(tokens, d, step.tensor, step.gate, add);
    __syncthreads();
    shares[threadIdx.x / kWarpThreads][ptx::LaneIndex()] = sum;
    __syncthreads();
    if (threadIdx.x >= kWarpThreads || d >= shape.stride()) return;
#pragma unroll 1
    for (int warp = 1; warp < blockDim.x / kWarpThreads; ++warp) {
#pragma unroll
      for (int i = 0; i < kWidth; ++i) sum.x[i] += shares[warp][threadIdx.x].x[i];
    }
#pragma unroll
    for (int i = 0; i < kWidth; ++i) sum.x[i] /= tokens.divisor;
    *reinterpret_cast<Sums*>(row + d) = sum;
  });
}

template <typename T, int kWidth>
__global__ void __launch_bounds__(kThreads, 2)
    SpreadKernel(const __grid_constant__ Work work, const softmax::Spread step) {
  const MeansView view{work, work.sequences[blockIdx.y]};
  const int dim = view.Shape(step.from).columns;
  AwaitEarlierKernels();
  ForEachCell<kWidth>(view, step.from, {}, [&](const CellRows& tokens, const float* row, int d) {
    if (d >= dim) return;
    auto gain = *reinterpret_cast<const Columns<float, kWidth>*>(row + d);
#pragma unroll
    for (int i = 0; i < kWidth; ++i) gain.x[i] /= tokens.divisor;
    const auto store = [&](int64_t offset, Columns<T, kWidth> sum, const auto& gate) {
#pragma unroll
      for (int i = 0; i < kWidth; ++i) sum.x[i] = fmaf(gain.x[i], gate.x[i], sum.x[i]);
      *reinterpret_cast<Columns<T, kWidth>*>(step.tensor + offset) = sum;
    };
    ForEachToken<T, kWidth>(tokens, d, step.adds ? step.tensor : nullptr, step.gate, store);
  });
}

ATTND_HOST_DEVICE int64_t TilesOf(const MeansView& view, Array array) {
  const Matrix shape = view.Shape(array);
  const int heads = view.work.geometry.kv_heads;
  return heads * CeilDiv(shape.rows / heads, kProductTile) * CeilDiv(shape.columns, kProductTile);
}

__global__ void __launch_bounds__(kProductThreads, 2)
    MultiplyKernel(const __grid_constant__ Work work, const softmax::Multiply step) {
  const MeansView view{work, work.sequences[blockIdx.y]};
  const int64_t tiles = TilesOf(view, step.c);
  const int64_t tiles_in_head = tiles / work.geometry.kv_heads;
  AwaitEarlierKernels();
  for (int64_t tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
    const auto head = static_cast<int>(tile / tiles_in_head);
    const Matrix a = view.Of(step.a.array, head);
    const Matrix b = view.Of(step.b.array, head);
    const Matrix c = view.Of(step.c, head);
    const int across = CeilDiv(c.columns, kProductTile);
    const int64_t row = tile % tiles_in_head / across * kProductTile;
    const int64_t column = tile % across * kProductTile;
    MultiplyTile(LinesOf(a, step.a.transposed, row), LinesOf(b, !step.b.transposed, column),
                 step.a.transposed ? static_cast<int>(a.rows) : a.columns, c[row] + column,
                 c.stride());
  }
}

__global__ void __launch_bounds__(kThreads, 3) WeighKernel(const __grid_constant__ Work work) {
  const MeansView view{work, work.sequences[blockIdx.y]};
  const Matrix weights = view.Of(Array::kWeights);
  const auto for_each_cell = [&](auto f) {
#pragma unroll 4
    for (int cell = ptx::LaneIndex(); cell < weights.columns; cell += kWarpThreads) f(cell);
  };
  AwaitEarlierKernels();
  for (int64_t row = blockIdx.x * kWarps + ptx::WarpIndex(); row < weights.rows;
       row += gridDim.x * kWarps) {
    float* scores = weights[row];
    uint8_t* marks = view.Marks(row);
    WarpTop<1024>(scores, weights.columns, work.selection.top_k,
                  [&](int cell, bool taken) { marks[cell] = taken; });

    const auto logit = [&](int cell) { return __fmul_rn(scores[cell], work.logits.inner); };
    float max = -INFINITY;
    for_each_cell([&](int cell) { max = fmaxf(max, logit(cell)); });
    max = ptx::MaxAcross(max);
    const auto weight = [&](int cell) { return expf((logit(cell) - max) * work.logits.factor); };
    float sum = 0;
    for_each_cell([&](int cell) { sum += weight(cell); });
    const float share = 1 / ptx::SumAcross(sum);
    for_each_cell([&](int cell) { scores[cell] = weight(cell) * share; });
  }
}

__global__ void __launch_bounds__(kThreads) UnweighKernel(const __grid_constant__ Work work) {
  const MeansView view{work, work.sequences[blockIdx.y]};
  const Matrix weights = view.Of(Array::kWeights);
  const Matrix gradients = view.Of(Array::kDWeights);
  const float scale = work.logits.factor * work.logits.inner;
  AwaitEarlierKernels();
  for (int64_t row = blockIdx.x * kWarps + ptx::WarpIndex(); row < weights.rows;
       row += gridDim.x * kWarps) {
    const float* weight = weights[row];
    float* gradient = gradients[row];
    float mean = 0;
    for (int cell = ptx::LaneIndex(); cell < weights.columns; cell += kWarpThreads) {
      mean += weight[cell] * gradient[cell];
    }
    mean = ptx::SumAcross(mean);
    for (int cell = ptx::LaneIndex(); cell < weights.columns; cell += kWarpThreads) {
      gradient[cell] = scale * weight[cell] * (gradient[cell] - mean);
    }
  }
}

// Launches a step's kernel, with thread blocks enough for the longest sequence.
struct Launcher {
  const Work& work;
  Chain& chain;
  MeansView longest{work, {.queries = work.most_queries, .keys = work.most_keys}};

  Grid GridOf(int64_t blocks, int threads) const {
    // Among many sequences, most blocks would find nothing to do.
    const int64_t most = (1 << 23) / work.sequence_count;
    return {dim3(std::clamp<int64_t>(blocks, 1, most), work.sequence_count), threads};
  }
  Grid OverCells(Array array) const {
    const int warps = std::min(CeilDiv(work.selection.cell_tokens, kWarpTokens), kWarps);
    return GridOf(longest.Shape(array).rows, warps * kWarpThreads);
  }
  Grid OverScores() const {
    return GridOf(CeilDiv(longest.Shape(Array::kWeights).rows, kWarps), kThreads);
  }

  cudaError_t operator()(const softmax::Pool& step) const {
    return WithElement(work.geometry.dtype, [&]<typename T>(T) {
      const bool wide = longest.Shape(step.to).columns % 4 == 0;
      return Launch(chain, wide ? PoolKernel<T, 4> : PoolKernel<T, 1>, OverCells(step.to), work,
                    step);
    });
  }
  cudaError_t operator()(const softmax::Spread& step) const {
    return WithElement(work.geometry.dtype, [&]<typename T>(T) {
      const bool wide = longest.Shape(step.from).columns % 4 == 0;
      return Launch(chain, wide ? SpreadKernel<T, 4> : SpreadKernel<T, 1>, OverCells(step.from),
                    work, step);
    });
  }
  cudaError_t operator()(const softmax::Multiply& step) const {
    const Grid grid = GridOf(TilesOf(longest, step.c), kProductThreads);
    return Launch(chain, MultiplyKernel, grid, work, step);
  }
  cudaError_t operator()(softmax::Weigh /*step*/) const {
    return Launch(chain, WeighKernel, OverScores(), work);
  }
  cudaError_t operator()(softmax::Unweigh /*step*/) const {
    return Launch(chain, UnweighKernel, OverScores(), work);
  }
};

}  // namespace

cudaError_t TakeSteps(const Work& work, const std::vector<softmax::MeansStep>& steps,
                      Chain& chain) {
  for (const softmax::MeansStep& step : steps) {
    if (const cudaError_t error = std::visit(Launcher{work, chain}, step)) return error;
  }
  return cudaSuccess;
}

cudaError_t Select(const Work& work, Chain& chain) {
  if (const cudaError_t error = TakeSteps(work, softmax::StepsBefore(work), chain)) return error;
  const softmax::Selector selector = work.selection.selector;
  if (selector == softmax::Selector::kHierarchical) return SelectFrames(work, chain);
  return selector == softmax::Selector::kMoba ? PickChunks(work, chain) : cudaSuccess;
}

}  // namespace attnd::cuda
