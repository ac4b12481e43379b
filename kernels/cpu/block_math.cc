#include "kernels/cpu/block_math.h"

#include <cmath>
#include <numbers>

// Highway compiles this file once for each instruction set.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/block_math.cc"
// clang-format off
#include <hwy/foreach_target.h>
#include <hwy/highway.h>
#include <hwy/contrib/math/math-inl.h>
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace attnd::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;
using Tag = hn::CappedTag<float, 16>;
using Floats = hn::Vec<Tag>;

constexpr int64_t kStride = softmax::kSliceRows;

HWY_INLINE void Deposit(const Product& p, int64_t row, int64_t column, Floats sum) {
  const Tag tag;
  float* c = p.c + row * kStride + column;
  if (p.decay != nullptr) {
    sum = hn::MulAdd(hn::LoadU(tag, p.decay + column), hn::LoadU(tag, c), sum);
  }
  hn::StoreU(sum, tag, c);
}

// Four or six rows, two vectors at a time. The sums have names because scalable vectors can't form
// arrays.
template <int kRows>
HWY_INLINE void MultiplyRows(const Product& p, int64_t row) {
  const Tag tag;
  const auto lanes = static_cast<int64_t>(hn::Lanes(tag));
  for (int64_t column = 0; column < p.columns; column += 2 * lanes) {
    Floats l0 = hn::Zero(tag), l1 = l0, l2 = l0, l3 = l0, l4 = l0, l5 = l0;
    Floats r0 = l0, r1 = l0, r2 = l0, r3 = l0, r4 = l0, r5 = l0;
    const auto for_each_row = [&](auto f) HWY_ATTR {
      f(0, l0, r0);
      f(1, l1, r1);
      f(2, l2, r2);
      f(3, l3, r3);
      if constexpr (kRows == 6) {
        f(4, l4, r4);
        f(5, l5, r5);
      }
    };
    for (int64_t i = 0; i < p.depth; ++i) {
      const Floats left = hn::LoadU(tag, p.b + i * kStride + column);
      const Floats right = hn::LoadU(tag, p.b + i * kStride + column + lanes);
      const float* a = p.a + row * p.a_row_stride + i * p.a_depth_stride;
      for_each_row([&](int r, Floats& left_sum, Floats& right_sum) HWY_ATTR {
        const Floats factor = hn::Set(tag, a[r * p.a_row_stride]);
        left_sum = hn::MulAdd(factor, left, left_sum);
        right_sum = hn::MulAdd(factor, right, right_sum);
      });
    }
    for_each_row([&](int r, Floats left_sum, Floats right_sum) HWY_ATTR {
      Deposit(p, row + r, column, left_sum);
      Deposit(p, row + r, column + lanes, right_sum);
    });
  }
}

// Six rows fill sixteen registers, and need the fewest loads for each multiplication.
void MultiplyVectors(const Product& product) {
  const Product p = product;  // Or each store would make the compiler read it again.
  int64_t row = 0;
  for (; row < p.rows / 12 * 12; row += 6) MultiplyRows<6>(p, row);
  for (; row < p.rows; row += kProductRows) MultiplyRows<kProductRows>(p, row);
}

void ReshapeVectors(const softmax::Logits& logits, int32_t columns, float* scores) {
  const Tag tag;
  const auto lanes = static_cast<int64_t>(hn::Lanes(tag));
  const Floats saturated = hn::Set(tag, 10.F);
  for (int64_t column = 0; column < columns; column += lanes) {
    for (int64_t key = 0; key < kPageTokens; ++key) {
      float* score = scores + key * kStride + column;
      Floats x = hn::Mul(hn::LoadU(tag, score), hn::Set(tag, logits.inner));
      if (logits.capped) {
        x = hn::IfThenElse(hn::Gt(hn::Abs(x), saturated), hn::CopySign(saturated, x), x);
        x = hn::IfThenElse(hn::Eq(x, x), hn::Tanh(tag, x), x);
      }
      hn::StoreU(x, tag, score);
    }
  }
}

// exp(factor (x - base)), for x <= base. It is zero for -inf, and NaN for NaN.
HWY_INLINE Floats Weight(Floats x, Floats base, float factor) {
  const Tag tag;
  const Floats power = hn::Mul(hn::Sub(x, base), hn::Set(tag, factor));
  const Floats underflow = hn::Set(tag, -87.F);
  const Floats weight = hn::Exp(tag, hn::IfThenElseZero(hn::Ge(power, underflow), power));
  return hn::IfThenElse(hn::Ge(power, underflow), weight,
                        hn::IfThenZeroElse(hn::Lt(power, underflow), power));
}

