#include "server/state/prefix_table.h"

#include <algorithm>
#include <memory>
#include <random>
#include <string>
#include <vector>

#include "gtest/gtest.h"

namespace attnd {
namespace {

// Each hash is the text up to its token, which is shorter than a hash.
std::string HashesOfText(const std::string& text) {
  std::string hashes;
  for (size_t end = 1; end <= text.size(); ++end) {
    hashes += text.substr(0, end).append(kTokenHashBytes - end, ' ');
  }
  return hashes;
}

TEST(PrefixTableTest, FindsWhatASearchOfEveryPrefixWouldThoughCoveredOnesAreRemoved) {
  struct Kept {
    std::string owner;
    std::string text;
    int32_t shortest;
  };
  std::mt19937 random(1);
  const auto draw = [&] {
    Kept kept{random() % 2 == 0 ? "one" : "other", std::string(1 + random() % 9, 'a'), 1};
    for (char& token : kept.text) token = static_cast<char>('a' + random() % 2);
    kept.shortest += static_cast<int32_t>(random() % kept.text.size());
    return kept;
  };
  PrefixTable table;
  std::vector<Kept> all;
  for (int round = 0; round < 400; ++round) {
    const Kept& added = all.emplace_back(draw());
    const auto entry = table.Add(
        {added.owner, HashesOfText(added.text), added.shortest, std::make_shared<SessionState>()});
    for (const auto covered : table.CoveredBy(entry)) table.Remove(covered);

    const Kept wanted = draw();
    int64_t longest = 0;
    for (const Kept& kept : all) {
      const int64_t shared = std::ranges::mismatch(kept.text, wanted.text).in1 - kept.text.begin();
      if (kept.owner == wanted.owner && shared >= kept.shortest)
        longest = std::max(longest, shared);
    }
    const auto match = table.Longest(wanted.owner, HashesOfText(wanted.text));
    ASSERT_EQ(match ? match->tokens : 0, longest) << wanted.text;
  }
  EXPECT_LT(table.size(), std::ssize(all));
}

}  // namespace
}  // namespace attnd
