// A strip of a state's columns stays in the first-level cache while it goes through a chunk, token
// by token. With D the decay, one token forward and one back are
//
//   P = D S        u = v - P'k      w = beta u      S <- P + k w'      out = S'q
//
//   G <- G + q d_out'      d_q = S d_out      d_w = G'k      d_v = beta d_w      d_beta = u . d_w
//   d_k = G w - P d_v      G <- G - k d_v'    d_g = the row sums of G * P        G <- D G
//
// where G is the state's gradient. Without the delta rule w is v, and the terms after a minus sign
// are absent. Going back needs each token's S, so a strip first replays the chunk and keeps them:
// undoing a step would divide by a decay, which may be zero.

#include "kernels/cpu/scan_math.h"

#include <algorithm>
#include <array>
#include <cmath>

// Highway compiles this file once for each instruction set. Scalable vectors can't form arrays.
#ifndef HWY_DISABLED_TARGETS
#define HWY_DISABLED_TARGETS (HWY_SVE | HWY_SVE2 | HWY_SVE_256 | HWY_SVE2_128 | HWY_RVV)
#endif
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/scan_math.cc"
// clang-format off
#include <hwy/foreach_target.h>
#include <hwy/highway.h>
#include <hwy/contrib/math/math-inl.h>
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace attnd::cpu::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;
using recurrent::Features;
using Tag = hn::CappedTag<float, kRowGranule>;
using Floats = hn::Vec<Tag>;
using Scalars = std::array<float, kStripColumns>;  // One for each column of a strip.

constexpr int64_t kLanes = hn::MaxLanes(Tag());

HWY_INLINE Floats Splat(float x) { return hn::Set(Tag(), x); }
HWY_INLINE Floats Get(const float* from) { return hn::LoadU(Tag(), from); }
HWY_INLINE void Put(Floats x, float* to) { hn::StoreU(x, Tag(), to); }
HWY_INLINE float Total(Floats x) { return hn::GetLane(hn::SumOfLanes(Tag(), x)); }

// A vector for each column of a strip.
struct Vectors {
  HWY_INLINE explicit Vectors(const Scalars& scalars = {}) {
    for (int c = 0; c < kStripColumns; ++c) of[c] = Splat(scalars[c]);
  }
  HWY_INLINE Scalars Totals() const {
    Scalars totals;
    for (int c = 0; c < kStripColumns; ++c) totals[c] = Total(of[c]);
    return totals;
  }
  Floats of[kStripColumns];
};

// One token, as one strip sees it.
template <bool kGated>
struct Token {
  HWY_INLINE Token(const Chunk& chunk, int64_t index, int64_t column)
      : rows(chunk.rows),
        by_row(index * chunk.rows),
        by_column(index * chunk.columns + column),
        q(chunk.q + by_row),
        k(chunk.k + by_row),
        decay(kGated ? chunk.decay + by_row : nullptr),
        beta(chunk.beta != nullptr ? chunk.beta[index] : 1) {}

  // Without a gate the compiler drops the products with this.
  HWY_INLINE Floats DecayAt(int64_t row) const { return kGated ? Get(decay + row) : Splat(1); }

  // u, from the strip before the token.
  HWY_INLINE Scalars Novelty(const Chunk& chunk, const float* strip) const {
    Scalars u;
    std::copy_n(chunk.v + by_column, kStripColumns, u.begin());
    if (chunk.beta == nullptr) return u;
    Vectors sums;
    for (int64_t row = 0; row < rows; row += kLanes) {
      const Floats key = hn::Mul(Get(k + row), DecayAt(row));
      for (int c = 0; c < kStripColumns; ++c) {
        sums.of[c] = hn::MulAdd(Get(strip + c * rows + row), key, sums.of[c]);
      }
    }
    const Scalars recalled = sums.Totals();
    for (int c = 0; c < kStripColumns; ++c) u[c] -= recalled[c];
    return u;
  }

  HWY_INLINE Scalars TimesBeta(Scalars x) const {
    for (float& each : x) each *= beta;
    return x;
  }

  // Updates the strip, which may stay where it is. Returns S'q if kReads.
  template <bool kReads>
  HWY_INLINE Scalars Write(const Scalars& u, const float* before, float* after) const {
    const Vectors w(TimesBeta(u));
    Vectors sums;
    for (int64_t row = 0; row < rows; row += kLanes) {
      const Floats key = Get(k + row);
      const Floats shrink = DecayAt(row);
      const Floats query = kReads ? Get(q + row) : key;
      for (int c = 0; c < kStripColumns; ++c) {
        const Floats s = hn::MulAdd(key, w.of[c], hn::Mul(Get(before + c * rows + row), shrink));
        Put(s, after + c * rows + row);
        if constexpr (kReads) sums.of[c] = hn::MulAdd(s, query, sums.of[c]);
      }
    }
    return kReads ? sums.Totals() : Scalars{};
  }

