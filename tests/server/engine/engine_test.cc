// The engine in-process, on a device that the test holds busy while it lines calls up.

#include "server/engine/engine.h"

#include <array>
#include <atomic>
#include <functional>
#include <future>
#include <map>
#include <memory>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include "common/error_info.h"
#include "common/text.h"
#include "gtest/gtest.h"
#include "tests/support/lazy_gpu.h"
#include "tests/support/status.h"
#include "tests/support/time.h"
#include "tests/support/tokens.h"

namespace attnd::test {
namespace {

using Result = absl::StatusOr<AttentionResult>;
using Pending = std::future<Result>;
using Launches = std::vector<int64_t>;

const Operator kCausal = {.kind = Dense{.causal = true, .window = {8}}};

// kSmall moves 480 bytes a token.
constexpr int64_t kLongTokens = 9000;
constexpr int64_t kOversizeTokens = 14'000;

class EngineTest : public testing::Test {
 protected:
  void SetUp() override {
    auto gpu = std::make_unique<LazyGpu>();
    gpu_ = gpu.get();
    ASSERT_OK_AND_ASSIGN(
        engine_, Engine::Create(std::move(gpu),
                                {.pool_bytes = 16 * kMiB,
                                 .batch_bytes = 6 * kMiB,
                                 .max_call_bytes = 8 * kMiB,
                                 .max_bytes_in_flight = 32 * kMiB,
                                 .clock = clock_.AsClock(),
                                 .idle_clock = clock_.AsClock(),
                                 .hooks = {.on_fault = [this](const auto&) { ++faults_; }}}));
  }

  void TearDown() override {
    gpu_->Resume();
    for (Pending& blocker : blockers_) blocker.wait();
    EXPECT_EQ(engine_->bytes_in_flight(), 0);
  }

  std::string Create() { return engine_->sessions().Create({{kCausal, kSmall}})->id; }
  Tokens Random(int64_t count) { return Tokens::Random(kSmall, count, random_); }

  Result Step(const std::string& id, const Tokens& tokens, int64_t position = 0) {
    return engine_->Step({.entries = {{id, position}},
                          .q = tokens.q.view(),
                          .k = tokens.k.view(),
                          .v = tokens.v.view(),
                          .return_lse = true});
  }

  // Starts a step, and returns once it is on the device.
  Pending Launch(const std::string& id, const Tokens& tokens) {
    const size_t before = gpu_->counts().launches.size();
    Pending pending = std::async(std::launch::async, [=, this] { return Step(id, tokens); });
    WaitUntil([&] { return gpu_->counts().launches.size() > before; });
    return pending;
  }

  // Starts a call that cannot go to the device yet, and returns once it waits.
  Pending Queue(const std::function<Result()>& call) {
    const int64_t before = engine_->waiting_calls();
    Pending pending = std::async(std::launch::async, call);
    WaitUntil([&] { return engine_->waiting_calls() > before; });
    return pending;
  }

  Pending Queue(const std::string& id, const Tokens& tokens, int64_t position = 0) {
    return Queue([=, this] { return Step(id, tokens, position); });
  }

  void OccupyEverySlot() {
    for (Pending& earlier : blockers_) earlier.wait();
    gpu_->Hold();
    for (int i = 0; i < kBatchSlots; ++i) blockers_.push_back(Launch(Create(), Random(1)));
  }

  // Whether the result has the bits that these tokens get alone, on the CPU, in a new session.
  static testing::AssertionResult IsAsAlone(const Result& result, const Tokens& tokens) {
    if (!result.ok()) return testing::AssertionFailure() << result.status();
    const std::unique_ptr<Engine> alone =
        *Engine::Create(*OpenBackend("cpu", {.scratch_bytes = 16 * kMiB}),
                        {.pool_bytes = 4 * kMiB, .max_call_bytes = 8 * kMiB});
    const Result want =
        alone->Step({.entries = {{alone->sessions().Create({{kCausal, kSmall}})->id}},
                     .q = tokens.q.view(),
                     .k = tokens.k.view(),
                     .v = tokens.v.view(),
                     .return_lse = true});
    if (result->out == want->out && result->lse == want->lse) return testing::AssertionSuccess();
    return testing::AssertionFailure() << "the result differs";
  }

