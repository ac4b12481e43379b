#include "tests/support/tokens.h"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <iterator>
#include <vector>

#include "kernels/convert.h"

namespace attnd::test {
namespace {

int64_t TokenBytes(const HostTensor& tensor) {
  int64_t bytes = SizeOf(tensor.dtype);
  for (size_t axis = 2; axis < tensor.shape.size(); ++axis) bytes *= tensor.shape[axis];
  return bytes;
}

testing::AssertionResult AreAlike(const HostTensor& got, const HostTensor& want) {
  if (got.dtype != want.dtype || got.shape != want.shape || got.bytes.size() != want.bytes.size()) {
    return testing::AssertionFailure()
           << DTypeName(got.dtype) << ShapeString(got.shape) << " is not " << DTypeName(want.dtype)
           << ShapeString(want.shape);
  }
  return testing::AssertionSuccess();
}

}  // namespace

std::vector<float> Floats(const HostTensor& tensor) {
  std::vector<float> values(tensor.bytes.size() / SizeOf(tensor.dtype));
  ToFloats(tensor.dtype, tensor.view().bytes.data(), std::ssize(values), values.data());
  return values;
}

HostTensor RandomTensor(DType dtype, const Shape& shape, std::mt19937& random, float least,
                        float most) {
  HostTensor tensor{dtype, shape};
  tensor.bytes.resize(*TensorBytes("tensor", dtype, shape));
  std::vector<float> values(tensor.bytes.size() / SizeOf(dtype));
  std::uniform_real_distribution<float> uniform(least, most);
  for (float& value : values) value = uniform(random);
  FromFloats(values.data(), std::ssize(values), dtype,
             reinterpret_cast<std::byte*>(tensor.bytes.data()));
  return tensor;
}

HostTensor IntTensor(const std::vector<int32_t>& values) {
  return {DType::kInt32,
          {std::ssize(values)},
          {reinterpret_cast<const char*>(values.data()), 4 * values.size()}};
}

HostTensor SliceTokens(const HostTensor& tensor, int64_t first, int64_t tokens) {
  const int64_t bytes = TokenBytes(tensor);
  HostTensor slice{tensor.dtype, tensor.shape, tensor.bytes.substr(first * bytes, tokens * bytes)};
  slice.shape[1] = tokens;
  return slice;
}

HostTensor JoinTokens(HostTensor front, const HostTensor& back) {
  front.shape[1] += back.shape[1];
  front.bytes += back.bytes;
  return front;
}

Tokens Tokens::Random(const Geometry& geometry, int64_t count, std::mt19937& random) {
  const auto [dtype, query_heads, kv_heads, key_dim, value_dim, format] = geometry;
  Tokens tokens{RandomTensor(dtype, {1, count, query_heads, key_dim}, random),
                RandomTensor(dtype, {1, count, kv_heads, key_dim}, random),
                RandomTensor(dtype, {1, count, kv_heads, value_dim}, random)};
  const int64_t value_bytes = geometry.Bytes(1, value_dim);
  for (int64_t row = 0; format == PageFormat::kLatent && row < count * kv_heads; ++row) {
    tokens.v.bytes.replace(row * value_bytes, value_bytes, tokens.k.bytes,
                           row * geometry.Bytes(1, key_dim), value_bytes);
  }
  return tokens;
}

Tokens Tokens::Random(const ScanGeometry& geometry, bool with_beta, int64_t count,
                      std::mt19937& random) {
  const DType dtype = geometry.dtype;
  Tokens tokens{RandomTensor(dtype, {1, count, geometry.query_heads, geometry.key_dim}, random),
                RandomTensor(dtype, {1, count, geometry.key_heads, geometry.key_dim}, random),
                RandomTensor(dtype, {1, count, geometry.value_heads, geometry.value_dim}, random)};
  Shape gates = {1, count, geometry.value_heads};
  if (with_beta) tokens.beta = RandomTensor(geometry.beta_dtype, gates, random, 0, 1);
  if (geometry.gate == Gate::kPerChannel) gates.push_back(geometry.key_dim);
  // A fast decay would erase a wrong state before it showed.
  if (geometry.gate != Gate::kNone)
    tokens.g = RandomTensor(geometry.g_dtype, gates, random, -0.02F, 0);
  return tokens;
}

Tokens Tokens::Slice(int64_t first, int64_t tokens) const {
  Tokens slice{SliceTokens(q, first, tokens), SliceTokens(k, first, tokens),
               SliceTokens(v, first, tokens)};
  if (g) slice.g = SliceTokens(*g, first, tokens);
  if (beta) slice.beta = SliceTokens(*beta, first, tokens);
  return slice;
}

Tokens Tokens::Then(const Tokens& more) const {
  Tokens both{JoinTokens(q, more.q), JoinTokens(k, more.k), JoinTokens(v, more.v)};
  if (g) both.g = JoinTokens(*g, *more.g);
  if (beta) both.beta = JoinTokens(*beta, *more.beta);
  return both;
}

ForwardInputs Tokens::Views() const {
  return {.q = q.view(), .k = k.view(), .v = v.view(), .g = ViewOf(g), .beta = ViewOf(beta)};
}

testing::AssertionResult IsClose(const HostTensor& got, const HostTensor& want, DType precision) {
  if (testing::AssertionResult alike = AreAlike(got, want); !alike) return alike;
  // Values are at most 2 in size, and bfloat16 has steps of 2^-7 there.
  const float tolerance = precision == DType::kFloat32 ? 1e-4F : 2e-2F;
  const std::vector<float> ours = Floats(got);
  const std::vector<float> theirs = Floats(want);
  for (size_t i = 0; i < ours.size(); ++i) {
    if (ours[i] != theirs[i] && !(std::abs(ours[i] - theirs[i]) <= tolerance)) {
      return testing::AssertionFailure()
             << "element " << i << " is " << ours[i] << ", not " << theirs[i];
    }
  }
  return testing::AssertionSuccess();
}

testing::AssertionResult IsNear(const HostTensor& got, const HostTensor& want, DType precision) {
  if (testing::AssertionResult alike = AreAlike(got, want); !alike) return alike;
  const std::vector<float> ours = Floats(got);
  const std::vector<float> theirs = Floats(want);
  double error = 0;
  double size = 0;
  for (size_t i = 0; i < ours.size(); ++i) {
    error += std::pow(ours[i] - theirs[i], 2);
    size += std::pow(theirs[i], 2);
  }
  const double tolerance = precision == DType::kFloat32 ? 1e-4 : 1e-2;
  if (error <= size * tolerance * tolerance) return testing::AssertionSuccess();
  return testing::AssertionFailure() << "the relative error is " << std::sqrt(error / size);
}

}  // namespace attnd::test
