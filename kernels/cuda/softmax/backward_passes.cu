// The passes before and after a backward main loop, all bound by device memory. A thread block
// takes one head of one slice, or some keys of a split tile, and eight lanes share a row, each with
// eight columns at a time if the dim is a multiple of that.

#include "kernels/cuda/element.cuh"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/ptx/warp.cuh"
#include "kernels/cuda/softmax/backward_kernels.h"
#include "kernels/cuda/softmax/huge_rows.cuh"

namespace attnd::cuda {
namespace {

using softmax::BackwardWork;

constexpr int kRowLanes = 8;
constexpr int kThreads = softmax::kSliceRows * kRowLanes;
constexpr int kMergeThreads = 128;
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

template <typename T, int kCount>
__device__ void StoreScaled(const Columns<float, kCount>& sums, float scale, T* to) {
  Columns<T, kCount> rounded;
#pragma unroll
  for (int i = 0; i < kCount; ++i) rounded.x[i] = static_cast<T>(sums.x[i] * scale);
  *reinterpret_cast<Columns<T, kCount>*>(to) = rounded;
}

// Of the columns from place_of(0) to place_of(terms - 1).
template <int kCount, int kInFlight, typename F>
__device__ Columns<float, kCount> SumInOrder(int terms, F place_of) {
  Columns<float, kCount> sums{};
#pragma unroll kInFlight
  for (int term = 0; term < terms; ++term) {
    const auto x = *reinterpret_cast<const Columns<float, kCount>*>(place_of(term));
#pragma unroll
    for (int i = 0; i < kCount; ++i) sums.x[i] += x.x[i];
  }
  return sums;
}

// A warp takes the 16 rows from `first_row`. It is not inlined, so its registers cost others
// nothing.
template <typename T>
__device__ __noinline__ void RefineHugeRows(const BackwardWork& work, int first_row,
                                            bool on_tensor_cores) {
  using portable::kSide;
  const softmax::Work& forward = work.forward;
  const Geometry& g = forward.geometry;
  const Place place(work);
  const softmax::Sequence& sequence = place.sequence;
  const softmax::Slice& slice = work.slices[place.slice];
  const int first = slice.first_query + first_row;
  const int queries[2] = {first + portable::PlaceOfSum(0).row, first + portable::PlaceOfSum(2).row};
  HugeRows<T> rows(forward.logits,
                   {forward.Queries(sequence, place.head, first),
                    static_cast<uint32_t>(softmax::KeysBefore(sequence.queries - first, 0))},
                   g.key_dim, on_tensor_cores);
#pragma unroll 1
  for (int index = 0; index < slice.runs.size(); ++index) {
    const int block = slice.runs[index].block();
    const auto visible_to = [&](int query) {
      return query < sequence.queries ? forward.pattern.Visible(sequence, place.head, query, block)
                                      : 0;
    };
    const softmax::KeyMask visible[2] = {visible_to(queries[0]), visible_to(queries[1])};
    const softmax::KeyMask filled = forward.pattern.Filled(sequence, block);
    const softmax::Rows k =
        forward.store.Keys(g, sequence, place.head / g.group(), block * kPageTokens);
#pragma unroll 1
    for (int key = 0; key < kPageTokens; key += kSide) {
      rows.Add({{k[key], k.stride}, static_cast<uint16_t>(filled >> key)},
               {static_cast<uint16_t>(visible[0] >> key), static_cast<uint16_t>(visible[1] >> key)},
               [&](int row, int column, float score) {
                 return WithTerms(forward, forward.TermsOf(sequence, place.head, queries[row]),
                                  block * kPageTokens + key + column, score);
               });
    }
  }
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const softmax::RowTotal total = rows.Total(row);
    if (queries[row] >= sequence.queries || ptx::LaneIndex() % kQuadLanes != 0) continue;
    const float lse = forward.lse[forward.IndexOf(sequence, {place.head, queries[row], true})];
    if (softmax::IsHuge(lse, g.dtype) && total.Explains(lse, forward.logits.factor)) {
      work.StatisticsOf(place.slice, place.head).Refine(queries[row] - slice.first_query, total);
      *work.has_shifts = 1;
    }
  }
}

template <typename T>
__global__ void __launch_bounds__(kThreads, 3)
    PrepareKernel(const __grid_constant__ BackwardWork work, bool on_tensor_cores) {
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
#pragma unroll 1
    for (int copy = 0; copy < work.copies && work.turns == nullptr; ++copy) {
      float* sum = work.QuerySum(place.sequence, place.head, place.query) + work.CopyOffset(copy);
      ForColumns(work.sum_dim, [&](int d, auto count) {
        *reinterpret_cast<Columns<float, count>*>(sum + d) = {};
      });
    }
  }
  if (work.turns != nullptr && threadIdx.x == 0) work.turns[blockIdx.x] = 0;
  product = ptx::SumAcross<kRowLanes>(product);
  if (threadIdx.x % kRowLanes == 0) {
    work.StatisticsOf(place.slice, place.head).Set(threadIdx.x / kRowLanes, lse, product, d_lse);
  }
  if (__syncthreads_or(softmax::IsHuge(lse, g.dtype))) [[unlikely]] {
    const int first_row = ptx::WarpIndex() * portable::kSide;
    if (first_row < softmax::kSliceRows) RefineHugeRows<T>(work, first_row, on_tensor_cores);
  }
}

