// The gradient of a bias, as kernels/plan/softmax/bias_tiles.h shares it out. A thread block takes
// a tile, and each of its warps 16 keys of all 64 rows.

#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/softmax/backward_kernels.h"
#include "kernels/cuda/softmax/fragment_modifiers.cuh"
#include "kernels/cuda/softmax/modifiers.cuh"
#include "kernels/cuda/softmax/square_product.cuh"
#include "kernels/plan/softmax/bias_tiles.h"

namespace attnd::cuda {
namespace {

using portable::kSide;
using portable::PlaceOfSum;
using softmax::BackwardWork;
using softmax::kSliceRows;

constexpr int kThreads = kPageTokens / kSide * ptx::kWarpThreads;

// As SquareProduct, but with many loads in flight, for 16 bits at a dim that is a multiple of 16. A
// lane reads four neighbours of each 16 terms, which only reorders the terms of one product. Rows
// that are not there repeat one that is.
template <typename T>
__device__ void MultiplyWholeSquares(const SquareRows& q, const SquareRows& k, int dim,
                                     SquareSums& sums) {
  const auto row_of = [](const SquareRows& from, int half) {
    const int row = PlaceOfSum(2 * half).row;
    const std::byte* first = from.rows[(from.real >> row & 1) != 0 ? row : __ffs(from.real) - 1];
    return reinterpret_cast<const uint2*>(first) + ptx::LaneIndex() % kQuadLanes;
  };
  const uint2* rows[] = {row_of(q, 0), row_of(q, 1), row_of(k, 0), row_of(k, 1)};
#pragma unroll
  for (float& sum : sums) sum = 0;
#pragma unroll 4
  for (int at = 0; at < dim / 4; at += kQuadLanes) {
    uint2 x[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) x[i] = __ldg(rows[i] + at);
    const uint32_t a[] = {x[0].x, x[1].x, x[0].y, x[1].y};
    portable::AddSquare<T>(sums, a, {x[2].x, x[2].y, x[3].x, x[3].y});
  }
}

template <typename T>
class BiasWarp {
 public:
  __device__ BiasWarp(const BackwardWork& work, int64_t tile, bool on_tensor_cores,
                      float (&sums)[kSliceRows][kPageTokens + 1])
      : work_(work),
        forward_(work.forward),
        tile_(work, tile),
        first_slot_(ptx::WarpIndex() * kSide),
        first_key_(tile_.block() * kPageTokens + first_slot_),
        on_tensor_cores_(on_tensor_cores),
        sums_(sums) {}

  __device__ void Run() {
    __syncwarp();
    ForOwnElements(kSliceRows, [&](int row, int slot) { sums_[row][slot] = 0; });
    __syncwarp();
    bool any = false;
    tile_.ForEachShare([&](int slice, int head) {
#pragma unroll 1
      for (int row = 0; row < kSliceRows; row += kSide) any |= AddSquare(slice, head, row);
    });
    __syncwarp();
    if (any) Write();
  }

 private:
  template <typename F>
  __device__ void ForOwnElements(int rows, F f) const {
    for (int i = ptx::LaneIndex(); i < rows * kSide; i += ptx::kWarpThreads) {
      f(i / kSide, first_slot_ + i % kSide);
    }
  }

  __device__ void Multiply(int dim, const SquareRows& q, const SquareRows& k,
                           SquareSums& sums) const {
    if constexpr (sizeof(T) == 2) {
      if (on_tensor_cores_ && dim % kSide == 0) return MultiplyWholeSquares<T>(q, k, dim, sums);
    }
    SquareProduct<T>(dim, on_tensor_cores_)(q, k, sums);
  }

