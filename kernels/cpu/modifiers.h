// A call's Modifiers, on one query's scores or weights for a block of keys.

#ifndef ATTND_KERNELS_CPU_MODIFIERS_H_
#define ATTND_KERNELS_CPU_MODIFIERS_H_

#include <array>
#include <cstdint>

#include "kernels/plan/softmax/work.h"

namespace attnd::cpu {

// 64 floats, one for each key of a block, that lie `stride` apart.
struct BlockRow {
  float* first;
  int64_t stride = 1;

  float& operator[](int32_t key) const { return first[key * stride]; }
};

class BlockModifiers {
 public:
  BlockModifiers(const softmax::Work& work, const softmax::Sequence& sequence, int32_t block);

  // Adds the bias and ALiBi's penalty to reshaped scores.
  void AddTerms(int32_t head, int32_t query, BlockRow scores) const;
  // Zeroes the elements that dropout drops, and scales the others.
  void Drop(int32_t head, int32_t query, BlockRow weights) const;

 private:
  const softmax::Work& work_;
  const softmax::Sequence& sequence_;
  int32_t first_key_;
  std::array<DrawPair, kPageTokens> keys_;
};

}  // namespace attnd::cpu

#endif  // ATTND_KERNELS_CPU_MODIFIERS_H_
