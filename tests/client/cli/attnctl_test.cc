// The attnctl program, against a real server.

#include <csignal>
#include <filesystem>
#include <iterator>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "client/cli/bench_report.h"
#include "client/cli/safetensors.h"
#include "common/file.h"
#include "gtest/gtest.h"
#include "nlohmann/json.hpp"
#include "tests/support/lazy_gpu.h"
#include "tests/support/process.h"
#include "tests/support/service.h"
#include "tests/support/status.h"

namespace attnd::test {
namespace {

using Arguments = std::vector<std::string>;
using Tensors = std::map<std::string, HostTensor>;

constexpr char kCausal[] = R"({"dense": {"causal": true}})";

class AttnctlTest : public ServiceFixture {
 protected:
  void SetUp() override {
    auto gpu = std::make_unique<LazyGpu>();
    gpu_ = gpu.get();
    Start(std::move(gpu));
    // Two rows of 70 tokens.
    const Tokens both = rows_[0].Then(rows_[1]);
    input_ = {{"q", both.q}, {"k", both.k}, {"v", both.v}};
    for (auto& [name, tensor] : input_) tensor.shape = {2, 70, tensor.shape[2], tensor.shape[3]};
    Save(input_);
  }

  void Save(const Tensors& tensors) {
    cli::NamedTensors views;
    std::string data;
    for (const auto& [name, tensor] : tensors) {
      views[name] = tensor.view();
      data += tensor.bytes;
    }
    ASSERT_OK(WriteFile(folder_ / "in", {cli::SafetensorsHeader(views), data}));
  }

  Tensors Load() {
    const std::string file = ReadFile(folder_ / "out").value();
    const cli::FileTensors views = cli::ParseSafetensors(file).value();
    Tensors tensors;
    for (const auto& [name, view] : views) {
      tensors[name] = {view.dtype,
                       view.shape,
                       {reinterpret_cast<const char*>(view.bytes.data()), view.bytes.size()}};
    }
    return tensors;
  }

  Arguments RunWith(const Arguments& more, const std::string& op = kCausal) {
    Arguments all = {"run",     "--address",    address(),  "--op",         op,
                     "--input", folder_ / "in", "--output", folder_ / "out"};
    all.insert(all.end(), more.begin(), more.end());
    return all;
  }

  Outcome Attnctl(const Arguments& arguments) {
    return Process("attnctl", arguments, {"ATTND_ADDRESS=" + address()}).Finish();
  }

  void ExpectFailure(const Outcome& outcome, const std::string& cause) {
    EXPECT_EQ(outcome.status, 1) << cause;
    EXPECT_PRED2(Contains, outcome.err, cause);
    const std::filesystem::directory_iterator files(folder_.path());
    EXPECT_EQ(std::distance(begin(files), end(files)), 1) << "Only the input may be left.";
    EXPECT_EQ(client_->GetServerInfo().value().sessions(), 0);
  }

