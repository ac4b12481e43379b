// The client picks a path for each call, says which, and gets the same bits on all of them.

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <future>
#include <string>
#include <vector>

#include "client/cpp/client.h"
#include "client/cpp/gpu.h"
#include "common/error_info.h"
#include "common/text.h"
#include "gtest/gtest.h"
#include "proto/wire/kinds.h"
#include "tests/support/lazy_gpu.h"
#include "tests/support/process.h"
#include "tests/support/service.h"
#include "tests/support/status.h"

namespace attnd::test {
namespace {

// Tokens of kTuned that make a call large on every path.
constexpr int64_t kManyTokens = 3000;

class PathFixture : public ServiceFixture {
 protected:
  Client Connect(Path fastest) const {
    return Client::Connect(address(), {.fastest = fastest}).value();
  }
  Session Create(const Client& client) const {
    return client.CreateSession({LayerOf(op_, kTuned)}).value();
  }
  int64_t Buffers() const { return client_->GetServerInfo().value().buffers(); }

  const v1::Operator op_ = Op(R"({"dense": {"causal": true, "window": 16}})");
  const Tokens many_ = Random(kManyTokens, kTuned);
};

class PathsTest : public PathFixture, public testing::WithParamInterface<std::string> {
 protected:
  void SetUp() override { Start(GetParam()); }
};

ATTND_ON_EVERY_DEVICE(PathsTest);

TEST_P(PathsTest, StepsTakeTheFastestPathAllowedAndGetTheSameBits) {
  const Tokens one = Random(1, kTuned);
  std::vector<AttentionResult> first;
  using enum Path;
  for (const auto& [fastest, large, small] : {std::array{kInline, kInline, kInline},
                                              {kStriped, kStriped, kInline},
                                              {kLocalSocket, kStriped, kLocalSocket},
                                              {kCudaIpc, kSharedMemory, kLocalSocket}}) {
    SCOPED_TRACE(PathName(fastest));
    const Client client = Connect(fastest);
    EXPECT_EQ(client.path(), large);
    Session session = Create(client);
    const std::vector<AttentionResult> results = {session.Append(0, InputsOf(many_)).value(),
                                                  session.Append(0, InputsOf(one)).value(),
                                                  session.Append(0, InputsOf(many_)).value()};
    if (first.empty()) first = results;
    for (size_t i = 0; i < results.size(); ++i) {
      EXPECT_EQ(results[i].path, i == 1 ? small : large);
      EXPECT_TRUE(results[i].out == first[i].out && results[i].lse == first[i].lse) << i;
    }
    EXPECT_EQ(Buffers(), fastest == kInline ? 0 : 1);
  }
  EXPECT_EQ(Buffers(), 0);
}

TEST_P(PathsTest, EveryResultOfAStatelessCallComesBackThroughAnArena) {
  const Tokens softmax = Random(70);
  const Tokens scan = Tokens::Random(kSmallScan, /*with_beta=*/true, 70, random_);
  const HostTensor offsets = IntTensor({0, 5, 5, 70});
  for (const std::string json :
       {R"({"dense": {}})", R"({"linear": {}})", R"({"delta_rule": {"normalize_qk": true}})"}) {
    const v1::Operator op = Op(json);
    ForwardInputs inputs = (op.has_dense() ? softmax : scan).Views();
    inputs.cu_seqlens = offsets.view();
    if (op.has_linear()) inputs.beta.reset();
    ASSERT_OK_AND_ASSIGN(const AttentionResult outputs,
                         client_->Forward(op, inputs, {wire::HasLse(op), wire::HasState(op)}));
    inputs.initial_state = ViewOf(outputs.state);
    const auto call = [&](const Client& client) {
      return client.Backward(op, inputs, {.d_out = outputs.out->view()}, {.return_outputs = true});
    };
    ASSERT_OK_AND_ASSIGN(const AttentionResult want, call(*client_));
    for (const Path path : {Path::kStriped, Path::kSharedMemory}) {
      ASSERT_OK_AND_ASSIGN(
          const AttentionResult got,
          call(Client::Connect(address(), {.fastest = path, .large_bytes = 0}).value()));
      EXPECT_EQ(got.path, path);
      EXPECT_TRUE(got.out == want.out && got.lse == want.lse && got.state == want.state) << json;
      for (const auto& [id, member, destination, name] : kGradientFields) {
        ASSERT_EQ((got.*member).has_value(), (want.*member).has_value()) << name;
        if (!(want.*member)) continue;
        EXPECT_TRUE(IsNear(*(got.*member), *(want.*member), DType::kFloat32)) << json << name;
      }
    }
  }
}

TEST_P(PathsTest, TensorsInAMappedBufferAreNotMoved) {
  ASSERT_OK_AND_ASSIGN(const AttentionResult want, Create(*client_).Append(0, InputsOf(many_)));
  for (const std::optional<int> gpu : {std::optional<int>(), std::optional(0)}) {
    // The lazy GPU has a UUID, and it is not that of a real one.
    const bool on_gpu = gpu && GetParam() == "cuda";
    const Client client = Connect(Path::kCudaIpc);
    ASSERT_OK_AND_ASSIGN(Buffer buffer, client.MapBuffer(8 * kMiB, gpu));
    ASSERT_EQ(buffer.path(), on_gpu ? Path::kCudaIpc : Path::kSharedMemory);
    const auto copy = [on_gpu](void* to, const void* from, size_t bytes) {
      if (!on_gpu) return static_cast<void>(std::memcpy(to, from, bytes));
      EXPECT_OK(Gpu::Open(0).value()->InContext([&] {
        ATTND_RETURN_IF_ERROR(CallCuda("cuMemcpy", to, from, bytes));
        return CallCuda("cuCtxSynchronize");
      }));
    };
    StepInputs inputs = InputsOf(many_);
    int64_t end = 0;
    for (std::optional<TensorView>* tensor : {&inputs.q, &inputs.k, &inputs.v}) {
      const auto [dtype, shape, bytes, pieces, range] = **tensor;
      copy(buffer.data() + end, bytes.data(), bytes.size());
      *tensor = buffer.Tensor(dtype, shape, std::exchange(end, end + std::ssize(bytes)));
    }
    inputs.into.out = buffer.At(end);
    ASSERT_OK_AND_ASSIGN(const AttentionResult result, Create(client).Append(0, inputs));
    EXPECT_EQ(result.path, buffer.path());
    EXPECT_TRUE(result.lse == want.lse);

    // The mapping outlasts the server's buffer.
    ASSERT_OK(server_->engine().buffers().Delete({buffer.id()}));
    std::string out(want.out->bytes.size(), 'x');
    copy(out.data(), buffer.data() + end, out.size());
    EXPECT_TRUE(out == want.out->bytes);
  }
}

TEST_P(PathsTest, ManyDecodeStreamsShareLaunchesAndGetTheBitsThatEachGetsAlone) {
  constexpr int kStreams = 256;
  const int steps = GetParam() == "cuda" ? 100 : 3;
  const Geometry geometry =
      GetParam() == "cuda" ? Geometry{DType::kBFloat16, 32, 8, 128, 128} : kSmall;
  const int64_t longest = GetParam() == "cuda" ? 5000 : 70;
  options_.engine.pool_bytes = GetParam() == "cuda" ? 6 * kGiB : 32 * kMiB;
  options_.engine.max_bytes_in_flight = kGiB;
  options_.metrics = {.host = "127.0.0.1"};
  const Tokens tokens = Random(longest + kStreams + steps, geometry);
  const v1::LayerSpec layer = LayerOf(Op(R"({"dense": {"causal": true}})"), geometry);

  // Half of the streams use gRPC. Each has its own history, of its own length.
  const auto open_all = [&] {
    Start(GetParam());
    const std::array clients = {Connect(Path::kInline), Connect(Path::kCudaIpc)};
    std::vector<Session> sessions;
    for (int n = 0; n < kStreams; ++n) {
      const int64_t length = 1 + longest * n / kStreams;
      const HostTensor k = SliceTokens(tokens.k, n, length);
      const HostTensor v = SliceTokens(tokens.v, n, length);
      sessions.push_back(clients[n % 2].CreateSession({layer}).value());
      EXPECT_OK(sessions[n].Append(0, {.k = k.view(), .v = v.view()}));
    }
    return sessions;
  };
  const auto decode = [&](Session& session, int n) {
    std::string bits;
    for (int step = 0; step < steps; ++step) {
      const AttentionResult result =
          session.Append(0, InputsOf(tokens.Slice(longest + n + step, 1))).value();
      bits += result.out->bytes + result.lse->bytes;
    }
    return bits;
  };
  const auto metric = [this](const std::string& name) {
    const std::string page = Scrape(server_->metrics_address()->port);
    return std::stoll(page.substr(page.find("\n" + name + " ") + name.size() + 2));
  };

  std::vector<std::string> alone;
  for (Session& session : open_all())
    alone.push_back(decode(session, static_cast<int>(alone.size())));
  EXPECT_EQ(metric("attnd_batch_size_count"), kStreams * (1 + steps));

  // The first launch is held up until the other streams wait behind it.
  std::atomic<int> launches = 0;
  options_.engine.hooks.on_batch = [&](int64_t requests) {
    if (++launches != kStreams + 1) return;
    WaitUntil([&] {
      return launches > kStreams + 1 || server_->engine().waiting_calls() == kStreams - requests;
    });
  };
  std::vector<Session> sessions = open_all();
  std::vector<std::future<std::string>> together;
  together.reserve(kStreams);
  for (int n = 0; n < kStreams; ++n) {
    together.push_back(std::async(std::launch::async, decode, std::ref(sessions[n]), n));
  }
  for (int n = 0; n < kStreams; ++n) EXPECT_TRUE(together[n].get() == alone[n]) << n;
  const int64_t requests = metric("attnd_batch_size_sum") - kStreams;
  const int64_t batches = metric("attnd_batch_size_count") - kStreams;
  EXPECT_EQ(requests, kStreams * steps);
  EXPECT_LT(batches, requests);
  RecordProperty("mean_batch_size", std::to_string(static_cast<double>(requests) / batches));
}

// It takes 13 GB of the host's memory and 25 GB of the GPU's.
TEST_P(PathsTest, TensorsOverTwoGibibytesNeedNoSetting) {
  if (GetParam() != "cuda") GTEST_SKIP() << "It needs a large GPU.";
  options_.engine = {.pool_bytes = kGiB};
  Start(GetParam());
  if (server_->engine().memory().device_buffer_bytes < 16 * kGiB)
    GTEST_SKIP() << "The GPU is small.";
  const Tokens row = Random(1024, {DType::kBFloat16, 8, 8, 128, 128});
  constexpr int64_t kRows = 1025;
  const auto repeated = [](const HostTensor& one) {
    HostTensor all{one.dtype, one.shape};
    all.bytes.reserve(kRows * one.bytes.size());
    for (all.shape[0] = 0; all.shape[0] < kRows; ++all.shape[0]) all.bytes += one.bytes;
    return all;
  };
  const auto last = [](const HostTensor& all, HostTensor like) {
    like.bytes = all.bytes.substr(all.bytes.size() - like.bytes.size());
    return like;
  };
  const HostTensor x = repeated(row.q);
  ASSERT_GT(std::ssize(x.bytes), 2 * kGiB);
  const ForwardInputs all = {x.view(), x.view(), x.view()};
  const ForwardInputs one = {row.q.view(), row.q.view(), row.q.view()};
  {
    ASSERT_OK_AND_ASSIGN(const AttentionResult got, client_->Forward(op_, all));
    EXPECT_EQ(got.path, Path::kStriped);
    EXPECT_TRUE(got.out == repeated(*client_->Forward(op_, one).value().out));
  }
  ASSERT_OK_AND_ASSIGN(const AttentionResult got, client_->Backward(op_, all, {.d_out = x.view()}));
  const HostTensor d_v = *client_->Backward(op_, one, {.d_out = row.q.view()}).value().d_v;
  EXPECT_TRUE(IsNear(last(*got.d_v, d_v), d_v, DType::kBFloat16));
  EXPECT_EQ(client_->GetServerInfo().value().device_buffer_bytes(), 0);
}

using FallbackTest = PathFixture;

TEST_F(FallbackTest, WithNoRoomForAnArenaTheNextPathIsTaken) {
  options_.engine.host_buffer_bytes = 0;
  Start("lazy");
  ASSERT_OK_AND_ASSIGN(const AttentionResult striped, Create(*client_).Append(0, InputsOf(many_)));
  EXPECT_EQ(striped.path, Path::kStriped);

  options_.engine.device_buffer_bytes = 0;
  Start("lazy");
  Session session = Create(*client_);
  ASSERT_OK_AND_ASSIGN(const AttentionResult local, session.Append(0, InputsOf(many_)));
  EXPECT_EQ(local.path, Path::kLocalSocket);
  EXPECT_TRUE(local.out == striped.out);
  // More than the local socket takes.
  const Tokens more = many_.Then(many_).Then(many_);
  EXPECT_EQ(session.Append(0, InputsOf(more)).value().path, Path::kInline);
}

TEST_F(FallbackTest, ACallTooLargeToStageGoesThroughADeviceBufferThatJustFits) {
  options_.engine.max_call_bytes = options_.engine.max_bytes_in_flight = kMiB;
  options_.engine.device_buffer_bytes = 5 * kMiB;
  Start("lazy");
  Session session = Create(*client_);
  EXPECT_EQ(session.Append(0, InputsOf(many_)).value().path, Path::kStriped);
  EXPECT_ERROR(session.Append(0, InputsOf(many_.Then(many_))), kResourceExhausted,
               "--device-buffer-bytes");
  EXPECT_EQ(client_->GetSession(session.id()).value().tokens(), kManyTokens);

  // Here it is the workspace that doesn't fit beside the tensors.
  const Tokens few = many_.Slice(0, 350);
  EXPECT_EQ(client_->Backward(op_, few.Views(), {.d_out = few.q.view()}).value().path,
            Path::kStriped);
}

TEST_F(FallbackTest, AServerWithNoLocalSocketIsAsOneOnAnotherHost) {
  options_.local_socket = false;
  Start("cpu");
  EXPECT_EQ(client_->path(), Path::kStriped);
  EXPECT_EQ(Create(*client_).Append(0, InputsOf(Random(1, kTuned))).value().path, Path::kInline);
  EXPECT_ERROR(client_->MapBuffer(1), kFailedPrecondition, "Use CreateBuffer");
  EXPECT_EQ(Buffers(), 0);
}

TEST_F(FallbackTest, AnArenaThatExpiredOrIsTooSmallIsReplaced) {
  Start("cpu");
  for (const Path path : {Path::kStriped, Path::kSharedMemory}) {
    const Client client = Connect(path);
    Session session = Create(client);
    ASSERT_OK_AND_ASSIGN(const AttentionResult first, session.Append(0, InputsOf(many_)));
    clock_.Advance(absl::Minutes(2));
    ASSERT_EQ(Buffers(), 0);
    EXPECT_TRUE(session.Replace(0, InputsOf(many_)).value().out == first.out);
    EXPECT_EQ(session.Replace(0, InputsOf(many_.Then(many_))).value().path, path);
    EXPECT_EQ(Buffers(), 1);
  }
}

TEST_F(FallbackTest, AClientFindsItsPathsAgainAfterARestart) {
  const TempFolder folder;
  options_.listen = {{.path = folder / "attnd.sock"}};
  Start("cpu");
  const Client client = Connect(Path::kCudaIpc);
  ASSERT_OK_AND_ASSIGN(const AttentionResult before, client.Forward(op_, many_.Views()));
  Start("cpu");
  WaitUntil([&] { return client.GetServerInfo().ok(); });
  ASSERT_OK_AND_ASSIGN(const AttentionResult after, client.Forward(op_, many_.Views()));
  EXPECT_EQ(after.path, Path::kSharedMemory);
  EXPECT_TRUE(after.out == before.out);
  EXPECT_EQ(Create(client).Append(0, InputsOf(Random(1, kTuned))).value().path, Path::kLocalSocket);
}

TEST_F(FallbackTest, ALargeCallWithABadShapeGetsTheServersError) {
  Start("cpu");
  ForwardInputs inputs = many_.Views();
  inputs.v->shape = {1, 2, kManyTokens, 64};
  EXPECT_ERROR(client_->Forward(op_, inputs), kInvalidArgument, "head-major");
  inputs.v->shape = {1, kManyTokens, 2, 65};
  EXPECT_ERROR(client_->Forward(op_, inputs), kInvalidArgument, "but 768000 came");
  EXPECT_ERROR(client_->Forward(op_, many_.Views(), {.return_state = true}), kInvalidArgument,
               "has no state");
}

}  // namespace
}  // namespace attnd::test
