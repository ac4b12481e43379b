// The passes over the queries before and after a backward main loop. Both are bound by device
// memory. A thread block takes one head of one slice, and eight lanes share a row, each with eight
// columns at a time if the dim is a multiple of that.

#include "kernels/cuda/element.cuh"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/ptx/warp.cuh"
#include "kernels/cuda/softmax/backward_kernels.h"

namespace attnd::cuda {
namespace {

using softmax::BackwardWork;

constexpr int kRowLanes = 8;
constexpr int kThreads = softmax::kSliceRows * kRowLanes;
constexpr int kWide = 8;

// This thread's row.
struct Place {
  __device__ explicit Place(const BackwardWork& work)
      : slice(blockIdx.x / work.forward.geometry.query_heads),
        head(blockIdx.x % work.forward.geometry.query_heads),
        query(work.slices[slice].first_query + threadIdx.x / kRowLanes),
        sequence(work.forward.sequences[work.slices[slice].sequence]),
        real(query < sequence.queries),
        index(work.forward.IndexOf(sequence, {head, query, real})) {}

  int slice;
  int head;
  int query;
  softmax::Sequence sequence;
  bool real;
  int64_t index;
};

// Calls f(first column, std::integral_constant of the count) with this lane's share of a row.
template <typename F>
__device__ void ForColumns(int dim, F f) {
  const int lane = threadIdx.x % kRowLanes;
  if (dim % kWide == 0) {
#pragma unroll 2
    for (int d = lane * kWide; d < dim; d += kRowLanes * kWide) {
      f(d, std::integral_constant<int, kWide>());
    }
  } else {
#pragma unroll 1
    for (int d = lane; d < dim; d += kRowLanes) f(d, std::integral_constant<int, 1>());
  }
}

template <typename T>
__global__ void __launch_bounds__(kThreads)
    PrepareKernel(const __grid_constant__ BackwardWork work) {
  const Geometry& g = work.forward.geometry;
  const Place place(work);
  AwaitEarlierKernels();

  float product = 0;
  float lse = -INFINITY;
  float d_lse = 0;
  if (place.real) {
    lse = work.forward.lse[place.index];
    if (work.gradients.d_lse != nullptr) d_lse = work.gradients.d_lse[place.index];
    const T* out = reinterpret_cast<const T*>(work.forward.out) + place.index * g.value_dim;
    const T* d_out = reinterpret_cast<const T*>(work.gradients.d_out) + place.index * g.value_dim;
    ForColumns(g.value_dim, [&](int d, auto count) {
      const auto a = *reinterpret_cast<const Columns<T, count>*>(out + d);
      const auto b = *reinterpret_cast<const Columns<T, count>*>(d_out + d);
#pragma unroll
      for (int i = 0; i < count; ++i) {
        product += static_cast<float>(a.x[i]) * static_cast<float>(b.x[i]);
      }
    });
    float* sum = work.QuerySum(place.sequence, place.head, place.query);
    ForColumns(g.key_dim,
               [&](int d, auto count) { *reinterpret_cast<Columns<float, count>*>(sum + d) = {}; });
  }
  product = ptx::SumAcross<kRowLanes>(product);
  if (threadIdx.x % kRowLanes == 0) {
    work.StatisticsOf(place.slice, place.head).Set(threadIdx.x / kRowLanes, lse, product, d_lse);
  }
}

template <typename T>
__global__ void __launch_bounds__(kThreads)
    FinishKernel(const __grid_constant__ BackwardWork work) {
  const int dim = work.forward.geometry.key_dim;
  const Place place(work);
  AwaitEarlierKernels();
  if (!place.real) return;

  const float* __restrict__ sum = work.QuerySum(place.sequence, place.head, place.query);
  T* __restrict__ d_q = reinterpret_cast<T*>(work.gradients.d_q) + place.index * dim;
  const int swizzle = work.swizzled ? BackwardWork::Swizzle(place.query) : 0;
  ForColumns(dim, [&](int d, auto count) {
    const auto sums = *reinterpret_cast<const Columns<float, count>*>(sum + (d ^ swizzle));
    Columns<T, count> rounded;
#pragma unroll
    for (int i = 0; i < count; ++i) rounded.x[i] = static_cast<T>(sums.x[i] * work.scale());
    *reinterpret_cast<Columns<T, count>*>(d_q + d) = rounded;
  });
}

Grid GridOf(const BackwardWork& work) {
  return {dim3(work.slice_count * work.forward.geometry.query_heads), kThreads};
}

}  // namespace

cudaError_t PrepareBackward(const BackwardWork& work, Chain& chain) {
  return WithElement(work.forward.geometry.dtype, [&]<typename T>(T) {
    return Launch(chain, PrepareKernel<T>, GridOf(work), work);
  });
}

cudaError_t FinishBackward(const BackwardWork& work, Chain& chain) {
  return WithElement(work.forward.geometry.dtype, [&]<typename T>(T) {
    return Launch(chain, FinishKernel<T>, GridOf(work), work);
  });
}

}  // namespace attnd::cuda
