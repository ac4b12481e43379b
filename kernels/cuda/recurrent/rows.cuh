// A token's q, k or decay in fp32, spread over a warp. Types are run-time data here.

#ifndef ATTND_KERNELS_CUDA_RECURRENT_ROWS_CUH_
#define ATTND_KERNELS_CUDA_RECURRENT_ROWS_CUH_

#include <type_traits>

#include "kernels/cuda/element.cuh"
#include "kernels/cuda/ptx/warp.cuh"
#include "kernels/plan/recurrent/work.h"

namespace attnd::cuda {

// Calls `f` with the fewest slots, as a constant, in which a warp holds a row of `dim`.
template <typename F>
auto WithSlots(int32_t dim, F f) {
  if (dim <= 64) return f(std::integral_constant<int, 2>{});
  if (dim <= 128) return f(std::integral_constant<int, 4>{});
  return f(std::integral_constant<int, kMaxScanDim / ptx::kWarpThreads>{});
}

// Lane l has channels l, l + 32 and so on. Those past the row's dim are zeros.
template <int kSlots>
struct WarpRow {
  static constexpr int kChannels = kSlots * ptx::kWarpThreads;

  float x[kSlots];

  __device__ static int Channel(int slot) { return slot * ptx::kWarpThreads + ptx::LaneIndex(); }

  // `f(slot)` gives each slot.
  template <typename F>
  __device__ static WarpRow Of(F f) {
    WarpRow row;
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) row.x[slot] = f(slot);
    return row;
  }

  __device__ static WarpRow Load(DType dtype, const std::byte* tensor, int64_t row, int dim) {
    return OnElement(dtype, [&]<typename T>(T) {
      return Of([&](int slot) {
        return Channel(slot) < dim ? LoadElement<T>(tensor, row * dim + Channel(slot)) : 0;
      });
    });
  }

  __device__ void Store(DType dtype, std::byte* tensor, int64_t row, int dim) const {
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      if (Channel(slot) < dim) StoreFloat(dtype, tensor, row * dim + Channel(slot), x[slot]);
    }
  }

  // From and to shared memory.
  __device__ static WarpRow Get(const float (&from)[kChannels]) {
    return Of([&](int slot) { return from[Channel(slot)]; });
  }
  __device__ void Put(float (&to)[kChannels]) const {
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) to[Channel(slot)] = x[slot];
  }

  __device__ float Dot(const WarpRow& other) const {
    float sum = 0;
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) sum += x[slot] * other.x[slot];
    return ptx::SumAcross(sum);
  }

  __device__ float InverseLength() const { return rsqrtf(Dot(*this) + recurrent::kNormEpsilon); }

  __device__ WarpRow Mapped(recurrent::Features features, int dim) const {
    if (features == recurrent::Features::kIdentity) return *this;
    if (features == recurrent::Features::kUnitLength) {
      const float factor = InverseLength();
      return Of([&](int slot) { return x[slot] * factor; });
    }
    return Of([&](int slot) {
      return Channel(slot) >= dim ? 0 : x[slot] > 0 ? x[slot] + 1 : expf(x[slot]);
    });
  }

  // This row's gradient, from that of its features.
  __device__ WarpRow Chained(recurrent::Features features, const WarpRow& d) const {
    if (features == recurrent::Features::kIdentity) return d;
    if (features == recurrent::Features::kUnitLength) {
      const float factor = InverseLength();
      const float along = Dot(d) * factor * factor;
      return Of([&](int slot) { return (d.x[slot] - x[slot] * along) * factor; });
    }
    return Of([&](int slot) { return x[slot] > 0 ? d.x[slot] : d.x[slot] * expf(x[slot]); });
  }
};

// What one value head reads of one token. A whole warp calls each method.
template <int kSlots>
struct TokenReader {
  using Row = WarpRow<kSlots>;

  const recurrent::Work& work;
  int64_t token;  // In the call's tensors.
  int head;

  __device__ int64_t query_row() const {
    return token * work.geometry.query_heads + work.geometry.QueryHead(head);
  }
  __device__ int64_t key_row() const {
    return token * work.geometry.key_heads + work.geometry.KeyHead(head);
  }
  __device__ int64_t value_row() const { return token * work.geometry.value_heads + head; }

  __device__ Row Query() const { return Features(work.tensors.q, query_row()); }
  __device__ Row Key() const { return Features(work.tensors.k, key_row()); }

  __device__ Row Decay() const {
    const ScanGeometry& g = work.geometry;
    if (g.gate == Gate::kPerChannel) {
      const Row log = Row::Load(g.g_dtype, work.tensors.g, value_row(), g.key_dim);
      return Row::Of([&](int slot) { return expf(log.x[slot]); });
    }
    const float decay =
        g.gate == Gate::kNone ? 1 : expf(LoadFloat(g.g_dtype, work.tensors.g, value_row()));
    return Row::Of([&](int) { return decay; });
  }

  __device__ float Beta() const {
    if (!work.rule.delta) return 1;
    return LoadFloat(work.geometry.beta_dtype, work.tensors.beta, value_row());
  }

  // An element of a tensor that is laid out as v.
  __device__ float Element(const std::byte* tensor, int column) const {
    return LoadFloat(work.geometry.dtype, tensor, value_row() * work.geometry.value_dim + column);
  }
  __device__ void SetElement(std::byte* tensor, int column, float x) const {
    StoreFloat(work.geometry.dtype, tensor, value_row() * work.geometry.value_dim + column, x);
  }

  __device__ Row Features(const std::byte* tensor, int64_t row) const {
    const int dim = work.geometry.key_dim;
    return Row::Load(work.geometry.dtype, tensor, row, dim).Mapped(work.rule.features, dim);
  }
};

}  // namespace attnd::cuda

#endif  // ATTND_KERNELS_CUDA_RECURRENT_ROWS_CUH_
