// Steps over int8 pages and latent ones.

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <utility>

#include "gmock/gmock.h"
#include "tests/kernels/fixture.h"
#include "tests/kernels/oracle.h"
#include "tests/kernels/run.h"
#include "tests/kernels/shapes.h"

namespace attnd::kernel_test {
namespace {

using enum DType;

Geometry Int8(int32_t query_heads, int32_t kv_heads, int32_t key_dim, int32_t value_dim,
              DType dtype = kBFloat16) {
  return {dtype, query_heads, kv_heads, key_dim, value_dim, PageFormat::kInt8};
}

Geometry Latent(int32_t query_heads, int32_t key_dim = 576, int32_t value_dim = 512,
                DType dtype = kBFloat16, int32_t kv_heads = 1) {
  return {dtype, query_heads, kv_heads, key_dim, value_dim, PageFormat::kLatent};
}

// By the recursive definition of Sylvester's matrix.
void AddAndSubtract(double* x, size_t size) {
  if (size == 1) return;
  AddAndSubtract(x, size / 2);
  AddAndSubtract(x + size / 2, size / 2);
  for (double *low = x, *high = x + size / 2; high != x + size; ++low, ++high) {
    *high = std::exchange(*low, *low + *high) - *high;
  }
}

void Hadamard(double* x, size_t size) {
  AddAndSubtract(x, size);
  for (size_t i = 0; i < size; ++i) x[i] /= std::sqrt(size);
}

// What an int8 page makes of each row, as docs/snapshots.md has it.
void RoundRows(std::vector<float>& tensor, size_t dim) {
  const size_t size = std::bit_floor(dim);
  for (float* first = tensor.data(); first != tensor.data() + tensor.size(); first += dim) {
    std::vector<double> row(first, first + dim);
    Hadamard(row.data(), size);
    if (size < dim) Hadamard(&row[dim - size], size);
    double largest = 1e-30;
    for (const double x : row) largest = std::max(largest, std::abs(x));
    int exponent = 0;
    const double fraction = std::frexp(static_cast<float>(largest) / 127, &exponent);
    const double scale = std::ldexp(std::ceil(fraction * 256) / 256, exponent);
    for (double& x : row) x = std::nearbyint(x * (1 / static_cast<float>(scale))) * scale;
    if (size < dim) Hadamard(&row[dim - size], size);
    Hadamard(row.data(), size);
    std::copy(row.begin(), row.end(), first);
  }
}

Attention RandomStep(const Operator& op, const Geometry& g,
                     const std::vector<SequenceLengths>& sequences, uint32_t seed = 1) {
  Attention a = RandomAttention(op, g, sequences, seed);
  a.d_out.clear();
  for (size_t row = 0; g.is_latent() && row < a.k.size() / g.key_dim; ++row) {
    std::copy_n(&a.k[row * g.key_dim], g.value_dim, &a.v[row * g.value_dim]);
  }
  return a;
}

class FormatTest : public BackendTest {
 protected:
  bool is_gpu() const { return backend().info().is_gpu; }

  // Over the keys and values that the pages hold. A GPU reads int8 ones in bfloat16. On the CPU an
  // element here and there is rounded the other way than in double precision.
  void ExpectRight(const Result& got, Attention a) const {
    const Geometry& g = a.call.geometry;
    DType precision = g.dtype;
    if (g.is_int8()) {
      RoundRows(a.k, g.key_dim);
      RoundRows(a.v, g.value_dim);
      precision = is_gpu() || g.dtype == kBFloat16 ? kBFloat16 : kFloat16;
    }
    EXPECT_TRUE(IsClose(got, Oracle(a), precision)) << Describe(g);
  }
  void ExpectRight(const Attention& a) const { ExpectRight(RunPaged(backend(), a), a); }

