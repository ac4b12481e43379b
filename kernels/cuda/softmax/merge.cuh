// Joins the parts of a split tile's rows. It folds them in order, from the first.

#ifndef ATTND_KERNELS_CUDA_SOFTMAX_MERGE_CUH_
#define ATTND_KERNELS_CUDA_SOFTMAX_MERGE_CUH_

#include "kernels/cuda/element.cuh"
#include "kernels/cuda/softmax/online_softmax.cuh"

namespace attnd::cuda {

// The row at this place among a tile's real ones.
__device__ inline softmax::Row RealRowAt(const softmax::Work& work, const softmax::Tile& tile,
                                         int place) {
  return {.head = tile.head + place % work.tiling.packed_heads,
          .query = tile.first_query + place / work.tiling.packed_heads,
          .real = true};
}

// From one thread: the four columns from `d` of a row's result. With the first it writes the lse.
template <int kPartsInFlight>
__device__ float4 FoldColumns(const softmax::Work& work, const softmax::Sequence& sequence,
                              const softmax::Tile& tile, const softmax::Row& row, int d) {
  const int dim = work.geometry.value_dim;
  const int stride = softmax::Partial::Floats(dim);
  const int parts = tile.parts;
  const softmax::Partial partial = work.PartialOf(tile, row, 0);
  RowScale scale;
  float values[4] = {};
#pragma unroll 1
  for (int first = 0; first < parts; first += kPartsInFlight) {
    float4 quads[kPartsInFlight];
    float2 scales[kPartsInFlight];  // The max, and the sum that follows it.
#pragma unroll
    for (int p = 0; p < kPartsInFlight; ++p) {
      const int offset = min(first + p, parts - 1) * stride;
      quads[p] = __ldcg(reinterpret_cast<float4*>(partial.values + offset + d));
      scales[p] = __ldcg(reinterpret_cast<float2*>(partial.max + offset));
    }
#pragma unroll
    for (int p = 0; p < kPartsInFlight; ++p) {
      RowScale grown = scale;
      const RowScale::Weights weights = grown.Fold({scales[p].x, scales[p].y}, work.logits.factor);
      const bool exists = first + p < parts;
      const float own[] = {quads[p].x, quads[p].y, quads[p].z, quads[p].w};
      scale = exists ? grown : scale;
#pragma unroll
      for (int i = 0; i < 4; ++i) values[i] = exists ? weights.Add(values[i], own[i]) : values[i];
    }
  }

  if (d == 0 && work.lse != nullptr) {
    work.lse[work.IndexOf(sequence, row)] = scale.Lse(work.logits.factor);
  }
  const float normaliser = scale.Normaliser();
  return {values[0] * normaliser, values[1] * normaliser, values[2] * normaliser,
          values[3] * normaliser};
}

// As FoldColumns, and writes the columns.
template <typename T, int kPartsInFlight>
__device__ void MergeColumns(const softmax::Work& work, const softmax::Sequence& sequence,
                             const softmax::Tile& tile, const softmax::Row& row, int d) {
  const float4 x = FoldColumns<kPartsInFlight>(work, sequence, tile, row, d);
  const int dim = work.geometry.value_dim;
  StoreQuad<T>({static_cast<T>(x.x), static_cast<T>(x.y), static_cast<T>(x.z), static_cast<T>(x.w)},
               work.out + work.IndexOf(sequence, row) * dim * sizeof(T), d, dim);
}

}  // namespace attnd::cuda

#endif  // ATTND_KERNELS_CUDA_SOFTMAX_MERGE_CUH_