void WeighVectors(float factor, int32_t columns, float* scores, float* max, float* sum,
                  float* decay) {
  const Tag tag;
  const auto lanes = static_cast<int64_t>(hn::Lanes(tag));
  for (int64_t column = 0; column < columns; column += lanes) {
    const Floats old_max = hn::LoadU(tag, max + column);
    Floats new_max = old_max;
    for (int64_t key = 0; key < kPageTokens; ++key) {
      new_max = hn::Max(new_max, hn::LoadU(tag, scores + key * kStride + column));
    }
    const Floats base = hn::IfThenZeroElse(hn::Eq(new_max, hn::Set(tag, -INFINITY)), new_max);
    Floats added = hn::Zero(tag);
    for (int64_t key = 0; key < kPageTokens; ++key) {
      float* score = scores + key * kStride + column;
      const Floats weight = Weight(hn::LoadU(tag, score), base, factor);
      hn::StoreU(weight, tag, score);
      added = hn::Add(added, weight);
    }
    const Floats shrink = Weight(old_max, base, factor);
    hn::StoreU(new_max, tag, max + column);
    hn::StoreU(shrink, tag, decay + column);
    hn::StoreU(hn::MulAdd(hn::LoadU(tag, sum + column), shrink, added), tag, sum + column);
  }
}

void WeighBackwardVectors(const softmax::Logits& logits, const softmax::Statistics& statistics,
                          absl::Span<const softmax::KeyMask> visible, float* scores,
                          float* gradients) {
  const Tag tag;
  const auto lanes = static_cast<int64_t>(hn::Lanes(tag));
  const Floats slope = hn::Set(tag, logits.factor * softmax::kLog2E);
  for (int64_t row = 0; row < std::ssize(visible); ++row) {
    const Floats lse = hn::Set(tag, statistics.lse[row]);
    const Floats delta = hn::Set(tag, statistics.delta[row]);
    const Floats shift = hn::Set(tag, statistics.shift[row]);
    for (int64_t key = 0; key < kPageTokens; key += lanes) {
      const int64_t at = row * kStride + key;
      const Floats score = hn::LoadU(tag, scores + at);
      const Floats weight = Weight(hn::Min(lse, hn::Mul(hn::Sub(score, shift), slope)), lse,
                                   std::numbers::ln2_v<float>);
      Floats gradient = hn::Mul(weight, hn::Sub(hn::LoadU(tag, gradients + at), delta));
      if (logits.capped) gradient = hn::Mul(gradient, hn::NegMulAdd(score, score, hn::Set(tag, 1)));
      const softmax::KeyMask bits = visible[row] >> key;
      const auto seen = hn::LoadMaskBits(tag, reinterpret_cast<const uint8_t*>(&bits));
      hn::StoreU(hn::IfThenElseZero(seen, weight), tag, scores + at);
      hn::StoreU(hn::IfThenElseZero(seen, gradient), tag, gradients + at);
    }
  }
}

}  // namespace attnd::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace attnd::cpu {

HWY_EXPORT(MultiplyVectors);
HWY_EXPORT(ReshapeVectors);
HWY_EXPORT(WeighVectors);
HWY_EXPORT(WeighBackwardVectors);

void Multiply(const Product& product) { HWY_DYNAMIC_DISPATCH(MultiplyVectors)(product); }

void Reshape(const softmax::Logits& logits, int32_t columns, float* scores) {
  HWY_DYNAMIC_DISPATCH(ReshapeVectors)(logits, columns, scores);
}

void Weigh(float factor, int32_t columns, float* scores, float* max, float* sum, float* decay) {
  HWY_DYNAMIC_DISPATCH(WeighVectors)(factor, columns, scores, max, sum, decay);
}

void WeighBackward(const softmax::Logits& logits, const softmax::Statistics& statistics,
                   absl::Span<const softmax::KeyMask> visible, float* scores, float* gradients) {
  HWY_DYNAMIC_DISPATCH(WeighBackwardVectors)(logits, statistics, visible, scores, gradients);
}

}  // namespace attnd::cpu
#endif
