#include "kernels/cuda/softmax/hopper/tensor_maps.h"

#include <array>

#include "kernels/cuda/driver.h"

namespace attnd::cuda::hopper {
namespace {

// Along an axis of a tensor.
struct Axis {
  int64_t extent;
  int64_t stride_bytes;
  int32_t box;
};

// A tensor of 16-bit elements, as [outer, inner, dim].
bool Encode(const std::byte* data, Axis outer, Axis inner, int32_t dim, CUtensorMap& map) {
  const auto wide = [](int64_t x) { return static_cast<cuuint64_t>(x); };
  const std::array extents{wide(dim), wide(inner.extent), wide(outer.extent)};
  const std::array strides{wide(inner.stride_bytes), wide(outer.stride_bytes)};
  const std::array<cuuint32_t, 3> box{kPanelDims, static_cast<cuuint32_t>(inner.box),
                                      static_cast<cuuint32_t>(outer.box)};
  const std::array<cuuint32_t, 3> steps{1, 1, 1};
  return ATTND_CALL_DRIVER(cuTensorMapEncodeTiled, &map, CU_TENSOR_MAP_DATA_TYPE_UINT16,
                           extents.size(), const_cast<std::byte*>(data), extents.data(),
                           strides.data(), box.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE,
                           CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                           CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS;
}

bool EncodeQueries(const softmax::Work& work, const std::byte* data, int32_t dim,
                   CUtensorMap& map) {
  const Geometry& g = work.geometry;
  return Encode(data, {work.total_queries, g.Bytes(g.query_heads, dim), work.tiling.slice_tokens()},
                {g.query_heads, g.Bytes(1, dim), work.tiling.packed_heads}, dim, map);
}

bool EncodeKeys(const softmax::Work& work, const std::byte* data, int64_t bytes, int32_t dim,
                CUtensorMap& map) {
  const Geometry& g = work.geometry;
  const int64_t row_bytes = g.Bytes(1, dim);
  // A map can't be empty. With no keys nothing is read, so any memory will do.
  if (bytes < row_bytes)
    return Encode(work.q, {1, row_bytes, kPageTokens}, {1, row_bytes, 1}, dim, map);
  if (work.store.paged) {
    return Encode(data, {kPageTokens, row_bytes, kPageTokens},
                  {CeilDiv(bytes, kPageAlignment), kPageAlignment, 1}, dim, map);
  }
  const int64_t token_bytes = g.Bytes(g.kv_heads, dim);
  return Encode(data, {bytes / token_bytes, token_bytes, kPageTokens}, {g.kv_heads, row_bytes, 1},
                dim, map);
}

}  // namespace

cudaError_t MakeTensorMaps(const softmax::Work& work, TensorMaps& maps) {
  const Geometry& g = work.geometry;
  const bool made = EncodeQueries(work, work.q, g.key_dim, maps.q) &&
                    EncodeKeys(work, work.store.k, work.store.k_bytes, g.key_dim, maps.k) &&
                    EncodeKeys(work, work.store.v, work.store.v_bytes, g.value_dim, maps.v);
  return made ? cudaSuccess : cudaErrorInvalidValue;
}

cudaError_t MakeTensorMaps(const softmax::BackwardWork& work, TensorMaps& maps,
                           CUtensorMap& d_out) {
  if (!EncodeQueries(work.forward, work.gradients.d_out, work.forward.geometry.value_dim, d_out)) {
    return cudaErrorInvalidValue;
  }
  return MakeTensorMaps(work.forward, maps);
}

}  // namespace attnd::cuda::hopper