  // The CPU has one kernel, and takes the first few.
  std::vector<Geometry> ForThisBackend(std::vector<Geometry> all) const {
    if (!is_gpu()) all.resize(3);
    return all;
  }
};

const std::vector<SequenceLengths> kDecode = {{1, 1}, {1, 65}, {1, 1100}, {4, 258}};
const std::vector<SequenceLengths> kMixed = {{131, 131}, {1, 300}, {40, 333}, {200, 200}};

TEST_P(FormatTest, Int8InEveryKernel) {
  for (const Geometry& g : ForThisBackend(
           {Int8(2, 1, 7, 40, kFloat32), Int8(4, 2, 64, 64), Int8(2, 1, 96, 96, kFloat16),
            Int8(2, 1, 128, 128), Int8(7, 1, 128, 128, kFloat16), Int8(8, 1, 64, 64, kFloat32),
            Int8(2, 2, 256, 256), Int8(2, 1, 192, 128), Int8(2, 1, 16, 32), Int8(2, 1, 72, 72),
            Int8(2, 1, 133, 9), Int8(2, 1, 512, 300)})) {
    ExpectRight(RandomStep(Causal(), g, kDecode));
    ExpectRight(RandomStep(Causal(), g, kMixed));
  }
}

TEST_P(FormatTest, LatentInEveryKernel) {
  for (const Geometry& g :
       ForThisBackend({Latent(3, 21, 12, kFloat32), Latent(4, 40, 32, kBFloat16, 2), Latent(1),
                       Latent(6, 128, 128), Latent(5, 288, 256, kFloat16),
                       Latent(4, 576, 512, kFloat16, 2), Latent(2, 576, 512, kFloat32)})) {
    ExpectRight(RandomStep(Causal(), g, kDecode));
    ExpectRight(RandomStep(Causal(), g, kMixed));
  }
  for (const int32_t heads : {16, 20, 128}) {
    if (is_gpu()) ExpectRight(RandomStep(Causal(), Latent(heads), {{1, 2300}, {1, 63}, {2, 129}}));
  }
}

TEST_P(FormatTest, WindowsSinksSoftcapsAndNeighborhoods) {
  for (const Geometry& g : {Int8(2, 1, 64, 64), is_gpu() ? Latent(2) : Latent(2, 24, 16)}) {
    for (const Operator& op :
         {Causal({100, 4}), Causal({3, 70}), Operator{Dense{.window = {90, 0}}},
          Operator{Dense{.softcap = 5}}, Operator{Neighborhood{.size = {9}, .dilation = {3}}}}) {
      SCOPED_TRACE(KindName(op));
      ExpectRight(RandomStep(op, g, {{1, 700}, {3, 130}}));
      ExpectRight(RandomStep(op, g, {{100, 400}, {1, 90}}));
    }
  }
}

// Its slices see different blocks, some of which have empty slots, and share out the widening.
TEST_P(FormatTest, Int8InSparseTiles) {
  if (!is_gpu()) GTEST_SKIP() << "Only a GPU has tiles of several slices.";
  for (const Geometry& g : {Int8(2, 1, 64, 64), Int8(2, 2, 128, 128), Int8(1, 1, 256, 256),
                            Int8(2, 1, 96, 128, kFloat16)}) {
    for (const int32_t size : {9, 201}) {
      ExpectRight(RandomStep({Neighborhood{.size = {size}}}, g, {{700, 901}, {65, 300}}));
    }
  }
}

TEST_P(FormatTest, Int8PagesThatManyRowsReadAreWidenedFirst) {
  if (GetParam() != "cuda") GTEST_SKIP() << "Only Hopper's kernels do that.";
  const auto small = Open(2 << 20);  // Too small for some of these batches to be one launch.
  ASSERT_TRUE(small.ok()) << small.status();
  for (const Geometry& g : {Int8(4, 1, 128, 128), Int8(8, 2, 64, 64, kFloat16),
                            Int8(4, 1, 192, 128, kFloat32), Int8(4, 1, 16, 96)}) {
    for (const Operator& op : {Operator{Dense{.softcap = 5}}, Causal({300, 4})}) {
      const Attention batch = RandomStep(op, g, {{260, 701}, {1, 90}, {260, 260}, {100, 130}});
      const Result all = RunPaged(backend(), batch);
      ExpectRight(all, batch);
      EXPECT_TRUE(HasSameBits(RunPaged(**small, batch), all)) << Describe(g);
    }
  }
  const Attention first_chunk =
      RandomStep({Hierarchical{.frame_tokens = 128}}, Int8(4, 1, 64, 64), {{256, 256}});
  ExpectRight(first_chunk);
}

TEST_P(FormatTest, Alibi) {
  for (const Geometry& g : {Int8(2, 1, 64, 64), Latent(2, 40, 32), Latent(2)}) {
    Attention a = RandomStep(Causal(), g, {{1, 700}, {3, 130}, {70, 200}});
    a.alibi_slopes = {0.25, 0.01};
    a.call.modifiers.alibi.present = true;
    ExpectRight(a);
  }
}

TEST_P(FormatTest, StepsThatOnlyStoreOrSeeNothing) {
  for (const Geometry& g : {Int8(2, 1, 64, 64), Latent(2)}) {
    ExpectRight(RandomStep(Causal(), g, {{0, 70}, {1, 0}, {100, 0}, {140, 70}, {1, 90}}));
  }
}

// Rounding costs about 0.9% here, and one block chosen otherwise would cost tens.
TEST_P(FormatTest, HierarchicalStepsChooseAsExactPagesDo) {
  for (const Geometry& g :
       ForThisBackend({Int8(2, 2, 64, 64), Int8(2, 1, 24, 40), Latent(2, 40, 32),
                       Int8(2, 1, 128, 128), Int8(1, 1, 256, 256), Latent(1)})) {
    for (const int32_t block_size : {64, 128}) {
      const Hierarchical op{
          .keep_ratio = 0.3, .block_size = block_size, .frame_tokens = 128, .keep_frames = 3};
      const Attention a = RandomStep({op}, g, {{256, is_gpu() ? 3840 : 768}, {128, 128}});
      EXPECT_LE(Error(RunPaged(backend(), a).out, Oracle(a).out), 2e-2) << Describe(g);
    }
  }
}

TEST_P(FormatTest, SinkKeysAreRoundedAsOthersAre) {
  for (const int32_t queries : {1, is_gpu() ? 260 : 2}) {
    const Attention old = RandomStep(Causal({300, 70}), Int8(8, 2, 64, 64), {{queries, 900}});
    const std::vector<float> sink_k = RandomStep(Causal(), old.call.geometry, {{0, 70}}, 9).k;
    Attention moved = old;
    std::ranges::copy(sink_k, moved.k.begin());
    ExpectRight(RunPaged(backend(), old, sink_k), moved);
  }
}

TEST_P(FormatTest, Int8KeepsAnyMagnitude) {
  for (const auto& [dtype, size] :
       {std::pair{kBFloat16, 0x1p-80F}, {kBFloat16, 0x1p80F}, {kFloat16, 0x1p13F}}) {
    Attention a = RandomStep(Causal(), Int8(2, 1, 64, 64, dtype), {{1, 200}, {70, 70}});
    for (float& x : a.v) x = (std::abs(x) < 1 ? 4 : x) * size;  // Their rotation overflows fp16.
    std::fill_n(a.k.begin(), 64, 0.F);
    ExpectRight(a);
  }
}

// Hopper's kernel widens rows of up to about 2^18 one way, and larger ones another.
TEST_P(FormatTest, Int8KeepsHugeRowsBesideOthers) {
  for (const Geometry& g : {Int8(2, 1, 64, 64), Int8(2, 1, 128, 128)}) {
    Attention a = RandomStep(Causal(), g, {{1, 200}, {70, 200}});
    for (float& x : a.q) x *= 0x1p-17F;
    for (size_t i = 0; i < a.k.size(); ++i) {
      a.k[i] *= i / g.key_dim % 3 == 0 ? 0x1p18F : 0x1p15F;
      a.v[i] *= i / g.value_dim % 2 == 0 ? 0x1p18F : 0x1p15F;
    }
    ExpectRight(a);
  }
}

TEST_P(FormatTest, Int8HidesNoNanAndNoInfinity) {
  for (const int32_t queries : {1, 70}) {
    Attention a =
        RandomStep(Causal(), Int8(1, 1, 64, 64), std::vector(3, SequenceLengths{queries, 99}));
    a.k[5] = NAN;
    a.v[99 * 64 + 5] = INFINITY;
    const Result got = RunPaged(backend(), a);
    EXPECT_THAT(ShareOf(got, a, 0).out, testing::Each(testing::IsNan()));
    EXPECT_THAT(ShareOf(got, a, 1).out, testing::Each(testing::IsNan()));
    ExpectRight(ShareOf(got, a, 2), Alone(a, 2));
  }
}

TEST_P(FormatTest, ASequenceHasTheSameBitsInAnyBatch) {
  for (const Geometry& g : {Int8(4, 2, 64, 64), is_gpu() ? Latent(16) : Latent(2, 24, 16)}) {
    const Attention batch = RandomStep(Causal(), g, {{1, 2500}, {70, 200}, {3, 600}, {1, 9}});
    const Result all = RunPaged(backend(), batch);
    for (size_t n = 0; n < 4; ++n) {
      EXPECT_TRUE(HasSameBits(RunPaged(backend(), Alone(batch, n)), ShareOf(all, batch, n)))
          << Describe(g);
    }
  }
}

// With no scratch memory for its parts, one thread block folds a whole tile, as in a full batch.
// Otherwise the parts are merged by the last to end, or by a further kernel if they are many.
TEST_P(FormatTest, DecodeHasTheSameBitsWhoeverFoldsItsParts) {
  if (!is_gpu() || GetParam() == "cuda_plain") GTEST_SKIP() << "Only the tuned kernels fold.";
  const auto cramped = Open(512);
  ASSERT_TRUE(cramped.ok()) << cramped.status();
  for (const Geometry& g : {Int8(4, 1, 128, 128), Int8(2, 1, 96, 48, kFloat16), Heads(2, 1, 64)}) {
    // Pages are looked up 64 at a time, some steps ahead.
    for (const SequenceLengths lengths :
         {SequenceLengths{1, 63 * 64}, {5, 64 * 64 + 2}, {1, 30'000}}) {
      const Attention a = RandomStep(Causal(), g, {lengths});
      const Result got = RunPaged(backend(), a);
      EXPECT_TRUE(HasSameBits(RunPaged(**cramped, a), got)) << Describe(g) << ", " << lengths.keys;
      if (lengths.keys < 5000) ExpectRight(got, a);
    }
  }
}

TEST_P(FormatTest, RotatedQueriesTooManyForScratchMemoryRunInPieces) {
  const auto small = Open(200 << 10);
  ASSERT_TRUE(small.ok()) << small.status();
  std::vector<SequenceLengths> sequences(12);
  for (int n = 0; n < 12; ++n) sequences[n] = {n % 3 == 1 ? 1 : 100, 100};
  const Attention a = RandomStep(Causal(), Int8(2, 1, 64, 32), sequences);
  EXPECT_TRUE(HasSameBits(RunPaged(**small, a), RunPaged(backend(), a)));
}

// --gtest_random_seed draws other shapes.
TEST_P(FormatTest, RandomShapes) {
  std::mt19937 random(GTEST_FLAG_GET(random_seed));
  const auto up_to = [&](int32_t most) { return 1 + static_cast<int32_t>(random() % most); };
  const auto dim = [&] { return up_to(5) == 1 ? 8 + up_to(248) : 16 * up_to(16); };
  for (int round = 0; round < (is_gpu() ? 60 : 2); ++round) {
    const int32_t kv_heads = up_to(2);
    Geometry g = Int8(kv_heads * up_to(is_gpu() ? 8 : 4), kv_heads, dim(), dim(),
                      std::array{kFloat32, kFloat16, kBFloat16}[random() % 3]);
    if (up_to(2) == 1) g.value_dim = g.key_dim;
    if (up_to(3) == 1)
      g = Latent(g.query_heads, g.value_dim + 8 * up_to(40), g.value_dim, g.dtype, kv_heads);
    std::vector<SequenceLengths> sequences(up_to(3));
    for (auto& [queries, keys] : sequences) {
      queries = up_to(3) > 1 ? up_to(4) : up_to(is_gpu() ? 300 : 200);
      keys = queries + up_to(queries <= 4 ? 2500 : 150);
    }
    SCOPED_TRACE(absl::StrCat("round ", round));
    const Operator op = up_to(2) == 1 ? Causal() : Causal({1 + up_to(300), up_to(70) - 1});
    const Attention batch = RandomStep(op, g, sequences, random());
    const Result all = RunPaged(backend(), batch);
    ExpectRight(all, batch);
    const size_t last = sequences.size() - 1;
    EXPECT_TRUE(HasSameBits(RunPaged(backend(), Alone(batch, last)), ShareOf(all, batch, last)));
  }
}

TEST(PageBytesTest, Int8TakesLittleOverHalfAndLatentKeysAreStoredOnce) {
  for (const Operator& op : {Operator{Dense{}}, Operator{Hierarchical{}}}) {
    for (int32_t dim = 64; dim <= 512; ++dim) {
      for (const int32_t heads : {1, 2, 3, 8}) {
        // A page with one head and its mean may lose a little more to its alignment.
        const bool is_smallest = heads == 1 && dim <= 72 && StepGranule(op) > 1;
        EXPECT_LE(PageBytes(op, Int8(heads, heads, dim, dim)),
                  (is_smallest ? 0.545 : 0.54) * PageBytes(op, Heads(heads, heads, dim)))
            << heads << " x " << dim;
      }
    }
  }
  EXPECT_EQ(PageBytes({}, Latent(128)), 64 * 576 * 2);
}

ATTND_RUN_ON_ALL_BACKENDS(FormatTest);

}  // namespace
}  // namespace attnd::kernel_test