  // Returns whether any of its scores is seen.
  __device__ bool AddSquare(int slice, int head, int first_row) {
    const Geometry& g = forward_.geometry;
    const softmax::Sequence& sequence = forward_.sequences[work_.slices[slice].sequence];
    const int first = work_.slices[slice].first_query + first_row;
    const int asked = first + PlaceOfSum(ptx::LaneIndex() % 2 * 2).row;
    const auto own = static_cast<uint16_t>(
        asked < sequence.queries
            ? forward_.pattern.Visible(sequence, head, asked, tile_.block()) >> first_slot_
            : 0);
    if (!__any_sync(ptx::kAllLanes, own != 0)) return false;

    const auto queries = static_cast<uint32_t>(softmax::KeysBefore(sequence.queries - first, 0));
    const auto keys =
        static_cast<uint16_t>(forward_.pattern.Filled(sequence, tile_.block()) >> first_slot_);
    const int kv_head = head / g.group();
    SquareSums products;
    SquareSums d_weights;
    Multiply(g.key_dim, {forward_.Queries(sequence, head, first), queries},
             {forward_.store.Keys(g, sequence, kv_head, first_key_), keys}, products);
    Multiply(g.value_dim, {work_.OutGradients(sequence, head, first), queries},
             {forward_.store.Values(g, sequence, kv_head, first_key_), keys}, d_weights);

    QueryModifiers modifiers;
    modifiers.Begin(forward_, sequence,
                    {{head, first + PlaceOfSum(0).row}, {head, first + PlaceOfSum(2).row}});
#pragma unroll
    for (float& product : products) product = ReshapeExactly(forward_.logits, product);
    modifiers.AddTerms<kSquareSums>(forward_, first_key_, products);
    modifiers.Drop<kSquareSums>(forward_, first_key_, d_weights);
    QueryModifiers::Rescale(forward_, d_weights);

    const softmax::Statistics& statistics = work_.StatisticsOf(slice, head);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint32_t visible = __shfl_sync(ptx::kAllLanes, own, half, kQuadLanes);
      const int row = first_row + PlaceOfSum(2 * half).row;
      const float shift = statistics.shift[row];
      const float lse = statistics.lse[row];
      const float delta = statistics.delta[row];
#pragma unroll
      for (int i = 0; i < kSquareSums; ++i) {
        const int column = PlaceOfSum(i).column;
        if (RowOfElement(i) != half || (visible >> column & 1) == 0) continue;
        const float exponent = fmaf(__fsub_rn(products[i], shift), softmax::kLog2E, -lse);
        sums_[row][first_slot_ + column] += exp2f(fminf(exponent, 0)) * (d_weights[i] - delta);
      }
    }
    return true;
  }

  __device__ void Write() const {
    const DType dtype = forward_.modifiers.bias.dtype;
    ForOwnElements(tile_.rows(), [&](int row, int slot) {
      if (slot >= tile_.keys()) return;
      float sum = sums_[row][slot];
      for (int other = 1; other < kSliceRows && tile_.sums_rows(); ++other) {
        sum += sums_[other][slot];
      }
      const int64_t index = tile_.RowAt(row) + slot;
      StoreFloat(dtype, work_.gradients.d_bias, index,
                 LoadFloat(dtype, work_.gradients.d_bias, index) + sum);
    });
  }

  const BackwardWork& work_;
  const softmax::Work& forward_;
  const softmax::BiasTile tile_;
  const int first_slot_;
  const int first_key_;
  const bool on_tensor_cores_;
  float (&sums_)[kSliceRows][kPageTokens + 1];
};

template <typename T>
__global__ void __launch_bounds__(kThreads, 6)
    BiasGradientKernel(const __grid_constant__ BackwardWork work, bool on_tensor_cores) {
  __shared__ float sums[kSliceRows][kPageTokens + 1];  // Padded against bank conflicts.
  AwaitEarlierKernels();
  const int64_t tiles = softmax::BiasTile::Count(work);
  for (int64_t tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
    BiasWarp<T>(work, tile, on_tensor_cores, sums).Run();
  }
}

}  // namespace

cudaError_t AddBiasGradient(const BackwardWork& work, bool on_tensor_cores, Chain& chain) {
  const Grid grid{dim3(std::clamp<int64_t>(softmax::BiasTile::Count(work), 1, INT32_MAX)),
                  kThreads};
  return WithElement(work.forward.geometry.dtype, [&]<typename T>(T) {
    return Launch(chain, BiasGradientKernel<T>, grid, work, on_tensor_cores);
  });
}

}  // namespace attnd::cuda
