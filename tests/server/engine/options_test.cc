#include "server/engine/options.h"

#include "common/text.h"
#include "gtest/gtest.h"
#include "tests/support/status.h"

namespace attnd::test {
namespace {

TEST(MemoryPlanTest, DefaultsOnALargeGpuHoldAVideoModel) {
  ASSERT_OK_AND_ASSIGN(const MemoryPlan plan,
                       PlanMemory({}, 78 * kGiB, /*is_gpu=*/true, 100 * kGiB));
  EXPECT_EQ(plan.pool_bytes, 39 * kGiB);
  EXPECT_EQ(plan.max_call_bytes, 8 * kGiB);
  EXPECT_LT(plan.pool_bytes + plan.max_call_bytes + plan.device_buffer_bytes, 70 * kGiB);
  EXPECT_GE(plan.batch_bytes, int64_t{4} * 4608 * 12 * 128 * 2);
  EXPECT_LE(kSoloSlots * plan.batch_bytes, 256 * kMiB);
}

TEST(MemoryPlanTest, DefaultsFitASmallGpu) {
  for (const int64_t free : {64 * kMiB, kGiB, 7 * kGiB}) {
    ASSERT_OK_AND_ASSIGN(const MemoryPlan plan, PlanMemory({}, free, /*is_gpu=*/true, 100 * kGiB));
    EXPECT_LE(plan.pool_bytes + plan.max_call_bytes + kSoloSlots * plan.batch_bytes, free / 10 * 8);
  }
}

TEST(MemoryPlanTest, AllTheDefaultsTogetherFitTheHost) {
  for (const bool is_gpu : {false, true}) {
    for (const int64_t host : {2 * kGiB, 7 * kGiB, 16 * kGiB, 128 * kGiB, 2048 * kGiB}) {
      ASSERT_OK_AND_ASSIGN(const MemoryPlan plan,
                           PlanMemory({}, is_gpu ? 139 * kGiB : host, is_gpu, host));
      const int64_t of_device = plan.pool_bytes + plan.max_call_bytes +
                                (kSoloSlots + kBatchSlots) * plan.batch_bytes +
                                CpuScratchBytes(kGiB, host);
      EXPECT_LE((is_gpu ? 0 : of_device) + plan.request_bytes + plan.max_bytes_in_flight +
                    plan.host_buffer_bytes + plan.session_host_bytes + plan.host_cache_bytes,
                host / 100 * 92)
          << FormatBytes(host) << (is_gpu ? " beside a GPU" : "");
      EXPECT_GT(plan.host_cache_bytes, is_gpu ? host / 20 : 0);
      EXPECT_GT(plan.request_bytes, plan.max_bytes_in_flight);
    }
  }
}

TEST(MemoryPlanTest, DefaultsYieldToWhatIsSet) {
  ASSERT_OK_AND_ASSIGN(const MemoryPlan plan,
                       PlanMemory({.max_bytes_in_flight = kMiB}, 78 * kGiB, true, 100 * kGiB));
  EXPECT_EQ(plan.max_call_bytes, kMiB);
  EXPECT_EQ(plan.batch_bytes, kMiB);
}

TEST(MemoryPlanTest, SizesThatCannotWorkAreRefused) {
  EXPECT_ERROR(PlanMemory({.pool_bytes = 8}, kGiB, true, kGiB), kInvalidArgument, "Is a unit");
  EXPECT_ERROR(PlanMemory({.max_call_bytes = kGiB, .max_bytes_in_flight = kMiB}, kGiB, true, kGiB),
               kInvalidArgument, "at least --max-call-bytes");
}

}  // namespace
}  // namespace attnd::test
