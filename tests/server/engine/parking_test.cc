// Sessions that don't fit the pool take turns in it, with the bits of a pool that holds them all.

#include <atomic>
#include <future>
#include <memory>
#include <random>
#include <string>
#include <vector>

#include "common/error_info.h"
#include "common/text.h"
#include "gtest/gtest.h"
#include "server/engine/engine.h"
#include "tests/support/lazy_gpu.h"
#include "tests/support/status.h"
#include "tests/support/time.h"
#include "tests/support/tokens.h"

namespace attnd::test {
namespace {

const LayerSpec kCausalLayer = {{Dense{.causal = true}}, kSmall};
const int64_t kSmallPage = kCausalLayer.page_bytes();

class ParkingTest : public testing::TestWithParam<std::string> {
 protected:
  void Start(int64_t pool_pages, int64_t host_pages) {
    const EngineOptions options{.pool_bytes = pool_pages * kSmallPage,
                                .host_cache_bytes = host_pages * kSmallPage,
                                .batch_bytes = 16 * kKiB,
                                .max_call_bytes = 8 * kMiB,
                                .clock = clock_.AsClock()};
    auto gpu = std::make_unique<LazyGpu>();
    gpu_ = gpu.get();
    engine_ = (GetParam() == "server" ? Engine::Create(std::move(gpu), options)
                                      : Engine::CreateEmbedded(std::move(gpu), options))
                  .value();
  }

  std::string Create(int layers, const LayerSpec& spec = kCausalLayer) {
    return engine_->sessions().Create(std::vector(layers, spec)).value().id;
  }

  // The tokens depend only on the arguments.
  absl::StatusOr<AttentionResult> Step(const std::string& id, int32_t layer, int64_t position,
                                       int64_t count, int seed = 0,
                                       const Geometry& geometry = kSmall) {
    std::mt19937 random(seed * 1000 + layer + position);
    const Tokens tokens = Tokens::Random(geometry, count, random);
    return engine_->Step({.layer = layer,
                          .entries = {{id, position}},
                          .q = tokens.q.view(),
                          .k = tokens.k.view(),
                          .v = tokens.v.view()});
  }

  // The bits of a step in each layer.
  std::string Walk(const std::string& id, int64_t position, int64_t count, int seed = 0) {
    std::string bits;
    for (int32_t layer = 0; layer < Info(id).layer_count; ++layer) {
      const absl::StatusOr<AttentionResult> result = Step(id, layer, position, count, seed);
      EXPECT_OK(result);
      if (result.ok()) bits += result->out->bytes;
    }
    return bits;
  }

  SessionInfo Info(const std::string& id) { return engine_->sessions().Get(id).value(); }
  int64_t FetchedPages() const { return engine_->traffic().from_host_bytes / kSmallPage; }

