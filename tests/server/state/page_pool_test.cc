#include "server/state/page_pool.h"

#include <cstdint>
#include <iterator>
#include <map>
#include <random>
#include <set>
#include <vector>

#include "common/text.h"
#include "gtest/gtest.h"
#include "kernels/calls.h"

namespace attnd::test {
namespace {

constexpr int64_t kAll = int64_t{1} << 40;

TEST(PagePoolTest, AnySizeOfPageCanFillThePoolAfterAnyOther) {
  const int64_t largest = PageBytes({.kind = Hierarchical()},
                                    {DType::kFloat32, kMaxHeads, kMaxHeads, kMaxDim, kMaxDim});
  PagePool pool(kGiB);
  for (const int64_t page_bytes : {int64_t{393'216}, largest, int64_t{12'800}, 3 * kMiB + 512}) {
    std::vector<int64_t> pages;
    ASSERT_EQ(pool.FreePages(page_bytes, kAll), kGiB / page_bytes);
    while (pool.FreePages(page_bytes, 1) == 1) pages.push_back(pool.Take(page_bytes));
    EXPECT_EQ(std::ssize(pages), kGiB / page_bytes);
    EXPECT_EQ(pool.free_bytes(), kGiB % page_bytes);
    for (const int64_t page : pages) pool.Release(page);
  }
  EXPECT_EQ(pool.FreePages(kGiB, kAll), 1);
}

class CountedMemory final : public GrowingMemory {
 public:
  std::byte* data() const override { return nullptr; }
  bool Commit(int64_t offset) override {
    return std::ssize(committed) < most_chunks && committed.insert(offset).second;
  }
  void Release(int64_t offset) override { EXPECT_EQ(committed.erase(offset), 1); }

  int64_t most_chunks = 4;
  std::set<int64_t> committed;
};

TEST(PagePoolTest, AGrowingPoolHasMemoryBehindEveryPageAndGivesBackTheRest) {
  constexpr int64_t kChunk = GrowingMemory::kChunkBytes;
  constexpr int64_t kPage = 3 * kMiB + 512;
  CountedMemory memory;
  PagePool pool(kGiB, &memory);
  EXPECT_EQ(memory.committed.size(), 1);
  std::vector<int64_t> pages;
  while (pool.Provide(kPage, 1) == 1) pages.push_back(pool.Take(kPage));
  EXPECT_EQ(std::ssize(pages), 4 * kChunk / kPage);

  const auto straddles = [](int64_t page) {
    return page < 3 * kChunk && page + kPage > 3 * kChunk;
  };
  for (const int64_t page : pages) {
    if (!straddles(page)) pool.Release(page);
  }
  for (const int64_t chunk : pool.SpareChunks(1)) pool.RemoveChunk(chunk);
  EXPECT_EQ(memory.committed, (std::set<int64_t>{0, 2 * kChunk, 3 * kChunk}));

  EXPECT_LT(pool.Provide(kPage, kGiB / kPage + 1), kGiB / kPage + 1);
  EXPECT_EQ(memory.committed.size(), 3) << "It grew for what could never fit.";
  memory.most_chunks = kAll;
  EXPECT_EQ(pool.Provide(kPage, 300), 300);
  for (int taken = 0; taken < 300; ++taken) {
    const int64_t page = pool.Take(kPage);
    EXPECT_TRUE(memory.committed.contains(page / kChunk * kChunk));
    EXPECT_TRUE(memory.committed.contains((page + kPage - 1) / kChunk * kChunk));
  }
}

TEST(PagePoolTest, ASmallPoolHoldsSeveralSizesAtOnce) {
  PagePool pool(kMiB);
  for (int64_t page_bytes = 512; page_bytes <= 16 * kKiB; page_bytes += 512) {
    ASSERT_EQ(pool.FreePages(page_bytes, 1), 1);
    pool.Take(page_bytes);
  }
}

TEST(PagePoolTest, RandomPagesNeverOverlapAndAllComeBack) {
  constexpr int64_t kBytes = 4 * kMiB;
  const std::vector<int64_t> sizes = {512, 1536, 20'480, 100'352};
  PagePool pool(kBytes);
  std::mt19937 random(1);
  std::map<int64_t, int64_t> held;  // Offset to size.
  int64_t used = 0;
  int refusals = 0;
  for (int i = 0; i < 20'000; ++i) {
    const int64_t size = sizes[random() % sizes.size()];
    if (!held.empty() && random() % 100 < (i / 2000 % 2 == 0 ? 35U : 65U)) {
      const auto page = std::next(held.begin(), static_cast<int64_t>(random() % held.size()));
      pool.Release(page->first);
      used -= page->second;
      held.erase(page);
    } else if (const int64_t free = pool.FreePages(size, kAll); free > 0) {
      const auto [page, is_new] = held.emplace(pool.Take(size), size);
      used += size;
      ASSERT_TRUE(is_new);
      ASSERT_EQ(page->first % kPageAlignment, 0);
      ASSERT_GE(page->first,
                page == held.begin() ? 0 : std::prev(page)->first + std::prev(page)->second);
      ASSERT_LE(page->first + size,
                std::next(page) == held.end() ? kBytes : std::next(page)->first);
      ASSERT_EQ(pool.FreePages(size, kAll), free - 1);
    } else {
      ++refusals;
    }
    ASSERT_EQ(pool.free_bytes(), kBytes - used);
  }
  EXPECT_GT(refusals, 0) << "The pool never filled.";
  for (const auto& [page, size] : held) pool.Release(page);
  EXPECT_EQ(pool.FreePages(kBytes, kAll), 1);
}

}  // namespace
}  // namespace attnd::test
