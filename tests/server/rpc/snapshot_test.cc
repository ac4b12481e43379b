// Sessions that move to another server, or wait out a restart, go on with the same bits.

#include "server/rpc/snapshot.h"

#include <sys/resource.h>

#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <future>
#include <string>
#include <vector>

#include "absl/strings/str_replace.h"
#include "client/cli/safetensors.h"
#include "common/error_info.h"
#include "common/text.h"
#include "gtest/gtest.h"
#include "tests/support/lazy_gpu.h"
#include "tests/support/process.h"
#include "tests/support/service.h"
#include "tests/support/status.h"

namespace attnd::test {
namespace {

class HybridFixture : public ServiceFixture {
 protected:
  Session CreateHybrid(const Client& client) const {
    return client
        .CreateSession(
            {LayerOf(Op(R"({"dense": {"causal": true, "window": 70, "sink_tokens": 3}})"), kTuned),
             LayerOf(Op(R"({"hierarchical": {"keep_ratio": 0.5, "frame_tokens": 64}})"), kTuned),
             LayerOf(Op(R"({"delta_rule": {"normalize_qk": true}})"), kTunedScan)})
        .value();
  }

  // The bits of some turns of a generation, in each of which every layer replaces its last step or
  // takes a new one.
  static std::string Generate(Session& session, int first_turn, int end_turn) {
    std::string bits;
    for (int turn = first_turn; turn < end_turn; ++turn) {
      std::mt19937 random(turn);
      const std::array tokens = {Tokens::Random(kTuned, 75, random),
                                 Tokens::Random(kTuned, 128, random),
                                 Tokens::Random(kTunedScan, /*with_beta=*/true, 9, random)};
      for (int32_t layer = 0; layer < 3; ++layer) {
        const ForwardInputs in = tokens[layer].Views();
        const StepInputs inputs{in.q, in.k, in.v, in.g, in.beta};
        const auto result =
            turn % 3 == 2 ? session.Replace(layer, inputs) : session.Append(layer, inputs);
        EXPECT_OK(result);
        if (result.ok()) bits += result->out->bytes;
      }
    }
    return bits;
  }

  // What the turns from 5 to 8 give when nothing comes between.
  std::string Uninterrupted() const {
    Session session = CreateHybrid(*client_);
    Generate(session, 0, 5);
    return Generate(session, 5, 8);
  }

  std::vector<std::string> Files() const {
    std::vector<std::string> names;
    for (const auto& file : std::filesystem::directory_iterator(folder_ / "state"))
      names.push_back(file.path().filename());
    return names;
  }

