// The steps on cells' means. They are a small part of any call, so they are plain loops. Every
// thread of a team calls each Take, and they share out the rows that it writes.

#include "kernels/cpu/means.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "kernels/convert.h"
#include "kernels/cpu/top.h"

namespace attnd::cpu {
namespace {

using softmax::Array;
using softmax::CellRows;
using softmax::Matrix;
using softmax::MeansView;
using Line = std::array<float, kMaxDim>;

CellRows RowsOf(const MeansView& view, Array array, int64_t row, const Strides& strides = {}) {
  const int32_t cells = view.CellsOf(array);
  return view.RowsOf(array, static_cast<int32_t>(row / cells), static_cast<int32_t>(row % cells),
                     strides);
}

void Take(const MeansView& view, const softmax::Pool& step) {
  const DType dtype = view.work.geometry.dtype;
  const Matrix to = view.Of(step.to);
  Line line{};
  Line gate{};
  gate.fill(1);
#pragma omp for
  for (int64_t row = 0; row < to.rows; ++row) {
    const CellRows tokens = RowsOf(view, step.to, row, step.strides);
    float* sum = to[row];
    std::fill_n(sum, to.stride(), 0.F);
    for (int32_t token = 0; token < tokens.count; ++token) {
      ToFloats(dtype, step.tensor + tokens[token], to.columns, line.data());
      if (step.gate != nullptr) ToFloats(dtype, step.gate + tokens[token], to.columns, gate.data());
      for (int32_t d = 0; d < to.columns; ++d) sum[d] += line[d] * gate[d];
    }
    for (int32_t d = 0; d < to.columns; ++d) sum[d] /= tokens.divisor;
  }
}

void Take(const MeansView& view, const softmax::Spread& step) {
  const DType dtype = view.work.geometry.dtype;
  const Matrix from = view.Of(step.from);
  const int32_t dim = from.columns;
  Line line{};
  Line gate{};
  gate.fill(1);
#pragma omp for
  for (int64_t row = 0; row < from.rows; ++row) {
    const CellRows tokens = RowsOf(view, step.from, row);
    for (int32_t token = 0; token < tokens.count; ++token) {
      std::fill_n(line.begin(), dim, 0.F);
      if (step.adds) ToFloats(dtype, step.tensor + tokens[token], dim, line.data());
      if (step.gate != nullptr) ToFloats(dtype, step.gate + tokens[token], dim, gate.data());
      for (int32_t d = 0; d < dim; ++d) line[d] += from[row][d] / tokens.divisor * gate[d];
      FromFloats(line.data(), dim, dtype, step.tensor + tokens[token]);
    }
  }
}

void Take(const MeansView& view, const softmax::Multiply& step) {
  const auto at = [](const Matrix& matrix, bool transposed, int64_t row, int64_t column) {
    return transposed ? matrix[column][row] : matrix[row][column];
  };
  for (int32_t head = 0; head < view.work.geometry.kv_heads; ++head) {
    const Matrix a = view.Of(step.a.array, head);
    const Matrix b = view.Of(step.b.array, head);
    const Matrix c = view.Of(step.c, head);
    const int64_t depth = step.a.transposed ? a.rows : a.columns;
#pragma omp for
    for (int64_t row = 0; row < c.rows; ++row) {
      float* sums = c[row];
      std::fill_n(sums, c.columns, 0.F);
      for (int64_t i = 0; i < depth; ++i) {
        const float factor = at(a, step.a.transposed, row, i);
        for (int32_t j = 0; j < c.columns; ++j) sums[j] += factor * at(b, step.b.transposed, i, j);
      }
    }
  }
}

void Take(const MeansView& view, const softmax::Weigh& /*step*/) {
  const softmax::Logits& logits = view.work.logits;
  const Matrix weights = view.Of(Array::kWeights);
#pragma omp for
  for (int64_t row = 0; row < weights.rows; ++row) {
    const auto scores = absl::MakeSpan(weights[row], weights.columns);
    MarkTop(scores, view.work.selection.top_k, view.Marks(row));

    float max = -INFINITY;
    for (float& score : scores) {
      score = logits.Reshape(score);
      max = std::max(max, score);
    }
    float sum = 0;
    for (float& score : scores) {
      score = std::exp((score - max) * logits.factor);
      sum += score;
    }
    for (float& score : scores) score /= sum;
  }
}

void Take(const MeansView& view, const softmax::Unweigh& /*step*/) {
  const float scale = view.work.logits.factor * view.work.logits.inner;
  const Matrix weights = view.Of(Array::kWeights);
  const Matrix gradients = view.Of(Array::kDWeights);
#pragma omp for
  for (int64_t row = 0; row < weights.rows; ++row) {
    const float* weight = weights[row];
    float* gradient = gradients[row];
    const float mean = std::inner_product(weight, weight + weights.columns, gradient, 0.F);
    for (int32_t cell = 0; cell < weights.columns; ++cell) {
      gradient[cell] = scale * weight[cell] * (gradient[cell] - mean);
    }
  }
}

}  // namespace

void TakeSteps(const softmax::Work& work, const std::vector<softmax::MeansStep>& steps) {
  if (steps.empty()) return;
#pragma omp parallel
  for (const softmax::Sequence& sequence : absl::MakeSpan(work.sequences, work.sequence_count)) {
    for (const softmax::MeansStep& step : steps) {
      std::visit([&](const auto& kind) { Take({work, sequence}, kind); }, step);
    }
  }
}

}  // namespace attnd::cpu
