#include "kernels/cuda/softmax/hopper/tensor_maps.h"

#include <array>

#include "kernels/cuda/driver.h"

namespace attnd::cuda::hopper {
namespace {

// A contiguous tensor of 16-bit elements. Its axes are listed from the innermost.
template <size_t kRank>
bool Encode(const std::byte* data, const std::array<int64_t, kRank>& shape,
            const std::array<int32_t, kRank>& box, CUtensorMap& map) {
  std::array<cuuint64_t, kRank> extents{};
  std::array<cuuint64_t, kRank> strides{};
  std::array<cuuint32_t, kRank> box_extents{};
  std::array<cuuint32_t, kRank> steps{};
  for (size_t axis = 0; axis < kRank; ++axis) {
    extents[axis] = shape[axis];
    strides[axis] = extents[axis] * (axis == 0 ? 2 : strides[axis - 1]);
    box_extents[axis] = box[axis];
    steps[axis] = 1;
  }
  return ATTND_CALL_DRIVER(cuTensorMapEncodeTiled, &map, CU_TENSOR_MAP_DATA_TYPE_UINT16, kRank,
                           const_cast<std::byte*>(data), extents.data(), strides.data(),
                           box_extents.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE,
                           CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                           CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS;
}

bool EncodeKeys(const softmax::Work& work, const std::byte* data, int64_t bytes, CUtensorMap& map) {
  const Geometry& g = work.geometry;
  const int64_t width = int64_t{g.key_dim} * (work.store.paged ? 1 : g.kv_heads);
  const int64_t rows = bytes / (2 * width);
  // A map can't be empty. With no keys nothing is read, so any memory will do.
  if (rows == 0) return Encode<2>(work.q, {width, 1}, {kPanelDims, kPageTokens}, map);
  return Encode<2>(data, {width, rows}, {kPanelDims, kPageTokens}, map);
}

}  // namespace

cudaError_t MakeTensorMaps(const softmax::Work& work, TensorMaps& maps) {
  const Geometry& g = work.geometry;
  const bool made =
      Encode<3>(work.q, {g.key_dim, g.query_heads, work.total_queries},
                {kPanelDims, work.tiling.packed_heads, work.tiling.slice_tokens()}, maps.q) &&
      EncodeKeys(work, work.store.k, work.store.k_bytes, maps.k) &&
      EncodeKeys(work, work.store.v, work.store.v_bytes, maps.v);
  return made ? cudaSuccess : cudaErrorInvalidValue;
}

cudaError_t MakeTensorMaps(const softmax::BackwardWork& work, TensorMaps& maps,
                           CUtensorMap& d_out) {
  const softmax::Work& forward = work.forward;
  const std::array<int64_t, 2> queries = {
      int64_t{forward.geometry.key_dim} * forward.geometry.query_heads, forward.total_queries};
  const bool made =
      Encode<2>(forward.q, queries, {kPanelDims, softmax::kSliceRows}, maps.q) &&
      Encode<2>(work.gradients.d_out, queries, {kPanelDims, softmax::kSliceRows}, d_out) &&
      EncodeKeys(forward, forward.store.k, forward.store.k_bytes, maps.k) &&
      EncodeKeys(forward, forward.store.v, forward.store.v_bytes, maps.v);
  return made ? cudaSuccess : cudaErrorInvalidValue;
}

}  // namespace attnd::cuda::hopper