  // Back through the read and the write. Adds to d_q and d_k, and returns d_w.
  HWY_INLINE Scalars Unwrite(const Scalars& u, const float* after, float* d_strip,
                             const ChunkGradients& gradients) const {
    Scalars d_out_values;
    std::copy_n(gradients.d_out + by_column, kStripColumns, d_out_values.begin());
    const Vectors d_out(d_out_values);
    const Vectors w(TimesBeta(u));
    float* const d_q = gradients.d_q + by_row;
    float* const d_k = gradients.d_k + by_row;
    Vectors d_w;
    for (int64_t row = 0; row < rows; row += kLanes) {
      Floats sum = Get(d_q + row);
      for (int c = 0; c < kStripColumns; ++c) {
        sum = hn::MulAdd(Get(after + c * rows + row), d_out.of[c], sum);
      }
      Put(sum, d_q + row);
      sum = Get(d_k + row);
      const Floats query = Get(q + row);
      const Floats key = Get(k + row);
      for (int c = 0; c < kStripColumns; ++c) {
        const Floats g = hn::MulAdd(query, d_out.of[c], Get(d_strip + c * rows + row));
        Put(g, d_strip + c * rows + row);
        sum = hn::MulAdd(g, w.of[c], sum);
        d_w.of[c] = hn::MulAdd(g, key, d_w.of[c]);
      }
      Put(sum, d_k + row);
    }
    return d_w.Totals();
  }

  // Back through the recall and the decay. Adds to d_k and d_g.
  HWY_INLINE void Undecay(const Scalars& d_u_values, const float* before, float* d_strip,
                          const ChunkGradients& gradients) const {
    const Vectors d_u(d_u_values);
    float* const d_k = gradients.d_k + by_row;
    float* const d_g = gradients.d_g + by_row;
    for (int64_t row = 0; row < rows; row += kLanes) {
      const Floats key = Get(k + row);
      const Floats shrink = DecayAt(row);
      Floats key_sum = Splat(0);
      Floats gate_sum = kGated ? Get(d_g + row) : key_sum;
      for (int c = 0; c < kStripColumns; ++c) {
        const Floats s = Get(before + c * rows + row);
        const Floats g =
            hn::Mul(hn::NegMulAdd(key, d_u.of[c], Get(d_strip + c * rows + row)), shrink);
        Put(g, d_strip + c * rows + row);
        key_sum = hn::MulAdd(s, d_u.of[c], key_sum);
        gate_sum = hn::MulAdd(s, g, gate_sum);
      }
      Put(hn::NegMulAdd(key_sum, shrink, Get(d_k + row)), d_k + row);
      if constexpr (kGated) Put(gate_sum, d_g + row);
    }
  }

  int64_t rows;
  int64_t by_row;     // Its offset in an array that is laid out as k,
  int64_t by_column;  // and in one laid out as v.
  const float* q;
  const float* k;
  const float* decay;
  float beta;
};

template <bool kGated, bool kReads>
void AdvanceStrips(const Chunk chunk, float* state, float* out) {
  for (int64_t column = 0; column < chunk.columns; column += kStripColumns) {
    float* strip = state + column * chunk.rows;
    for (int64_t index = 0; index < chunk.tokens; ++index) {
      const Token<kGated> token(chunk, index, column);
      const Scalars read = token.template Write<kReads>(token.Novelty(chunk, strip), strip, strip);
      if constexpr (kReads) std::copy(read.begin(), read.end(), out + token.by_column);
    }
  }
}

template <bool kGated>
void RetreatStrips(const Chunk chunk, const float* state, float* d_state, float* history,
                   const ChunkGradients gradients) {
  const int64_t strip_floats = int64_t{kStripColumns} * chunk.rows;
  const bool delta = chunk.beta != nullptr;
  std::array<Scalars, recurrent::kChunkTokens> novelty;
  for (int64_t column = 0; column < chunk.columns; column += kStripColumns) {
    std::copy_n(state + column * chunk.rows, strip_floats, history);
    for (int64_t index = 0; index < chunk.tokens; ++index) {
      const Token<kGated> token(chunk, index, column);
      float* before = history + index * strip_floats;
      novelty[index] = token.Novelty(chunk, before);
      token.template Write<false>(novelty[index], before, before + strip_floats);
    }
    float* d_strip = d_state + column * chunk.rows;
    for (int64_t index = chunk.tokens - 1; index >= 0; --index) {
      const Token<kGated> token(chunk, index, column);
      const float* before = history + index * strip_floats;
      const Scalars& u = novelty[index];
      const Scalars d_w = token.Unwrite(u, before + strip_floats, d_strip, gradients);
      const Scalars d_v = token.TimesBeta(d_w);
      std::copy(d_v.begin(), d_v.end(), gradients.d_v + token.by_column);
      for (int c = 0; delta && c < kStripColumns; ++c) gradients.d_beta[index] += u[c] * d_w[c];
      if (kGated || delta) token.Undecay(delta ? d_v : Scalars{}, before, d_strip, gradients);
    }
  }
}

