#include "client/cpp/client.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <csignal>
#include <set>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "common/error_info.h"
#include "gtest/gtest.h"
#include "proto/wire/status.h"
#include "tests/support/process.h"
#include "tests/support/service.h"
#include "tests/support/status.h"

namespace attnd::test {
namespace {

class ClientTest : public ServiceFixture {
 protected:
  void SetUp() override { Start("cpu"); }

  Session Create() { return client_->CreateSession({layer_}).value(); }
  size_t Count() { return client_->ListSessions().value().size(); }

  const v1::LayerSpec layer_ = LayerOf(Op(R"({"dense": {"causal": true}})"), kSmall);
};

TEST_F(ClientTest, ASessionLastsAsLongAsItsOwner) {
  {
    Session first = Create();
    Session second = Create();
    second = std::move(first);
    EXPECT_EQ(Count(), 1);
    const Session third = std::move(second);
    EXPECT_OK(client_->GetSession(third.id()));
  }
  EXPECT_EQ(Count(), 0);

  Session closed = Create();
  EXPECT_OK(closed.Close());
  EXPECT_OK(closed.Close());
  EXPECT_ERROR(closed.Append(0, InputsOf(Random(1))), kFailedPrecondition, "closed");
}

TEST_F(ClientTest, AResumedSessionGoesOnWithItsPositionsAndSerials) {
  Session first = Create();
  ASSERT_OK(first.Append(0, InputsOf(Random(10))));
  ASSERT_OK(first.Append(0, InputsOf(Random(5))));
  EXPECT_ERROR(first.Append(1, InputsOf(Random(5))), kInvalidArgument, "layers 0 to 0");

  ASSERT_OK_AND_ASSIGN(Session second, client_->ResumeSession(first.Release()));
  ASSERT_OK(second.Replace(0, InputsOf(Random(2))));
  EXPECT_EQ(second.length(0), 12);
  EXPECT_EQ(client_->GetSession(second.id()).value().layers(0).serial(), 3);
}

TEST_F(ClientTest, ASessionThatIsResumedInPlaceLivesOnAndReusesNoSerial) {
  Session session = Create();
  ASSERT_OK(session.Append(0, InputsOf(Random(10))));
  EXPECT_ERROR(session.Append(0, {.k = Random(1).k.view()}), kInvalidArgument, "");
  session = client_->ResumeSession(session.id()).value();
  ASSERT_OK(session.Append(0, InputsOf(Random(5))));
  EXPECT_EQ(session.length(0), 15);
  EXPECT_EQ(client_->GetSession(session.id()).value().layers(0).serial(), 3);
}

TEST_F(ClientTest, ALayerComesBackWithItsDefaultsFilledIn) {
  v1::LayerSpec layer = LayerOf(Op(R"({"hierarchical": {"keep_ratio": 0.5}, "scale": 2})"), kSmall);
  layer.clear_kv_heads();
  layer.clear_value_dim();
  ASSERT_OK_AND_ASSIGN(const Session session, client_->CreateSession({layer}, absl::Seconds(1.5)));
  clock_.Advance(absl::Seconds(1));
  ASSERT_OK_AND_ASSIGN(const v1::Session state, client_->GetSession(session.id()));
  const v1::Operator full = Op(R"({"scale": 2, "hierarchical": {"keep_ratio": 0.5,
      "block_size": 64, "frame_tokens": 1536, "keep_frames": 6}})");
  EXPECT_EQ(state.layers(0).spec().SerializeAsString(),
            LayerOf(full, Geometry{kSmall.dtype, 4, 4, 8, 8}).SerializeAsString());
  EXPECT_EQ(state.ttl().nanos(), 500'000'000);
  EXPECT_EQ(state.idle().seconds(), 1);
}

TEST_F(ClientTest, AListGoesThroughEveryPageInOrder) {
  std::set<std::string> created;
  while (created.size() < 2001) {
    created.insert(server_->engine().sessions().Create({{{}, kSmall}})->id);
  }
  ASSERT_OK_AND_ASSIGN(const std::vector<v1::Session> listed, client_->ListSessions());
  EXPECT_TRUE(std::ranges::equal(listed, created, {}, &v1::Session::id));
  EXPECT_OK(client_->DeleteSessions(std::vector(created.begin(), created.end())));
  EXPECT_EQ(Count(), 0);
}