  void KeepState() {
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

class SnapshotTest : public HybridFixture, public testing::WithParamInterface<std::string> {
 protected:
  void SetUp() override { Start(GetParam()); }
};

ATTND_ON_EVERY_DEVICE(SnapshotTest);

TEST_P(SnapshotTest, AGenerationMovedToAnotherServerHasTheSameBits) {
  const std::string want = Uninterrupted();
  Session session = CreateHybrid(*client_);
  Generate(session, 0, 5);
  ASSERT_OK(session.SetClientState("conv"));
  const std::string snapshot = Export(*client_, session.Release());

  options_.engine.sessions.replica = "other";
  ASSERT_NO_FATAL_FAILURE(Start(GetParam()));
  ASSERT_OK_AND_ASSIGN(session, Import(*client_, snapshot));
  EXPECT_TRUE(Export(*client_, session.id()) == snapshot);
  EXPECT_TRUE(Generate(session, 5, 8) == want);
  EXPECT_EQ(client_->GetSession(session.id()).value().client_state(), "conv");

  Start("cpu");
  ASSERT_OK_AND_ASSIGN(session, Import(*client_, snapshot));
  const auto floats = [](const std::string& bits) {
    return HostTensor{DType::kBFloat16, {std::ssize(bits) / 2}, bits};
  };
  EXPECT_TRUE(IsNear(floats(Generate(session, 5, 8)), floats(want), DType::kBFloat16));
}

TEST_P(SnapshotTest, AClientRidesOutARestartWithTheSameBits) {
  const std::string want = Uninterrupted();
  KeepState();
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

TEST_P(SnapshotTest, WhatOthersLeftInAPageIsNotExported) {
  const Geometry odd = {DType::kFloat32, 2, 2, 6, 5};
  ASSERT_OK_AND_ASSIGN(Session session,
                       client_->CreateSession({LayerOf(Op(R"({"dense": {}})"), odd)}));
  const Tokens tokens = Random(70, odd);
  ASSERT_OK(session.Append(0, InputsOf(tokens)));
  ASSERT_OK(session.Truncate(66));
  const std::string snapshot = Export(*client_, session.id());

  std::string keys(2 * 2 * 64 * 24, '\0');
  for (int token = 0; token < 66; ++token) {
    for (int head = 0; head < 2; ++head) {
      keys.replace(((token / 64 * 2 + head) * 64 + token % 64) * 24, 24, tokens.k.bytes,
                   (token * 2 + head) * 24, 24);
    }
  }
  EXPECT_NE(snapshot.find(keys), std::string::npos);
  EXPECT_EQ(snapshot.find(std::string(4, '\xFF')), std::string::npos) << "The pool starts as NaN.";
}

using SnapshotFileTest = HybridFixture;

// The fixture is `Generate(session, 0, 2)`, exported. It must open in every later release.
TEST_F(SnapshotFileTest, FormatVersionOneStillOpens) {
  Start("cpu");
  Session fresh = CreateHybrid(*client_);
  Generate(fresh, 0, 2);
  ASSERT_OK_AND_ASSIGN(const std::string file, ReadFile(ATTND_FIXTURES "/session-v1.safetensors"));
  ASSERT_OK_AND_ASSIGN(Session stored, Import(*client_, file));
  EXPECT_EQ(client_->GetSession(stored.id()).value().client_state(), "conv");
  const auto next = [](Session& session) {
    const std::string bits = Generate(session, 2, 4);
    return HostTensor{DType::kBFloat16, {std::ssize(bits) / 2}, bits};
  };
  EXPECT_TRUE(IsNear(next(stored), next(fresh), DType::kBFloat16));
}

TEST_F(SnapshotFileTest, ADamagedSnapshotIsRefusedAndLeavesNothing) {
  Start("cpu");
  Session session = CreateHybrid(*client_);
  Generate(session, 0, 2);
  const std::string good = Export(*client_, session.id());
  ASSERT_OK(session.Close());
  const auto with = [&good](const char* from, const char* to) {
    return absl::StrReplaceAll(good, {{from, to}});
  };
  std::string flipped = good;
  flipped[good.size() / 2] ^= 1;
  for (const auto& [bytes, cause] : std::vector<std::pair<std::string, std::string>>{
           {"", "cut short"},
           {good.substr(0, 100), "cut short"},
           {good.substr(0, good.size() - 1), "cut short"},
           {good + "x", "after its end"},
           {flipped, "checksum"},
           {"not a snapshot at all", "doesn't begin as"},
           {cli::SafetensorsHeader({}), "not one that ExportSession wrote"},
           {with(R"("version":"1")", R"("version":"2")"), "newer server"},
           {with("sink_tokens", "sunk_tokens"), "doesn't know"},
           {with(R"(length\":\"150)", R"(length\":\"950)"), "not those of the session"},
           {with(R"(length\":\"150)", R"(length\":\"-15)"), "no layer has"},
           {with(R"(length\":\"256)", R"(length\":\"255)"), "whole frames"},
           {with(R"(length\":\"150)", R"(length\":\"151)"), "checksum"}}) {
    const absl::Status status = Import(*client_, bytes).status();
    EXPECT_ERROR(status, kInvalidArgument, cause);
    EXPECT_EQ(GetErrorInfo(status).reason, "BAD_SNAPSHOT");
    EXPECT_EQ(UsedBytes(), 0);
  }
  options_.engine.pool_bytes = 200 * kKiB;
  Start("cpu");
  EXPECT_ERROR(Import(*client_, good), kResourceExhausted, "The pool is full");
  EXPECT_EQ(UsedBytes(), 0);
}

TEST_F(SnapshotFileTest, SnapshotsWaitForKernelsThatUseTheirPages) {
  auto owned = std::make_unique<LazyGpu>();
  LazyGpu& gpu = *owned;
  Start(std::move(owned));
  const v1::LayerSpec layer = LayerOf(Op(R"({"dense": {}})"), kSmall);
  const Tokens tokens = Random(64);
  Session session = client_->CreateSession({layer}).value();
  ASSERT_OK(session.Append(0, InputsOf(tokens)));
  const std::string want = Export(*client_, session.id());
  const int64_t one_page = UsedBytes();

  // An export of what a kernel is yet to write.
  session = client_->CreateSession({layer}).value();
  gpu.Hold();
  auto step = std::async(std::launch::async, [&] { return session.Append(0, InputsOf(tokens)); });
  WaitUntil([&] { return gpu.counts().launches.size() == 2; });
  auto exported =
      std::async(std::launch::async, [&, id = session.id()] { return Export(*client_, id); });
  exported.wait_for(std::chrono::milliseconds(50));
  gpu.Resume();
  EXPECT_TRUE(exported.get() == want);
  ASSERT_OK(step.get());

  // An import into a page that a deleted session's kernel is yet to write.
  const Tokens other = Random(64);
  gpu.Hold();
  step = std::async(std::launch::async, [&] { return session.Replace(0, InputsOf(other)); });
  WaitUntil([&] { return gpu.counts().launches.size() == 3; });
  ASSERT_OK(client_->DeleteSessions({session.id()}));
  auto imported = std::async(std::launch::async, [&] { return Import(*client_, want).value(); });
  WaitUntil([&] { return UsedBytes() == one_page; });
  imported.wait_for(std::chrono::milliseconds(50));
  gpu.Resume();
  ASSERT_OK(step.get());
  EXPECT_TRUE(Export(*client_, imported.get().id()) == want);
}

TEST_F(SnapshotFileTest, AFullDiskOrADamagedFileCostsNoOtherSession) {
  KeepState();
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

  std::filesystem::resize_file(folder_ / ("state/" + ids[1] + ".session"), 5000);
  Start("cpu");
  EXPECT_OK(client_->GetSession(ids[0]));
  for (const int lost : {1, 2}) EXPECT_ERROR(client_->GetSession(ids[lost]), kNotFound, "");
  ASSERT_EQ(losses_.size(), 2);
  EXPECT_PRED2(Contains, losses_[0], ids[2]);
  EXPECT_PRED2(Contains, losses_[1], "cut short");
  EXPECT_EQ(Files(), std::vector{ids[1] + ".session.damaged"});
}

TEST_F(SnapshotFileTest, AStartThatFailsLosesNoSession) {
  KeepState();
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

TEST_F(SnapshotFileTest, TheProgramsKeepASessionThroughSigtermAndAFileButNotThroughACrash) {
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
