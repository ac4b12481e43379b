// What a crash, a silent client, a full disk and a faulty one may cost.

#include <sqlite3.h>

#include <chrono>
#include <filesystem>
#include <fstream>
#include <future>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "common/error_info.h"
#include "common/file.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "proto/wire/transport.h"
#include "tests/server/state_folder.h"
#include "tests/support/lazy_gpu.h"

namespace attnd::test {
namespace {

class CheckpointTest : public StateFolderFixture {
 protected:
  void SetUp() override { Start("lazy"); }

  // Changes the catalogue of a folder that no server has.
  void EditCatalogue(const std::string& sql) const {
    sqlite3* database = nullptr;
    ASSERT_EQ(sqlite3_open((state_ / "catalogue.db").c_str(), &database), SQLITE_OK);
    EXPECT_EQ(sqlite3_exec(database, sql.c_str(), nullptr, nullptr, nullptr), SQLITE_OK);
    sqlite3_close(database);
  }

  absl::Status PlainStep(const std::string& id, int64_t position, uint64_t version = 0) {
    v1::StepRequest step = StepOf(id, position, Random(1));
    step.mutable_entries(0)->set_version(version);
    v1::StepResponse response;
    return raw_->Call(wire::kStep, step, response);
  }

  absl::Status TryExport(const std::string& id) const {
    return client_->ExportSession(id, [](const absl::Cord&) { return absl::OkStatus(); });
  }