TEST_F(ClientTest, AfterARestartAStepReconnectsAndFindsItsSessionGone) {
  const TempFolder folder;
  options_.listen = {{.path = folder / "attnd.sock"}};
  Start("cpu");
  Session session = Create();
  const Tokens token = Random(1);
  ASSERT_OK(session.Append(0, InputsOf(token)));
  Start("cpu");
  absl::Status status;
  WaitUntil(
      [&] { return !absl::IsUnavailable(status = session.Append(0, InputsOf(token)).status()); });
  EXPECT_EQ(GetErrorInfo(status).reason, "SESSION_NOT_FOUND");
}

TEST_F(ClientTest, ASessionThatAnotherHasOvertakenIsRefused) {
  Session first = Create();
  const Tokens token = Random(1);
  ASSERT_OK(first.Append(0, InputsOf(token)));
  ASSERT_OK_AND_ASSIGN(Session second, client_->ResumeSession(first.id()));
  ASSERT_OK(first.Append(0, InputsOf(token)));
  for (const absl::Status& refused :
       {second.Append(0, InputsOf(token)).status(), second.Replace(0, InputsOf(token)).status(),
        second.Append(0, {.q = token.q.view()}).status(), second.Truncate(0),
        second.Fork().status(), second.SetClientState("stale")}) {
    EXPECT_EQ(GetErrorInfo(refused).reason, "WRONG_VERSION");
    EXPECT_EQ(GetErrorInfo(refused).metadata["length"], "2");
  }
  EXPECT_OK(first.Append(0, InputsOf(token)));
}

TEST_F(ClientTest, ThreadsThatRaceOnASessionLoseNoToken) {
  Session session = Create();
  const Tokens token = Random(1);
  std::atomic<int> taken = 0;
  {
    std::array<std::jthread, 3> threads;
    for (std::jthread& thread : threads) {
      thread = std::jthread([&] {
        for (int i = 0; i < 50; ++i) {
          const absl::Status status = session.Append(0, InputsOf(token)).status();
          EXPECT_TRUE(status.ok() || GetErrorInfo(status).reason == "LAYER_BUSY") << status;
          taken += status.ok() ? 1 : 0;
        }
      });
    }
  }
  EXPECT_EQ(client_->GetSession(session.id()).value().tokens(), taken);
}

TEST_F(ClientTest, WhatWasGivenNoTtlLastsWhileItIsHeld) {
  constexpr absl::Duration kTtl = absl::Milliseconds(40);
  options_.engine.sessions.default_ttl = kTtl;
  options_.metrics = Address{.host = "127.0.0.1"};
  Start("cpu");
  const Session held = Create();
  const Session timed = client_->CreateSession({layer_}, kTtl).value();
  const std::string released = Create().Release();
  const Buffer buffer = client_->CreateBuffer(8).value();
  for (int i = 0; i < 3; ++i) {
    clock_.Advance(0.75 * kTtl);
    const auto renewals = [this] {
      const std::string metrics = Scrape(server_->metrics_address()->port);
      return std::stoi(metrics.substr(metrics.find(R"("Renew"} )") + 9));
    };
    // The first of them may have been on its way before the clock moved.
    WaitUntil([&, before = renewals()] { return renewals() >= before + 2; });
  }
  EXPECT_EQ(client_->GetSession(held.id()).value().idle().nanos(), 90'000'000);
  EXPECT_ERROR(client_->GetSession(timed.id()), kNotFound, "expired");
  EXPECT_ERROR(client_->GetSession(released), kNotFound, "expired");
  EXPECT_EQ(client_->GetServerInfo().value().buffers(), 1);
}

// A server in a process of its own, which a test can freeze.
class TimeoutTest : public testing::TestWithParam<Path> {
 protected:
  void SetUp() override {
    while (server_.ReadLine() != "attnd: ready") ASSERT_LT(++lines_, 5);
  }

  // Makes the call while the server is frozen.
  absl::Status Unanswered(absl::FunctionRef<absl::Status()> call) const {
    server_.Freeze();
    const ScopedTimeout timeout(absl::Milliseconds(50));
    absl::Status status = call();
    server_.Signal(SIGCONT);
    return status;
  }

  const TempFolder folder_;
  const std::string address_ = "unix:" + folder_ / "s";
  Process server_{"attnd",
                  {"--listen", address_, "--device", "cpu", "--metrics", "off", "--state-dir",
                   folder_ / "state"}};
  int lines_ = 0;
  std::mt19937 random_{42};
};

