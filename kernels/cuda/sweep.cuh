#ifndef ATTND_KERNELS_CUDA_SWEEP_CUH_
#define ATTND_KERNELS_CUDA_SWEEP_CUH_

#include "kernels/cuda/element.cuh"
#include "kernels/cuda/ptx/warp.cuh"
#include "kernels/plan/softmax/sequence.h"

namespace attnd::cuda {

// Either may be null.
struct SweepOutputs {
  std::byte* copy = nullptr;  // The rows, back to back.
  float* mean = nullptr;      // Their mean, padded with zeros to a multiple of four floats.
};

// From a warp that will read these rows a few at a time, and should wait for device memory once.
__device__ inline void PrefetchRows(softmax::Rows rows, int count, int row_bytes) {
  constexpr int kLineBytes = 128;
  for (int row = ptx::LaneIndex(); row < count; row += ptx::kWarpThreads) {
    for (int at = 0; at < row_bytes; at += kLineBytes) ptx::Prefetch(rows[row] + at);
  }
}

// A warp reads some rows once. A lane takes four columns, from the first row to the last, with
// loads for kRegisters registers in flight.
template <typename T, int kRegisters = 32>
__device__ void Sweep(softmax::Rows rows, int count, int dim, const SweepOutputs& outputs) {
  constexpr int kRowsInFlight = kRegisters / sizeof(T);
  for (int d = 4 * ptx::LaneIndex(); d < dim; d += 4 * ptx::kWarpThreads) {
    float sum[4] = {};
    int row = 0;
#pragma unroll 1
    for (; dim % 4 == 0 && row + kRowsInFlight <= count; row += kRowsInFlight) {
      Quad<T> quads[kRowsInFlight];
#pragma unroll
      for (int r = 0; r < kRowsInFlight; ++r) {
        quads[r] = reinterpret_cast<const Quad<T>*>(rows[row + r])[d / 4];
      }
#pragma unroll
      for (int r = 0; r < kRowsInFlight; ++r) {
        if (outputs.copy != nullptr) {
          reinterpret_cast<Quad<T>*>(outputs.copy)[((row + r) * dim + d) / 4] = quads[r];
        }
#pragma unroll
        for (int i = 0; i < 4; ++i) sum[i] += static_cast<float>(quads[r].x[i]);
      }
    }
#pragma unroll 1
    for (; row < count; ++row) {
      Quad<T> quad;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        quad.x[i] = d + i < dim ? reinterpret_cast<const T*>(rows[row])[d + i] : T{0.F};
        sum[i] += static_cast<float>(quad.x[i]);
      }
      if (outputs.copy != nullptr) StoreQuad(quad, outputs.copy + row * dim * sizeof(T), d, dim);
    }
    if (outputs.mean == nullptr) continue;
    const float share = 1.F / static_cast<float>(count);
    *reinterpret_cast<float4*>(outputs.mean + d) = {sum[0] * share, sum[1] * share, sum[2] * share,
                                                    sum[3] * share};
  }
}

}  // namespace attnd::cuda

#endif  // ATTND_KERNELS_CUDA_SWEEP_CUH_