  std::mt19937 random_{7};
  FakeClock clock_;
  std::atomic<int> faults_ = 0;
  LazyGpu* gpu_ = nullptr;
  std::unique_ptr<Engine> engine_;
  std::vector<Pending> blockers_;
};

TEST_F(EngineTest, WhatQueuedWhileTheDeviceWasBusyIsOneLaunchWithOneCopyEachWay) {
  const int allocations = gpu_->counts().allocations;
  OccupyEverySlot();
  const std::vector<Tokens> tokens = {Random(1), Random(70), Random(0), Random(3)};
  std::vector<Pending> pending;
  pending.reserve(tokens.size());
  for (const Tokens& some : tokens) pending.push_back(Queue(Create(), some));
  gpu_->Resume();

  for (size_t i = 0; i < tokens.size(); ++i) EXPECT_TRUE(IsAsAlone(pending[i].get(), tokens[i]));
  const LazyGpu::Counts counts = gpu_->counts();
  EXPECT_EQ(counts.launches, (Launches{1, 1, 3}));
  EXPECT_EQ(counts.copies, (std::array{0, 2 * 3, 0}));
  EXPECT_EQ(counts.allocations, allocations);
}

TEST_F(EngineTest, ARefusedStepLeavesItsBatchMatesAlone) {
  gpu_->LimitLength(50);
  OccupyEverySlot();
  const Tokens first = Random(5);
  const Tokens last = Random(9);
  const std::string doomed = Create();
  const std::string too_long = Create();
  Pending misplaced = Queue(Create(), Random(2), /*position=*/3);
  Pending good = Queue(Create(), first);
  Pending deleted = Queue(doomed, Random(4));
  Pending unadmitted = Queue(too_long, Random(51));
  Pending also_good = Queue(Create(), last);
  ASSERT_OK(engine_->sessions().Delete({doomed}));
  gpu_->Resume();

  EXPECT_ERROR(misplaced.get(), kFailedPrecondition, "position 3");
  EXPECT_ERROR(deleted.get(), kNotFound, "deleted");
  EXPECT_ERROR(unadmitted.get(), kResourceExhausted, "scratch");
  EXPECT_TRUE(IsAsAlone(good.get(), first));
  EXPECT_TRUE(IsAsAlone(also_good.get(), last));
  EXPECT_EQ(gpu_->counts().launches.back(), 2);
  EXPECT_EQ(engine_->sessions().Get(too_long)->tokens, 0);
}

TEST_F(EngineTest, RecurrentStepsShareALaunchAndEachKeepsItsOwnStates) {
  const Operator op = {DeltaRule{.normalize_qk = true}};
  const auto step = [&](const std::string& id, int64_t position, const Tokens& tokens,
                        const std::optional<HostTensor>& state) {
    const ForwardInputs in = tokens.Views();
    return engine_->Step({.entries = {{id, position}},
                          .q = in.q,
                          .k = in.k,
                          .v = in.v,
                          .g = in.g,
                          .beta = in.beta,
                          .initial_state = ViewOf(state),
                          .return_state = true});
  };
  const auto create = [&] { return engine_->sessions().Create({{op, kSmallScan}})->id; };
  std::vector<std::string> together = {create(), create(), create(), create()};
  const std::vector<std::string> alone = {create(), create(), create(), create()};
  std::vector<int64_t> lengths(together.size());
  gpu_->LimitLength(70);

  EXPECT_ERROR(step(alone[0], 0, Tokens::Random(kSmallScan, /*with_beta=*/true, 71, random_), {}),
               kResourceExhausted, "scratch");

  // The second of each round loses its session, and so is refused once it is in the batch.
  for (const std::vector<int64_t>& round : {Launches{3, 2, 70, 1}, Launches{0, 1, 1, 65}}) {
    together[1] = create();
    OccupyEverySlot();
    std::vector<std::function<Result(const std::string&)>> steps;
    std::vector<Pending> pending;
    for (size_t i = 0; i < round.size(); ++i) {
      const Tokens tokens = Tokens::Random(kSmallScan, /*with_beta=*/true, round[i], random_);
      std::optional<HostTensor> state;
      if (lengths[0] == 0) state = RandomTensor(DType::kFloat32, {1, 3, 7, 5}, random_);
      steps.emplace_back(
          [=](const std::string& id) { return step(id, lengths[i], tokens, state); });
      pending.push_back(Queue([call = steps[i], id = together[i]] { return call(id); }));
    }
    ASSERT_OK(engine_->sessions().Delete({together[1]}));
    gpu_->Resume();
    for (Pending& one : pending) one.wait();
    EXPECT_EQ(gpu_->counts().launches.back(), round[0] > 0 ? 3 : 2);
    for (const size_t i : {0, 2, 3}) {
      ASSERT_OK_AND_ASSIGN(const AttentionResult got, pending[i].get());
      ASSERT_OK_AND_ASSIGN(const AttentionResult want, steps[i](alone[i]));
      EXPECT_TRUE(got.out == want.out && got.state == want.state) << i;
      lengths[i] += round[i];
    }
  }
}

TEST_F(EngineTest, ABackwardCallRunsForwardOnlyIfItMustAndItsWorkspaceCounts) {
  const Tokens tokens = Random(20);
  ASSERT_OK_AND_ASSIGN(const AttentionResult forward,
                       engine_->Forward({kCausal, tokens.Views(), /*return_lse=*/true}));
  BackwardRequest request{
      kCausal, tokens.Views(), {.d_out = forward.out->view(), .out = forward.out->view()}};
  ASSERT_OK_AND_ASSIGN(const AttentionResult recomputed, engine_->Backward(request));
  EXPECT_EQ(gpu_->counts().launches.size(), 3);

  // More than a slot holds.
  request.backward.lse = forward.lse->view();
  gpu_->WantWorkspace(7 * kMiB);
  ASSERT_OK_AND_ASSIGN(const AttentionResult given, engine_->Backward(request));
  EXPECT_EQ(gpu_->counts().launches.size(), 4);
  EXPECT_TRUE(IsNear(*given.d_k, *recomputed.d_k, kSmall.dtype));

  gpu_->WantWorkspace(8 * kMiB);
  EXPECT_ERROR(engine_->Backward(request), kResourceExhausted,
               "outputs and workspace take 8.0 MiB");
}

TEST_F(EngineTest, QueuedStepsOfOneSessionRunInOrder) {
  OccupyEverySlot();
  const std::string id = Create();
  std::vector<Pending> pending;
  pending.reserve(5);
  for (int position = 0; position < 5; ++position)
    pending.push_back(Queue(id, Random(1), position));
  gpu_->Resume();
  for (Pending& step : pending) EXPECT_OK(step.get());
  EXPECT_EQ(gpu_->counts().launches, Launches(kBatchSlots + 5, 1));
}

TEST_F(EngineTest, LongJobsCopyInWhileOneComputesAndAShortOneWaitsForThatAlone) {
  gpu_->Hold();
  const std::vector<Tokens> tokens = {Random(kLongTokens), Random(kLongTokens), Random(kLongTokens),
                                      Random(kLongTokens), Random(1)};
  std::vector<Pending> pending;
  pending.push_back(Launch(Create(), tokens[0]));
  const int copies_in = gpu_->counts().copies[0];
  for (int i = 1; i <= kSoloSlots; ++i) pending.push_back(Queue(Create(), tokens[i]));
  WaitUntil([&] { return gpu_->counts().copies[0] == kSoloSlots * copies_in; });
  pending.push_back(Launch(Create(), tokens.back()));
  EXPECT_EQ(gpu_->counts().launches.size(), 2);
  EXPECT_EQ(engine_->waiting_calls(), kSoloSlots);
  gpu_->Resume();

  for (size_t i = 0; i < tokens.size(); ++i) {
    const Result result = pending[i].get();
    ASSERT_TRUE(IsAsAlone(result, tokens[i]));
    EXPECT_EQ(result->times.kernel, LazyGpu::kKernelSeconds);
  }
}

TEST_F(EngineTest, ABatchIsTimedByEventsAndItsWaitByTheClock) {
  OccupyEverySlot();
  Pending pending = Queue(Create(), Random(2000));
  clock_.Advance(absl::Seconds(7));
  gpu_->Resume();
  const StageTimes times = pending.get().value().times;
  EXPECT_EQ(times.queue, 7);
  EXPECT_EQ(times.copy_in, LazyGpu::kCopySeconds);
  EXPECT_EQ(times.kernel, LazyGpu::kKernelSeconds);
  EXPECT_EQ(times.copy_out, LazyGpu::kCopySeconds);
  EXPECT_EQ(times.total, 7);
}

TEST_F(EngineTest, TensorsInBuffersAndInMessagesShareABatch) {
  OccupyEverySlot();
  const std::vector<Tokens> tokens = {Random(3), Random(5), Random(2)};
  ASSERT_OK_AND_ASSIGN(const BufferLease buffer, engine_->CreateBuffer(kMiB, MemoryKind::kDevice));
  const BufferRange k = {buffer.get().id, 1};
  const BufferRange out = {buffer.get().id, 1001};
  ASSERT_OK(engine_->WriteBuffer(k, absl::Cord(tokens[1].k.bytes)));
  Pending first = Queue(Create(), tokens[0]);
  Pending second = Queue([&] {
    return engine_->Step({.entries = {{Create()}},
                          .q = tokens[1].q.view(),
                          .k = TensorView{.shape = tokens[1].k.shape, .buffer = k},
                          .v = tokens[1].v.view(),
                          .return_lse = true,
                          .into = {.out = out}});
  });
  Pending third = Queue(Create(), tokens[2]);
  gpu_->Resume();

  Result result = second.get();
  ASSERT_OK(result);
  ASSERT_OK_AND_ASSIGN(const absl::Cord bytes, engine_->ReadBuffer(out, 5 * 4 * 12 * 4));
  result->out = {kSmall.dtype, result->out->shape, std::string(bytes)};
  EXPECT_TRUE(IsAsAlone(result, tokens[1]));
  EXPECT_TRUE(IsAsAlone(first.get(), tokens[0]));
  EXPECT_TRUE(IsAsAlone(third.get(), tokens[2]));
  EXPECT_EQ(gpu_->counts().launches.back(), 3);
}

TEST_F(EngineTest, ALongCallUsesDeviceBuffersInPlaceAndOutsideItsLimit) {
  ASSERT_OK_AND_ASSIGN(const BufferLease buffer,
                       engine_->CreateBuffer(32 * kMiB, MemoryKind::kDevice));
  const TensorView x = {.shape = {1, 5000, 4, 128}, .buffer = BufferRange{buffer.get().id, 0}};
  ForwardRequest request{
      .op = kCausal, .inputs = {x, x, x}, .into = {.out = BufferRange{buffer.get().id, 16 * kMiB}}};
  EXPECT_OK(engine_->Forward(request));
  EXPECT_EQ(gpu_->counts().copies, (std::array{0, 0, 0}));
  request.into.out->offset += 1;
  EXPECT_ERROR(engine_->Forward(request), kResourceExhausted, "take 9.8 MiB");
}

TEST_F(EngineTest, OversizeCallsTakeTurnsWhileOthersPass) {
  gpu_->Hold();
  const std::vector<Tokens> tokens = {Random(kOversizeTokens), Random(kOversizeTokens), Random(1)};
  Pending first = Launch(Create(), tokens[0]);
  Pending second = Queue(Create(), tokens[1]);
  Pending small = Launch(Create(), tokens[2]);
  EXPECT_EQ(engine_->waiting_calls(), 1);
  gpu_->Resume();
  EXPECT_TRUE(IsAsAlone(first.get(), tokens[0]));
  EXPECT_TRUE(IsAsAlone(second.get(), tokens[1]));
  EXPECT_TRUE(IsAsAlone(small.get(), tokens[2]));
}

TEST_F(EngineTest, PagesOfASessionDeletedInMidLaunchAreReusedOnlyAfterIt) {
  gpu_->Hold();
  const std::vector<Tokens> tokens = {Random(kLongTokens), Random(100)};
  const std::string doomed = Create();
  Pending running = Launch(doomed, tokens[0]);
  ASSERT_OK(engine_->sessions().Delete({doomed}));
  EXPECT_EQ(engine_->sessions().Usage().pool_free_bytes, 16 * kMiB);
  Pending heir = Launch(Create(), tokens[1]);
  gpu_->Resume();
  EXPECT_TRUE(IsAsAlone(heir.get(), tokens[1]));
  EXPECT_TRUE(IsAsAlone(running.get(), tokens[0]));
}

TEST_F(EngineTest, LongCallsFillOnlyTheirShareAndShortOnesStillGetIn) {
  OccupyEverySlot();
  const Tokens tokens = Random(kLongTokens);
  blockers_.push_back(Launch(Create(), tokens));
  for (int i = 0; i < 5; ++i) blockers_.push_back(Queue(Create(), tokens));
  const std::string refused = Create();
  const Result overloaded = Step(refused, tokens);
  EXPECT_ERROR(overloaded, kResourceExhausted, "overloaded");
  EXPECT_EQ(GetErrorInfo(overloaded.status()).reason, "OVERLOADED");

  blockers_.push_back(Queue(Create(), Random(1)));
  blockers_.push_back(Queue(Create(), Random(1)));
  gpu_->Resume();
  for (Pending& pending : std::exchange(blockers_, {})) EXPECT_OK(pending.get());
  EXPECT_OK(Step(refused, tokens));
}

TEST_F(EngineTest, CloseRefusesWhatWaitsAndFinishesWhatRuns) {
  OccupyEverySlot();
  const std::string id = Create();
  Pending waiting = Queue(id, Random(1));
  engine_->Close();
  EXPECT_ERROR(waiting.get(), kUnavailable, "shutting down");
  EXPECT_ERROR(Step(id, Random(1)), kUnavailable, "shutting down");
  EXPECT_EQ(engine_->sessions().Get(id)->tokens, 0);
  gpu_->Resume();
  for (Pending& pending : std::exchange(blockers_, {})) EXPECT_OK(pending.get());
}

TEST_F(EngineTest, CloseRefusesLongJobsWhetherOrNotTheyHaveASlot) {
  gpu_->Hold();
  const Tokens tokens = Random(kLongTokens);
  blockers_.push_back(Launch(Create(), tokens));
  std::vector<Pending> waiting;
  waiting.reserve(kSoloSlots + 1);
  for (int i = 0; i <= kSoloSlots; ++i) waiting.push_back(Queue(Create(), tokens));
  engine_->Close();
  for (Pending& pending : waiting) EXPECT_ERROR(pending.get(), kUnavailable, "shutting down");
}

TEST_F(EngineTest, ACopyThatFailsIsAFault) {
  ASSERT_OK_AND_ASSIGN(const BufferLease buffer, engine_->CreateBuffer(1, MemoryKind::kDevice));
  gpu_->Break(/*launches_too=*/false);
  EXPECT_ERROR(Step(Create(), Random(kLongTokens)), kInternal, "The device failed");
  EXPECT_ERROR(engine_->ReadBuffer({buffer.get().id}, 1), kInternal, "The device failed");
  EXPECT_EQ(faults_, 1);
}

TEST_F(EngineTest, AFaultInMidLaunchAnswersEveryCallAndIsReportedOnce) {
  OccupyEverySlot();
  Pending waiting = Queue(Create(), Random(1));
  gpu_->Break(/*launches_too=*/false);
  gpu_->Resume();
  for (Pending& running : std::exchange(blockers_, {})) {
    EXPECT_ERROR(running.get(), kInternal, "illegal memory access");
  }
  EXPECT_ERROR(waiting.get(), kUnavailable, "The device failed");
  EXPECT_EQ(faults_, 1);
}

TEST_F(EngineTest, ALaunchThatFailsIsAFaultToo) {
  gpu_->Break(/*launches_too=*/true);
  EXPECT_ERROR(Step(Create(), Random(1)), kInternal, "The device failed");
  EXPECT_ERROR(Step(Create(), Random(1)), kUnavailable, "The device failed");
  EXPECT_EQ(faults_, 1);
}

TEST(EngineStartTest, APoolThatCannotBeHadNamesItsFlag) {
  EXPECT_ERROR(Engine::Create(std::make_unique<LazyGpu>(),
                              {.pool_bytes = int64_t{1} << 52, .max_call_bytes = kMiB}),
               kResourceExhausted, "--pool-bytes");
}

TEST_F(EngineTest, AStopFreezesIdleSessionsAtOnceAndOthersWhenTheirStepEnds) {
  const std::string idle = Create();
  const std::string busy = Create();
  const std::string queued = Create();
  ASSERT_OK(Step(idle, Random(3)));
  gpu_->Hold();
  Pending launched = Launch(busy, Random(kLongTokens));
  Pending waiting = Queue(queued, Random(kLongTokens));
  // This fork has no step of its own, but shares the pages that are being written.
  const std::string fork = engine_->sessions().Fork({busy}).value().front().id;

  using Lengths = std::map<std::string, int64_t>;
  std::vector<Lengths> rounds;
  EXPECT_OK(engine_->SettleAll([&](const std::vector<SessionPtr>& sessions) {
    Lengths& round = rounds.emplace_back();
    for (const SessionPtr& one : sessions) round[one->id] = one->layers[0].progress().length;
    gpu_->Resume();
  }));
  EXPECT_EQ(rounds, (std::vector<Lengths>{{{idle, 3}, {queued, 0}},
                                          {{busy, kLongTokens}, {fork, kLongTokens}}}));
  EXPECT_OK(launched.get());
  EXPECT_ERROR(waiting.get(), kUnavailable, "shutting down");
}

TEST_F(EngineTest, AStopSettlesNoSessionWhoseStepFailed) {
  gpu_->Hold();
  Pending launched = Launch(Create(), Random(1));
  EXPECT_ERROR(engine_->SettleAll([&](const std::vector<SessionPtr>& sessions) {
    EXPECT_TRUE(sessions.empty());
    gpu_->Break(/*launches_too=*/false);
    gpu_->Resume();
  }),
               kInternal, "The device failed");
}

}  // namespace
}  // namespace attnd::test
