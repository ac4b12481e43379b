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

// A map's tokens are a tensor's, with the gaps between its sequences.
Axis TokenAxis(const Strides& strides, int32_t tokens, int32_t box) {
  return {tokens + strides.Skipped(tokens - 1), strides.token, box};
}

bool EncodeQueries(const softmax::Work& work, const std::byte* data, const Strides& strides,
                   int32_t dim, CUtensorMap& map) {
  return Encode(data, TokenAxis(strides, work.total_queries, work.tiling.slice_tokens()),
                {work.geometry.query_heads, strides.head, work.tiling.packed_heads}, dim, map);
}

bool EncodeKeys(const softmax::Work& work, const std::byte* data, const Strides& strides,
                int64_t bytes, int32_t dim, int32_t page_stride, CUtensorMap& map) {
  const Geometry& g = work.geometry;
  if (g.is_int8()) dim /= 2;  // Its bytes go in pairs.
  const int64_t row_bytes = g.Bytes(1, dim);
  // A map can't be empty. With no keys nothing is read, so any memory will do.
  if (bytes < row_bytes)
    return Encode(work.q, {1, row_bytes, kPageTokens}, {1, row_bytes, 1}, dim, map);
  if (work.store.paged) {
    return Encode(data, {kPageTokens, page_stride, kPageTokens},
                  {CeilDiv(bytes, kPageAlignment), kPageAlignment, 1}, dim, map);
  }
  const auto tokens = static_cast<int32_t>(bytes / g.Bytes(g.kv_heads, dim));
  return Encode(data, TokenAxis(strides, tokens, kPageTokens), {g.kv_heads, strides.head, 1}, dim,
                map);
}

}  // namespace

cudaError_t MakeTensorMaps(const softmax::Work& work, TensorMaps& maps) {
  const Geometry& g = work.geometry;
  const softmax::KeyStore& store = work.store;
  const bool made = EncodeQueries(work, work.q, work.q_strides, g.key_dim, maps.q) &&
                    EncodeKeys(work, store.k, store.k_strides, store.k_bytes, g.key_dim,
                               g.PageKeyStride(), maps.k) &&
                    EncodeKeys(work, store.v, store.v_strides, store.v_bytes, g.value_dim,
                               g.PageValueStride(), maps.v);
  return made ? cudaSuccess : cudaErrorInvalidValue;
}

cudaError_t MakeTensorMaps(const softmax::BackwardWork& work, TensorMaps& maps,
                           CUtensorMap& d_out) {
  const Geometry& g = work.forward.geometry;
  const auto packed = Strides::Packed(g.query_heads, g.Bytes(1, g.value_dim));
  if (!EncodeQueries(work.forward, work.gradients.d_out, packed, g.value_dim, d_out)) {
    return cudaErrorInvalidValue;
  }
  return MakeTensorMaps(work.forward, maps);
}

}  // namespace attnd::cuda::hopper