template <typename T>
__global__ void __launch_bounds__(kThreads, 4)
    FinishKernel(const __grid_constant__ BackwardWork work) {
  const int dim = work.forward.geometry.key_dim;
  const Place place(work);
  AwaitEarlierKernels();
  if (!place.real) return;

  const float* __restrict__ sum = work.QuerySum(place.sequence, place.head, place.query);
  T* __restrict__ d_q = reinterpret_cast<T*>(work.gradients.d_q) + place.index * dim;
  const int swizzle = work.swizzled ? BackwardWork::Swizzle(place.query) : 0;
  const bool unwritten = work.turns != nullptr && work.turns[blockIdx.x] == 0;
  if (work.copies > 1 || unwritten) [[unlikely]] {
    return ForColumns(dim, [&](int d, auto count) {
      const auto copy_at = [&](int copy) { return sum + work.CopyOffset(copy) + d; };
      StoreScaled(SumInOrder<count, 1>(unwritten ? 0 : work.copies, copy_at), work.scale(),
                  d_q + d);
    });
  }
  ForColumns(dim, [&](int d, auto count) {
    const auto sums = *reinterpret_cast<const Columns<float, count>*>(sum + (d ^ swizzle));
    StoreScaled(sums, work.scale(), d_q + d);
  });
}

// Sums the parts of one key's d_k, or d_v, in order.
template <typename T>
__global__ void __launch_bounds__(kMergeThreads)
    MergeKeysKernel(const __grid_constant__ BackwardWork work) {
  const softmax::KeyTile tile = work.TileOf(work.forward.merges[blockIdx.x]);
  const softmax::Sequence sequence = work.forward.sequences[tile.sequence];
  const int within = (blockIdx.y * kMergeThreads + threadIdx.x) / kRowLanes;
  const int key = tile.first_block * kPageTokens + within;
  const bool values = blockIdx.z != 0;
  AwaitEarlierKernels();
  if (key >= sequence.keys) return;

  const Geometry& g = work.forward.geometry;
  const int dim = values ? g.value_dim : g.key_dim;
  const float scale = values ? 1 : work.scale();
  T* to = reinterpret_cast<T*>(values ? work.gradients.d_v : work.gradients.d_k) +
          work.KeyIndex(sequence, tile.kv_head, key) * dim;
  ForColumns(dim, [&](int d, auto count) {
    const auto part_at = [&](int part) {
      const softmax::KeyPartial partial = work.PartialOf(tile, part, within);
      return (values ? partial.d_v : partial.d_k) + d;
    };
    StoreScaled(SumInOrder<count, 4>(tile.parts, part_at), scale, to + d);
  });
}

Grid GridOf(const BackwardWork& work) {
  return {dim3(work.slice_count * work.forward.geometry.query_heads), kThreads};
}

}  // namespace

cudaError_t PrepareBackward(const BackwardWork& work, bool on_tensor_cores, Chain& chain) {
  return WithElement(work.forward.geometry.dtype, [&]<typename T>(T) {
    return Launch(chain, PrepareKernel<T>, GridOf(work), work, on_tensor_cores);
  });
}

cudaError_t MergeKeyTiles(const BackwardWork& work, Chain& chain) {
  const int keys = work.forward.tiling.key_blocks * kPageTokens;
  const Grid grid{dim3(work.forward.merge_count, keys * kRowLanes / kMergeThreads, 2),
                  kMergeThreads};
  return WithElement(work.forward.geometry.dtype,
                     [&]<typename T>(T) { return Launch(chain, MergeKeysKernel<T>, grid, work); });
}

cudaError_t FinishBackward(const BackwardWork& work, Chain& chain) {
  return WithElement(work.forward.geometry.dtype, [&]<typename T>(T) {
    return Launch(chain, FinishKernel<T>, GridOf(work), work);
  });
}

}  // namespace attnd::cuda
