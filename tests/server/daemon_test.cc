// The attnd program: its flags, what it prints, and how it ends.

#include "server/daemon.h"

#include <unistd.h>

#include <csignal>
#include <filesystem>
#include <memory>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "common/version.h"
#include "gtest/gtest.h"
#include "tests/support/daemon.h"
#include "tests/support/lazy_gpu.h"
#include "tests/support/process.h"
#include "tests/support/service.h"
#include "tests/support/status.h"

namespace attnd::test {
namespace {

v1::LayerSpec DenseLayer() { return LayerOf(Op(R"({"dense": {}})"), kSmall); }

Tokens OneToken() {
  std::mt19937 random(1);
  return Tokens::Random(kSmall, 1, random);
}

TEST(DaemonTest, AnnouncesItsRealAddressesAndObeysFlagsOverVariables) {
  const TempFolder folder;
  const std::string local = "unix:" + folder / "attnd.sock";
  Process attnd("attnd",
                {"--listen", "127.0.0.1:0", "--listen", local, "--metrics", "127.0.0.1:0",
                 "--pool-bytes", "3MiB"},
                Small({"ATTND_REPLICA=gpu-3", "ATTND_SESSION_TTL=90s", "ATTND_SHUTDOWN_GRACE=1s"}));
  const std::string address = ReadAfter(attnd, "attnd: listening on ");
  EXPECT_EQ(ReadAfter(attnd, "attnd: listening on "), local);
  int metrics_port = 0;
  ASSERT_TRUE(absl::SimpleAtoi(ReadAfter(attnd, "attnd: metrics on 127.0.0.1:"), &metrics_port));
  ASSERT_EQ(attnd.ReadLine(), "attnd: ready");

  EXPECT_PRED2(Contains, Scrape(metrics_port), "attnd_pool_bytes 3145728\n");
  {
    ASSERT_OK_AND_ASSIGN(const Client client, Client::Connect(address));
    ASSERT_OK_AND_ASSIGN(const Session session, client.CreateSession({DenseLayer()}));
    EXPECT_TRUE(session.id().starts_with("gpu-3."));
    EXPECT_EQ(Client::Connect(local).value().GetSession(session.id()).value().ttl().seconds(), 90);
  }
  const Outcome second = Process("attnd", {"--listen", address}, Small()).Finish();
  EXPECT_EQ(second.status, 1);
  EXPECT_PRED2(Contains, second.err, "in use");
  EXPECT_EQ(second.out, "");

  attnd.Signal(SIGINT);
  const Outcome outcome = attnd.Finish();
  EXPECT_EQ(outcome.status, 0) << outcome.err;
  EXPECT_EQ(outcome.out, "");
  EXPECT_FALSE(std::filesystem::exists(folder / "attnd.sock"));
}

TEST(DaemonTest, SigtermEndsItWithAnIdleStreamOpen) {
  Process attnd("attnd", {"--shutdown-grace=1s"}, Small());
  const std::string address = ReadAfter(attnd, "attnd: listening on ");
  ASSERT_EQ(attnd.ReadLine(), "attnd: ready");
  std::vector<Session> sessions;
  for (const Path path : {Path::kInline, Path::kLocalSocket}) {
    ASSERT_OK_AND_ASSIGN(
        const Client client,
        Client::Connect(address, {.retry = absl::ZeroDuration(), .fastest = path}));
    sessions.push_back(client.CreateSession({DenseLayer()}).value());
    ASSERT_EQ(sessions.back().Append(0, InputsOf(OneToken())).value().path, path);
  }

  attnd.Signal(SIGTERM);
  EXPECT_EQ(attnd.Finish().status, 0);
  for (Session& session : sessions) {
    EXPECT_ERROR(session.Append(0, InputsOf(OneToken())), kUnavailable, "");
  }
}

TEST(DaemonTest, BadFlagsAreNamedAndNothingStarts) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"--pool-bytes=lots", "--pool-bytes: \"lots\" is not a size"},
      {"--pool-bytes=8", "Is a unit"},
      {"--session-ttl=10", "--session-ttl: \"10\" is not a duration"},
      {"--listen=8471", "\"8471\" is not an address"},
      {"--metrics=none", "HOST:PORT or off"},
      {"--replica=a.b", "replica name \"a.b\""},
      {"--local-socket=no", "on or off"},
      {"--device=tpu", "tpu"},
      {"--max-sessions=0", "--max-sessions"},
      {"--state-dir=/proc/self", "or off to lose them"},
      {"--nonsense", "--nonsense"}};
  for (const auto& [flag, cause] : cases) {
    const Outcome outcome = Process("attnd", {flag}, Small()).Finish();
    EXPECT_TRUE(outcome.status > 0 && outcome.status < 128) << flag << ": " << outcome.status;
    EXPECT_PRED2(Contains, outcome.err, cause);
    EXPECT_EQ(outcome.out, "");
  }
  Process bad_variable("attnd", {}, Small({"ATTND_POOL_BYTES=lots"}));
  ASSERT_EQ(bad_variable.ReadLine(), "");
  EXPECT_PRED2(Contains, bad_variable.Finish().err, "is not a size");
  EXPECT_EQ(Process("attnd", {"--version"}, Small()).Finish().out, "attnd " + Version() + "\n");
}

