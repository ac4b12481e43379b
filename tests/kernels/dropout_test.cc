// The statistics of dropout's generator.

#include "kernels/types/dropout.h"

#include <array>
#include <cmath>
#include <vector>

#include "gtest/gtest.h"

namespace attnd::kernel_test {
namespace {

constexpr int kSide = 512;
constexpr double kSigmas = 5;

struct Source {
  uint64_t seed = 0;
  int sequence = 0;
  int head = 0;
};

std::vector<int> KeptBy(double rate, Source source) {
  const Dropout dropout(rate, source.seed);
  std::vector<DrawPair> keys(kSide);
  for (int key = 0; key < kSide; ++key) keys[key] = dropout.OfKey(key);
  std::vector<int> kept;
  for (int query = 0; query < kSide; ++query) {
    const DrawPair own = dropout.OfQuery(source.sequence, source.head, query);
    for (const DrawPair key : keys) kept.push_back(dropout.Keeps(own, key) ? 1 : 0);
  }
  return kept;
}

// How many standard deviations two fair masks' agreement is from chance, `lag` elements apart.
double Agreement(const std::vector<int>& a, const std::vector<int>& b, size_t lag) {
  double sum = 0;
  for (size_t i = 0; i + lag < a.size(); ++i) sum += a[i] == b[i + lag] ? 1 : -1;
  return std::abs(sum) / std::sqrt(a.size() - lag);
}

TEST(DropoutTest, KeepsItsShare) {
  for (const double rate : {0.0, 0.001, 0.1, 0.5, 0.97, 1.0}) {
    double kept = 0;
    for (const int mark : KeptBy(rate, {})) kept += mark;
    EXPECT_NEAR(kept / kSide / kSide, 1 - rate, kSigmas * std::sqrt(rate * (1 - rate)) / kSide);
  }
}

TEST(DropoutTest, SeedsSequencesAndHeadsAreUnrelated) {
  const std::vector<int> first = KeptBy(0.5, {});
  for (const Source other :
       {Source{.seed = 1}, {.seed = 1ULL << 32}, {.sequence = 1}, {.head = 1}}) {
    EXPECT_LT(Agreement(first, KeptBy(0.5, other), 0), kSigmas);
  }
}

TEST(DropoutTest, NeighboursAreUnrelated) {
  const std::vector<int> kept = KeptBy(0.5, {});
  for (const int down : {0, 1, 2, 8, 32, 64}) {
    for (const int across : {0, 1, 2, 8, 32, 64}) {
      if (down + across == 0) continue;
      EXPECT_LT(Agreement(kept, kept, down * kSide + across), kSigmas) << down << " " << across;
    }
  }
}

// A product of a query's number and a key's could show in the corners of rectangles.
TEST(DropoutTest, EachPatternOfThreeByThreeIsAsLikely) {
  const std::vector<int> kept = KeptBy(0.5, {});
  std::array<double, 512> counts{};
  constexpr int kPatches = kSide / 3;
  for (int patch = 0; patch < kPatches * kPatches; ++patch) {
    int pattern = 0;
    for (int i = 0; i < 9; ++i) {
      pattern =
          2 * pattern + kept[(patch / kPatches * 3 + i / 3) * kSide + patch % kPatches * 3 + i % 3];
    }
    ++counts[pattern];
  }
  const double expected = kPatches * kPatches / 512.0;
  double chi_squared = 0;
  for (const double count : counts) chi_squared += std::pow(count - expected, 2) / expected;
  EXPECT_NEAR(chi_squared, 511, kSigmas * std::sqrt(2 * 511));
}

}  // namespace
}  // namespace attnd::kernel_test
