// With no flags, the attnd program keeps its sessions through every stop that isn't a crash.

#include <fcntl.h>
#include <sys/stat.h>

#include <csignal>
#include <filesystem>
#include <future>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "gtest/gtest.h"
#include "server/default_state_dir.h"
#include "tests/support/daemon.h"
#include "tests/support/service.h"
#include "tests/support/status.h"

namespace attnd::test {
namespace {

class StopTest : public testing::Test {
 protected:
  // Starts attnd after a shell's `setup`, with the test's folder as its home.
  void Launch(const std::string& setup = "true") {
    attnd_ = std::make_unique<Process>(
        "/bin/sh", AfterShell("umask 0; " + setup),
        Small({"ATTND_LISTEN=" + address_, "HOME=" + home_.path().string()}));
  }

  void Start(const std::string& setup = "true") {
    Launch("unset XDG_STATE_HOME; " + setup);
    WaitUntil([&] { return Client::Connect(address_).ok(); });
  }

  Client Connect() const {
    return Client::Connect(address_, {.retry = absl::ZeroDuration()}).value();
  }

  // Makes a session, and remembers its bits.
  void Store() {
    const Client client = Connect();
    Session session = client.CreateSession({LayerOf(Op(R"({"dense": {}})"), kSmall)}).value();
    ASSERT_OK(session.Append(0, InputsOf(Tokens::Random(kSmall, 100, random_))));
    id_ = session.Release();
    snapshot_ = Export(client, id_);
  }

  // Waits for the server's end, and finds the session in the next.
  void ExpectSaved(const std::string& next_setup = "true") {
    const Outcome outcome = attnd_->Finish();
    ASSERT_EQ(outcome.status, 0) << outcome.err;
    Start(next_setup);
    EXPECT_TRUE(Export(Connect(), id_) == snapshot_);
  }

