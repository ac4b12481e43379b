// Sessions that wait out a restart go on with the same bits, and no fault costs more than it must.

#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>
#include <future>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "common/file.h"
#include "common/text.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "server/folder_lock.h"
#include "tests/server/state_folder.h"
#include "tests/support/lazy_gpu.h"
#include "tests/support/process.h"

namespace attnd::test {
namespace {

using StateDirTest = StateFolderFixture;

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
    auto rest = std::async(std::launch::async, [&] { return Generate(session, 5, 8); });
    Start(GetParam());
    EXPECT_TRUE(rest.get() == want);
  }
  server_ = nullptr;
  EXPECT_THAT(Files(), testing::IsEmpty());
  EXPECT_THAT(TakeLosses(), testing::IsEmpty());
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
  EXPECT_EQ(Usage().state_used_bytes, used);
  for (const std::string& id : ids) {
    session = client_->ResumeSession(id).value();
    EXPECT_TRUE(Generate(session, 5, 8) == want);
  }
}

TEST_F(StateDirTest, AServerWithLowerLimitsStillHasEverySession) {
  Start("cpu");
  std::map<std::string, std::string> snapshots;
  for (int turn = 0; turn < 3; ++turn) {
    Session session = CreateHybrid(*client_);
    Generate(session, turn * 3, turn * 3 + 1);
    const std::string id = session.Release();
    snapshots[id] = Export(*client_, id);
  }
  options_.engine.pool_bytes = options_.state_bytes = kKiB;
  options_.engine.sessions.max_sessions = 1;
  ASSERT_NO_FATAL_FAILURE(Start("cpu"));
  for (const auto& [id, snapshot] : snapshots) EXPECT_TRUE(Export(*client_, id) == snapshot);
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
  WaitUntil([&] { return Checkpoints() == 1; });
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
  EXPECT_THAT(TakeLosses(), testing::IsEmpty());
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
  EXPECT_ERROR(start([](ServerOptions& o) { o.engine.sessions.replica = "new"; }),
               kFailedPrecondition, "--replica new");
  // This one fails only once the sessions have been restored.
  EXPECT_ERROR(start([&](ServerOptions& o) { o.listen = {{.path = folder_ / "none/a"}}; }),
               kFailedPrecondition, "Cannot");
  Start("cpu");
  EXPECT_FALSE(client_->GetSession(id).value().layers(0).recovered());
  EXPECT_EQ(client_->GetSession(id).value().tokens(), 128);
}

TEST(FolderLockTest, AForkedChildDoesNotKeepIt) {
  const TempFolder folder;
  std::unique_ptr<FolderLock> lock = FolderLock::Take(folder / "");
  ASSERT_NE(lock, nullptr);
  const pid_t child = fork();
  if (child == 0) _exit(raise(SIGSTOP));
  waitpid(child, nullptr, WUNTRACED);
  EXPECT_EQ(FolderLock::Take(folder / ""), nullptr);
  lock = nullptr;  // Like a crash, this only closes its descriptor.
  EXPECT_NE(FolderLock::Take(folder / ""), nullptr);
  kill(child, SIGKILL);
  waitpid(child, nullptr, 0);
}

TEST_F(StateDirTest, TheProgramsKeepASessionThroughSigtermAndAKillAndInAFile) {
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

  ASSERT_OK(session.Sync());
  const std::string synced = Export(*client_, session.id());
  attnd = nullptr;
  attnd = start();
  ASSERT_OK(client_->GetSession(session.id()));  // An export isn't retried on the dead connection.
  EXPECT_TRUE(Export(*client_, session.id()) == synced);
  const std::string printed = attnctl({"sessions", "import", folder_ / "kept"}).out;
  ASSERT_OK_AND_ASSIGN(session, client_->ResumeSession(printed.substr(0, printed.find('\n'))));
  EXPECT_TRUE(Generate(session, 5, 8) == want);
}

}  // namespace
}  // namespace attnd::test
