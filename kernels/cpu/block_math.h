// Vector arithmetic on matrices whose rows are 64 floats apart, with the widest instructions that
// the processor has. Columns are independent, and those past `columns` may be computed too.

#ifndef ATTND_KERNELS_CPU_BLOCK_MATH_H_
#define ATTND_KERNELS_CPU_BLOCK_MATH_H_

#include <cstdint>

#include "absl/types/span.h"
#include "kernels/plan/softmax/backward_work.h"

namespace attnd::cpu {

inline constexpr int32_t kProductRows = 4;

// C = A B, or with `decay`, a factor for each column, C = decay C + A B.
struct Product {
  const float* a = nullptr;  // [rows, depth], with these strides.
  int64_t a_row_stride = 0;
  int64_t a_depth_stride = 0;
  const float* b = nullptr;  // [depth, 64]
  float* c = nullptr;        // [rows, 64]
  const float* decay = nullptr;
  int32_t rows = 0;  // A multiple of kProductRows.
  int32_t depth = 0;
  int32_t columns = 0;
};

void Multiply(const Product& product);

// Applies Logits::Reshape to a block's [64, 64] scores.
void Reshape(const softmax::Logits& logits, int32_t columns, float* scores);

// One step of online softmax down each column. Turns scores into weights, updates the running `max`
// and `sum`, and sets `decay` to what the earlier weights must be multiplied by.
void Weigh(float factor, int32_t columns, float* scores, float* max, float* sum, float* decay);

// For a block whose rows are queries, each seeing its `visible` keys: turns reshaped scores into
// weights, and the weights' gradients into those of the scores, less the scale.
void WeighBackward(const softmax::Logits& logits, const softmax::Statistics& statistics,
                   absl::Span<const softmax::KeyMask> visible, float* scores, float* gradients);

}  // namespace attnd::cpu

#endif  // ATTND_KERNELS_CPU_BLOCK_MATH_H_