  FakeClock clock_;
  LazyGpu* gpu_ = nullptr;
  std::unique_ptr<Engine> engine_;
};

INSTANTIATE_TEST_SUITE_P(In, ParkingTest, testing::Values("server", "embedded"),
                         [](const auto& test) { return test.param; });

TEST_P(ParkingTest, TenTimesThePoolTakeTurnsFromSeveralThreads) {
  const auto converse = [this](int thread) {
    const std::vector<std::string> ids = {Create(3), Create(3), Create(3), Create(3), Create(3)};
    std::string bits;
    for (const auto& [position, count] : {std::pair(0, 100), {100, 1}, {100, 40}, {140, 1}}) {
      for (int n = 0; n < 5; ++n) bits += Walk(ids[n], position, count, thread * 5 + n);
    }
    return bits;
  };
  Start(18, 200);
  std::vector<std::future<std::string>> threads(4);
  for (int n = 0; n < 4; ++n) threads[n] = std::async(std::launch::async, converse, n);
  for (const auto& thread : threads) thread.wait();
  EXPECT_GT(FetchedPages(), 180);
  Start(180, 0);
  for (int n = 0; n < 4; ++n) EXPECT_TRUE(threads[n].get() == converse(n));
}

TEST_P(ParkingTest, AWalkThroughTwiceThePoolFetchesLittleMoreThanHalf) {
  constexpr int kPages = 30 * 2;
  Start(kPages / 2, kPages);
  const std::string id = Create(30);
  for (int pass = 0; pass < 3; ++pass) Walk(id, 0, 65, pass);
  const int64_t before = FetchedPages();
  for (int pass = 0; pass < 10; ++pass) Walk(id, 0, 65, pass);
  EXPECT_LE(FetchedPages() - before, 10 * kPages * 6 / 10);
}

TEST_P(ParkingTest, IdleSessionsGoFirstAndOneThatStepsOftenStays) {
  Start(16, 100);
  const std::string idle = Create(4);
  const std::string busy = Create(4);
  const std::string large = Create(24);
  Walk(idle, 0, 1);
  for (int step = 0; step < 72; ++step) {
    Walk(busy, 0, 1);
    ASSERT_OK(Step(large, step % 24, 0, 1));
    if (step == 10) {
      EXPECT_EQ(Info(idle).host_bytes, 4 * kSmallPage);
    }
    ASSERT_EQ(Info(busy).host_bytes, 0) << step;
  }
}

TEST_P(ParkingTest, TheLayersAfterAStepsOwnAreFetchedBehindIt) {
  Start(10, 100);
  const std::string first = Create(8);
  Walk(first, 0, 1);
  const std::string second = Create(10);
  for (int pass = 0; pass < 3; ++pass) Walk(second, 0, 1);
  ASSERT_EQ(Info(first).host_bytes, 8 * kSmallPage);
  ASSERT_OK(engine_->sessions().Delete({second}));
  ASSERT_OK(Step(first, 0, 1, 1));
  while (Info(first).host_bytes > 0) std::this_thread::yield();
}

TEST_P(ParkingTest, ForksShareTheirPagesInTheHostToo) {
  const auto branch = [this] {
    const std::string id = Create(2);
    Walk(id, 0, 250);
    const std::vector<SessionInfo> forks = engine_->sessions().Fork(std::vector(20, id)).value();
    const std::string other = Create(2);
    for (int pass = 0; pass < 3; ++pass) Walk(other, 0, 320);
    EXPECT_EQ(Info(id).unshared_bytes, 0);
    std::string bits;
    for (int seed = 0; const SessionInfo& fork : forks) bits += Walk(fork.id, 250, 1, ++seed);
    EXPECT_EQ(Info(forks[0].id).unshared_bytes, 2 * kSmallPage);
    return bits;
  };
  // The prompt, the other session and each fork's last pages, and one slot to trade through.
  Start(10, 8 + 40 + 1);
  const std::string parked = branch();
  Start(100, 0);
  EXPECT_TRUE(branch() == parked);
}

TEST_P(ParkingTest, ItIsFullOnlyWhenEveryTierIsAndEverySessionStillSteps) {
  Start(6, 7);
  const std::string id = Create(4);
  const absl::Status too_long = Step(id, 0, 0, 7 * kPageTokens).status();
  EXPECT_ERROR(too_long, kResourceExhausted, "raise --pool-bytes.");
  const std::string want = Walk(id, 0, 3 * kPageTokens);
  const absl::Status full = Step(id, 1, 3 * kPageTokens, 1).status();
  EXPECT_ERROR(full, kResourceExhausted, "and so is the host cache");
  EXPECT_EQ(GetErrorInfo(full).reason, "POOL_FULL");
  for (int pass = 0; pass < 3; ++pass) EXPECT_TRUE(Walk(id, 0, 3 * kPageTokens) == want);
  ASSERT_OK(engine_->sessions().Delete({id}));
  const StoreUsage usage = engine_->sessions().Usage();
  while (engine_->sessions().Usage().pool_free_bytes < usage.pool_bytes) std::this_thread::yield();
}

TEST_P(ParkingTest, AStepGetsItsRoomThoughEachPageIsWantedAgainWhileItLeaves) {
  Start(8, 100);
  for (int n = 0; n < 8; ++n) Walk(Create(1), 0, 1);
  SessionStore& store = engine_->sessions();
  // The pager's thread may be in the call when it is replaced.
  const auto wanted = std::make_shared<std::vector<LeasedLayers>>();
  gpu_->AfterCopies(Lane::kCopyOut, [&store, wanted] {
    for (const SessionPtr& session : store.All()) {
      const auto is_leaving = [&] {
        const SessionStore::Locked locked(store);
        return session->layers[0].is_parked();
      };
      if (wanted->size() < 6 && is_leaving())
        wanted->push_back(store.Lease({session->id}, 0).value());
    }
  });
  EXPECT_OK(Step(Create(1), 0, 0, 1));
  gpu_->AfterCopies(Lane::kCopyOut, nullptr);
}

TEST_P(ParkingTest, ExpiredSessionsThatAreTooManyToReleaseAtOnceMakeRoom) {
  Start(512, 1000);
  const std::string prompt = Create(1);
  std::mt19937 random(0);
  const Tokens tokens = Tokens::Random(kSmall, 512 * kPageTokens, random);
  ASSERT_OK(engine_->Step({.entries = {{prompt, 0}}, .k = tokens.k.view(), .v = tokens.v.view()}));
  for (int n = 0; n < 300; ++n) ASSERT_OK(engine_->sessions().Fork({prompt}, absl::Seconds(1)));
  ASSERT_OK(engine_->sessions().Delete({prompt}));
  clock_.Advance(absl::Seconds(2));
  EXPECT_OK(Step(Create(1), 0, 0, 1));
}

TEST_P(ParkingTest, EverySessionStillStepsOnceLargerPagesHaveFilledTheScatteredRoom) {
  Start(64, 192);
  const auto fill = [&](const Geometry& geometry) {
    std::vector<std::string> ids;
    for (int seed = 0;
         Step(ids.emplace_back(Create(1, {{Dense()}, geometry})), 0, 0, 1, seed, geometry).ok();
         ++seed) {
    }
    ids.pop_back();
    return ids;
  };
  const std::vector<std::string> small = fill(kSmall);
  std::vector<std::string> want;
  for (size_t n = 0; n + 1 < small.size(); n += 2) {
    want.push_back(Walk(small[n], 1, 1));
    ASSERT_OK(engine_->sessions().Delete({small[n + 1]}));
  }
  const Geometry wide = {DType::kFloat32, 2, 2, 40, 40};
  const std::vector<std::string> large = fill(wide);
  EXPECT_GE(large.size(), 22);  // Of four small pages each, in the room of 128.

  std::mt19937 random(0);
  const Tokens query = Tokens::Random(wide, 1, random);
  for (size_t n = 0; n < want.size(); ++n) {
    EXPECT_TRUE(Walk(small[2 * n], 1, 1) == want[n]);
    EXPECT_OK(engine_->Step({.entries = {{large[n % large.size()], 1}}, .q = query.q.view()}));
  }
}

TEST_P(ParkingTest, APageThatAnImportIsWritingIsNotMoved) {
  Start(64, 0);
  const std::string original = Create(1);
  Walk(original, 0, 2 * kPageTokens);
  const std::vector<LayerInfo> layers = Info(original).layers;
  ASSERT_OK(engine_->sessions().Delete({original}));
  const DetachedSession imported = engine_->Reserve(layers).value();
  std::vector<std::string> ids(62);
  for (std::string& id : ids) Walk(id = Create(1), 0, 1);
  // The imported pages, and the two free ones after them, are the emptiest four in a row.
  ASSERT_OK(engine_->sessions().Delete({ids[0], ids[1], ids[10], ids[20], ids[30]}));

  // The import stops after its first copy, until the step has copied its pages or waits for them.
  const SessionTensor keys = TensorsOf(layers).front();
  std::atomic<bool> has_begun = false;
  std::atomic<bool> may_end = false;
  std::shared_future<absl::Status> written;
  const auto end_import = [&] {
    gpu_->AfterCopies(Lane::kCopyIn, nullptr);
    may_end = true;
    written.wait();
    return false;
  };
  gpu_->AfterCopies(Lane::kCopyIn, [&] {
    gpu_->AfterCopies(Lane::kCopyIn, nullptr);
    has_begun = true;
    WaitUntil([&] { return may_end.load(); });
  });
  written = std::async(std::launch::async, [&] {
    return engine_->Write(keys, *imported, {},
                          [](int64_t size) { return absl::Cord(std::string(size, 'k')); });
  });
  WaitUntil([&] { return has_begun.load(); });
  int copies = 0;
  gpu_->AfterCopies(Lane::kCopyIn, [&] {
    if (++copies == 2) end_import();
  });
  const Geometry wide = {DType::kFloat32, 2, 2, 40, 40};
  std::mt19937 random(0);
  const Tokens token = Tokens::Random(wide, 1, random);
  EXPECT_OK(engine_->Step(
      {.entries = {{Create(1, {{Dense()}, wide}), 0}},
       .k = token.k.view(),
       .v = token.v.view(),
       .is_abandoned = [&, asked = 0]() mutable { return ++asked > 1 && end_import(); }}));
  end_import();
  ASSERT_OK(written.get());
  EXPECT_OK(engine_->Read(keys, *imported, [](const absl::Cord& bytes) {
    EXPECT_TRUE(bytes == std::string(bytes.size(), 'k'));
    return absl::OkStatus();
  }));
}

TEST_P(ParkingTest, FreeMemoryServesAPageOfManySlabs) {
  Start(256, 0);
  std::vector<std::string> ids(4);
  for (std::string& id : ids) id = Create(1);
  for (int64_t page = 0; page < 64; ++page) {
    for (int n = 0; n < 4; ++n) ASSERT_OK(Step(ids[n], 0, page * kPageTokens, kPageTokens, n));
  }
  const std::string want = Walk(ids[1], 63 * kPageTokens, 5);
  ASSERT_OK(engine_->sessions().Delete({ids[0], ids[2]}));
  const Geometry wide = {DType::kFloat32, 8, 8, 80, 80};
  const LayerSpec spec = {{Dense()}, wide};
  ASSERT_EQ(spec.page_bytes(), 32 * kSmallPage);
  ASSERT_OK(Step(Create(1, spec), 0, 0, 3 * kPageTokens, 0, wide));
  EXPECT_TRUE(Walk(ids[1], 63 * kPageTokens, 5) == want);
}

}  // namespace
}  // namespace attnd::test
