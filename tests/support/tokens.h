// Seeded tensors, and comparisons of results.

#ifndef ATTND_TESTS_SUPPORT_TOKENS_H_
#define ATTND_TESTS_SUPPORT_TOKENS_H_

#include <cstdint>
#include <random>

#include "common/host_tensor.h"
#include "gtest/gtest.h"
#include "kernels/geometry.h"

namespace attnd::test {

// Small and exact, for the plain kernels; and a shape that a GPU has tuned kernels for.
inline constexpr Geometry kSmall = {DType::kFloat32, 4, 2, 8, 12};
inline constexpr Geometry kTuned = {DType::kBFloat16, 4, 2, 64, 64};

HostTensor RandomTensor(DType dtype, const Shape& shape, std::mt19937& random);

// These two take [1, tokens, ...] tensors.
HostTensor SliceTokens(const HostTensor& tensor, int64_t first, int64_t tokens);
HostTensor JoinTokens(HostTensor front, const HostTensor& back);

// The q, k and v of some tokens of one sequence.
struct Tokens {
  static Tokens Random(const Geometry& geometry, int64_t count, std::mt19937& random);

  int64_t count() const { return q.shape[1]; }
  Tokens Slice(int64_t first, int64_t tokens) const;
  Tokens Then(const Tokens& more) const;

  HostTensor q;
  HostTensor k;
  HostTensor v;
};

// Whether two results agree as closely as inputs of type `precision` allow. A NaN never does.
testing::AssertionResult IsClose(const HostTensor& got, const HostTensor& want, DType precision);

}  // namespace attnd::test

#endif  // ATTND_TESTS_SUPPORT_TOKENS_H_
