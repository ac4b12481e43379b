// Sessions that wait out a restart go on with the same bits, and no fault costs more than it must.

#include <sys/stat.h>

#include <csignal>
#include <filesystem>
#include <future>
#include <map>
#include <string>
#include <vector>

#include "common/file.h"
#include "common/text.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "server/rpc/snapshot.h"
#include "tests/server/hybrid.h"
#include "tests/support/lazy_gpu.h"
#include "tests/support/process.h"

namespace attnd::test {
namespace {

class StateDirTest : public HybridFixture {
 protected:
  std::string FileOf(const std::string& id) const { return folder_ / ("state/" + id + ".session"); }

  std::vector<std::string> Files() const {
    std::vector<std::string> names;
    for (const auto& file : std::filesystem::directory_iterator(folder_ / "state"))
      names.push_back(file.path().filename());
    return names;
  }

  StateDirTest() {
    options_.listen = {{.path = folder_ / "attnd.sock"}};
    options_.state_dir = folder_ / "state";
    options_.report_loss = [this](const absl::Status& loss) {
      losses_.emplace_back(loss.message());
    };
  }

  void TearDown() override { server_ = nullptr; }

  const TempFolder folder_;
  std::vector<std::string> losses_;
};

class RestartTest : public StateDirTest, public testing::WithParamInterface<std::string> {
 protected:
  void SetUp() override { Start(GetParam()); }
};

ATTND_ON_EVERY_DEVICE(RestartTest);

TEST_P(RestartTest, AClientRidesOutARestartWithTheSameBits) {
  const std::string want = Uninterrupted();
  for (const Path path : {Path::kInline, Path::kSharedMemory}) {
    ASSERT_NO_FATAL_FAILURE(Start(GetParam()));
    const Client client =
        Client::Connect(address(), {.fastest = path, .large_bytes = 50'000}).value();
    Session session = CreateHybrid(client);
    Generate(session, 0, 5);
    ASSERT_OK(server_->Stop(absl::ZeroDuration()));
    EXPECT_EQ(Files(), std::vector{session.id() + ".session"});
    auto rest = std::async(std::launch::async, [&] { return Generate(session, 5, 8); });
    Start(GetParam());
    EXPECT_TRUE(rest.get() == want);
    EXPECT_TRUE(Files().empty());
  }
  EXPECT_TRUE(losses_.empty());
}

TEST_F(StateDirTest, ADeleteWaitsOutARestart) {
  Start("cpu");
  const Client client = Client::Connect(address()).value();
  Session session = CreateHybrid(client);
  const std::string other = CreateHybrid(client).Release();
  server_ = nullptr;
  auto closed = std::async(std::launch::async, [&] { return session.Close(); });
  auto deleted = std::async(std::launch::async, [&] { return client.DeleteSessions({other}); });
  EXPECT_EQ(closed.wait_for(std::chrono::milliseconds(200)), std::future_status::timeout);
  Start("cpu");
  EXPECT_OK(closed.get());
  EXPECT_OK(deleted.get());
  EXPECT_EQ(client.GetServerInfo().value().sessions(), 0);
}

TEST_F(StateDirTest, NothingBuildsOnAStepThatGotNoAnswer) {
  Start("cpu");
  Session session = CreateHybrid(*client_);
  const Tokens tokens = Random(5, kTuned);
  ASSERT_OK(session.Append(0, InputsOf(tokens)));
  server_ = nullptr;
  EXPECT_ERROR(session.Replace(0, InputsOf(tokens)), kUnavailable, "");
  Start("cpu");
  for (const absl::Status& refused :
       {session.Append(0, InputsOf(tokens)).status(), session.Truncate(1, {0}),
        session.Append(0, {.q = tokens.q.view()}).status(), session.Fork().status()}) {
    EXPECT_ERROR(refused, kFailedPrecondition, "at position 0 got no answer");
  }
  WaitUntil([&] { return session.Replace(0, InputsOf(tokens)).ok(); });
  EXPECT_OK(session.Fork());
}

TEST_F(StateDirTest, ARefusedRetrySaysNothingOfTheFirstTry) {
  Start("cpu");
  const Client client = Client::Connect(address()).value();
  Session session = CreateHybrid(client);
  const Tokens tokens = Random(5, kTuned);
  const Tokens fewer = Random(4, kTuned);
  ASSERT_OK(session.Append(0, InputsOf(tokens)));
  StepInputs wrong = InputsOf(tokens);
  wrong.v = fewer.v.view();
  EXPECT_ERROR(session.Replace(0, wrong), kInvalidArgument, "");
  EXPECT_OK(session.Fork());

  server_ = nullptr;
  auto retried = std::async(std::launch::async, [&] { return session.Replace(0, wrong); });
  EXPECT_EQ(retried.wait_for(std::chrono::milliseconds(200)), std::future_status::timeout);
  Start("cpu");
  EXPECT_ERROR(retried.get(), kInvalidArgument, "");
  EXPECT_ERROR(session.Fork(), kFailedPrecondition, "at position 0 got no answer");
}

TEST_P(RestartTest, ForksShareTheirPagesAgainAndStayApart) {
  const std::string want = Uninterrupted();
  Session session = CreateHybrid(*client_);
  Generate(session, 0, 5);
  std::vector<std::string> ids(6);
  for (std::string& id : ids) id = session.Fork().value().Release();
  Session ahead = session.Fork().value();
  Generate(ahead, 5, 7);
  const int64_t used = UsedBytes();
  ahead.Release();
  session.Release();

  ASSERT_NO_FATAL_FAILURE(Start(GetParam()));
  EXPECT_EQ(UsedBytes(), used);
  for (const std::string& id : ids) {
    session = client_->ResumeSession(id).value();
    EXPECT_TRUE(Generate(session, 5, 8) == want);
  }
}

// Files load in no set order, so there are several of each kind.
TEST_P(RestartTest, AForkThatSavedLessOfASharedPageTakesNothingFromTheOthers) {
  std::map<std::string, std::string> snapshots;
  for (int pair = 0; pair < 8; ++pair) {
    Session whole = CreateHybrid(*client_);
    Generate(whole, 0, 2);
    Session cut = whole.Fork().value();
    ASSERT_OK(cut.Truncate(140, {0}));
    ASSERT_OK(cut.Truncate(9, {2}));
    for (const std::string& id : {whole.Release(), cut.Release()}) {
      snapshots[id] = Export(*client_, id);
    }
  }
  // What fitted a pool fits it again, even with not a byte to spare.
  options_.engine.pool_bytes = UsedBytes();
  ASSERT_NO_FATAL_FAILURE(Start(GetParam()));
  for (const auto& [id, snapshot] : snapshots) EXPECT_TRUE(Export(*client_, id) == snapshot);
}

TEST_F(StateDirTest, PagesOfSeveralSizesFitThePoolThatTheyFilled) {
  Start("cpu");
  for (const int32_t dim : {2, 4, 6, 8, 10}) {
    const Geometry narrow{.dtype = DType::kFloat16,
                          .query_heads = 1,
                          .kv_heads = 1,
                          .key_dim = dim,
                          .value_dim = dim};
    Session session = client_->CreateSession({LayerOf(Op(R"({"dense": {}})"), narrow)}).value();
    const Tokens tokens = Random(int64_t{211} * kPageTokens, narrow);
    ASSERT_OK(session.Append(0, {.k = tokens.k.view(), .v = tokens.v.view()}));
    session.Release();
  }
  options_.engine.pool_bytes = UsedBytes();
  ASSERT_NO_FATAL_FAILURE(Start("cpu"));
  EXPECT_EQ(client_->GetServerInfo().value().sessions(), 5);
}

TEST_F(StateDirTest, TheSaveWaitsOnlyForASessionsOwnStepAndNothingChangesMeanwhile) {
  auto lazy = std::make_unique<LazyGpu>();
  LazyGpu& gpu = *lazy;
  Start(std::move(lazy));
  Session idle = CreateHybrid(*client_);
  Generate(idle, 0, 1);  // Its stream stays open.
  const std::string want = Export(*client_, idle.id());
  Session busy = CreateHybrid(*client_);
  const Tokens tokens = Random(75, kTuned);
  const size_t launches = gpu.counts().launches.size();
  gpu.Hold();
  auto step = std::async(std::launch::async, [&] { return busy.Append(0, InputsOf(tokens)); });
  WaitUntil([&] { return gpu.counts().launches.size() > launches; });

  auto saved = std::async(std::launch::async, [&] { return server_->Save(); });
  WaitUntil([&] { return std::filesystem::exists(FileOf(idle.id())); });
  EXPECT_FALSE(std::filesystem::exists(FileOf(busy.id())));
  // None of these would be in the files, so none may seem to succeed.
  for (const absl::Status& refused :
       {idle.Fork().status(), idle.Truncate(1, {0}), client_->DeleteSessions({idle.id()}),
        Import(*client_, want).status(), idle.Append(0, InputsOf(tokens)).status()}) {
    EXPECT_FALSE(refused.ok());
  }
  clock_.Advance(absl::Hours(1));
  gpu.Resume();
  EXPECT_OK(step.get());
  EXPECT_OK(saved.get());
  const std::string stepped = Export(*client_, busy.id());

  Start("cpu");
  EXPECT_EQ(client_->GetServerInfo().value().sessions(), 2);
  EXPECT_TRUE(Export(*client_, idle.id()) == want);
  EXPECT_TRUE(Export(*client_, busy.id()) == stepped);
  EXPECT_TRUE(losses_.empty());
}

TEST_F(StateDirTest, AServerWaitsForItsDefaultFolderUntilTheLastHasEnded) {
  options_.state_dir_is_default = true;
  Start("cpu");
  const std::string id = CreateHybrid(*client_).Release();
  ASSERT_OK(server_->Save());
  auto next = std::async(std::launch::async,
                         [&] { return Server::Start(std::make_unique<LazyGpu>(), options_); });
  EXPECT_EQ(next.wait_for(std::chrono::milliseconds(200)), std::future_status::timeout);
  server_ = nullptr;
  ASSERT_OK_AND_ASSIGN(server_, next.get());
  EXPECT_OK(server_->engine().sessions().Get(id));
}

TEST_F(StateDirTest, TheDefaultFolderKeepsWhatDoesNotFitForALaterStart) {
  options_.state_dir_is_default = true;
  Start("cpu");
  std::map<std::string, std::string> snapshots;
  for (int turn = 0; turn < 3; ++turn) {
    Session session = CreateHybrid(*client_);
    Generate(session, turn * 3, turn * 3 + 1);
    const std::string id = session.Release();
    snapshots[id] = Export(*client_, id);
  }
  const ServerOptions roomy = options_;
  for (const bool lacks_pages : {true, false}) {
    options_ = roomy;
    if (lacks_pages) {
      options_.engine.pool_bytes = 64 * kKiB;
    } else {
      options_.engine.sessions.max_sessions = 1;
    }
    ASSERT_NO_FATAL_FAILURE(Start("cpu"));
    const size_t kept = lacks_pages ? 3 : 2;
    EXPECT_EQ(Files().size(), kept);
    EXPECT_THAT(
        std::exchange(losses_, {}),
        testing::AllOf(testing::SizeIs(kept), testing::Each(testing::HasSubstr("is kept"))));
  }
  options_ = roomy;
  ASSERT_NO_FATAL_FAILURE(Start("cpu"));
  for (const auto& [id, snapshot] : snapshots) EXPECT_TRUE(Export(*client_, id) == snapshot);
}

TEST_F(StateDirTest, OnlyItsOwnDraftsAreRemovedAndEachIsALoss) {
  const std::string id = "test." + std::string(32, 'a');
  const std::string pipe = "test." + std::string(32, 'b');
  std::filesystem::create_directory(folder_ / "state");
  const std::vector<std::string> kept = {"my.session.partial-1", id + ".session.partial-1.bak"};
  for (const std::string& name : {kept[0], kept[1], id + ".session.partial-12"}) {
    ASSERT_OK(WriteFile(folder_ / ("state/" + name), {"bytes"}));
  }
  ASSERT_EQ(mkfifo(FileOf(pipe).c_str(), S_IRWXU), 0);
  Start("cpu");
  EXPECT_THAT(Files(), testing::UnorderedElementsAre(kept[0], kept[1], pipe + ".session.damaged"));
  EXPECT_THAT(losses_, testing::ElementsAre(testing::HasSubstr(id + " is lost"),
                                            testing::HasSubstr("not a regular file")));
}

TEST_F(StateDirTest, DamagedMarksCostOneForkEvenInAFullPool) {
  options_.engine.pool_bytes = 3 * PageBytes({}, kSmall);
  Start("cpu");
  Session session = client_->CreateSession({LayerOf(Op(R"({"dense": {}})"), kSmall)}).value();
  ASSERT_OK(session.Append(0, InputsOf(Random(3 * kPageTokens))));
  const std::string want = Export(*client_, session.id());
  std::vector<std::string> ids(9);
  for (std::string& id : ids) id = session.Fork().value().Release();
  ASSERT_OK(session.Close());
  server_ = nullptr;

  // All but one, so that some are likely to be read before it and some after.
  const std::string intact = ReadFile(FileOf(ids[0])).value();
  std::string damaged = intact;
  damaged[intact.find_first_not_of(' ', intact.find("]}}") + 3) + 7] ^= 1;
  for (size_t i = 1; i < ids.size(); ++i) ASSERT_OK(WriteFile(FileOf(ids[i]), {damaged}));
  Start("cpu");
  EXPECT_TRUE(Export(*client_, ids[0]) == want);
  EXPECT_EQ(losses_.size(), 8);
  for (const std::string& loss : losses_) EXPECT_PRED2(Contains, loss, "checksum");

  // A client's marks count for nothing.
  ASSERT_OK(server_->Save());
  const std::string whole = ReadFile(FileOf(ids[0])).value();
  Start("cpu");
  EXPECT_ERROR(Import(*client_, whole), kResourceExhausted, "The pool is full");
  ASSERT_OK(client_->DeleteSessions({ids[0]}));
  EXPECT_TRUE(Export(*client_, Import(*client_, whole).value().id()) == want);
  EXPECT_ERROR(Import(*client_, intact), kInvalidArgument, "export the session");
}

TEST_F(StateDirTest, SharedPagesAreSavedOnceAndDamageCostsOnlyThoseWhoHoldThePage) {
  Start("cpu");
  Session session = client_->CreateSession({LayerOf(Op(R"({"dense": {}})"), kSmall)}).value();
  ASSERT_OK(session.Append(0, InputsOf(Random(30 * kPageTokens))));
  std::map<std::string, std::string> shorter;
  for (int i = 0; i < 10; ++i) {
    Session fork = session.Fork().value();
    ASSERT_OK(fork.Truncate(29 * kPageTokens));
    ASSERT_OK(fork.Append(0, InputsOf(Random(1))));
    const std::string id = fork.Release();
    shorter[id] = Export(*client_, id);
  }
  const std::vector<std::string> whole = {session.Fork().value().Release(), session.Release()};
  const std::string snapshot = Export(*client_, whole[0]);
  const int64_t used = UsedBytes();
  server_ = nullptr;

  // The snapshot ends with the last page's values, which only two sessions hold, and a checksum.
  const std::string last_values = snapshot.substr(snapshot.size() - 48, 32);
  int64_t saved = 0;
  for (const std::string& name : Files()) {
    std::string bytes = ReadFile(folder_ / ("state/" + name)).value();
    saved += std::ssize(bytes);
    if (const size_t at = bytes.find(last_values); at != std::string::npos) bytes[at] ^= 1;
    ASSERT_OK(WriteFile(folder_ / ("state/" + name), {bytes}));
  }
  EXPECT_LT(saved, used + 12 * 4 * kKiB);
  Start("cpu");
  for (const auto& [id, want] : shorter) EXPECT_TRUE(Export(*client_, id) == want);
  for (const std::string& id : whole) EXPECT_ERROR(client_->GetSession(id), kNotFound, "");
  EXPECT_THAT(losses_, testing::AllOf(testing::SizeIs(2),
                                      testing::Each(testing::HasSubstr("shares is damaged"))));
}

// As the first release saved them.
TEST_F(StateDirTest, ForksThatWereEachSavedWholeShareTheirPagesAgain) {
  Start("cpu");
  Session session = CreateHybrid(*client_);
  Generate(session, 0, 2);
  const std::vector<std::string> ids = {session.Fork().value().Release(), session.Release()};
  const std::string want = Export(*client_, ids[0]);
  const int64_t used = UsedBytes();
  Engine& engine = server_->engine();
  for (const std::string& id : ids) {
    const DetachedSession frozen = engine.Freeze(id).value();
    ASSERT_OK(WriteFile(FileOf(id), [&](ByteSink sink) {
      return rpc::WriteSnapshot(engine, *frozen, sink, std::string(32, 'a'));
    }));
  }
  ASSERT_OK(client_->DeleteSessions(ids));
  ASSERT_NO_FATAL_FAILURE(Start("cpu"));
  EXPECT_EQ(UsedBytes(), used);
  for (const std::string& id : ids) EXPECT_TRUE(Export(*client_, id) == want);
}

TEST_F(StateDirTest, AForkThatIsKeptForALaterStartKeepsItsSharedPages) {
  options_.state_dir_is_default = true;
  Start("cpu");
  Session session = CreateHybrid(*client_);
  Generate(session, 0, 2);
  const std::vector<std::string> ids = {session.Fork().value().Release(), session.Release()};
  const std::string want = Export(*client_, ids[0]);
  for (const int room : {1, 2}) {
    options_.engine.sessions.max_sessions = room;
    ASSERT_NO_FATAL_FAILURE(Start("cpu"));
  }
  for (const std::string& id : ids) EXPECT_TRUE(Export(*client_, id) == want);
  EXPECT_TRUE(Files().empty());
}

TEST_F(StateDirTest, FilesOfDifferentSavesShareNothing) {
  std::map<std::string, std::string> files;
  std::map<std::string, std::string> snapshots;
  for (int turn = 0; turn < 2; ++turn) {
    Start("cpu");
    Session session = CreateHybrid(*client_);
    Generate(session, turn, turn + 1);
    const std::string id = session.Release();
    snapshots[id] = Export(*client_, id);
    server_ = nullptr;
    files[id] = ReadFile(FileOf(id)).value();
    std::filesystem::remove(FileOf(id));
  }
  for (const auto& [id, bytes] : files) ASSERT_OK(WriteFile(FileOf(id), {bytes}));
  Start("cpu");
  for (const auto& [id, snapshot] : snapshots) EXPECT_TRUE(Export(*client_, id) == snapshot);
}

TEST_F(StateDirTest, AFullDiskOrADamagedFileCostsNoOtherSession) {
  Start("cpu");
  std::vector<std::string> ids;
  for (const int turns : {1, 1, 8}) {
    Session session = CreateHybrid(*client_);
    Generate(session, 0, turns);
    ids.push_back(session.Release());
  }
  // To its writer, a name that is taken is as a full disk.
  std::filesystem::create_directory(DraftOf(FileOf(ids[2])));
  const absl::Status stopped = server_->Stop(absl::ZeroDuration());
  EXPECT_ERROR(stopped, kDataLoss, "1 of the sessions");
  EXPECT_EQ(Files().size(), 2);

  std::filesystem::resize_file(FileOf(ids[1]), 5000);
  Start("cpu");
  EXPECT_OK(client_->GetSession(ids[0]));
  for (const int lost : {1, 2}) EXPECT_ERROR(client_->GetSession(ids[lost]), kNotFound, "");
  ASSERT_EQ(losses_.size(), 2);
  EXPECT_PRED2(Contains, losses_[0], ids[2]);
  EXPECT_PRED2(Contains, losses_[1], "cut short");
  EXPECT_EQ(Files(), std::vector{ids[1] + ".session.damaged"});
}

TEST_F(StateDirTest, AStartThatFailsLosesNoSession) {
  Start("cpu");
  Session session = CreateHybrid(*client_);
  Generate(session, 0, 1);
  const std::string id = session.Release();
  const auto start = [this](auto change) {
    ServerOptions options = options_;
    options.listen = {{.host = "127.0.0.1"}};
    change(options);
    return Server::Start(std::make_unique<LazyGpu>(), options).status();
  };
  EXPECT_ERROR(start([](ServerOptions&) {}), kAborted, "another server has it");
  server_ = nullptr;
  const std::string saved = ReadFile(FileOf(id)).value();
  EXPECT_ERROR(start([](ServerOptions& o) { o.engine.pool_bytes = 64 * kKiB; }),
               kFailedPrecondition, "The pool is full");
  EXPECT_ERROR(start([](ServerOptions& o) { o.engine.sessions.replica = "new"; }),
               kFailedPrecondition, "--replica new");
  // This one fails only once the sessions have been restored.
  EXPECT_ERROR(start([&](ServerOptions& o) { o.listen = {{.path = folder_ / "none/a"}}; }),
               kFailedPrecondition, "Cannot");
  EXPECT_TRUE(ReadFile(FileOf(id)).value() == saved);  // It didn't depend on another save.
  Start("cpu");
  EXPECT_EQ(client_->GetSession(id).value().tokens(), 128);
}

TEST_F(StateDirTest, TheProgramsKeepASessionThroughSigtermAndAFileButNotThroughACrash) {
  const std::string address = "unix:" + folder_ / "attnd.sock";
  const auto start = [&] {
    auto attnd = std::make_unique<Process>(
        "attnd",
        std::vector<std::string>{"--listen", address, "--metrics", "off", "--device", "cpu",
                                 "--pool-bytes", "32MiB", "--state-dir", folder_ / "state"});
    attnd->ReadLine();
    EXPECT_EQ(attnd->ReadLine(), "attnd: ready");
    return attnd;
  };
  const auto attnctl = [&](std::vector<std::string> arguments) {
    return Process("attnctl", std::move(arguments), {"ATTND_ADDRESS=" + address}).Finish();
  };
  std::unique_ptr<Process> attnd = start();
  client_ = std::make_unique<Client>(Client::Connect(address).value());
  const std::string want = Uninterrupted();
  Session session = CreateHybrid(*client_);
  Generate(session, 0, 5);
  ASSERT_EQ(attnctl({"sessions", "export", session.id(), folder_ / "kept"}).status, 0);
  EXPECT_PRED2(Contains, attnctl({"sessions", "export", "local.0", folder_ / "kept"}).err,
               "no session");

  // The session's idle stream keeps the server waiting, and no more signals cut that short.
  attnd->Signal(SIGTERM);
  WaitUntil([&] { return Health(Connection(address)) != "SERVING"; });
  for (const int signal : {SIGSTOP, SIGCONT, SIGTERM}) {
    attnd->Signal(signal);
    absl::SleepFor(absl::Milliseconds(20));
  }
  EXPECT_EQ(attnd->Finish().status, 0);
  attnd = start();
  EXPECT_TRUE(Generate(session, 5, 8) == want);

  attnd = nullptr;
  attnd = start();
  EXPECT_ERROR(client_->GetSession(session.id()), kNotFound, "");
  const std::string printed = attnctl({"sessions", "import", folder_ / "kept"}).out;
  ASSERT_OK_AND_ASSIGN(session, client_->ResumeSession(printed.substr(0, printed.find('\n'))));
  EXPECT_TRUE(Generate(session, 5, 8) == want);
}

}  // namespace
}  // namespace attnd::test
