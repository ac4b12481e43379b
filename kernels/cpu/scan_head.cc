#include "kernels/cpu/scan_head.h"

#include <algorithm>
#include <cmath>

#include "kernels/convert.h"

namespace attnd::cpu {
namespace {

using recurrent::kChunkTokens;

constexpr int32_t kSquare = 4;
constexpr int32_t kBand = 16;  // Rows that fill a cache line once they are columns.

// Of a fixed size, which the compiler turns into a few shuffles.
void TransposeSquare(const float* from, int64_t from_stride, float* to, int64_t to_stride) {
  float square[kSquare][kSquare];
  for (int i = 0; i < kSquare; ++i) std::copy_n(from + i * from_stride, kSquare, square[i]);
  for (int j = 0; j < kSquare; ++j) {
    for (int i = 0; i < kSquare; ++i) to[j * to_stride + i] = square[i][j];
  }
}

// `from` is [rows, columns].
void Transpose(const float* from, int64_t from_stride, int32_t rows, int32_t columns, float* to,
               int64_t to_stride) {
  const int32_t whole_rows = rows / kSquare * kSquare;
  const int32_t whole_columns = columns / kSquare * kSquare;
  for (int32_t first = 0; first < whole_rows; first += kBand) {
    for (int32_t j = 0; j < whole_columns; j += kSquare) {
      for (int32_t i = first; i < std::min(first + kBand, whole_rows); i += kSquare) {
        TransposeSquare(from + i * from_stride + j, from_stride, to + j * to_stride + i, to_stride);
      }
    }
  }
  for (int32_t i = 0; i < rows; ++i) {
    for (int32_t j = i < whole_rows ? whole_columns : 0; j < columns; ++j) {
      to[j * to_stride + i] = from[i * from_stride + j];
    }
  }
}

}  // namespace

Buffer Zeros(int64_t floats) {
  Buffer buffer = hwy::AllocateAligned<float>(std::max<int64_t>(floats, 1));
  std::fill_n(buffer.get(), floats, 0.F);
  return buffer;
}

ScanSizes::ScanSizes(const recurrent::Problem& problem)
    : rows(RoundUp(problem.common.geometry.key_dim, kRowGranule)),
      columns(RoundUp(problem.common.state_columns(), kStripColumns)),
      heads(std::ssize(problem.sequences) * problem.common.geometry.value_heads) {
  for (const recurrent::Sequence& sequence : problem.sequences) {
    chunk_tokens = std::max(chunk_tokens, std::min(sequence.tokens, kChunkTokens));
  }
  // Waking threads costs more than updating this many elements of a state does.
  constexpr int64_t kUpdatesWorthSharing = 100'000;
  const int64_t head_tokens = int64_t{problem.tokens} * problem.common.geometry.value_heads;
  worth_sharing = heads > 1 && head_tokens * state_floats() > kUpdatesWorthSharing;
}

ScanHead::ScanHead(const recurrent::Problem& problem, const ScanSizes& sizes)
    : problem_(problem),
      work_(problem.common),
      g_(work_.geometry),
      sizes_(sizes),
      q_(Zeros(sizes.chunk_tokens * sizes.rows)),
      k_(Zeros(sizes.chunk_tokens * sizes.rows)),
      decay_(Zeros(sizes.chunk_tokens * sizes.rows)),
      v_(Zeros(sizes.chunk_tokens * sizes.columns)),
      beta_(Zeros(sizes.chunk_tokens)) {
  if (!work_.rule.normalises()) return;
  for (int32_t i = 0; i < sizes.chunk_tokens; ++i) v_[i * sizes.columns + g_.value_dim] = 1;
}

void ScanHead::MoveTo(int64_t index) {
  sequence_ = &problem_.sequences[index / g_.value_heads];
  head_ = static_cast<int32_t>(index % g_.value_heads);
}

Chunk ScanHead::Load(int32_t chunk, bool with_queries) {
  const ScanTensors& tensors = work_.tensors;
  const int32_t tokens = std::min(kChunkTokens, sequence_->tokens - chunk * kChunkTokens);
  first_token_ = sequence_->first_token + chunk * kChunkTokens;
  for (int32_t i = 0; i < tokens; ++i) {
    const int32_t at = i * sizes_.rows;
    if (with_queries) {
      LoadFeatures(tensors.q, TokenAt(i) * g_.query_heads + g_.QueryHead(head_), &q_[at]);
    }
    LoadFeatures(tensors.k, TokenAt(i) * g_.key_heads + g_.KeyHead(head_), &k_[at]);
    if (g_.gate != Gate::kNone) LoadDecay(RowAt(i), &decay_[at]);
    ToFloats(g_.dtype, tensors.v + RowAt(i) * SizeOf(g_.dtype) * g_.value_dim, g_.value_dim,
             &v_[i * sizes_.columns]);
    if (work_.rule.delta) {
      ToFloats(g_.beta_dtype, tensors.beta + RowAt(i) * SizeOf(g_.beta_dtype), 1, &beta_[i]);
    }
  }
  return {.tokens = tokens,
          .rows = sizes_.rows,
          .columns = sizes_.columns,
          .q = q_.get(),
          .k = k_.get(),
          .decay = g_.gate != Gate::kNone ? decay_.get() : nullptr,
          .v = v_.get(),
          .beta = work_.rule.delta ? beta_.get() : nullptr};
}

void ScanHead::LoadFeatures(const std::byte* tensor, int64_t row, float* to) const {
  ToFloats(g_.dtype, tensor + row * SizeOf(g_.dtype) * g_.key_dim, g_.key_dim, to);
  ApplyFeatures(work_.rule.features, g_.key_dim, to);
  // A NaN in the row must not stay in its padding, to reach other sequences.
  std::fill(to + g_.key_dim, to + sizes_.rows, 0.F);
}

void ScanHead::LoadDecay(int64_t row, float* to) const {
  const int32_t dim = g_.gate_dim();
  ToFloats(g_.g_dtype, work_.tensors.g + row * SizeOf(g_.g_dtype) * dim, dim, to);
  if (g_.gate == Gate::kPerHead) {
    std::fill_n(to, g_.key_dim, std::exp(*to));
  } else {
    Exponentiate(dim, to);
  }
}

void ScanHead::LoadState(const float* heads, float* state) const {
  std::fill_n(state, sizes_.state_floats(), 0.F);
  if (heads == nullptr) return;
  const int32_t columns = work_.state_columns();
  Transpose(heads + head_ * work_.state_floats(), columns, g_.key_dim, columns, state, sizes_.rows);
}

void ScanHead::StoreState(const float* state, float* heads) const {
  if (heads == nullptr) return;
  const int32_t columns = work_.state_columns();
  Transpose(state, sizes_.rows, columns, g_.key_dim, heads + head_ * work_.state_floats(), columns);
}

}  // namespace attnd::cpu
