// How the kernels for many queries read int8 pages. They compute in bfloat16, whose rounding is
// small beside the pages'. Unless a kernel does that itself, one pass rotates its queries and
// another rotates its results back. A third may widen the pages beforehand.

#ifndef ATTND_KERNELS_CUDA_SOFTMAX_INT8_PASSES_H_
#define ATTND_KERNELS_CUDA_SOFTMAX_INT8_PASSES_H_

#include <cuda_runtime_api.h>

#include "kernels/cuda/chain.h"
#include "kernels/plan/softmax/int8.h"
#include "kernels/plan/softmax/page_write.h"
#include "kernels/plan/softmax/plan.h"

namespace attnd::cuda::int8 {

// From one tensor of a row for each query and head to another, which is packed and may be the same.
struct Rotation {
  softmax::int8::Direction direction;
  int32_t heads;
  int32_t dim;
  const std::byte* from;
  Strides from_strides;
  DType from_type;
  std::byte* to;
  DType to_type;
};

// A launch over int8 pages, as its main loop sees it, and the passes around that.
struct InnerLaunch {
  Rotation before;
  softmax::Work work;
  Rotation after;
};

// The work's queries lie among the call's `tokens`. Plan has left room before `scratch_end` for
// them, if they need any, and for pages that are widened.
inline InnerLaunch InnerLaunchOf(const softmax::Work& work, KeyRange tokens,
                                 std::byte* scratch_end) {
  constexpr DType kInner = DType::kBFloat16;
  const auto take = [&](int64_t bytes) {
    scratch_end -= bytes;
    return scratch_end -= reinterpret_cast<uintptr_t>(scratch_end) % kPageAlignment;
  };
  const Geometry& outer = work.geometry;
  softmax::Work inner = work;
  Geometry& g = inner.geometry;
  g.dtype = kInner;
  std::byte* q = work.out;  // A tile has read its queries before anyone writes its results.
  if (softmax::RotatedTokenBytes(outer) > 0) {
    const auto take_tokens = [&](int64_t token_bytes) {
      return take((tokens.end - tokens.start) * token_bytes) - tokens.start * token_bytes;
    };
    q = take_tokens(g.q_bytes());
    inner.out = take_tokens(g.out_bytes());
    inner.total_queries = tokens.end;
  }
  inner.q = q;
  inner.q_strides = Strides::Packed(g.query_heads, g.Bytes(1, g.key_dim));
  if (softmax::KeyStore& store = inner.store; work.tiling.widens) {
    g = softmax::WidenedGeometry(g);
    store.k_bytes = store.v_bytes = store.page_count * softmax::WidenedPageBytes(g);
    store.k = store.v = take(store.k_bytes + store.page_count * int64_t{sizeof(uint32_t)});
    store.pages = reinterpret_cast<const uint32_t*>(store.k + store.k_bytes);
  }
  const Strides out_strides = Strides::Packed(g.query_heads, g.Bytes(1, g.value_dim));
  using enum softmax::int8::Direction;
  return {
      {kForth, g.query_heads, g.key_dim, work.q, work.q_strides, outer.dtype, q, kInner},
      inner,
      {kBack, g.query_heads, g.value_dim, inner.out, out_strides, kInner, work.out, outer.dtype}};
}

// Fills the pages of an inner launch, and their table, from the work's. Dims are multiples of 8.
cudaError_t WidenPages(const softmax::Work& work, const softmax::KeyStore& to, Chain& chain);

// For each query of the work's sequences.
cudaError_t Rotate(const softmax::Work& work, const Rotation& rotation, Chain& chain);

// As cuda::WritePages, for int8 pages.
cudaError_t WritePages(const softmax::WriteSource& source, const softmax::PageWrite* writes,
                       int count, Chain& chain);

}  // namespace attnd::cuda::int8

#endif  // ATTND_KERNELS_CUDA_SOFTMAX_INT8_PASSES_H_
