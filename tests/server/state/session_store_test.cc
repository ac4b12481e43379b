#include "server/state/session_store.h"

#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "common/error_info.h"
#include "gtest/gtest.h"
#include "server/state/ids.h"
#include "tests/support/status.h"
#include "tests/support/time.h"
#include "tests/support/tokens.h"

namespace attnd::test {
namespace {

constexpr StepMode kStore = {.attends = true, .stores = true};
constexpr StepMode kAttend = {.attends = true};
constexpr int64_t kPoolPages = 16;

absl::Status AdmitAll(const StepCall& /*call*/) { return absl::OkStatus(); }

class SessionStoreTest : public testing::Test {
 protected:
  std::string Create(const Operator& op = {}, std::optional<absl::Duration> ttl = std::nullopt) {
    return store_.Create({{op, kSmall}}, ttl)->id;
  }

  CheckedStep Checked(const std::vector<std::string>& ids, std::vector<LayerStep> parts,
                      StepMode mode = kStore) {
    const std::vector<absl::string_view> views(ids.begin(), ids.end());
    CheckedStep step{.layers = *store_.Lease(views, 0), .mode = mode, .parts = std::move(parts)};
    step.op = step.layers.spec.op;
    step.geometry = step.layers.spec.geometry;
    return step;
  }

  absl::StatusOr<PlacedStep> Place(const CheckedStep& step, AdmitStep admit = AdmitAll) {
    return std::move(store_.Place({&step}, admit).front());
  }

  absl::StatusOr<PlacedStep> Step(const std::string& id, LayerStep part, StepMode mode = kStore) {
    return Place(Checked({id}, {part}, mode));
  }

  LayerProgress Progress(const std::string& id) { return store_.Get(id)->layers[0].progress; }
  int64_t UsedPages() { return kPoolPages - store_.Usage().pool_free_bytes / page_bytes_; }

