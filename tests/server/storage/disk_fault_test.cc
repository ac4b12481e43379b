// Unclaimed sessions give way to a lack of room, and never to a disk that is only failing.

#include <filesystem>
#include <string>

#include "common/error_info.h"
#include "gtest/gtest.h"
#include "tests/server/state_folder.h"

namespace attnd::test {
namespace {

class DiskFaultTest : public StateFolderFixture {
 protected:
  void StartWithAnUnclaimedSession(int64_t pages) {
    Start("cpu");
    Session session = CreateEmpty();
    ASSERT_OK(StorePages(session, pages));
    unclaimed_ = session.Release();
    clock_.Advance(absl::Hours(1));
    WaitUntil([&] { return Usage().unclaimed_sessions == 1 && UsedBytes() == 0; });
  }

  absl::Status StorePages(Session& session, int64_t pages) {
    const Tokens tokens = Random(pages * kPageTokens);
    return session.Append(0, {.k = tokens.k.view(), .v = tokens.v.view()}).status();
  }

  std::string unclaimed_;
};

TEST_F(DiskFaultTest, APageFileThatCannotBeMadeCostsNoSession) {
  const int64_t pages = kTierChunkBytes / page_bytes_ * 3 / 4;
  options_.state_bytes = 4 * kTierChunkBytes;
  options_.engine.pool_bytes = 4 * kTierChunkBytes;
  StartWithAnUnclaimedSession(pages);
  const std::filesystem::path next_file = state_ / "00000001.chunk";
  ASSERT_TRUE(std::filesystem::create_directory(next_file));
  Session session = CreateEmpty();
  EXPECT_EQ(GetErrorInfo(StorePages(session, pages)).reason, "DISK_FAILED");
  std::filesystem::remove(next_file);
  EXPECT_OK(StorePages(session, pages));
  EXPECT_OK(client_->GetSession(unclaimed_));
}

TEST_F(DiskFaultTest, AnOldCheckpointThatCannotBeReplacedCostsNoSession) {
  options_.state_bytes = 10 * page_bytes_;
  StartWithAnUnclaimedSession(4);
  Session session = CreateDense(4 * kPageTokens);
  ASSERT_OK(session.Sync());
  ASSERT_OK(session.Truncate(0));
  const absl::Status failed = WithWritesFailingAt(kKiB, [&] { return StorePages(session, 4); });
  EXPECT_EQ(GetErrorInfo(failed).reason, "DISK_FAILED");
  EXPECT_OK(StorePages(session, 4));
  EXPECT_OK(client_->GetSession(unclaimed_));
}

TEST_F(DiskFaultTest, ThePagesOfACommitThatFailedGiveWayFirst) {
  options_.state_bytes = 10 * page_bytes_;
  StartWithAnUnclaimedSession(4);
  Session failing = CreateDense(4 * kPageTokens);
  ASSERT_OK(failing.SetClientState(std::string(kMiB, 'a')));  // Its row is beyond the pages' end.
  EXPECT_ERROR(WithWritesFailingAt(10 * page_bytes_, [&] { return failing.Sync(); }),
               kResourceExhausted, "catalogue");
  const std::string deleted = failing.id();
  ASSERT_OK(failing.Close());
  Session session = CreateEmpty();
  EXPECT_OK(StorePages(session, 6));
  session.Release();
  Crash();
  Start("cpu");
  EXPECT_OK(client_->GetSession(unclaimed_));
  EXPECT_ERROR(client_->GetSession(deleted), kNotFound, "");
}

}  // namespace
}  // namespace attnd::test
