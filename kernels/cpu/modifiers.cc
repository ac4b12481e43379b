#include "kernels/cpu/modifiers.h"

#include <algorithm>
#include <cmath>

#include "kernels/convert.h"

namespace attnd::cpu {

BlockModifiers::BlockModifiers(const softmax::Work& work, const softmax::Sequence& sequence,
                               int32_t block)
    : work_(work), sequence_(sequence), first_key_(block * kPageTokens) {
  const Dropout& dropout = work.modifiers.dropout;
  if (!dropout.drops()) return;
  keys_[0] = dropout.OfKey(first_key_);
  for (int32_t key = 1; key < kPageTokens; ++key) keys_[key] = keys_[key - 1] * Dropout::KeyJump(1);
}

// The backward pass works some scores out twice, and needs the same bits both times.
[[gnu::noinline]] void BlockModifiers::AddTerms(int32_t head, int32_t query,
                                                BlockRow scores) const {
  const softmax::RowTerms terms = work_.TermsOf(sequence_, head, query);
  std::array<float, kPageTokens> bias{};
  if (terms.bias != nullptr) {
    const DType dtype = work_.modifiers.bias.dtype;
    ToFloats(dtype, terms.bias + int64_t{first_key_} * SizeOf(dtype),
             std::clamp(sequence_.keys - first_key_, 0, kPageTokens), bias.data());
  }
  for (int32_t key = 0; key < kPageTokens; ++key) {
    const auto distance = static_cast<float>(std::abs(terms.position - first_key_ - key));
    scores[key] = scores[key] * work_.logits.gain + bias[key] - terms.slope * distance;
  }
}

void BlockModifiers::Drop(int32_t head, int32_t query, BlockRow weights) const {
  const Dropout dropout = work_.modifiers.dropout;
  const DrawPair own = dropout.OfQuery(sequence_.index, head, query);
  for (int32_t key = 0; key < kPageTokens; ++key) {
    weights[key] *= dropout.Keeps(own, keys_[key]) ? dropout.gain() : 0;
  }
}

}  // namespace attnd::cpu
