#include "server/engine/scheduler.h"

#include <array>
#include <cstdint>
#include <deque>
#include <memory>
#include <utility>
#include <vector>

#include "gtest/gtest.h"
#include "tests/support/time.h"
#include "tests/support/tokens.h"

namespace attnd::test {
namespace {

using Batch = std::vector<Job*>;

class SchedulerTest : public testing::Test {
 protected:
  SchedulerTest() {
    for (auto& session : sessions_) session = std::make_shared<SessionState>();
  }

  Job* Step(const std::vector<int>& sessions, int32_t layer = 0, int64_t bytes = 1) {
    CheckedStep step{
        .layers = {.index = layer}, .geometry = kSmall, .mode = {.attends = true, .stores = true}};
    for (const int session : sessions) step.layers.leases.emplace_back(sessions_[session], clock_);
    return Push({.work = std::move(step), .bytes = bytes});
  }

  Job* LongStep(int session, int64_t bytes = 1) {
    Job* job = Step({session}, 0, bytes);
    job->is_long = true;
    return job;
  }

  Job* Push(Job job) {
    scheduler_.Push(&jobs_.emplace_back(std::move(job)));
    return &jobs_.back();
  }

  Batch Next() { return scheduler_.NextBatch({}); }

  FakeClock time_;
  const Clock clock_ = time_.AsClock();
  std::array<std::shared_ptr<SessionState>, 8> sessions_;
  std::deque<Job> jobs_;
  Scheduler scheduler_{/*batch_bytes=*/100};
};

TEST_F(SchedulerTest, LikeStepsShareALaunchAcrossSessionsAndLayers) {
  const Batch all = {Step({0}, 0), Step({1, 2}, 5), Step({0}, 1)};
  EXPECT_EQ(Next(), all);
  EXPECT_EQ(Next(), Batch());
}

TEST_F(SchedulerTest, UnlikeJobsGoApartInOrderOfArrival) {
  const Batch jobs = {Step({0}), Step({1}), Step({2}), Step({3}), Step({4}),
                      Push({}),  Push({}),  Step({6}), Step({5})};
  std::get<CheckedStep>(jobs[1]->work).op.scale = 2;
  std::get<CheckedStep>(jobs[2]->work).geometry = kTuned;
  std::get<CheckedStep>(jobs[3]->work).mode.stores = false;
  jobs[4]->operand(TensorId::kLse).route = Route::kOut;
  jobs[7]->operand(TensorId::kState).route = Route::kOut;
  EXPECT_EQ(Next(), (Batch{jobs[0], jobs[8]}));
  for (int i = 1; i <= 7; ++i) EXPECT_EQ(Next(), Batch{jobs[i]}) << i;
}

TEST_F(SchedulerTest, ALayerIsNeverInABatchTwiceAndASessionKeepsItsOrder) {
  const Batch jobs = {Step({0}), Step({0, 1}), Step({1}, 3), Step({2})};
  EXPECT_EQ(Next(), (Batch{jobs[0], jobs[3]}));
  EXPECT_EQ(Next(), (Batch{jobs[1], jobs[2]}));
}

TEST_F(SchedulerTest, AShortStepWaitsForItsOwnSessionsLongOne) {
  const Batch jobs = {LongStep(0), Step({0}, 1)};
  EXPECT_EQ(Next(), Batch{jobs[0]});
  EXPECT_EQ(Next(), Batch{jobs[1]});
}

TEST_F(SchedulerTest, ABatchFitsItsSlot) {
  const Batch jobs = {Step({0}, 0, 60), Step({1}, 0, 60), Step({2}, 0, 40)};
  EXPECT_EQ(Next(), (Batch{jobs[0], jobs[2]}));
  EXPECT_EQ(Next(), Batch{jobs[1]});
}

TEST_F(SchedulerTest, ShortAndLongJobsTakeTurns) {
  const Batch backlog = {LongStep(0), LongStep(1), LongStep(2), LongStep(3)};
  Batch short_jobs = {Step({6}), Step({7})};
  for (Job* long_job : backlog) {
    EXPECT_EQ(Next(), short_jobs);
    short_jobs = {Step({6}), Step({7})};
    EXPECT_EQ(Next(), Batch{long_job});
  }
}

TEST_F(SchedulerTest, ShortJobsThatWaitedOutALongOneGoBeforeTheNext) {
  const Batch jobs = {LongStep(0), Step({0}, 1), Push({}), Push({}), Push({})};
  scheduler_.NoteLongJobEnded();
  Job* later = Push({});
  EXPECT_EQ(scheduler_.NextBatch({.for_short = false}), Batch());
  for (const int i : {2, 3, 4, 0, 1}) EXPECT_EQ(Next(), Batch{jobs[i]}) << i;
  EXPECT_EQ(Next(), Batch{later});
}

TEST_F(SchedulerTest, AJobThatCannotGoYetBlocksOnlyItsOwnSession) {
  const Batch jobs = {LongStep(0), LongStep(1, 101), Step({0}, 1), Step({2})};
  jobs[0]->is_ready = false;
  EXPECT_EQ(scheduler_.NextBatch({.for_short = false, .for_long = false}), Batch());
  EXPECT_EQ(scheduler_.NextBatch({.for_short = false}), Batch{jobs[1]});
  EXPECT_EQ(Next(), Batch{jobs[3]});
  EXPECT_EQ(Next(), Batch());
  jobs[0]->is_ready = true;
  EXPECT_EQ(scheduler_.NextBatch({.for_long = false}), Batch());
  EXPECT_EQ(Next(), Batch{jobs[0]});
  EXPECT_EQ(Next(), Batch{jobs[2]});
}

}  // namespace
}  // namespace attnd::test
