#include "kernels/cpu/pages.h"

#include <algorithm>
#include <array>

#include "kernels/convert.h"

namespace attnd::cpu {
namespace {

void CopyRows(softmax::Rows from, const softmax::PageWrite& write, int64_t row_bytes,
              std::byte* to) {
  for (int32_t row = 0; row < write.tokens; ++row) {
    std::copy_n(from[row], row_bytes, to + (write.first_slot + row) * row_bytes);
  }
}

}  // namespace

void Mean(const Geometry& geometry, softmax::Rows rows, int32_t count, float* mean) {
  std::array<float, kMaxDim> line{};
  std::fill_n(mean, geometry.mean_dim(), 0.F);
  for (int32_t row = 0; row < count; ++row) {
    ToFloats(geometry.dtype, rows[row], geometry.key_dim, line.data());
    for (int32_t d = 0; d < geometry.key_dim; ++d) mean[d] += line[d];
  }
  for (int32_t d = 0; d < geometry.key_dim; ++d) mean[d] /= static_cast<float>(count);
}

void WritePages(const softmax::Writes& writes) {
  constexpr size_t kPagesWorthSharing = 16;
  const softmax::WriteSource& source = writes.source;
  const Geometry& g = source.geometry;
#pragma omp parallel for if (writes.pages.size() > kPagesWorthSharing)
  for (const softmax::PageWrite& write : writes.pages) {
    std::byte* page = source.pool + write.page;
    for (int32_t head = 0; head < g.kv_heads; ++head) {
      const softmax::Rows keys = source.Keys(write, head);
      CopyRows(keys, write, g.Bytes(1, g.key_dim), page + g.PageKeys(head));
      if (source.v != nullptr) {
        CopyRows(source.Values(write, head), write, g.Bytes(1, g.value_dim),
                 page + g.PageValues(head));
      }
      if (source.keeps_means) {
        Mean(g, keys, kPageTokens, reinterpret_cast<float*>(page + g.PageMean(head)));
      }
    }
  }
}

}  // namespace attnd::cpu
