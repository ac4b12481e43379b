#include "kernels/cpu/pages.h"

#include <algorithm>
#include <array>

#include "kernels/convert.h"
#include "kernels/plan/softmax/int8.h"

namespace attnd::cpu {
namespace {

void CopyRows(softmax::Rows from, const softmax::PageWrite& write, int64_t row_bytes,
              std::byte* to) {
  for (int32_t row = 0; row < write.tokens; ++row) {
    std::copy_n(from[row], row_bytes, to + (write.first_slot + row) * row_bytes);
  }
}

void EncodeRows(DType dtype, softmax::Rows from, const softmax::PageWrite& write, int32_t dim,
                std::byte* to, std::byte* scales) {
  namespace int8 = softmax::int8;
  std::array<float, int8::kMaxDim> line{};
  for (int32_t row = 0; row < write.tokens; ++row) {
    ToFloats(dtype, from[row], dim, line.data());
    int8::Rotate(line.data(), dim, int8::Direction::kForth);
    uint32_t largest = 0;
    for (int32_t d = 0; d < dim; ++d) largest = std::max(largest, int8::MagnitudeBits(line[d]));
    const uint16_t scale = int8::ScaleFor(largest);
    const float inverse = 1 / int8::ValueOfScale(scale);
    const int64_t slot = write.first_slot + row;
    for (int32_t d = 0; d < dim; ++d)
      to[slot * dim + d] = std::byte{int8::Encode(line[d], inverse)};
    reinterpret_cast<uint16_t*>(scales)[slot] = scale;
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
    const auto store = [&](softmax::Rows from, int32_t dim, int64_t rows, int64_t scales) {
      if (g.is_int8()) return EncodeRows(g.dtype, from, write, dim, page + rows, page + scales);
      CopyRows(from, write, g.Bytes(1, dim), page + rows);
    };
    for (int32_t head = 0; head < g.kv_heads; ++head) {
      const softmax::Rows keys = source.Keys(write, head);
      store(keys, g.key_dim, g.PageKeys(head), g.PageKeyScales(head));
      if (source.v != nullptr) {
        store(source.Values(write, head), g.value_dim, g.PageValues(head), g.PageValueScales(head));
      }
      if (source.keeps_means) {
        Mean(g, keys, kPageTokens, reinterpret_cast<float*>(page + g.PageMean(head)));
      }
    }
  }
}

}  // namespace attnd::cpu
