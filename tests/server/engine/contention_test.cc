// Many threads in one engine at once, with nothing to line them up. It is mostly for
// ThreadSanitizer.

#include <atomic>
#include <future>
#include <memory>
#include <random>
#include <string>
#include <vector>

#include "common/text.h"
#include "gtest/gtest.h"
#include "server/engine/engine.h"
#include "server/state/ids.h"
#include "tests/support/lazy_gpu.h"
#include "tests/support/status.h"
#include "tests/support/time.h"
#include "tests/support/tokens.h"

namespace attnd::test {
namespace {

constexpr int kPromptTokens = 70;

class ContentionTest : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    std::unique_ptr<Backend> backend = std::make_unique<LazyGpu>();
    if (GetParam() == "cpu") backend = OpenBackend("cpu", {.scratch_bytes = 16 * kMiB}).value();
    const int64_t pool_bytes = GetParam() == "parking" ? 12 * PageBytes({}, kSmall) : 16 * kMiB;
    // Steps of 35 tokens or more are long, and so take the other way through the engine.
    ASSERT_OK_AND_ASSIGN(engine_,
                         Engine::Create(std::move(backend), {.pool_bytes = pool_bytes,
                                                             .host_cache_bytes = 16 * kMiB,
                                                             .batch_bytes = 16 * kKiB,
                                                             .max_call_bytes = kMiB,
                                                             .clock = clock_.AsClock(),
                                                             .idle_clock = clock_.AsClock()}));
  }

  absl::StatusOr<AttentionResult> Step(const std::string& id, int64_t position,
                                       const Tokens& tokens, IsAbandoned is_abandoned = nullptr) {
    return engine_->Step({.entries = {{id, position}},
                          .q = tokens.q.view(),
                          .k = tokens.k.view(),
                          .v = tokens.v.view(),
                          .is_abandoned = std::move(is_abandoned)});
  }

  // An export and an import.
  std::string Copy(const std::string& id) {
    const DetachedSession from = engine_->Freeze(id).value();
    const std::vector<LayerInfo> layers = engine_->sessions().Get(id).value().layers;
    const DetachedSession to = engine_->Reserve(layers).value();
    for (const SessionTensor& tensor : TensorsOf(layers)) {
      absl::Cord bytes;
      EXPECT_OK(engine_->Read(tensor, *from, [&bytes](const absl::Cord& some) {
        bytes.Append(some);
        return absl::OkStatus();
      }));
      size_t taken = 0;
      EXPECT_OK(engine_->Write(tensor, *to, {}, [&](int64_t size) {
        return bytes.Subcord(std::exchange(taken, taken + size), size);
      }));
    }
    to->ttl = from->ttl;
    return engine_->sessions().Adopt(*to, NewId("local", "").value()).value().id;
  }

  // The bits of a generation that branches off `prompt`, and changes its session at every turn.
  std::string Generate(const std::string& prompt, int seed) {
    std::mt19937 random(seed);
    SessionStore& sessions = engine_->sessions();
    std::string id = sessions.Fork({prompt}).value().front().id;
    std::string bits;
    for (int64_t length = kPromptTokens; length < 400;) {
      const Tokens tokens = Tokens::Random(kSmall, random() % 3 == 0 ? 40 : 2, random);
      bits += Step(id, length, tokens).value().out->bytes;
      length += tokens.count() - 1;
      EXPECT_OK(sessions.Truncate({{.session_id = id, .length = length}}));
      const std::string next = random() % 2 == 0 ? Copy(id) : sessions.Fork({id})->front().id;

      // Another fork ends under a step, by a delete or by expiry, and the step may be cancelled.
      const std::string doomed = sessions.Fork({id}, absl::Nanoseconds(1))->front().id;
      std::atomic<bool> cancelled = false;
      auto ending = std::async(std::launch::async, [&] {
        cancelled = random() % 2 == 0;
        clock_.Advance(absl::Nanoseconds(random() % 2));
        sessions.Delete({doomed}).IgnoreError();
      });
      const absl::Status raced =
          Step(doomed, length, tokens, [&] { return cancelled.load(); }).status();
      EXPECT_TRUE(raced.ok() || absl::IsNotFound(raced) || absl::IsCancelled(raced)) << raced;
      ending.wait();
      EXPECT_OK(sessions.Delete({std::exchange(id, next)}));
    }
    EXPECT_OK(sessions.Delete({id}));
    return bits;
  }

  FakeClock clock_;
  std::unique_ptr<Engine> engine_;
};

INSTANTIATE_TEST_SUITE_P(On, ContentionTest, testing::Values("cpu", "lazy", "parking"),
                         [](const auto& test) { return test.param; });

TEST_P(ContentionTest, ForksOfOnePromptGetTheBitsThatEachGetsAlone) {
  const Operator op = {.kind = Dense{.causal = true, .window = {100}}};
  const std::string prompt = engine_->sessions().Create({{op, kSmall}}).value().id;
  std::mt19937 random(0);
  ASSERT_OK(Step(prompt, 0, Tokens::Random(kSmall, kPromptTokens, random)));

  std::vector<std::future<std::string>> together(6);
  for (int seed = 0; auto& bits : together) {
    bits = std::async(std::launch::async, [&, own = seed++] { return Generate(prompt, own); });
  }
  for (const auto& bits : together) bits.wait();
  for (int seed = 0; auto& bits : together) EXPECT_TRUE(bits.get() == Generate(prompt, seed++));

  ASSERT_OK(engine_->sessions().Delete({prompt}));
  WaitUntil([&] {  // The pager's thread may be parking the last pages.
    const StoreUsage usage = engine_->sessions().Usage();
    return usage.pool_free_bytes == usage.pool_bytes && usage.host_cache_used_bytes == 0;
  });
  EXPECT_EQ(engine_->bytes_in_flight(), 0);
}

}  // namespace
}  // namespace attnd::test