INSTANTIATE_TEST_SUITE_P(By, TimeoutTest, testing::Values(Path::kInline, Path::kSharedMemory));

TEST_P(TimeoutTest, AStepThatRanOutOfTimeIsInDoubtUntilItIsSentAgain) {
  const Client client = Client::Connect(address_, {.fastest = GetParam()}).value();
  const v1::Operator op = Op(R"({"dense": {"causal": true, "window": 4, "sink_tokens": 1}})");
  Session session = client.CreateSession({LayerOf(op, kSmall)}).value();
  const Tokens token = Tokens::Random(kSmall, 1, random_);
  const Tokens none = Tokens::Random(kSmall, 0, random_);
  ASSERT_OK(session.Append(0, InputsOf(token)));
  const StepInputs sinks{.k = none.k.view(), .v = none.v.view(), .sink_k = token.k.view()};
  for (const StepInputs& step : {InputsOf(token), sinks}) {
    EXPECT_ERROR(Unanswered([&] { return session.Append(0, step).status(); }), kDeadlineExceeded,
                 "");
    EXPECT_EQ(GetErrorInfo(session.Fork().status()).reason, "IN_DOUBT");
    if (step.sink_k) {
      EXPECT_ERROR(session.Append(0, InputsOf(token)), kFailedPrecondition, "with sink_k");
    }
    EXPECT_OK(session.Append(0, step));
  }
  EXPECT_EQ(client.GetSession(session.id()).value().tokens(), 2);
}

TEST_P(TimeoutTest, NoLateResultIsMistakenForWhatABufferWasGivenSince) {
  const Client client = Client::Connect(address_, {.fastest = GetParam()}).value();
  const Tokens tokens = Tokens::Random(kSmall, 9, random_);
  const bool mapped = GetParam() == Path::kSharedMemory;
  const Buffer buffer = (mapped ? client.MapBuffer(kMiB) : client.CreateBuffer(kMiB)).value();
  const auto forward = [&] {
    return client
        .Forward(Op(R"({"dense": {}})"),
                 {.q = tokens.q.view(), .k = tokens.k.view(), .v = tokens.v.view()},
                 {.into = {.out = buffer.At(0)}})
        .status();
  };
  EXPECT_ERROR(Unanswered(forward), kDeadlineExceeded, "");
  if (mapped) {
    EXPECT_ERROR(forward(), kFailedPrecondition, "Map another");
  } else {
    EXPECT_EQ(buffer.Get(buffer.Put(tokens.q.view()).value()).value(), tokens.q);
  }
}

TEST(ConnectionTest, NoServerIsAClearError) {
  const TempFolder folder;
  EXPECT_ERROR(Client::Connect("unix:" + folder / "none"), kUnavailable, "No attnd server answers");
}

TEST(ConnectionTest, KnowsWhichAddressesAreLocal) {
  for (const char* address : {"localhost:1", "LOCALHOST", "127.8.0.1:1", "[::1]:1", "0.0.0.0:1",
                              "dns:///localhost:1", "ipv4:127.0.0.1:1", "unix:/a"}) {
    EXPECT_TRUE(IsLocalAddress(address)) << address;
  }
  for (const char* address : {"192.0.2.1:1", "127.example:1", "localhost.example:1", "[::2]:1"}) {
    EXPECT_FALSE(IsLocalAddress(address)) << address;
  }
}

TEST(WireStatusTest, AnErrorCarriesAStandardErrorInfo) {
  const absl::Status error =
      WithErrorInfo(absl::NotFoundError("gone"), {"WHY", {{"key", "value"}}});
  const grpc::Status sent = wire::ToGrpc(error);
  // google.rpc.Status{code: 5, message: "gone", details: [ErrorInfo{reason, domain, metadata}]}
  EXPECT_EQ(sent.error_details(),
            "\x08\x05\x12\x04gone\x1a\x46\x0a\x28type.googleapis.com/google.rpc.ErrorInfo"
            "\x12\x1a\x0a\x03WHY\x12\x05"
            "attnd\x1a\x0c\x0a\x03key\x12\x05value");
  EXPECT_EQ(wire::FromGrpc(sent), error);
  EXPECT_EQ(wire::FromRefusal(wire::ToRefusal(error)), error);
}

}  // namespace
}  // namespace attnd::test
