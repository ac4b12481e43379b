#include "server/engine/admission.h"

#include <future>

#include "gtest/gtest.h"
#include "tests/support/status.h"

namespace attnd::test {
namespace {

TEST(AdmissionTest, AnUnreadReplyKeepsCallsOutUntilItIsRead) {
  Admission admission(100);
  Admission::Transfer reply = admission.CountTransfer(150);
  EXPECT_EQ(admission.bytes_in_flight(), 150);
  EXPECT_ERROR(admission.Enter(1, /*is_long=*/true), kResourceExhausted, "unread replies");
  EXPECT_OK(admission.Enter(0, /*is_long=*/false));
  reply = nullptr;
  EXPECT_OK(admission.Enter(100, /*is_long=*/true));
}

TEST(AdmissionTest, UnreadChunksLeaveShortCallsTheirShareAndNoReplyKeepsOutASmallCall) {
  Admission admission(8 * kMiB);
  const auto at_once = [] { return true; };
  ASSERT_OK_AND_ASSIGN(const Admission::Transfer chunks,
                       admission.AwaitTransfer(7 * kMiB + Admission::kTransferHeadroomBytes,
                                               /*is_long=*/true, at_once));
  EXPECT_ERROR(admission.AwaitTransfer(1, /*is_long=*/true, at_once), kCancelled, "unread replies");
  ASSERT_OK(admission.Enter(kMiB, /*is_long=*/false));
  admission.Leave(kMiB);

  const Admission::Transfer reply = admission.CountTransfer(kMiB);
  EXPECT_ERROR(admission.Enter(Admission::kLeastCountedBytes, /*is_long=*/false),
               kResourceExhausted, "unread replies");
  EXPECT_OK(admission.AwaitTransfer(0, /*is_long=*/false, at_once));
  EXPECT_OK(admission.Enter(Admission::kLeastCountedBytes - 1, /*is_long=*/false));
}

TEST(AdmissionTest, AChunkWaitsForOtherTransfersButNeverForCalls) {
  Admission admission(100);
  ASSERT_OK(admission.Enter(100, /*is_long=*/true));
  const auto at_once = [] { return true; };
  ASSERT_OK_AND_ASSIGN(
      Admission::Transfer first,
      admission.AwaitTransfer(Admission::kTransferHeadroomBytes, /*is_long=*/true, at_once));
  EXPECT_ERROR(admission.AwaitTransfer(1, /*is_long=*/true, at_once), kCancelled, "unread replies");
  auto second = std::async(std::launch::async, [&] {
    return admission.AwaitTransfer(1, /*is_long=*/true, {}).status();
  });
  first = nullptr;
  EXPECT_OK(second.get());
  EXPECT_EQ(admission.bytes_in_flight(), 100);
}

}  // namespace
}  // namespace attnd::test
