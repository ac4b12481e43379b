#include "tests/kernels/attention.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "kernels/convert.h"

namespace attnd::kernel_test {
namespace {

SequenceLengths TotalBefore(const std::vector<SequenceLengths>& sequences, size_t end) {
  SequenceLengths total;
  for (size_t n = 0; n < end; ++n) {
    total.queries += sequences[n].queries;
    total.keys += sequences[n].keys;
  }
  return total;
}

std::vector<float> Tokens(const std::vector<float>& tensor, int64_t width, int64_t first,
                          int64_t count) {
  if (tensor.empty()) return {};
  return {tensor.begin() + first * width, tensor.begin() + (first + count) * width};
}

}  // namespace

std::vector<float> Normal(int64_t count, DType dtype, std::mt19937& random) {
  std::vector<float> values(count);
  std::normal_distribution<float> normal;
  for (float& value : values) value = normal(random);
  std::vector<std::byte> bytes(count * SizeOf(dtype));
  FromFloats(values.data(), count, dtype, bytes.data());
  ToFloats(dtype, bytes.data(), count, values.data());
  return values;
}

double Error(const std::vector<float>& got, const std::vector<float>& want) {
  if (got.size() != want.size()) return INFINITY;
  double missed = 0, wanted = 0, worst = 0, largest = 0;
  for (size_t i = 0; i < want.size(); ++i) {
    if (std::isinf(want[i]) && got[i] == want[i]) continue;
    const double miss = std::abs(double{got[i]} - want[i]);
    if (!std::isfinite(miss)) return INFINITY;
    missed += miss * miss;
    wanted += double{want[i]} * want[i];
    worst = std::max(worst, miss);
    largest = std::max<double>(largest, std::abs(want[i]));
  }
  return worst == 0 ? 0 : std::max(std::sqrt(missed / wanted), worst / largest / 2);
}

double Tolerance(DType dtype) {
  return dtype == DType::kFloat32 ? 1e-4 : dtype == DType::kFloat16 ? 2e-3 : 1e-2;
}

bool SameBits(const std::vector<float>& a, const std::vector<float>& b) {
  return std::equal(a.begin(), a.end(), b.begin(), b.end(), [](float x, float y) {
    return std::bit_cast<uint32_t>(x) == std::bit_cast<uint32_t>(y);
  });
}

Attention RandomAttention(const Operator& op, const Geometry& geometry,
                          const std::vector<SequenceLengths>& sequences, uint32_t seed) {
  const Geometry& g = geometry;
  const SequenceLengths total = TotalBefore(sequences, sequences.size());
  const int64_t rows = int64_t{total.queries} * g.query_heads;
  std::mt19937 random(seed);
  return {.call = {.op = op, .geometry = g, .sequences = sequences},
          .q = Normal(rows * g.key_dim, g.dtype, random),
          .k = Normal(int64_t{total.keys} * g.kv_heads * g.key_dim, g.dtype, random),
          .v = Normal(int64_t{total.keys} * g.kv_heads * g.value_dim, g.dtype, random),
          .d_out = Normal(rows * g.value_dim, g.dtype, random),
          .d_lse = Normal(HasLse(op) ? rows : 0, DType::kFloat32, random)};
}

void AddBlockMap(Attention& attention, double density, bool shared) {
  ForwardCall& call = attention.call;
  const int32_t block = std::get<BlockSparse>(call.op.kind).block_size;
  const auto [queries, keys] = call.sequences.front();
  call.block_map_is_shared = shared;
  attention.block_map.resize((shared ? 1 : call.sequences.size()) * call.geometry.query_heads *
                             CeilDiv(queries, block) * CeilDiv(keys, block));
  std::mt19937 random(2);
  for (uint8_t& mark : attention.block_map) mark = std::bernoulli_distribution(density)(random);
}

Attention Alone(const Attention& attention, size_t sequence) {
  const Geometry& g = attention.call.geometry;
  const SequenceLengths first = TotalBefore(attention.call.sequences, sequence);
  const SequenceLengths own = attention.call.sequences[sequence];
  return {.call = {.op = attention.call.op,
                   .geometry = g,
                   .sequences = {own},
                   .has_gate = attention.call.has_gate},
          .q = Tokens(attention.q, g.query_heads * g.key_dim, first.queries, own.queries),
          .k = Tokens(attention.k, g.kv_heads * g.key_dim, first.keys, own.keys),
          .v = Tokens(attention.v, g.kv_heads * g.value_dim, first.keys, own.keys),
          .gate = Tokens(attention.gate, g.query_heads * g.value_dim, first.queries, own.queries)};
}

Result ShareOf(const Result& result, const Attention& attention, size_t sequence) {
  const Geometry& g = attention.call.geometry;
  const SequenceLengths first = TotalBefore(attention.call.sequences, sequence);
  const SequenceLengths own = attention.call.sequences[sequence];
  const Gradients& all = result.gradients;
  return {Tokens(result.out, g.query_heads * g.value_dim, first.queries, own.queries),
          Tokens(result.lse, g.query_heads, first.queries, own.queries),
          {Tokens(all.d_q, g.query_heads * g.key_dim, first.queries, own.queries),
           Tokens(all.d_k, g.kv_heads * g.key_dim, first.keys, own.keys),
           Tokens(all.d_v, g.kv_heads * g.value_dim, first.keys, own.keys)}};
}

::testing::AssertionResult IsClose(const Result& got, const Result& want, DType dtype) {
  const double limit = Tolerance(dtype);
  const double out = Error(got.out, want.out);
  const double lse = Error(got.lse, want.lse);
  return ::testing::AssertionResult(out <= limit && lse <= limit / 10)
         << "out is off by " << out << " and lse by " << lse << "; the limit is " << limit;
}

::testing::AssertionResult IsClose(const Gradients& got, const Gradients& want, DType dtype) {
  const double limit = 2 * Tolerance(dtype);
  const double d_q = Error(got.d_q, want.d_q);
  const double d_k = Error(got.d_k, want.d_k);
  const double d_v = Error(got.d_v, want.d_v);
  const double d_gate = Error(got.d_gate, want.d_gate);
  const double d_bias = Error(got.d_bias, want.d_bias);
  return ::testing::AssertionResult(std::max({d_q, d_k, d_v, d_gate, d_bias}) <= limit)
         << "d_q is off by " << d_q << ", d_k by " << d_k << ", d_v by " << d_v << ", d_gate by "
         << d_gate << " and d_bias by " << d_bias << "; the limit is " << limit;
}

::testing::AssertionResult HasSameBits(const Result& got, const Result& want) {
  return ::testing::AssertionResult(SameBits(got.out, want.out) && SameBits(got.lse, want.lse))
         << "out differs by " << Error(got.out, want.out) << " and lse by "
         << Error(got.lse, want.lse);
}

}  // namespace attnd::kernel_test