  const std::string first_chunk_ = state_ / "00000000.chunk";
};

TEST_F(CheckpointTest, ACrashLeavesEachSessionWholeAtItsLastSync) {
  const std::string want = Uninterrupted();
  const Client patient = Client::Connect(address()).value();
  Session synced = CreateHybrid(patient);
  Generate(synced, 0, 5);
  Session ahead = synced.Fork().value();
  ASSERT_OK(synced.SetClientState("conv"));
  for (const Session* session : {&synced, &ahead}) ASSERT_OK(session->Sync());
  const std::string snapshot = Export(*client_, ahead.id());
  Generate(ahead, 5, 8);  // Its first step replaces what the checkpoint holds.
  const std::string never_synced = CreateDense(1).Release();
  Session deleted = CreateDense(1);
  ASSERT_OK(deleted.Sync());
  const std::string deleted_id = deleted.id();
  ASSERT_OK(deleted.Close());

  Crash();
  Start("lazy");
  EXPECT_EQ(UsedBytes(), 0);
  EXPECT_EQ(client_->GetSession(synced.id()).value().client_state(), "conv");
  EXPECT_TRUE(Generate(synced, 5, 8) == want);
  for (const std::string& id : {never_synced, deleted_id}) {
    EXPECT_ERROR(client_->GetSession(id), kNotFound, "");
  }
  for (const absl::Status& refused : {ahead.Fork().status(), ahead.Sync(),
                                      ahead.Append(0, InputsOf(Random(1, kTuned))).status()}) {
    EXPECT_ERROR(refused, kFailedPrecondition, "took it back to its last checkpoint");
  }
  EXPECT_TRUE(Export(*client_, ahead.id()) == snapshot);
  Session resumed = client_->ResumeSession(ahead.id()).value();
  EXPECT_TRUE(Generate(resumed, 5, 8) == want);
}

TEST_F(CheckpointTest, OneWaitsForAStepThatARefusedOneHasOvertaken) {
  for (const bool is_stop : {false, true}) {
    SCOPED_TRACE(is_stop);
    auto lazy = std::make_unique<LazyGpu>();
    LazyGpu& gpu = *lazy;
    Start(std::move(lazy));
    const std::string id = CreateDense(10).Release();
    const size_t launches = gpu.counts().launches.size();
    gpu.Hold();
    auto step = std::async(std::launch::async, [&] { return PlainStep(id, 10); });
    WaitUntil([&] { return gpu.counts().launches.size() > launches; });
    EXPECT_EQ(GetErrorInfo(PlainStep(id, 99)).reason, "WRONG_POSITION");
    auto saved = std::async(std::launch::async, [&] {
      return is_stop ? server_->Save() : server_->engine().sessions().Sync(id);
    });
    EXPECT_EQ(saved.wait_for(std::chrono::milliseconds(200)), std::future_status::timeout);
    gpu.Resume();
    EXPECT_OK(step.get());
    EXPECT_OK(saved.get());
    const std::string want = Export(*client_, id);
    Crash();
    Start("cpu");
    EXPECT_TRUE(Export(*client_, id) == want);
  }
}

TEST_F(CheckpointTest, AClientWithNoVersionsGoesOnAfterACrashWithAnImportedCopy) {
  const std::string id = CreateDense(10).Release();
  ASSERT_OK(server_->engine().sessions().Sync(id));
  Crash();
  Start("cpu");
  EXPECT_ERROR(PlainStep(id, 10), kFailedPrecondition, "export the session, import that");
  EXPECT_OK(PlainStep(Import(*client_, Export(*client_, id)).value().Release(), 10));
}

TEST_F(CheckpointTest, APlainStubMustAcknowledgeACrashButNotAStop) {
  const std::string id = CreateDense(10).Release();
  Start("cpu");
  ASSERT_OK(PlainStep(id, 10));
  ASSERT_OK(server_->engine().sessions().Sync(id));
  ASSERT_OK(PlainStep(id, 10));
  Crash();
  // A stop in between doesn't make it forget.
  for (int start = 0; start < 2; ++start) {
    Start("cpu");
    EXPECT_EQ(GetErrorInfo(PlainStep(id, 11)).reason, "RECOVERED");
  }
  const v1::Layer layer = client_->GetSession(id).value().layers(0);
  EXPECT_TRUE(layer.recovered());
  EXPECT_OK(PlainStep(id, 11, layer.version()));
  EXPECT_OK(PlainStep(id, 12));
}

TEST_F(CheckpointTest, OneIsWrittenWhenASessionFallsIdleAndEveryMinuteWhileItIsBusy) {
  const std::string idle = CreateDense(100).Release();
  clock_.Advance(absl::Seconds(3));
  WaitUntil([&] { return Checkpoints() == 1; });
  Session busy = CreateDense(1);
  {
    const LeasedLayers in_a_step = server_->engine().sessions().Lease({busy.id()}, 0).value();
    WaitUntil([&] {
      clock_.Advance(absl::Seconds(2));
      absl::SleepFor(absl::Milliseconds(20));
      return Checkpoints() == 2;
    });
  }
  Crash();
  Start("cpu");
  EXPECT_EQ(client_->GetSession(idle).value().tokens(), 100);
  EXPECT_EQ(client_->GetSession(busy.id()).value().tokens(), 1);
}

TEST_F(CheckpointTest, OnlyWhatIsNewIsWrittenAndForksOnce) {
  Session session = CreateDense(20 * kPageTokens + 1);
  ASSERT_OK(session.Sync());
  ASSERT_OK(session.Append(0, InputsOf(Random(1))));
  for (int n = 0; n < 10; ++n) session.Fork().value().Release();
  session.Release();
  ASSERT_OK(server_->Save());
  EXPECT_EQ(Traffic().to_disk_bytes, (21 + 1) * page_bytes_);
  Start("cpu");
  EXPECT_EQ(Usage().state_used_bytes, 21 * page_bytes_);
  ASSERT_OK(server_->Save());
  EXPECT_EQ(Traffic().to_disk_bytes + Traffic().from_disk_bytes + Checkpoints(), 0);
}

TEST_F(CheckpointTest, ALayerThatFillsThePoolCanStillBeReplacedAfterOne) {
  options_.engine.pool_bytes = 4 * page_bytes_;
  Start("lazy");
  Session session = CreateDense(4 * kPageTokens);
  ASSERT_OK(session.Sync());
  ASSERT_OK(session.Replace(0, InputsOf(Random(4 * kPageTokens))));
  const Session fork = session.Fork().value();
  const std::string want = Export(*client_, fork.id());
  ASSERT_OK(session.Replace(0, InputsOf(Random(4 * kPageTokens))));
  EXPECT_TRUE(Export(*client_, fork.id()) == want);
}

TEST_F(CheckpointTest, ASilentClientFindsItsSessionOnDiskUntilItIsUnclaimedForTooLong) {
  const std::string want = Uninterrupted();
  Session session = CreateHybrid(*client_);
  Generate(session, 0, 5);
  const std::string id = session.Release();
  const std::string forgotten = CreateDense(1).Release();
  const v1::LayerSpec layer = LayerOf(Op(R"({"dense": {}})"), kSmall);
  const std::string timed = client_->CreateSession({layer}, absl::Minutes(10)).value().Release();
  clock_.Advance(absl::Hours(24 * 6));
  EXPECT_ERROR(client_->GetSession(timed), kNotFound, "");
  WaitUntil([&] { return UsedBytes() == 0; });
  const v1::Session parked = client_->GetSession(id).value();
  EXPECT_TRUE(parked.unclaimed());
  EXPECT_EQ(parked.disk_bytes(), parked.pool_bytes());

  Start("lazy");
  session = client_->ResumeSession(id).value();
  EXPECT_TRUE(Generate(session, 5, 8) == want);
  EXPECT_FALSE(client_->GetSession(id).value().unclaimed());
  clock_.Advance(absl::Hours(25));
  EXPECT_OK(session.Close());
  EXPECT_ERROR(client_->GetSession(forgotten), kNotFound, "");
  WaitUntil([&] { return Usage().state_used_bytes == 0; });
}

TEST_F(CheckpointTest, TheLongestUnclaimedGiveWayButOnlyToWhatThenFits) {
  options_.state_bytes = 10 * page_bytes_;
  options_.engine.sessions.max_sessions = 4;
  Start("cpu");
  std::vector<std::string> ids;
  for (int n = 0; n < 3; ++n) {
    ids.push_back(CreateDense(3 * kPageTokens).Release());
    clock_.Advance(absl::Hours(1));
  }
  WaitUntil([&] { return UsedBytes() == 0; });
  Session session = CreateDense(1);
  const absl::Status full = session.Append(0, InputsOf(Random(10 * kPageTokens))).status();
  EXPECT_ERROR(full, kResourceExhausted, "raise --state-bytes");
  EXPECT_EQ(Usage().unclaimed_sessions, 3);
  ASSERT_OK(session.Append(0, InputsOf(Random(2 * kPageTokens))));
  EXPECT_ERROR(client_->GetSession(ids[0]), kNotFound, "");
  for (int n = 0; n < 2; ++n) session.Fork().value().Release();
  EXPECT_ERROR(client_->GetSession(ids[1]), kNotFound, "");
  EXPECT_OK(client_->GetSession(ids[2]));
}

TEST_F(CheckpointTest, AnUnclaimedSessionGivesWayOnlyIfThatFreesPages) {
  options_.state_bytes = 10 * page_bytes_;
  Start("cpu");
  Session parent = CreateDense(6 * kPageTokens);
  const std::string fork = parent.Fork().value().Release();
  clock_.Advance(absl::Minutes(1));
  {
    Session pair = CreateDense(3 * kPageTokens);
    pair.Fork().value().Release();
    pair.Release();
  }
  const LeasedLayers claimed = server_->engine().sessions().Lease({parent.id()}, 0).value();
  clock_.Advance(absl::Hours(1));
  WaitUntil([&] { return Usage().unclaimed_sessions == 3 && UsedBytes() == 6 * page_bytes_; });
  Session session = CreateDense(kPageTokens);
  EXPECT_ERROR(session.Append(0, InputsOf(Random(4 * kPageTokens))), kResourceExhausted, "full");
  EXPECT_EQ(Usage().unclaimed_sessions, 3);
  EXPECT_OK(session.Append(0, InputsOf(Random(3 * kPageTokens))));
  EXPECT_EQ(Usage().unclaimed_sessions, 1);
  EXPECT_OK(client_->GetSession(fork));
}

TEST_F(CheckpointTest, NoneGivesWayToACallThatALaterLayerOrAnotherLimitRefuses) {
  const v1::LayerSpec layer = LayerOf(Op(R"({"dense": {}})"), kSmall);
  Session large = client_->CreateSession({layer, layer}).value();
  for (int i = 0; i < 2; ++i) ASSERT_OK(large.Append(i, InputsOf(Random(3 * kPageTokens))));
  const std::string snapshot = Export(*client_, large.id());
  ASSERT_OK(large.Close());
  options_.state_bytes = 5 * page_bytes_;
  options_.engine.sessions.max_sessions = 1;
  options_.engine.sessions.max_host_bytes = 64 * kKiB;
  Start("cpu");
  const std::string id = CreateDense(3 * kPageTokens).Release();
  clock_.Advance(absl::Hours(1));
  WaitUntil([&] { return UsedBytes() == 0; });
  EXPECT_ERROR(Import(*client_, snapshot), kResourceExhausted, "--state-bytes");
  EXPECT_ERROR(client_->CreateSession(std::vector(kMaxLayers, layer)), kResourceExhausted,
               "--session-host-bytes");
  EXPECT_OK(client_->GetSession(id));
}

TEST_F(CheckpointTest, NoneGivesWayToASnapshotUntilItHasProvedWhole) {
  options_.state_bytes = 5 * page_bytes_;
  Start("cpu");
  Session original = CreateDense(3 * kPageTokens);
  ASSERT_OK(original.SetClientState("conv"));
  const std::string whole = Export(*client_, original.id());
  const std::string id = original.Release();
  clock_.Advance(absl::Hours(1));
  WaitUntil([&] { return UsedBytes() == 0; });
  std::string flipped = whole;
  flipped[whole.size() / 2] ^= 1;
  for (const std::string& bad : {flipped, whole.substr(0, whole.size() / 2), whole + "x"}) {
    EXPECT_ERROR(Import(*client_, bad), kInvalidArgument, "cannot be loaded");
    EXPECT_OK(client_->GetSession(id));
  }
  const Session copy = Import(*client_, whole).value();
  EXPECT_ERROR(client_->GetSession(id), kNotFound, "");
  EXPECT_TRUE(Export(*client_, copy.id()) == whole);
  EXPECT_FALSE(std::filesystem::exists(state_ / "spool-1"));
}

TEST_F(CheckpointTest, SpoolsDoNotWaitForEachOtherAndTogetherAreBounded) {
  options_.state_bytes = 5 * page_bytes_;
  Start("cpu");
  const auto spool = [this](int64_t pages, absl::FunctionRef<absl::Status()> meanwhile) {
    const absl::Cord bytes(absl::StrCat(pages));
    const auto write = [&](ByteSink file) {
      EXPECT_OK(file(bytes));
      return meanwhile();
    };
    return server_->engine().sessions().storage()->Spool(pages * page_bytes_, write,
                                                         [&](ByteSource file) {
                                                           EXPECT_EQ(file().value(), bytes);
                                                           return absl::OkStatus();
                                                         });
  };
  const auto nothing = [] { return absl::OkStatus(); };
  EXPECT_ERROR(spool(4, [&] { return spool(2, nothing); }), kResourceExhausted, "other imports");
  EXPECT_OK(spool(3, [&] { return spool(2, nothing); }));
}

TEST_F(CheckpointTest, AReplacementNeedsRoomBesideItsCheckpointButATruncationMakesRoom) {
  options_.state_bytes = 6 * page_bytes_;
  Start("cpu");
  Session session = CreateDense(4 * kPageTokens);
  ASSERT_OK(session.Sync());
  const Tokens tokens = Random(4 * kPageTokens);
  EXPECT_ERROR(session.Replace(0, InputsOf(tokens)), kResourceExhausted, "folder is full");
  ASSERT_OK(session.Truncate(0));
  EXPECT_OK(session.Append(0, InputsOf(tokens)));
}

TEST_F(CheckpointTest, AnOldCheckpointGivesWayToANewOne) {
  options_.state_bytes = 8 * page_bytes_;
  Start("cpu");
  Session session = CreateDense(4 * kPageTokens);
  ASSERT_OK(session.Sync());
  ASSERT_OK(session.Replace(0, InputsOf(Random(4 * kPageTokens))));
  EXPECT_OK(session.Append(0, InputsOf(Random(4 * kPageTokens))));
  EXPECT_ERROR(session.Append(0, InputsOf(Random(1))), kResourceExhausted, "folder is full");
}

TEST_F(CheckpointTest, WritesThatFailAreReportedAndCostNothingOnceTheDiskIsBack) {
  Session session = CreateDense(kPageTokens);
  ASSERT_OK(session.Sync());
  ASSERT_OK(session.Append(0, InputsOf(Random(1))));
  // The first limit tears the new page, and the second fails only the catalogue's log.
  for (const int64_t limit : {page_bytes_ + 100, 2 * page_bytes_}) {
    const absl::Status failed = WithWritesFailingAt(limit, [&] { return session.Sync(); });
    const absl::Status kept =
        WithWritesFailingAt(limit, [&] { return client_->DeleteSessions({session.id()}); });
    EXPECT_EQ(GetErrorInfo(failed).reason, "DISK_FAILED");
    EXPECT_ERROR(failed, kResourceExhausted, limit < 2 * page_bytes_ ? ".chunk" : "catalogue");
    EXPECT_ERROR(kept, kResourceExhausted, "catalogue");
  }
  const std::string want = Export(*client_, session.id());
  ASSERT_OK(session.Sync());
  EXPECT_EQ(Usage().state_used_bytes, 2 * page_bytes_);
  Crash();
  Start("cpu");
  EXPECT_TRUE(Export(*client_, session.id()) == want);
}

TEST_F(CheckpointTest, AStopThatCannotWriteSaysSoAndKeepsTheLastCheckpoint) {
  const std::string unchanged = CreateDense(1).Release();
  Session changed = CreateDense(kPageTokens);
  ASSERT_OK(server_->engine().sessions().Sync(unchanged));
  ASSERT_OK(changed.Sync());
  ASSERT_OK(changed.Append(0, InputsOf(Random(1))));
  std::filesystem::rename(first_chunk_, folder_ / "away");
  EXPECT_ERROR(server_->Stop(absl::ZeroDuration()), kDataLoss, "1 of the sessions");
  EXPECT_THAT(TakeLosses(), testing::ElementsAre(testing::HasSubstr(changed.id() + " is not")));
  std::filesystem::rename(folder_ / "away", first_chunk_);
  Start("cpu");
  EXPECT_FALSE(client_->GetSession(unchanged).value().layers(0).recovered());
  EXPECT_TRUE(client_->GetSession(changed.id()).value().layers(0).recovered());
  EXPECT_EQ(client_->GetSession(changed.id()).value().tokens(), kPageTokens);
}

TEST_F(CheckpointTest, APageThatIsTornOrNeverArrivedCostsOnlyThoseWhoHoldIt) {
  Session whole = CreateDense(2 * kPageTokens);
  Session shorter = whole.Fork().value();
  ASSERT_OK(shorter.Sync());
  const std::string want = Export(*client_, shorter.id());
  const std::string before = ReadFile(first_chunk_).value();
  ASSERT_OK(whole.Append(0, InputsOf(Random(kPageTokens))));
  const std::string longer = whole.Fork().value().Release();
  server_ = nullptr;
  const std::string after = ReadFile(first_chunk_).value();
  const size_t half = 2 * page_bytes_ + page_bytes_ / 2;

  for (const std::string& bytes :
       {before, after.substr(0, half) + before.substr(half), after.substr(0, half)}) {
    ASSERT_OK(WriteFile(first_chunk_, {bytes}));
    Start("lazy");
    EXPECT_TRUE(Export(*client_, shorter.id()) == want);
    EXPECT_EQ(GetErrorInfo(PlainStep(whole.id(), 3 * kPageTokens)).reason, "SESSION_DAMAGED");
    EXPECT_ERROR(TryExport(longer), kDataLoss, "00000000.chunk");
    EXPECT_THAT(TakeLosses(),
                testing::ElementsAre(testing::HasSubstr(whole.id()), testing::HasSubstr(longer)));
    server_ = nullptr;
  }
  Start("lazy");
  Session cut = client_->ResumeSession(longer).value();
  ASSERT_OK(cut.Truncate(2 * kPageTokens));
  EXPECT_OK(cut.Append(0, InputsOf(Random(1))));
}

TEST_F(CheckpointTest, ACommitThatIsTornOrNeverArrivedLeavesTheOneBefore) {
  const std::filesystem::path log = state_ / "catalogue.db-wal";
  for (const int quarters : {0, 1, 3}) {
    Session session = CreateDense(kPageTokens);
    ASSERT_OK(session.Sync());
    const std::string want = Export(*client_, session.id());
    const uintmax_t before = std::filesystem::file_size(log);
    ASSERT_OK(session.Append(0, InputsOf(Random(kPageTokens))));
    ASSERT_OK(session.Sync());
    const std::string id = session.Release();
    Crash();
    std::filesystem::resize_file(
        log, before + (std::filesystem::file_size(log) - before) * quarters / 4);
    Start("cpu");
    EXPECT_TRUE(Export(*client_, id) == want);
  }
}

TEST_F(CheckpointTest, AReadThatFailsCostsNothingOnceTheDiskIsBack) {
  const std::string id = CreateDense(kPageTokens).Release();
  const std::string want = Export(*client_, id);
  Start("lazy");
  std::filesystem::rename(first_chunk_, folder_ / "away");
  std::filesystem::create_directory(first_chunk_);
  EXPECT_EQ(GetErrorInfo(PlainStep(id, kPageTokens)).reason, "DISK_FAILED");
  std::filesystem::remove(first_chunk_);
  std::filesystem::rename(folder_ / "away", first_chunk_);
  EXPECT_TRUE(Export(*client_, id) == want);
}

TEST_F(CheckpointTest, AHandleWhoseClientStateWasLostIsRefusedUntilItSetsItAgain) {
  client_options_.retry = absl::Minutes(1);
  Start("cpu");
  Session session = CreateDense(1);
  ASSERT_OK(session.SetClientState("synced"));
  ASSERT_OK(session.Sync());
  ASSERT_OK(session.SetClientState("lost"));
  Crash();
  Start("cpu");
  for (const absl::Status& refused : {session.Sync(), session.Fork().status(), session.Truncate(0),
                                      session.Append(0, InputsOf(Random(1))).status()}) {
    EXPECT_EQ(GetErrorInfo(refused).reason, "CLIENT_STATE_LOST");
  }
  ASSERT_OK(session.SetClientState("again"));
  EXPECT_OK(session.Append(0, InputsOf(Random(1))));
}

TEST_F(CheckpointTest, APrefixWithADamagedPageIsFoundNoMore) {
  options_.engine.prefix_bytes = 10 * page_bytes_;
  Start("cpu");
  Session session = CreateDense(kPageTokens);
  const std::string first(kPageTokens * kTokenHashBytes, 'a');
  const std::string both = first + std::string(first.size(), 'b');
  const std::string id = session.id();
  SessionStore& store = server_->engine().sessions();
  ASSERT_TRUE(store.KeepPrefix({.session_id = id, .hashes = first}).value());
  ASSERT_OK(session.Append(0, InputsOf(Random(kPageTokens))));
  ASSERT_TRUE(store.KeepPrefix({.session_id = id, .hashes = both, .only_whole = true}).value());
  session.Release();
  clock_.Advance(absl::Minutes(20));
  WaitUntil([&] { return UsedBytes() == 0; });
  std::fstream(first_chunk_).seekp(page_bytes_).write("damaged", 7);

  const auto find = [&] { return store.FindPrefix(both, std::nullopt).value().value(); };
  EXPECT_EQ(GetErrorInfo(PlainStep(find().id, 2 * kPageTokens)).reason, "SESSION_DAMAGED");
  EXPECT_THAT(TakeLosses(), testing::SizeIs(1));
  EXPECT_OK(PlainStep(find().id, kPageTokens));
}

TEST_F(CheckpointTest, ADamagedRowCostsOnlyItsSessions) {
  const std::vector<std::string> ids = {CreateDense(1).Release(), CreateDense(1).Release(),
                                        CreateDense(1).Release()};
  const std::string want = Export(*client_, ids[2]);
  server_ = nullptr;
  EditCatalogue(
      "UPDATE pages SET checksum = 1 WHERE slot = 0; UPDATE sessions SET checkpoint = "
      "substr(checkpoint, 2) WHERE id = '" +
      ids[1] + "'");
  Start("cpu");
  EXPECT_THAT(TakeLosses(), testing::UnorderedElementsAre(testing::HasSubstr(ids[0] + " is lost"),
                                                          testing::HasSubstr(ids[1] + " is lost")));
  EXPECT_EQ(Usage().sessions, 1);
  EXPECT_TRUE(Export(*client_, ids[2]) == want);
}

TEST_F(CheckpointTest, ACatalogueThatIsNewerOrUnreadableStopsTheStartAndIsLeftAlone) {
  const std::string id = CreateDense(1).Release();
  server_ = nullptr;
  const std::string file = state_ / "catalogue.db";
  const std::string good = ReadFile(file).value();
  const auto start = [this] {
    return Server::Start(OpenBackend("cpu", {.scratch_bytes = kMiB}).value(), options_).status();
  };
  EditCatalogue("PRAGMA user_version = 3");
  EXPECT_ERROR(start(), kFailedPrecondition, "newer server");
  ASSERT_OK(WriteFile(file, {std::string(good.size(), 'x')}));
  EXPECT_ERROR(start(), kResourceExhausted, "not a database");
  std::filesystem::remove(file);
  EXPECT_ERROR(start(), kFailedPrecondition, "missing or empty");
  ASSERT_OK(WriteFile(file, {good}));
  Start("cpu");
  EXPECT_OK(PlainStep(id, 1));
}

}  // namespace
}  // namespace attnd::test
