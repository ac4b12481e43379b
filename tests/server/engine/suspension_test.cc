// Time in which the process doesn't run is not idle time.

#include <memory>
#include <string>

#include "gtest/gtest.h"
#include "server/engine/engine.h"
#include "tests/support/status.h"
#include "tests/support/time.h"
#include "tests/support/tokens.h"

namespace attnd::test {
namespace {

TEST(SuspensionTest, NothingExpiresOverASuspensionButIdleTimeStillPasses) {
  for (const bool is_embedded : {false, true}) {
    FakeClock clock;
    const EngineOptions options{.sessions = {.default_ttl = absl::Minutes(1)},
                                .pool_bytes = kMiB,
                                .max_call_bytes = kMiB,
                                .clock = clock.AsClock()};
    std::unique_ptr<Backend> cpu = OpenBackend("cpu", {.scratch_bytes = kMiB}).value();
    ASSERT_OK_AND_ASSIGN(const std::unique_ptr<Engine> engine,
                         is_embedded ? Engine::CreateEmbedded(std::move(cpu), options)
                                     : Engine::Create(std::move(cpu), options));
    ASSERT_OK(engine->sessions().Create({{Operator(), kSmall}}));
    ASSERT_OK(engine->CreateBuffer(1, MemoryKind::kDevice));
    const auto left_after = [&](int sweeps, absl::Duration period) {
      for (int i = 0; i < sweeps; ++i) {
        clock.Advance(period);
        engine->Sweep();
      }
      return engine->sessions().Usage().sessions + engine->buffers().Usage().buffers;
    };
    EXPECT_EQ(left_after(1, absl::Hours(24)), 2);
    EXPECT_EQ(left_after(25, absl::Seconds(2)), 2);
    EXPECT_EQ(left_after(5, absl::Seconds(2)), 0);
  }
}

}  // namespace
}  // namespace attnd::test
