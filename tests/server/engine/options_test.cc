#include "server/engine/options.h"

#include "common/text.h"
#include "gtest/gtest.h"
#include "tests/support/status.h"

namespace attnd::test {
namespace {

TEST(MemoryPlanTest, DefaultsOnALargeGpuHoldAVideoModelAndPinLittle) {
  ASSERT_OK_AND_ASSIGN(const MemoryPlan plan, PlanMemory({}, 78 * kGiB, /*is_gpu=*/true));
  EXPECT_EQ(plan.pool_bytes, 39 * kGiB);
  EXPECT_EQ(plan.max_call_bytes, 4 * kGiB);
  EXPECT_GE(plan.batch_bytes, int64_t{4} * 4608 * 12 * 128 * 2);
  EXPECT_LE(kSlots * plan.batch_bytes, 256 * kMiB);
}

TEST(MemoryPlanTest, DefaultsFitASmallDevice) {
  for (const bool is_gpu : {false, true}) {
    for (const int64_t free : {64 * kMiB, kGiB, 7 * kGiB}) {
      ASSERT_OK_AND_ASSIGN(const MemoryPlan plan, PlanMemory({}, free, is_gpu));
      const int64_t requests = is_gpu ? 0 : plan.max_bytes_in_flight;
      EXPECT_LE(plan.pool_bytes + plan.max_call_bytes + kSlots * plan.batch_bytes + requests,
                free / 10 * 8);
    }
  }
}

TEST(MemoryPlanTest, DefaultsYieldToWhatIsSet) {
  ASSERT_OK_AND_ASSIGN(const MemoryPlan plan,
                       PlanMemory({.max_bytes_in_flight = kMiB}, 78 * kGiB, true));
  EXPECT_EQ(plan.max_call_bytes, kMiB);
  EXPECT_EQ(plan.batch_bytes, kMiB);
}

TEST(MemoryPlanTest, SizesThatCannotWorkAreRefused) {
  EXPECT_ERROR(PlanMemory({.pool_bytes = 8}, kGiB, true), kInvalidArgument, "Is a unit");
  EXPECT_ERROR(PlanMemory({.max_call_bytes = kGiB, .max_bytes_in_flight = kMiB}, kGiB, true),
               kInvalidArgument, "at least --max-call-bytes");
}

}  // namespace
}  // namespace attnd::test