// Highway's own is zero for NaN, and undefined where a float overflows.
HWY_INLINE Floats Exp(Floats x) {
  return hn::IfThenElse(hn::Le(x, Splat(88.7F)), hn::Exp(Tag(), x), hn::Add(x, Splat(INFINITY)));
}

HWY_INLINE float Dot(int32_t dim, const float* a, const float* b) {
  Floats sum = Splat(0);
  for (int64_t i = 0; i < dim; i += kLanes) sum = hn::MulAdd(Get(a + i), Get(b + i), sum);
  return Total(sum);
}

HWY_INLINE float InverseLength(int32_t dim, const float* row) {
  return 1 / std::sqrt(Dot(dim, row, row) + recurrent::kNormEpsilon);
}

}  // namespace

void AdvanceVectors(const Chunk& chunk, float* state, float* out) {
  if (chunk.decay != nullptr) {
    (out != nullptr ? AdvanceStrips<true, true> : AdvanceStrips<true, false>)(chunk, state, out);
  } else {
    (out != nullptr ? AdvanceStrips<false, true> : AdvanceStrips<false, false>)(chunk, state, out);
  }
}

void RetreatVectors(const Chunk& chunk, const float* state, float* d_state, float* history,
                    const ChunkGradients& gradients) {
  for (float* sums : {gradients.d_q, gradients.d_k, gradients.d_g}) {
    std::fill_n(sums, chunk.tokens * chunk.rows, 0.F);
  }
  std::fill_n(gradients.d_beta, chunk.tokens, 0.F);
  const auto retreat = chunk.decay != nullptr ? RetreatStrips<true> : RetreatStrips<false>;
  retreat(chunk, state, d_state, history, gradients);
}

void ExponentiateVectors(int32_t dim, float* row) {
  for (int64_t i = 0; i < dim; i += kLanes) {
    Put(hn::IfThenElseZero(hn::FirstN(Tag(), dim - i), Exp(Get(row + i))), row + i);
  }
}

void ApplyFeaturesVectors(Features features, int32_t dim, float* row) {
  if (features == Features::kEluPlusOne) {
    for (int64_t i = 0; i < dim; i += kLanes) {
      const Floats x = Get(row + i);
      const Floats y = hn::IfThenElse(hn::Gt(x, Splat(0)), hn::Add(x, Splat(1)), Exp(x));
      Put(hn::IfThenElseZero(hn::FirstN(Tag(), dim - i), y), row + i);
    }
  } else if (features == Features::kUnitLength) {
    const Floats factor = Splat(InverseLength(dim, row));
    for (int64_t i = 0; i < dim; i += kLanes) Put(hn::Mul(Get(row + i), factor), row + i);
  }
}

void ChainFeaturesVectors(Features features, int32_t dim, const float* raw, float* gradient) {
  if (features == Features::kEluPlusOne) {
    for (int64_t i = 0; i < dim; i += kLanes) {
      const Floats x = Get(raw + i);
      const Floats slope = hn::IfThenElse(hn::Gt(x, Splat(0)), Splat(1), Exp(x));
      Put(hn::Mul(Get(gradient + i), slope), gradient + i);
    }
  } else if (features == Features::kUnitLength) {
    const float factor = InverseLength(dim, raw);
    const Floats along = Splat(Dot(dim, raw, gradient) * factor * factor);
    for (int64_t i = 0; i < dim; i += kLanes) {
      const Floats across = hn::NegMulAdd(Get(raw + i), along, Get(gradient + i));
      Put(hn::Mul(across, Splat(factor)), gradient + i);
    }
  }
}

}  // namespace attnd::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace attnd::cpu {

HWY_EXPORT(AdvanceVectors);
HWY_EXPORT(RetreatVectors);
HWY_EXPORT(ExponentiateVectors);
HWY_EXPORT(ApplyFeaturesVectors);
HWY_EXPORT(ChainFeaturesVectors);

void Advance(const Chunk& chunk, float* state, float* out) {
  HWY_DYNAMIC_DISPATCH(AdvanceVectors)(chunk, state, out);
}

void Retreat(const Chunk& chunk, const float* state, float* d_state, float* history,
             const ChunkGradients& gradients) {
  HWY_DYNAMIC_DISPATCH(RetreatVectors)(chunk, state, d_state, history, gradients);
}

void Exponentiate(int32_t dim, float* row) { HWY_DYNAMIC_DISPATCH(ExponentiateVectors)(dim, row); }

void ApplyFeatures(recurrent::Features features, int32_t dim, float* row) {
  HWY_DYNAMIC_DISPATCH(ApplyFeaturesVectors)(features, dim, row);
}

void ChainFeatures(recurrent::Features features, int32_t dim, const float* raw, float* gradient) {
  HWY_DYNAMIC_DISPATCH(ChainFeaturesVectors)(features, dim, raw, gradient);
}

}  // namespace attnd::cpu
#endif
