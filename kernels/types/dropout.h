// Which weights dropout keeps. Shared by the CPU and the GPU, so every kernel draws the same.
//
// The generator is counter-based: a draw depends only on the seed, the sequence's place in its
// call, the head, the query and the key. Each 64 queries and each 64 keys hash their counter into a
// pair of odd numbers, by SplitMix64. From there two multiplicative congruential generators step
// along the queries, and two along the keys, and a draw is the dot product of a query's pair and a
// key's, modulo 2^32. Steps are multiplications, so a thread can jump to its own elements in any
// layout, and a draw costs two multiplications where Philox takes about ten.

#ifndef ATTND_KERNELS_TYPES_DROPOUT_H_
#define ATTND_KERNELS_TYPES_DROPOUT_H_

#include <algorithm>
#include <cstdint>

#include "kernels/types/host_device.h"

namespace attnd {

// The state of a query or a key, or a jump from one state to another.
struct DrawPair {
  uint32_t x = 1;
  uint32_t y = 1;

  ATTND_HOST_DEVICE constexpr DrawPair operator*(DrawPair other) const {
    return {x * other.x, y * other.y};
  }

  // For an exponent under 64.
  ATTND_HOST_DEVICE constexpr DrawPair Power(uint32_t exponent) const {
    DrawPair result;
    DrawPair square = *this;
    for (int bit = 0; bit < 6; ++bit, square = square * square) {
      if ((exponent >> bit & 1) != 0) result = result * square;
    }
    return result;
  }
};

class Dropout {
 public:
  // The tokens that share a hash.
  static constexpr int32_t kRun = 64;

  Dropout() = default;
  // `rate` is from 0 to 1.
  Dropout(double rate, uint64_t seed)
      : threshold_(static_cast<uint32_t>(std::min(rate * 0x1p32, 0x1p32 - 1))),
        gain_(rate < 1 ? static_cast<float>(1 / (1 - rate)) : 0),
        seed_(Mix(seed)) {}

  ATTND_HOST_DEVICE bool drops() const { return threshold_ != 0; }
  // What the weights that are kept are multiplied by.
  ATTND_HOST_DEVICE float gain() const { return gain_; }

  // The jump over so many queries, or keys, within one run.
  ATTND_HOST_DEVICE static constexpr DrawPair QueryJump(uint32_t queries) {
    return DrawPair{0x93d765dd, 0xadb4a92d}.Power(queries);
  }
  ATTND_HOST_DEVICE static constexpr DrawPair KeyJump(uint32_t keys) {
    return DrawPair{0xa13fc965, 0x8664f205}.Power(keys);
  }

  // The state of a run's first query, or first key.
  ATTND_HOST_DEVICE DrawPair OfQueryRun(uint32_t sequence, uint32_t head, uint32_t run) const {
    return Hash(uint64_t{sequence} << 40 | uint64_t{head} << 24 | run);
  }
  ATTND_HOST_DEVICE DrawPair OfKeyRun(uint32_t run) const { return Hash(uint64_t{1} << 63 | run); }

  ATTND_HOST_DEVICE DrawPair OfQuery(uint32_t sequence, uint32_t head, uint32_t query) const {
    return OfQueryRun(sequence, head, query / kRun) * QueryJump(query % kRun);
  }
  ATTND_HOST_DEVICE DrawPair OfKey(uint32_t key) const {
    return OfKeyRun(key / kRun) * KeyJump(key % kRun);
  }

  // Only the product of the two counts. A draw is even, so a rate of 1 keeps none.
  ATTND_HOST_DEVICE bool Keeps(DrawPair query, DrawPair key) const {
    return query.x * key.x + query.y * key.y >= threshold_;
  }

 private:
  ATTND_HOST_DEVICE static uint64_t Mix(uint64_t z) {
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
    z = (z ^ z >> 27) * 0x94d049bb133111eb;
    return z ^ z >> 31;
  }

  ATTND_HOST_DEVICE DrawPair Hash(uint64_t counter) const {
    const uint64_t bits = Mix(seed_ + (counter + 1) * 0x9e3779b97f4a7c15);
    return {static_cast<uint32_t>(bits) | 1, static_cast<uint32_t>(bits >> 32) | 1};
  }

  uint32_t threshold_ = 0;
  float gain_ = 1;
  uint64_t seed_ = 0;
};

}  // namespace attnd

#endif  // ATTND_KERNELS_TYPES_DROPOUT_H_