  const int64_t page_bytes_ = PageBytes({}, kSmall);
  FakeClock clock_;
  SessionStore store_{kPoolPages * page_bytes_,
                      {.replica = "a", .default_ttl = absl::Minutes(1), .max_sessions = 4},
                      clock_.AsClock()};
};

TEST_F(SessionStoreTest, AStepAppendsOrReplacesWithAnyLength) {
  const std::string id = Create();
  ASSERT_OK(Step(id, {0, 100}));
  ASSERT_OK(Step(id, {0, 100}));  // A first step, retried.
  ASSERT_OK(Step(id, {100, 200}));
  EXPECT_EQ(Progress(id), (LayerProgress{300, 100}));
  EXPECT_EQ(UsedPages(), 5);
  ASSERT_OK(Step(id, {100, 1}));
  EXPECT_EQ(Progress(id), (LayerProgress{101, 100}));
  EXPECT_EQ(UsedPages(), 2);
  ASSERT_OK(Step(id, {100, 348}));
  EXPECT_EQ(Progress(id), (LayerProgress{448, 100}));
  EXPECT_EQ(store_.Get(id)->pool_bytes, 7 * page_bytes_);
}

TEST_F(SessionStoreTest, AnyOtherPositionIsRefusedWithBothValidOnes) {
  const std::string id = Create();
  ASSERT_OK(Step(id, {0, 10}));
  ASSERT_OK(Step(id, {10, 5}));
  for (const int64_t position : {int64_t{-1}, int64_t{0}, int64_t{12}, (int64_t{1} << 32) + 15}) {
    const absl::Status error = Step(id, {position, 1}).status();
    EXPECT_ERROR(error, kFailedPrecondition, "neither 15, which appends, nor 10");
    EXPECT_EQ(GetErrorInfo(error).metadata["previous_start"], "10");
  }
  EXPECT_EQ(Progress(id), (LayerProgress{15, 10}));
}

TEST_F(SessionStoreTest, AnEmptyAppendChangesNothingAndAnEmptyReplaceUndoes) {
  const std::string id = Create();
  ASSERT_OK(Step(id, {0, 64, {1}}));
  ASSERT_OK(Step(id, {64, 5, {2}}));
  ASSERT_OK_AND_ASSIGN(const PlacedStep empty, Step(id, {69, 0, {3}}));
  EXPECT_TRUE(empty.sequences.empty());
  EXPECT_EQ(Progress(id), (LayerProgress{69, 64, 2}));
  ASSERT_OK(Step(id, {64, 0, {4}}));
  EXPECT_EQ(Progress(id), (LayerProgress{64, 64, 4}));
  EXPECT_EQ(UsedPages(), 1);
}

TEST_F(SessionStoreTest, ALowerSerialIsALateDuplicate) {
  const std::string id = Create();
  ASSERT_OK(Step(id, {0, 10, {5}}));
  EXPECT_ERROR(Step(id, {0, 20, {4}}), kFailedPrecondition, "serial 4 is below the layer's 5");
  EXPECT_OK(Step(id, {0, 10, {5}}));
  EXPECT_OK(Step(id, {0, 30, {0}}));
  EXPECT_OK(Step(id, {999, 1, {1}}, kAttend));
  EXPECT_EQ(Progress(id), (LayerProgress{30, 0, 5}));
}

TEST_F(SessionStoreTest, OnlyTheLastWriterMayBuildOnTheVersionBeforeItsChange) {
  const std::string id = Create();
  const auto version = [&] { return store_.Get(id)->layers[0].last_change.version; };
  const auto reason = [](const auto& result) { return GetErrorInfo(result.status()).reason; };
  constexpr uint64_t kMine = 7;
  constexpr uint64_t kTheirs = 8;
  const uint64_t base = version();
  ASSERT_OK(Step(id, {0, 10, {1, base, kMine}}));
  std::set<uint64_t> seen = {base, version()};

  EXPECT_EQ(reason(Step(id, {0, 10, {1, base, kTheirs}})), "WRONG_VERSION");
  EXPECT_EQ(reason(Step(id, {0, 10, {1, base, 0}})), "WRONG_VERSION");
  EXPECT_EQ(reason(Step(id, {10, 1, {2, base, kMine}})), "WRONG_VERSION");
  EXPECT_EQ(reason(Step(id, {0, 1, {0, base, kMine}}, kAttend)), "WRONG_VERSION");
  EXPECT_EQ(reason(store_.Fork({id}, std::nullopt, {{base}})), "WRONG_VERSION");
  EXPECT_EQ(reason(store_.Freeze(id, {base})), "WRONG_VERSION");
  EXPECT_EQ(reason(store_.Truncate({{id, {}, 5, 2, {base}, kMine}})), "WRONG_VERSION");
  EXPECT_ERROR(store_.Freeze(id, {base, base}), kInvalidArgument, "versions has 2");

  EXPECT_OK(Step(id, {0, 20, {2, base, kMine}}));
  seen.insert(version());
  EXPECT_EQ(reason(Step(id, {0, 10, {1, base, kMine}})), "STALE_SERIAL");
  for (int i = 0; i < 2; ++i) seen.insert(store_.Truncate({{id, {}, 0, 3, {base}, kMine}}).value());
  ASSERT_OK(Step(id, {0, 1}));  // A plain stub's.
  seen.insert(version());
  EXPECT_EQ(reason(Step(id, {0, 1, {4, base, kMine}})), "WRONG_VERSION");
  EXPECT_EQ(seen.size(), 6);
}

TEST_F(SessionStoreTest, ARenewalKeepsOnlyWhatWasGivenNoTtl) {
  const std::vector<std::string> ids = {Create(), Create({}, absl::Minutes(1)), "a.0"};
  for (int i = 0; i < 3; ++i) {
    store_.Renew(ids);
    clock_.Advance(absl::Seconds(59));
  }
  EXPECT_EQ(store_.Get(ids[0])->idle, absl::Seconds(3 * 59));
  EXPECT_EQ(store_.TakeExpiries().at(0).id, ids[1]);
  clock_.Advance(absl::Seconds(1));
  EXPECT_EQ(store_.TakeExpiries().at(0).id, ids[0]);
}

TEST(LargeForkTest, OthersGetTheLockMeanwhileAndEveryPageComesBack) {
  constexpr int64_t kPages = 1 << 14;
  constexpr int kForks = 128;
  const int64_t pool_bytes = kPages * PageBytes({}, kSmall);
  // A fork reads the clock, under the lock, when it begins and when it ends. So does Usage.
  std::string readers;
  FakeClock clock;
  SessionStore store(pool_bytes, {}, [&, self = std::this_thread::get_id(), now = clock.AsClock()] {
    const char reader = std::this_thread::get_id() == self ? 'f' : 'u';
    if (!readers.ends_with(reader)) readers += reader;
    return now();
  });
  const DetachedSession detached =
      store.Reserve({{{{}, kSmall}, {.length = kPages * kPageTokens}}}, {}).value();
  detached->ttl = absl::Hours(1);
  const std::string id = store.Adopt(*detached, NewId("local", "").value())->id;

  std::vector<std::string> forks;
  for (int tries = 0; readers.find("fuf") == std::string::npos; ++tries) {
    ASSERT_LT(tries, 20);
    ASSERT_OK(store.Delete(std::exchange(forks, {})));
    readers.clear();
    const std::jthread other([&](const std::stop_token& stop) {
      while (!stop.stop_requested()) store.Usage();
    });
    const auto made = store.Fork(std::vector(kForks, id), absl::Seconds(1));
    for (const SessionInfo& fork : made.value()) forks.push_back(fork.id);
  }
  ASSERT_OK(store.Truncate({{.session_id = forks[0], .length = 1}, {.session_id = id}}));
  ASSERT_OK(store.Delete(absl::MakeSpan(forks).subspan(1, kForks / 2)));
  EXPECT_EQ(store.Usage().pool_free_bytes, 0);
  clock.Advance(absl::Seconds(1));
  EXPECT_EQ(store.TakeExpiries().size(), kForks / 2);
  EXPECT_EQ(store.Usage().pool_free_bytes, pool_bytes);
}

TEST_F(SessionStoreTest, ARequestChangesAllItsSessionsOrNone) {
  const std::vector<std::string> ids = {Create(), Create()};
  EXPECT_ERROR(Place(Checked(ids, {{0, 10}, {1, 10}})), kFailedPrecondition, ids[1]);
  EXPECT_ERROR(Place(Checked(ids, {{0, 64}, {0, 64 * kPoolPages}})), kResourceExhausted, "full");
  const auto refuse = [](const StepCall&) { return absl::ResourceExhaustedError("scratch"); };
  EXPECT_ERROR(Place(Checked(ids, {{0, 10}, {0, 10}}), refuse), kResourceExhausted, "scratch");
  EXPECT_ERROR(store_.Delete({ids[0], "a.0"}), kNotFound, "a.0");
  EXPECT_EQ(Progress(ids[0]), LayerProgress());
  EXPECT_EQ(UsedPages(), 0);
}

TEST_F(SessionStoreTest, InAFullPoolOneEntryMayTakeWhatALaterOneFrees) {
  const std::vector<std::string> ids = {Create(), Create()};
  ASSERT_OK(Step(ids[1], {0, 64 * kPoolPages}));
  EXPECT_OK(Place(Checked(ids, {{0, 64 * (kPoolPages - 1)}, {0, 64}})));
  EXPECT_EQ(UsedPages(), kPoolPages);
}

TEST_F(SessionStoreTest, AWindowHoldsOnlyItsSinksAndWhatAReplacementCouldSee) {
  const std::string id = Create({.kind = Dense{.causal = true, .window = {100, 3}}});
  for (int64_t position = 0; position < 5000; ++position) {
    ASSERT_OK_AND_ASSIGN(const PlacedStep placed, Step(id, {position, 1}));
    const int64_t first = std::max<int64_t>(1, (position - 99) / 64);
    ASSERT_EQ(UsedPages(), 1 + position / 64 + 1 - first) << position;
    ASSERT_EQ(placed.sequences[0].dropped_pages, first - 1);
    ASSERT_EQ(std::ssize(placed.sequences[0].pages), UsedPages());
  }
}

TEST_F(SessionStoreTest, AWindowRollsOnInAFullPool) {
  const std::string id = Create({.kind = Dense{.window = {64 * kPoolPages / 2 + 1}}});
  for (int32_t position = 0; position < 10'000; position += 64 * kPoolPages / 2) {
    ASSERT_OK(Step(id, {position, 64 * kPoolPages / 2}));
  }
  EXPECT_EQ(UsedPages(), kPoolPages);
}

TEST_F(SessionStoreTest, AttendOnlyIsRefusedWhereItWouldSeeDroppedKeys) {
  const std::string id = Create({.kind = Dense{.causal = true, .window = {65}}});
  ASSERT_OK(Step(id, {0, 256}));
  ASSERT_OK(Step(id, {256, 10}));
  EXPECT_OK(Step(id, {0, 10}, kAttend));
  EXPECT_ERROR(Step(id, {0, 11}, kAttend), kFailedPrecondition, "before 192 have left the window");
}

TEST_F(SessionStoreTest, ARecurrentLayerSwapsItsTwoSlotsOnlyOnAnAppend) {
  const LayerSpec spec{{GatedLinear()}, kSmallScan};
  const std::string id = store_.Create({spec})->id;
  const auto scan = [&](LayerStep part) { return Step(id, part).value().scans.at(0); };
  const PlacedScan first = scan({0, 100});
  EXPECT_EQ(first.from, std::nullopt);
  EXPECT_EQ(scan({0, 5}).from, std::nullopt);

  const PlacedScan second = scan({5, 1});
  EXPECT_EQ(second.from, first.to);
  EXPECT_NE(second.to, first.to);
  EXPECT_EQ(scan({5, 70}).from, first.to);
  EXPECT_EQ(scan({75, 0}).to, second.to);  // An empty append.
  EXPECT_EQ(scan({5, 0}).to, first.to);    // An empty replacement.
  EXPECT_EQ(scan({5, 2}).from, first.to);
  EXPECT_EQ(scan({7, 1}).to, first.to);
  EXPECT_EQ(store_.Get(id)->pool_bytes, 2 * spec.page_bytes());
  EXPECT_ERROR(store_.Create({{{Linear()}, kSmall}}), kInvalidArgument, "kind of geometry");
}

TEST_F(SessionStoreTest, AnIdleSessionExpiresAndAStepPutsThatOff) {
  const std::string idle = Create();
  const std::string busy = Create();
  const std::string patient = Create({}, absl::Hours(1));
  ASSERT_OK(Step(idle, {0, 64}));
  clock_.Advance(absl::Seconds(59));
  ASSERT_OK(Step(busy, {0, 64}));
  EXPECT_EQ(store_.Get(idle)->idle, absl::Seconds(59));

  clock_.Advance(absl::Seconds(1));
  EXPECT_ERROR(store_.Get(idle), kNotFound, "expired");
  EXPECT_EQ(UsedPages(), 1);
  clock_.Advance(absl::Seconds(59));
  EXPECT_ERROR(store_.Lease({busy}, 0), kNotFound, busy);
  EXPECT_OK(store_.Get(patient));
  EXPECT_EQ(store_.Usage().expired_sessions, 2);
}

TEST_F(SessionStoreTest, AWaitingStepHoldsOffExpiryButNotADelete) {
  const std::string id = Create();
  {
    const CheckedStep step = Checked({id}, {{0, 64}});
    clock_.Advance(absl::Hours(1));
    EXPECT_OK(Place(step));
    clock_.Advance(absl::Hours(1));
  }
  clock_.Advance(absl::Seconds(59));
  const CheckedStep step = Checked({id}, {{64, 64}});
  ASSERT_OK(store_.Delete({id}));
  EXPECT_ERROR(Place(step), kNotFound, "deleted while this step waited");
  EXPECT_EQ(UsedPages(), 0);
}

TEST_F(SessionStoreTest, TheLimitOnSessionsCountsOnlyLiveOnes) {
  for (int i = 0; i < 4; ++i) Create();
  EXPECT_ERROR(store_.Create({{{}, kSmall}}), kResourceExhausted, "--max-sessions");
  clock_.Advance(absl::Minutes(1));
  EXPECT_OK(store_.Create({{{}, kSmall}}));
}

TEST(SessionHostBytesTest, WhatSessionsKeepOutsideThePoolIsLimitedAndComesBack) {
  constexpr int64_t kPages = 1000;
  SessionStore store(2 * kPages * PageBytes({}, kSmall), {.max_host_bytes = 20'000}, SteadyNow);
  const auto import = [&store] {
    const DetachedSession detached =
        store.Reserve({{{{}, kSmall}, {.length = kPages * kPageTokens}}}, {}).value();
    detached->ttl = absl::Hours(1);
    return store.Adopt(*detached, NewId("local", "").value());
  };
  const auto full = [](const absl::Status& status) {
    return GetErrorInfo(status).reason == "HOST_MEMORY_FULL";
  };
  const auto bytes = [](size_t size) { return absl::Cord(std::string(size, 'x')); };
  for (int round = 0; round < 3; ++round) {
    const std::string id = import().value().id;
    EXPECT_PRED1(full, store.Fork({id, id, id}).status());
    const std::vector<SessionInfo> forks = store.Fork({id, id}).value();
    EXPECT_PRED1(full, store.SetClientState(id, bytes(5000)).status());
    EXPECT_PRED1(full, store.Create({{{}, kSmall}}, std::nullopt, bytes(5000)).status());
    {
      const DetachedSession leaving = store.Freeze(id).value();
      EXPECT_PRED1(full, store.Freeze(id).status());
      EXPECT_PRED1(full, import().status());
    }
    ASSERT_OK(store.Truncate({{.session_id = forks[0].id, .length = 0}}));
    ASSERT_OK(store.SetClientState(id, bytes(9000)));
    EXPECT_EQ(store.Usage().sessions, 3);
    ASSERT_OK(store.Delete({id, forks[0].id, forks[1].id}));
  }
}

TEST_F(SessionStoreTest, AnIdNamesItsReplica) {
  const std::string id = Create();
  EXPECT_EQ(id.substr(0, 2), "a.");
  EXPECT_EQ(id.size(), 2 + 32);
  EXPECT_ERROR(store_.Get("b.0123"), kUnavailable, R"(replica "b", and this is "a")");
}

}  // namespace
}  // namespace attnd::test
