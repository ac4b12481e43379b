// An engine that launches each call on its caller's thread, from a pool that grows and shrinks.

#include <atomic>
#include <future>
#include <memory>
#include <optional>
#include <random>
#include <string>
#include <vector>

#include "common/text.h"
#include "gtest/gtest.h"
#include "server/engine/engine.h"
#include "tests/support/lazy_gpu.h"
#include "tests/support/status.h"
#include "tests/support/tokens.h"

namespace attnd::test {
namespace {

// The results of a prompt and some single tokens, in a session that it then deletes.
std::vector<std::optional<HostTensor>> GenerateIn(Engine& engine, uint32_t seed) {
  std::mt19937 random(seed);
  const std::string id = engine.sessions().Create({{{Dense{.causal = true}}, kSmall}})->id;
  std::vector<std::optional<HostTensor>> outs;
  int64_t position = 0;
  for (const int64_t count : {70, 1, 1, 1, 60, 1}) {
    const Tokens tokens = Tokens::Random(kSmall, count, random);
    const absl::StatusOr<AttentionResult> result = engine.Step({.entries = {{id, position}},
                                                                .q = tokens.q.view(),
                                                                .k = tokens.k.view(),
                                                                .v = tokens.v.view()});
    EXPECT_OK(result);
    if (result.ok()) outs.push_back(result->out);
    position += count;
  }
  EXPECT_OK(engine.sessions().Delete({id}));
  return outs;
}

TEST(EmbeddedEngineTest, ThreadsGetAServersBitsWhileAnotherSweeps) {
  const EngineOptions options{.pool_bytes = 16 * kMiB, .max_call_bytes = 8 * kMiB};
  ASSERT_OK_AND_ASSIGN(const auto served, Engine::Create(std::make_unique<LazyGpu>(), options));
  ASSERT_OK_AND_ASSIGN(const auto embedded,
                       Engine::CreateEmbedded(std::make_unique<LazyGpu>(), options));
  std::atomic<int> running = 3;
  std::vector<std::future<void>> threads;
  for (int seed = running; seed > 0; --seed) {
    threads.push_back(std::async(std::launch::async, [&, seed] {
      EXPECT_EQ(GenerateIn(*embedded, seed), GenerateIn(*served, seed));
      --running;
    }));
  }
  while (running > 0) embedded->Sweep();
}

}  // namespace
}  // namespace attnd::test