  TempFolder folder_;
  LazyGpu* gpu_ = nullptr;
  const std::vector<Tokens> rows_ = {Random(70), Random(70)};
  Tensors input_;
};

TEST_F(AttnctlTest, RunWritesOutAndLseAndWithChunksOnlyOut) {
  ASSERT_EQ(Attnctl(RunWith({})).status, 0);
  Tensors whole = Load();
  EXPECT_EQ(whole["lse"].shape, (Shape{2, 70, 4}));
  EXPECT_EQ(whole["out"].bytes, Oracle(Op(kCausal), rows_[0].q, rows_[0]).out->bytes +
                                    Oracle(Op(kCausal), rows_[1].q, rows_[1]).out->bytes);

  ASSERT_EQ(Attnctl(RunWith({"--chunks", "65,0,1,4"})).status, 0);
  Tensors streamed = Load();
  EXPECT_EQ(streamed.size(), 1);
  EXPECT_TRUE(IsClose(streamed["out"], whole["out"], kSmall.dtype));
  EXPECT_EQ(client_->GetServerInfo().value().sessions(), 0);
}

TEST_F(AttnctlTest, RunWritesAStateAndGradientsAndStreamsGatesAndStates) {
  const std::string delta = R"({"delta_rule": {"normalize_qk": true}})";
  const Tokens both = Tokens::Random(kSmallScan, /*with_beta=*/true, 140, random_);
  input_ = {{"q", both.q}, {"k", both.k}, {"v", both.v}, {"g", *both.g}, {"beta", *both.beta}};
  for (auto& [name, tensor] : input_) {
    tensor.shape[0] = 2;
    tensor.shape[1] = 70;
  }
  input_["initial_state"] = RandomTensor(DType::kFloat32, {2, 3, 7, 5}, random_);
  Save(input_);
  ASSERT_EQ(Attnctl(RunWith({}, delta)).status, 0);
  Tensors whole = Load();
  EXPECT_EQ(whole.size(), 2);
  EXPECT_EQ(whole["state"].shape, (Shape{2, 3, 7, 5}));
  ASSERT_EQ(Attnctl(RunWith({"--chunks", "0,65,0,1,4"}, delta)).status, 0);
  EXPECT_TRUE(IsNear(Load()["out"], whole["out"], kSmallScan.dtype));

  Tensors with_d_out = input_;
  with_d_out["d_out"] = input_["v"];
  Save(with_d_out);
  ASSERT_EQ(Attnctl(RunWith({}, delta)).status, 0);
  Tensors all = Load();
  EXPECT_EQ(all.size(), whole.size() + input_.size());
  EXPECT_TRUE(all["out"] == whole["out"] && all["state"] == whole["state"]);
  for (const auto& [name, tensor] : input_) EXPECT_EQ(all["d_" + name].shape, tensor.shape) << name;
}

TEST_F(AttnctlTest, ABadRunSaysWhyAndLeavesNoFileOrSession) {
  ExpectFailure(Attnctl(RunWith({}, "dense")), "--op is not an operator");
  ExpectFailure(Attnctl(RunWith({}, R"({"dense": {"casual": true}})")), "casual");
  ExpectFailure(Attnctl(RunWith({}, "{}")), "op has no kind");
  ExpectFailure(Attnctl(RunWith({"--chunks", "60,9"})), "adds up to 69 tokens, but q has 70");
  ExpectFailure(Attnctl(RunWith({"--chunks", "71,-1"})), "\"-1\", which is not a number");
  ExpectFailure(Attnctl(RunWith({"--chunks", "64,6"},
                                R"({"hierarchical": {"keep_ratio": 1, "frame_tokens": 64}})")),
                "6 tokens are not whole frames");
  ExpectFailure(Attnctl({"run", "--op", kCausal, "--input", folder_ / "in", "--output",
                         folder_ / "missing/out"}),
                "Cannot write");
  ExpectFailure(
      Attnctl({"run", "--op", kCausal, "--input", folder_.path(), "--output", folder_ / "out"}),
      "Cannot read");

  const std::map<std::string, std::string> extras = {
      {"d_out", "holds d_out, and a session takes only"},
      {"query", "unknown tensor \"query\""},
      {"key_ranges", "takes only q, k, v, g"}};
  for (const auto& [name, cause] : extras) {
    Tensors input = input_;
    input[name] = input["q"];
    Save(input);
    ExpectFailure(Attnctl(RunWith({"--chunks", "70"})), cause);
  }
  input_.erase("v");
  Save(input_);
  ExpectFailure(Attnctl(RunWith({"--chunks", "70"})), "v is missing");
  std::filesystem::resize_file(folder_ / "in", 1000);
  ExpectFailure(Attnctl(RunWith({})), "cut short");
}

TEST_F(AttnctlTest, AnInterruptedRunDeletesItsSession) {
  gpu_->Hold();
  Process attnctl("attnctl", RunWith({"--chunks", "30,40"}));
  WaitUntil([&] { return !gpu_->counts().launches.empty(); });
  attnctl.Signal(SIGINT);
  gpu_->Resume();
  ExpectFailure(attnctl.Finish(), "Interrupted");
}

TEST_F(AttnctlTest, AKilledClientHarmsNoOtherAndItsMemoryReturnsOnExpiry) {
  ASSERT_OK_AND_ASSIGN(
      Session other, client_->CreateSession({LayerOf(Op(kCausal), kSmall)}, absl::Hours(100'000)));
  gpu_->Hold();
  Process attnctl("attnctl", RunWith({"--chunks", "30,40"}));
  WaitUntil([&] { return !gpu_->counts().launches.empty(); });
  attnctl.Signal(SIGKILL);
  EXPECT_EQ(attnctl.Finish().status, 128 + SIGKILL);
  gpu_->Resume();

  ASSERT_OK_AND_ASSIGN(const AttentionResult result, other.Append(0, InputsOf(rows_[0])));
  EXPECT_TRUE(IsClose(*result.out, *Oracle(Op(kCausal), rows_[0].q, rows_[0]).out, kSmall.dtype));
  const int64_t page_bytes = PageBytes({}, kSmall);
  EXPECT_EQ(UsedBytes(), 3 * page_bytes);
  WaitUntil([&] {
    clock_.Advance(absl::Minutes(1));
    return UsedBytes() == 2 * page_bytes;
  });
}

TEST_F(AttnctlTest, InfoAndSessionsShowAndDelete) {
  const std::string info = Attnctl({"info"}).out;
  EXPECT_PRED2(Contains, info, "32.0 MiB free of 32.0 MiB");
  EXPECT_PRED2(Contains, info, "1024 a call");
  EXPECT_PRED2(Contains, Attnctl({"info", "--json"}).out, R"("replica":"test")");

  ASSERT_OK_AND_ASSIGN(Session session, client_->CreateSession({LayerOf(Op(kCausal), kSmall)}));
  ASSERT_OK(session.Append(0, InputsOf(rows_[0])));
  const std::string id = session.Release();
  clock_.Advance(absl::Seconds(2.5));
  EXPECT_PRED2(Contains, Attnctl({"sessions"}).out,
               id + "  1       70      20.0 KiB  2.5s  10m  20.0 KiB  pool  -      -\n");
  EXPECT_PRED2(Contains, Attnctl({"sessions", "list", "--json"}).out, id);
  EXPECT_PRED2(Contains, Attnctl({"sessions", "show", id}).out,
               R"(float32  4/2    8/12  {"dense":{"causal":true}})");
  EXPECT_EQ(Attnctl({"sessions", "delete", id}).status, 0);
  ExpectFailure(Attnctl({"sessions", "show", id}), "There is no session");
}

TEST_F(AttnctlTest, ALocalAddressSkipsTheProxy) {
  // The server's own port stands in for a proxy that would refuse.
  const std::string proxy = "http://" + address();
  const Outcome outcome = Process("attnctl", {"info", "--address", address()},
                                  {"grpc_proxy=" + proxy, "http_proxy=" + proxy,
                                   "no_grpc_proxy=none.invalid", "no_proxy=none.invalid"})
                              .Finish();
  EXPECT_EQ(outcome.status, 0) << outcome.err;
}

TEST_F(AttnctlTest, BenchTimesEachLoadOnThePathAskedForAndLeavesNothing) {
  const std::vector<std::pair<Arguments, std::string>> cases = {
      {{"decode", "--cached", "70"}, "local_socket"},
      {{"prefill", "--tokens", "5", "--path", "inline"}, "inline"},
      {{"video", "--tokens", "8", "--cached", "20", "--tensors", "host"}, "shared_memory"}};
  for (const auto& [more, path] : cases) {
    Arguments arguments = {"bench", "--json", "--concurrency", "3", "--heads",   "2",
                           "--dim", "8",      "--warmup",      "0", "--seconds", "0.05"};
    arguments.insert(arguments.end(), more.begin(), more.end());
    const Outcome outcome = Attnctl(arguments);
    ASSERT_EQ(outcome.status, 0) << outcome.err;
    const nlohmann::json report = nlohmann::json::parse(outcome.out);
    EXPECT_EQ(report["path"], path);
    EXPECT_GE(report["steps"], 3);
    EXPECT_EQ(report["milliseconds"]["kernel"]["p99"], 1e3 * LazyGpu::kKernelSeconds);
    const v1::GetServerInfoResponse info = client_->GetServerInfo().value();
    EXPECT_EQ(info.sessions() + info.buffers(), 0);
  }
  EXPECT_PRED2(Contains, Attnctl({"bench", "decode", "--seconds", "nan"}).err, "must be above 0");
  EXPECT_PRED2(Contains, Attnctl({"bench", "decode", "--op", R"({"linear": {}})"}).err, "softmax");
  EXPECT_PRED2(Contains, Attnctl({"bench", "train"}).err, "decode, prefill or video");
  EXPECT_PRED2(Contains, Attnctl({"bench", "decode", "--path", "x"}).err, "is not a path");
  EXPECT_PRED2(Contains, Attnctl({"bench", "decode", "--concurrency", "3"}).err,
               "The pool is full");
}

TEST(BenchReportTest, GivesTheRateAndTheRanks) {
  cli::BenchResult result{.options = {.load = "decode",
                                      .op = "{}",
                                      .cached = 9,
                                      .tokens = 2,
                                      .heads = 4,
                                      .kv_heads = 1,
                                      .dim = 8},
                          .step_bytes = 5'000'000,
                          .seconds = 2};
  for (int step = 200; step > 0; --step) result.steps.push_back({step * 1e-3, {.kernel = 1e-3}});
  const std::string table = cli::ReportBench(result, cli::Format::kText);
  for (const char* line :
       {"100.0 steps/s, 200 tokens/s, 0.50 GB/s\n", "round trip        100.500  100.000  198.000\n",
        "server: kernel    1.000    1.000    1.000\n"}) {
    EXPECT_PRED2(Contains, table, line);
  }
}

}  // namespace
}  // namespace attnd::test
