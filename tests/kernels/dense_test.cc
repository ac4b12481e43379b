#include <algorithm>
#include <cmath>
#include <random>

#include "tests/kernels/fixture.h"
#include "tests/kernels/oracle.h"
#include "tests/kernels/run.h"
#include "tests/kernels/shapes.h"

namespace attnd::kernel_test {
namespace {

class DenseTest : public BackendTest {
 protected:
  // Where scores are huge, d_q and d_k magnify the rounding of `out`. But d_v is the weights alone.
  void ExpectRightWeights(const Attention& a) const {
    const Gradients got = RunBackward(backend(), a).gradients;
    EXPECT_LE(Error(got.d_v, Oracle(a).gradients.d_v), 2 * Tolerance(a.call.geometry.dtype));
    for (const std::vector<float>& gradient : {got.d_q, got.d_k}) {
      EXPECT_TRUE(
          std::all_of(gradient.begin(), gradient.end(), [](float x) { return std::isfinite(x); }));
    }
  }
};

// Long enough that a GPU splits the keys: a decode step, and a short prefill.
const std::vector<SequenceLengths> kSplit = {{1, 9000}, {70, 3100}};

TEST_P(DenseTest, EveryKernel) {
  for (const Geometry& g : EveryKernel(backend(), 2, 1)) {
    SCOPED_TRACE(Describe(g));
    ExpectCorrect(RandomAttention(Causal(), g, {{131, 131}, {1, 1100}, {3, 64}, {40, 333}}));
  }
}

TEST_P(DenseTest, NotCausal) {
  ExpectCorrect(RandomAttention({Dense{}}, Heads(2, 2), {{150, 333}, {128, 256}, {2, 1}}));
}

TEST_P(DenseTest, LargestDim) {
  ExpectCorrect(RandomAttention(Causal(), Heads(2, 1, kMaxDim), {{20, 100}, {1, 1200}}));
}

TEST_P(DenseTest, GroupsOfAnySize) {
  for (const int32_t group : {3, 4, 7, 48, 71, 128}) {
    SCOPED_TRACE(group);
    ExpectCorrect(RandomAttention(Causal(), Heads(2 * group, 2, 64), {{1, 70}, {23, 40}, {2, 9}}));
  }
}

TEST_P(DenseTest, SplitKeys) { ExpectCorrect(RandomAttention(Causal(), Heads(3, 1), kSplit)); }

TEST_P(DenseTest, WindowsAndSinks) {
  for (const bool causal : {false, true}) {
    for (const Window window : {Window{1, 0}, {100, 4}, {64, 64}, {390, 65}, {0, 9}, {5, 900}}) {
      SCOPED_TRACE(absl::StrCat(causal, " ", window.tokens, " ", window.sink_tokens));
      ExpectCorrect(RandomAttention({Dense{.causal = causal, .window = window}}, Heads(2, 1, 64),
                                    {{200, 700}, {1, 1000}, {90, 90}}));
    }
  }
}

TEST_P(DenseTest, KeyRanges) {
  std::mt19937 random(4);
  for (const int32_t count : {1, 2}) {
    for (const Operator& op : {Operator{Dense{}}, Causal({150, 10})}) {
      Attention a = RandomAttention(op, Heads(2, 1, 64), {{200, 600}, {3, 600}});
      a.call.ranges_per_query = count;
      for (int query = 0; query < 203; ++query) {
        for (int r = 0; r < count; ++r) {
          // The first tile's ranges share whole blocks; the others are anything, even empty.
          const auto start = static_cast<int32_t>(random() % (query < 128 ? 40 : 600));
          const auto size = static_cast<int32_t>(random() % 200) + (query < 128 ? 170 : 0);
          const int32_t shift = query < 128 ? 300 * (count - 1 - r) : 0;
          a.call.key_ranges.push_back({start + shift, std::min(600, start + shift + size)});
        }
      }
      ExpectCorrect(a);
    }
  }
}

TEST_P(DenseTest, Softcap) {
  for (const double cap : {2.0, 50.0, 256.0, 1e6}) {
    ExpectCorrect(RandomAttention({Dense{.causal = true, .softcap = cap}},
                                  Heads(1, 1, 64, DType::kFloat16), kSplit));
  }
}

TEST_P(DenseTest, ScalesOfAnySign) {
  for (const double scale : {0.3, 0.0, -0.2, 1e-50}) {
    SCOPED_TRACE(scale);
    ExpectCorrect(RandomAttention({Causal().kind, scale}, Heads(2, 2, 64), {{130, 130}, {1, 99}}));
  }
}

TEST_P(DenseTest, QueriesThatSeeNothing) {
  ExpectCorrect(RandomAttention({Dense{}}, Heads(2, 2), {{3, 0}}));
  ExpectCorrect(RandomAttention(Causal(), Heads(2, 2), {{300, 30}, {0, 20}, {70, 0}, {5, 5}}));
}

TEST_P(DenseTest, NothingToDo) {
  ExpectCorrect(RandomAttention(Causal(), Heads(2, 2), {}));
  ExpectCorrect(RandomAttention(Causal(), Heads(2, 2), {{0, 0}, {0, 5}}));
}

TEST_P(DenseTest, PartsThatSeeNothing) {
  Attention a = RandomAttention({Dense{}}, Heads(1, 1, 64), {{3, 9000}});
  a.call.ranges_per_query = 1;
  a.call.key_ranges = {{0, 9000}, {8990, 9000}, {0, 0}};
  ExpectCorrect(a);
}

TEST_P(DenseTest, ExtremeLogits) {
  for (const auto& [q, k] : {std::pair{128.F, -128.F}, {133120.F, 133120.F}}) {
    Attention a = RandomAttention(Causal(), Heads(1, 1, 64), kSplit);
    std::fill(a.q.begin(), a.q.end(), q);
    std::fill(a.k.begin(), a.k.end(), k);
    ExpectRightWeights(a);
    a.d_out.clear();
    ExpectCorrect(a);
  }
}

TEST_P(DenseTest, LargeActivations) {
  Attention a = RandomAttention(Causal(), Heads(2, 2), {{200, 200}, {1, 1500}});
  for (float& x : a.q) x *= 8;
  for (float& x : a.k) x *= 8;
  ExpectCorrect(a);
}

TEST_P(DenseTest, ScoresThatKeepRising) {
  for (const float rise : {0.002F, 0.04F, 1.F}) {
    Attention a = RandomAttention(Causal(), Heads(1, 1, 64, DType::kFloat16), {{100, 1000}});
    for (int query = 0; query < 100; ++query) a.q[query * 64] = query % 2 == 0 ? 8 : 0;
    for (int key = 0; key < 1000; ++key) a.k[key * 64] = std::floor(rise * 8 * key) / 8;
    ExpectCorrect(a);
  }
}

// Each query's weight goes to three equal keys, so it shows the least error in a score.
TEST_P(DenseTest, HugeScoresInEveryKernel) {
  for (const Geometry& g : EveryKernel(backend(), 2, 1)) {
    for (const Operator& op :
         {Causal(), Operator{Dense{}, -0.3}, Operator{Neighborhood{}}, Operator{Moba{48, 2}}}) {
      SCOPED_TRACE(absl::StrCat(KindName(op), " ", Describe(g)));
      Attention a = RandomAttention(op, g, {{70, 70}, {20, 100}});
      for (float& x : a.q) x *= 2048;
      for (size_t i = 0; i < a.k.size(); ++i) {
        a.k[i] = i / g.key_dim % 3 == 0 ? a.k[i] * 2048 : a.k[i - g.key_dim];
      }
      // One query is ordinary, beside the others.
      for (int32_t d = 0; d < g.key_dim; ++d) a.q[5 * g.key_dim + d] = 0;
      ExpectRightWeights(a);
    }
  }
}

TEST_P(DenseTest, FewKeysForManyQueries) {
  for (const Geometry& g : EveryKernel(backend(), 2, 1)) {
    SCOPED_TRACE(Describe(g));
    ExpectCorrect(
        RandomAttention({Dense{}}, g, {{backend().info().is_gpu ? 1100 : 200, 77}, {9, 9}}));
  }
}

TEST_P(DenseTest, NanInANeighbourStaysThere) {
  Attention a = RandomAttention(Causal(), Heads(1, 1), {{1, 10}, {9, 9}, {70, 70}, {9, 9}});
  const Result want = Oracle(a);
  for (const auto& [query, key] : {std::pair{1, 10}, {80, 89}}) {
    std::fill_n(&a.q[query * 128], 9 * 128, NAN);
    std::fill_n(&a.d_out[query * 128], 9 * 128, NAN);
    std::fill_n(&a.k[key * 128], 9 * 128, NAN);
    std::fill_n(&a.v[key * 128], 9 * 128, NAN);
  }
  const Result got = RunBackward(backend(), a);
  for (const size_t n : {0, 2}) {
    EXPECT_TRUE(
        IsClose(ShareOf(got, a, n).gradients, ShareOf(want, a, n).gradients, DType::kBFloat16));
    EXPECT_TRUE(IsClose(ShareOf(got, a, n), ShareOf(want, a, n), DType::kBFloat16));
  }
  EXPECT_TRUE(std::isnan(ShareOf(got, a, 1).out[0]));
}

TEST_P(DenseTest, MoreThan65535SequencesAndHeads) {
  ExpectCorrect(
      RandomAttention(Causal(), Heads(1, 1, 2), std::vector(70'000, SequenceLengths{1, 2})));
}

TEST_P(DenseTest, ManyTilesForEachMultiprocessor) {
  std::vector<SequenceLengths> sequences(90);
  for (int n = 0; n < 90; ++n) sequences[n] = {n % 3 == 0 ? 66 : 1, 1 + n * 37 % 200};
  ExpectCorrect(RandomAttention(Causal(), Heads(12, 12, 64), sequences));
}

ATTND_RUN_ON_ALL_BACKENDS(DenseTest);

}  // namespace
}  // namespace attnd::kernel_test
