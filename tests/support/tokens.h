// Seeded tensors, and comparisons of results.

#ifndef ATTND_TESTS_SUPPORT_TOKENS_H_
#define ATTND_TESTS_SUPPORT_TOKENS_H_

#include <cstdint>
#include <optional>
#include <random>
#include <vector>

#include "common/host_tensor.h"
#include "gtest/gtest.h"
#include "kernels/types/geometry.h"
#include "kernels/types/inputs.h"
#include "kernels/types/scan_geometry.h"

namespace attnd::test {

// Small and exact, for the plain kernels; and a shape that a GPU has tuned kernels for.
inline constexpr Geometry kSmall = {DType::kFloat32, 4, 2, 8, 12};
inline constexpr Geometry kTuned = {DType::kBFloat16, 4, 2, 64, 64};
// The same for recurrent operators. The first one's state is not a whole number of vectors.
inline constexpr ScanGeometry kSmallScan = {DType::kFloat32, 1, 3, 3, 7, 5, Gate::kPerChannel};
inline constexpr ScanGeometry kTunedScan = {
    DType::kBFloat16, 1, 1, 2, 64, 64, Gate::kPerHead, DType::kFloat32, DType::kBFloat16};

HostTensor RandomTensor(DType dtype, const Shape& shape, std::mt19937& random, float least = -2,
                        float most = 2);
HostTensor IntTensor(const std::vector<int32_t>& values);
std::vector<float> Floats(const HostTensor& tensor);

inline std::optional<TensorView> ViewOf(const std::optional<HostTensor>& tensor) {
  return tensor ? std::optional(tensor->view()) : std::nullopt;
}

// These two take [1, tokens, ...] tensors.
HostTensor SliceTokens(const HostTensor& tensor, int64_t first, int64_t tokens);
HostTensor JoinTokens(HostTensor front, const HostTensor& back);

// The tensors of some tokens of one sequence.
struct Tokens {
  static Tokens Random(const Geometry& geometry, int64_t count, std::mt19937& random);
  static Tokens Random(const ScanGeometry& geometry, bool with_beta, int64_t count,
                       std::mt19937& random);

  int64_t count() const { return q.shape[1]; }
  Tokens Slice(int64_t first, int64_t tokens) const;
  Tokens Then(const Tokens& more) const;
  ForwardInputs Views() const;

  HostTensor q;
  HostTensor k;
  HostTensor v;
  std::optional<HostTensor> g;
  std::optional<HostTensor> beta;
};

// Whether two results agree as closely as inputs of type `precision` allow. A NaN never does.
testing::AssertionResult IsClose(const HostTensor& got, const HostTensor& want, DType precision);
// The same for results of any size, such as states and gradients: by their relative RMS error.
testing::AssertionResult IsNear(const HostTensor& got, const HostTensor& want, DType precision);

}  // namespace attnd::test

#endif  // ATTND_TESTS_SUPPORT_TOKENS_H_