  const TempFolder home_;
  const std::string address_ = "unix:" + home_ / "s";
  std::mt19937 random_{1};
  std::unique_ptr<Process> attnd_;
  std::string id_;
  std::string snapshot_;
};

TEST_F(StopTest, EverySignalThatWouldEndItSavesTheSessions) {
  Start();
  Store();
  for (const int signal : {SIGTERM, SIGINT, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2, SIGALRM, SIGVTALRM,
                           SIGPROF, SIGXCPU, SIGIO, SIGPWR, SIGSYS, SIGABRT, SIGRTMIN, SIGRTMAX}) {
    SCOPED_TRACE(signal);
    for (int again = 0; again < 3; ++again) attnd_->Signal(signal);
    ASSERT_NO_FATAL_FAILURE(ExpectSaved());
  }
}

TEST_F(StopTest, ItServesOnThroughSignalsThatAreIgnored) {
  Start("trap '' HUP");
  for (const int signal : {SIGHUP, SIGPIPE, SIGXFSZ, SIGWINCH, SIGCHLD}) attnd_->Signal(signal);
  Store();
  attnd_->Signal(SIGTERM);
  EXPECT_PRED2(Contains, attnd_->Finish().err, absl::StrCat("Stopping on signal ", SIGTERM));
}

TEST_F(StopTest, ALimitOnProcessorTimeLeavesEnoughToSave) {
  Start("ulimit -t 5");
  Store();
  const Client client = Connect();
  const Tokens tokens = Tokens::Random(kSmall, 500, random_);
  while (client.Forward(Op(R"({"dense": {}})"), tokens.Views()).ok()) {
  }
  ExpectSaved();
}

TEST_F(StopTest, ALimitOnTheSizeOfFilesEndsNothingAndLosesNothing) {
  Start("ulimit -S -f 8");
  Store();
  attnd_->Signal(SIGTERM);
  ExpectSaved("ulimit -f 32768");
  EXPECT_ERROR(Connect().CreateBuffer(64 << 20), kResourceExhausted, "File too large");
  Store();
  attnd_->Signal(SIGTERM);
  ExpectSaved();
}

TEST_F(StopTest, ALimitOnTheSizeOfFilesThatLeavesNoRoomStopsTheStart) {
  Launch("ulimit -f 2048");
  const Outcome outcome = attnd_->Finish();
  EXPECT_EQ(outcome.status, 1);
  EXPECT_PRED2(Contains, outcome.err, "--state-dir off");
}

TEST_F(StopTest, OutputThatIsClosedOrNeverReadCostsNothing) {
  const std::string pipe = home_ / "pipe";
  ASSERT_EQ(mkfifo(pipe.c_str(), S_IRWXU), 0);
  const FileDescriptor full(open(pipe.c_str(), O_RDWR | O_NONBLOCK | O_CLOEXEC));
  while (write(full.get(), "x", 1) == 1) {
  }
  Start("exec <&- >&- 2>&-");
  Store();
  attnd_->Signal(SIGTERM);
  ExpectSaved("exec 2>" + pipe);
  attnd_->Signal(SIGTERM);
  ExpectSaved();
}

TEST_F(StopTest, ALongCallOfAnotherClientHoldsUpNeitherTheSaveNorTheExit) {
  Start();
  Store();
  const Tokens tokens = Tokens::Random({DType::kFloat16, 1, 1, 1, 1}, 900'000, random_);
  const Client client = Connect();
  auto hours = std::async(std::launch::async,
                          [&] { return client.Forward(Op(R"({"dense": {}})"), tokens.Views()); });
  ASSERT_EQ(hours.wait_for(std::chrono::seconds(1)), std::future_status::timeout);
  attnd_->Signal(SIGTERM);
  ExpectSaved();
  EXPECT_ERROR(hours.get(), kUnavailable, "");
}

TEST_F(StopTest, AllThatItAndAttnctlWriteIsPrivate) {
  Start();
  Store();
  const std::string file = home_ / "exported";
  ASSERT_OK(WriteFile(file, {"readable"}));
  std::filesystem::permissions(file, std::filesystem::perms::all);
  ASSERT_EQ(
      Process("attnctl", {"sessions", "export", "--address", address_, id_, file}).Finish().status,
      0);
  attnd_->Signal(SIGTERM);
  ASSERT_EQ(attnd_->Finish().status, 0);
  int saved = 0;
  for (const auto& entry : std::filesystem::recursive_directory_iterator(home_.path())) {
    EXPECT_EQ(static_cast<int>(entry.status().permissions()) & (S_IRWXG | S_IRWXO), 0) << entry;
    saved += entry.path().parent_path().parent_path() == home_ / ".local/state/attnd";
  }
  EXPECT_EQ(saved, 3);
}

TEST_F(StopTest, AnExportThatASignalEndsLeavesNoFile) {
  Start();
  Store();
  const TempFolder output;
  // No test could signal in time, but a limit on the size of files does so half way.
  const Outcome outcome = Process("/bin/sh", {"-c", R"(ulimit -c 0; ulimit -f 8; exec "$0" "$@")",
                                              ProgramPath("attnctl"), "sessions", "export",
                                              "--address", address_, id_, output / "file"})
                              .Finish();
  EXPECT_NE(outcome.status, 0);
  EXPECT_TRUE(std::filesystem::is_empty(output.path()));
}

TEST_F(StopTest, OffKeepsNothingAndSaysWhatIsLost) {
  Start("export ATTND_STATE_DIR=off");
  Store();
  attnd_->Signal(SIGTERM);
  EXPECT_PRED2(Contains, attnd_->Finish().err, id_ + " is lost. The server has no --state-dir.");
  EXPECT_TRUE(std::filesystem::is_empty(home_.path()));
}

TEST_F(StopTest, AFolderThatCannotBeWrittenStopsTheStart) {
  Launch("export XDG_STATE_HOME=/dev/null/state");
  const Outcome outcome = attnd_->Finish();
  EXPECT_EQ(outcome.status, 1);
  EXPECT_PRED2(Contains, outcome.err, "Cannot keep sessions in /dev/null/state/attnd/");
  EXPECT_PRED2(Contains, outcome.err, "or off");
}

TEST(DefaultStateDirTest, EachReplicaAndAddressHasItsOwnAndPortZeroNone) {
  std::set<std::string> folders;
  const std::vector<std::string> addresses = {"127.0.0.1:1",
                                              "127.0.0.1:2",
                                              "[::1]:1",
                                              "unix:/a/b",
                                              "unix:/a%2Fb",
                                              "unix:/" + std::string(100, '%') + "1",
                                              "unix:/" + std::string(100, '%') + "2"};
  for (const char* replica : {"a", "b"}) {
    for (const std::string& address : addresses) {
      const std::filesystem::path folder =
          DefaultStateDir(replica, Address::Parse(address).value()).value();
      EXPECT_TRUE(folders.insert(folder).second) << folder;
      EXPECT_EQ(folder.parent_path().filename(), "attnd");
      EXPECT_LE(folder.filename().string().size(), 143);
    }
  }
  EXPECT_EQ(DefaultStateDir("a", {.path = "./s"}),
            DefaultStateDir("a", {.path = std::filesystem::current_path() / "s"}));
  EXPECT_EQ(DefaultStateDir("a", {.host = "127.0.0.1"}).value(), "");
}

}  // namespace
}  // namespace attnd::test
