// Sessions that wait out a restart go on with the same bits, and no fault costs more than it must.

#include <sys/resource.h>

#include <csignal>
#include <filesystem>
#include <future>
#include <map>
#include <string>
#include <vector>

#include "common/file.h"
#include "common/text.h"
#include "gtest/gtest.h"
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

TEST_P(RestartTest, ForksShareTheirPagesAgainAndStayApart) {
  const std::string want = Uninterrupted();
  Session session = CreateHybrid(*client_);
  Generate(session, 0, 5);
  std::vector<std::string> ids;
  for (int i = 0; i < 6; ++i) ids.push_back(session.Fork().value().Release());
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
  ASSERT_NO_FATAL_FAILURE(Start(GetParam()));
  for (const auto& [id, snapshot] : snapshots) EXPECT_TRUE(Export(*client_, id) == snapshot);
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
  EXPECT_ERROR(Import(*client_, intact), kResourceExhausted, "The pool is full");
  ASSERT_OK(client_->DeleteSessions({ids[0]}));
  EXPECT_TRUE(Export(*client_, Import(*client_, intact).value().id()) == want);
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
  // To its writer, a limit on a file's size is as a full disk.
  rlimit size{};
  ASSERT_EQ(getrlimit(RLIMIT_FSIZE, &size), 0);
  const rlimit small{.rlim_cur = 300 * kKiB, .rlim_max = size.rlim_max};
  std::signal(SIGXFSZ, SIG_IGN);
  ASSERT_EQ(setrlimit(RLIMIT_FSIZE, &small), 0);
  const absl::Status stopped = server_->Stop(absl::ZeroDuration());
  ASSERT_EQ(setrlimit(RLIMIT_FSIZE, &size), 0);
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
  EXPECT_ERROR(start([](ServerOptions&) {}), kFailedPrecondition, "another server has it");
  server_ = nullptr;
  EXPECT_ERROR(start([](ServerOptions& o) { o.engine.pool_bytes = 64 * kKiB; }),
               kFailedPrecondition, "The pool is full");
  EXPECT_ERROR(start([](ServerOptions& o) { o.engine.sessions.replica = "new"; }),
               kFailedPrecondition, "--replica new");
  // This one fails only once the sessions have been restored.
  EXPECT_ERROR(start([&](ServerOptions& o) { o.listen = {{.path = folder_ / "none/a"}}; }),
               kFailedPrecondition, "Cannot");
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

  attnd->Signal(SIGTERM);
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