TEST(DaemonTest, AnEmptySecurityFlagOrVariableIsAnError) {
  const auto expect_refused = [](const std::vector<std::string>& flags,
                                 const std::string& variable) {
    Process attnd("attnd", flags, Small({variable}));
    ASSERT_EQ(attnd.ReadLine(), "") << testing::PrintToString(flags) << variable;
    EXPECT_PRED2(Contains, attnd.Finish().err, "is empty. Is a shell variable unset?");
  };
  for (const std::string flag : {"--token-file", "--tls-cert", "--tls-key", "--tls-client-ca"}) {
    expect_refused({flag, ""}, "A=");
    expect_refused({flag + "=", "--local-socket=on"}, "A=");
  }
  expect_refused({"--allow-unauthenticated="}, "A=");
  expect_refused({"--state-dir", ""}, "A=");
  for (const std::string name :
       {"TOKEN_FILE", "TLS_CERT", "TLS_KEY", "TLS_CLIENT_CA", "ALLOW_UNAUTHENTICATED"}) {
    expect_refused({}, "ATTND_" + name + "=");
  }
}

TEST(DaemonTest, ItsLogSaysWhoGetsInBeforeItIsReady) {
  const TempFolder folder;
  ASSERT_OK(WriteFile(folder / "tokens", {"a-token-0123456789"}));
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"--allow-unauthenticated=false",
       CheckKernelNamesPeers().ok() ? "only its own user" : "no one by TCP"},
      {"--allow-unauthenticated", "anyone"},
      {"--token-file=" + folder / "tokens", "those who have a token"},
      {"--listen=unix:" + folder / "s", "those who may write to that file"}};
  for (const auto& [flag, who] : cases) {
    Process attnd("attnd", {flag}, Small());
    const std::string address = ReadAfter(attnd, "attnd: listening on ");
    EXPECT_PRED2(Contains, attnd.Errors(), absl::StrCat(address, " the server lets in ", who));
  }
}

// Runs the daemon on a LazyGpu, beside a client that takes one step in it.
void ServeOneStep(void (*sabotage)(LazyGpu&), const std::string& state_dir = "") {
  ServerOptions options = SmallServer();
  options.state_dir = state_dir;
  options.listen = {{.path = testing::TempDir() + "attnd-test-" + std::to_string(getpid())}};
  const auto open = [&]() -> std::unique_ptr<Backend> {
    auto gpu = std::make_unique<LazyGpu>();
    std::thread([sabotage, &gpu = *gpu, address = options.listen[0].ToString()] {
      WaitUntil([&] { return Client::Connect(address).ok(); });
      Session session = Client::Connect(address, {.retry = absl::ZeroDuration()})
                            .value()
                            .CreateSession({DenseLayer()})
                            .value();
      sabotage(gpu);
      session.Append(0, InputsOf(OneToken())).IgnoreError();
      session.Release();
    }).detach();
    return gpu;
  };
  RunDaemon(open, options, absl::Milliseconds(500));
}

TEST(DaemonDeathTest, ADeviceFaultEndsItWithAFailure) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_EXIT(ServeOneStep([](LazyGpu& gpu) { gpu.Break(/*launches_too=*/false); }),
              testing::ExitedWithCode(1), "The device failed.*Session test.* is lost");
}

TEST(DaemonDeathTest, SigtermEndsItEvenIfAKernelNeverDoes) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto hang = [](LazyGpu& gpu) {
    gpu.Hold();
    std::thread([&gpu] {
      WaitUntil([&] { return !gpu.counts().launches.empty(); });
      kill(getpid(), SIGTERM);
    }).detach();
  };
  EXPECT_EXIT(ServeOneStep(hang), testing::ExitedWithCode(0), "calls unfinished");

  // The server runs in a child process, and both name the folder for this one.
  const std::string folder = testing::TempDir() + "attnd-test-unfinished-";
  EXPECT_EXIT(ServeOneStep(hang, folder + std::to_string(getppid())), testing::ExitedWithCode(1),
              "Session test.* is not saved.* --shutdown-grace ran out");
  EXPECT_GT(std::filesystem::remove_all(folder + std::to_string(getpid())), 1);
}

}  // namespace
}  // namespace attnd::test
