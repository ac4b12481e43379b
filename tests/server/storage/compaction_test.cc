// A state folder's scattered free slots serve pages of another size, and what moves stays whole.

#include <string>
#include <vector>

#include "gtest/gtest.h"
#include "tests/server/state_folder.h"

namespace attnd::test {
namespace {

class CompactionTest : public StateFolderFixture {
 protected:
  static constexpr Geometry kNarrow = {DType::kFloat32, 1, 1, 128, 128};  // A page is 64 KiB.
  static constexpr Geometry kBroad = {DType::kFloat32, 8, 8, 128, 128};   // 512 KiB.

  // Fills the folder, keeps every fourth page, and then uses up the file beyond its limit.
  void SetUp() override {
    options_.state_bytes = 32 * kMiB;
    options_.engine.pool_bytes = 64 * kMiB;
    Start("cpu");
    kept_.push_back(CreateEmpty(kNarrow));
    Session others = CreateEmpty(kNarrow);
    const Tokens filling = Random(3 * kPageTokens, kNarrow);
    for (int n = 0; n < 128; ++n) {
      ASSERT_OK(Store(kept_[0], Random(kPageTokens, kNarrow)));
      ASSERT_OK(Store(others, filling));
      if (n < 4) kept_.push_back(kept_[0].Fork().value());
    }
    ASSERT_OK(others.Close());
    for (int n = 0; n < 32; ++n) ASSERT_OK(StoreBroadPage());
  }

  static absl::Status Store(Session& session, const Tokens& tokens) {
    return session.Append(0, {.k = tokens.k.view(), .v = tokens.v.view()}).status();
  }
  absl::Status StoreBroadPage() {
    return Store(broad_.emplace_back(CreateEmpty(kBroad)), broad_page_);
  }

  void FillWithBroadPages() {
    for (int n = 0; n < 16; ++n) ASSERT_OK(StoreBroadPage());
    EXPECT_ERROR(StoreBroadPage(), kResourceExhausted, "raise --state-bytes");
  }

  std::vector<std::string> SyncAndExportKept() const {
    std::vector<std::string> snapshots;
    for (const Session& session : kept_) {
      EXPECT_OK(session.Sync());
      snapshots.push_back(Export(*client_, session.id()));
    }
    return snapshots;
  }

  // Writes over every slot that was freed, and then crashes.
  void ExpectKeptAfterACrash(const std::vector<std::string>& want) {
    for (Session& session : broad_) {
      ASSERT_OK(session.Sync());
      session.Release();
    }
    std::vector<std::string> ids;
    ids.reserve(kept_.size());
    for (Session& session : kept_) ids.push_back(session.Release());
    Crash();
    Start("cpu");
    for (size_t n = 0; n < ids.size(); ++n) EXPECT_TRUE(Export(*client_, ids[n]) == want[n]) << n;
    EXPECT_EQ(Usage().state_used_bytes, 32 * kMiB);  // The forks still share their pages.
  }

  const Tokens broad_page_ = Random(kPageTokens, kBroad);
  std::vector<Session> kept_;
  std::vector<Session> broad_;
};

TEST_F(CompactionTest, PagesThatWereNeverWrittenMoveForNothing) {
  FillWithBroadPages();
  EXPECT_EQ(Traffic().to_disk_bytes, 0);
  ExpectKeptAfterACrash(SyncAndExportKept());
}

TEST_F(CompactionTest, CheckpointsFollowTheirPagesThoughTheSessionHasGoneOn) {
  const std::vector<std::string> want = SyncAndExportKept();
  ASSERT_OK(kept_[4].Truncate(kPageTokens));
  for (int n = 0; n < 16; ++n) ASSERT_OK(StoreBroadPage());
  ExpectKeptAfterACrash(want);
}

TEST_F(CompactionTest, AMoveThatFailsCostsNothingOnceTheDiskIsBack) {
  for (Session& session : kept_) ASSERT_OK(session.SetClientState(std::string(4 * kMiB, 'a')));
  const std::vector<std::string> want = SyncAndExportKept();
  // The first limit fails the pages' copies, and the second only the catalogue's log.
  for (const int64_t limit : {kKiB, kTierChunkBytes}) {
    const absl::Status failed = WithWritesFailingAt(limit, [&] { return StoreBroadPage(); });
    EXPECT_ERROR(failed, kResourceExhausted, limit == kKiB ? ".chunk" : "catalogue");
  }
  FillWithBroadPages();
  ExpectKeptAfterACrash(want);
}

TEST_F(CompactionTest, ACheckpointThatFailedKeepsNoPageFromMoving) {
  const std::vector<std::string> want = SyncAndExportKept();
  ASSERT_OK(broad_[0].Sync());
  ASSERT_OK(broad_[0].SetClientState("conv"));
  EXPECT_ERROR(WithWritesFailingAt(kKiB, [&] { return broad_[0].Sync(); }), kResourceExhausted,
               "catalogue");
  FillWithBroadPages();
  ExpectKeptAfterACrash(want);
}

}  // namespace
}  // namespace attnd::test
