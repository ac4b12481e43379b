// The server stays up, and within its memory, under connections and calls that misbehave.

#include <sys/socket.h>

#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <future>
#include <list>
#include <string>
#include <vector>

#include "common/error_info.h"
#include "common/text.h"
#include "gtest/gtest.h"
#include "proto/wire/local_channel.h"
#include "proto/wire/transport.h"
#include "tests/support/daemon.h"
#include "tests/support/raw_call.h"
#include "tests/support/service.h"
#include "tests/support/status.h"

namespace attnd::test {
namespace {

TEST(BurstTest, MoreConnectionsThanFilesStopNeitherScrapesNorTheSaveNorLaterClients) {
  const TempFolder folder;
  Process attnd("/bin/sh", AfterShell("ulimit -n 256"),
                Small({"ATTND_LISTEN=127.0.0.1:0,unix:" + folder / "s", "ATTND_METRICS=127.0.0.1:0",
                       "ATTND_STATE_DIR=" + folder / "state"}));
  const Address tcp = Address::Parse(ReadAfter(attnd, "attnd: listening on ")).value();
  const Address file = Address::Parse(ReadAfter(attnd, "attnd: listening on ")).value();
  const Address metrics = Address::Parse(ReadAfter(attnd, "attnd: metrics on ")).value();
  const std::string id = Client::Connect(tcp.ToString())
                             .value()
                             .CreateSession({LayerOf(Op(R"({"dense": {}})"), kSmall)})
                             .value()
                             .Release();
  const auto burst = [](const Address& address) {
    std::vector<FileDescriptor> held(300);
    for (FileDescriptor& connection : held) {
      connection = Dial(address);
      send(connection.get(), "G", 1, MSG_NOSIGNAL);  // Each protocol waits for more.
    }
    return held;
  };
  for (const Address& address : {tcp, file, Address{.path = file.path + ".local"}, metrics}) {
    SCOPED_TRACE(address.ToString());
    std::vector<FileDescriptor> held = burst(address);
    EXPECT_PRED2(Contains, Scrape(metrics.port), "\nattnd_sessions 1\n");
    held.clear();
    for (const Address& way : {tcp, file}) {
      WaitUntil([&] { return Client::Connect(way.ToString()).ok(); });
    }
  }
  const std::vector<FileDescriptor> held = burst(tcp);
  attnd.Signal(SIGTERM);
  EXPECT_EQ(attnd.Finish().status, 0);
  EXPECT_PRED2(Contains, ReadFile(folder / "state/catalogue.db").value(), id);
}

class OverloadTest : public ServiceFixture {
 protected:
  void SetUp() override {
    options_.engine.max_call_bytes = 4 * kMiB;
    options_.engine.max_bytes_in_flight = 8 * kMiB;
    Start("cpu");
  }

  int64_t InFlight() const { return server_->engine().bytes_in_flight(); }

  wire::LocalChannel OpenLocal() const {
    const v1::LocalSocket socket = client_->GetServerInfo().value().local_socket();
    wire::LocalChannel channel =
        wire::LocalChannel::Connect(*wire::LocalAddress::Abstract(socket.name()),
                                    absl::InfiniteDuration())
            .value();
    v1::LocalRequest greeting;
    greeting.set_key(socket.key());
    EXPECT_OK(channel.Send(absl::Cord(greeting.SerializeAsString())));
    EXPECT_TRUE(channel.Receive(kKiB).value().empty());
    return channel;
  }

  // A step whose reply takes 1.5 MB, which no socket's buffer holds.
  v1::StreamStepsRequest LargeStep() {
    v1::StreamStepsRequest request;
    *request.mutable_step() =
        StepOf(client_->CreateSession({LayerOf(op_, kSmall)}).value().Release(), 0, tokens_);
    return request;
  }

  const v1::Operator op_ = Op(R"({"dense": {"causal": true, "window": 4}})");
  const Tokens tokens_ = Random(8000);
};

TEST_F(OverloadTest, UnreadRepliesCountAsInFlightOnEveryPath) {
  const int64_t reply_bytes = std::ssize(client_->Forward(op_, tokens_.Views()).value().out->bytes);
  for (const std::string path : {wire::kStep, wire::kStreamSteps, "local"}) {
    SCOPED_TRACE(path);
    WaitUntil([&] { return InFlight() == 0; });
    std::list<RawCall> calls;
    std::vector<wire::LocalChannel> channels;
    for (int unread = 1; unread <= 3; ++unread) {
      const v1::StreamStepsRequest request = LargeStep();
      if (path == "local") {
        ASSERT_OK(channels.emplace_back(OpenLocal()).Send(absl::Cord(request.SerializeAsString())));
      } else {
        calls.emplace_back(RawChannel(address()), path)
            .Send(path == wire::kStep ? request.step().SerializeAsString()
                                      : request.SerializeAsString());
      }
      WaitUntil([&] { return std::abs(InFlight() - unread * reply_bytes) < kKiB; });
    }
    v1::StepResponse response;
    EXPECT_EQ(GetErrorInfo(raw_->Call(wire::kStep, LargeStep().step(), response)).reason,
              "OVERLOADED");
    EXPECT_OK(client_->Forward(op_, Random(1).Views())) << "A short call still has room.";
    EXPECT_GT(path == "local" ? channels[0].Receive(4 * kMiB).value().size()
                              : calls.front().Read().value().size(),
              reply_bytes);
    EXPECT_OK(raw_->Call(wire::kStep, LargeStep().step(), response));
  }
  WaitUntil([&] { return InFlight() == 0; });
}

TEST_F(OverloadTest, OverdueRepliesMakeWayForOtherClientsButForAnEighthOfTheRoom) {
  const auto step_of = [this](const Tokens& tokens) {
    return StepOf(client_->CreateSession({LayerOf(op_, kSmall)}).value().Release(), 0, tokens);
  };
  const auto await_growth = [this](int64_t before) {
    // A call that still runs holds its request too, which is larger than its reply.
    WaitUntil([&] { return InFlight() > before && InFlight() < before + 2 * kMiB; });
  };
  RawCall small(RawChannel(address()), wire::kStep);
  small.Send(step_of(Random(4000)).SerializeAsString());
  WaitUntil([&] { return InFlight() > 0 && InFlight() < kMiB; });
  const int64_t small_bytes = InFlight();
  RawCall large(RawChannel(address()), wire::kStep);
  large.Send(step_of(tokens_).SerializeAsString());
  await_growth(small_bytes);
  wire::LocalChannel local = OpenLocal();
  const int64_t before = InFlight();
  ASSERT_OK(local.Send(absl::Cord(LargeStep().SerializeAsString())));
  await_growth(before);
  v1::StepResponse response;
  EXPECT_EQ(GetErrorInfo(raw_->Call(wire::kStep, step_of(tokens_), response)).reason, "OVERLOADED");

  clock_.Advance(absl::Seconds(11));
  WaitUntil([&] { return InFlight() == small_bytes; });
  EXPECT_OK(raw_->Call(wire::kStep, step_of(tokens_), response));
  EXPECT_OK(small.Read());
  EXPECT_FALSE(large.Read().ok());
  EXPECT_ERROR(local.Receive(4 * kMiB), kUnavailable, "closed");
}

TEST_F(OverloadTest, UnreadChunksOfABufferWaitTheirTurnAndHoldUpNoShortCall) {
  ASSERT_OK_AND_ASSIGN(const Buffer buffer, client_->CreateBuffer(4 * kMiB));
  v1::ReadBufferRequest request;
  request.set_buffer_id(buffer.id());
  request.set_size(4 * kMiB);
  const int64_t most = 7 * kMiB + Admission::kTransferHeadroomBytes;
  const std::shared_ptr<grpc::Channel> channel = RawChannel(address());
  std::list<RawCall> calls;
  for (int i = 0; i < 40; ++i) {
    calls.emplace_back(channel, wire::kReadBuffer).Send(request.SerializeAsString());
    WaitUntil([&] { return InFlight() >= std::min((i + 1) * 4 * kMiB, most - 4 * kMiB); });
  }
  EXPECT_LE(InFlight(), most);
  // Another client's short calls go on.
  ASSERT_OK_AND_ASSIGN(Session session, client_->CreateSession({LayerOf(op_, kSmall)}));
  for (const int tokens : {1, 500}) EXPECT_OK(session.Append(0, InputsOf(Random(tokens))));
  EXPECT_OK(client_->ResumeSession(session.Fork().value().Release()));
  EXPECT_OK(Import(*client_, Export(*client_, session.id())));
  std::vector<std::future<absl::StatusOr<std::string>>> replies;
  for (RawCall& call : calls)
    replies.push_back(std::async(std::launch::async, &RawCall::Read, &call));
  for (auto& reply : replies) EXPECT_OK(reply.get());
}

TEST_F(OverloadTest, ACompressedRequestIsUnpackedOnlyWithinTheLimit) {
  const Tokens zeros = [this] {
    Tokens tokens = Random(3000);
    std::ranges::fill(tokens.k.bytes, 0);
    return tokens;
  }();
  const std::string id = client_->CreateSession({LayerOf(op_, kSmall)}).value().Release();
  for (const auto compression : {GRPC_COMPRESS_GZIP, GRPC_COMPRESS_DEFLATE}) {
    RawCall step(RawChannel(address()), wire::kStep, compression);
    v1::StepResponse response;
    ASSERT_TRUE(response.ParseFromString(
        step.Send(StepOf(id, 0, zeros).SerializeAsString()).Read().value()));
    EXPECT_TRUE(response.outputs().out().data() ==
                client_->Forward(op_, zeros.Views()).value().out->bytes);

    RawCall bomb(RawChannel(address()), wire::kStep, compression);
    EXPECT_ERROR(bomb.Send(std::string(13 * kMiB, 0)).Read(), kResourceExhausted,
                 "unpacks to over 12");
  }
  WaitUntil([&] { return InFlight() == 0; });
}

TEST_F(OverloadTest, AFullLocalSocketRefusesBeforeItReadsAnything) {
  options_.max_calls = 4;
  Start("cpu");
  std::vector<wire::LocalChannel> channels;
  const wire::LocalAddress address =
      *wire::LocalAddress::Abstract(client_->GetServerInfo().value().local_socket().name());
  for (int i = 0; i <= options_.max_calls; ++i) {
    channels.push_back(wire::LocalChannel::Connect(address, absl::InfiniteDuration()).value());
  }
  EXPECT_PRED2(Contains, std::string(channels.back().Receive(kKiB).value()), "no more connections");
  EXPECT_ERROR(channels.back().Receive(kKiB), kUnavailable, "closed");
}

}  // namespace
}  // namespace attnd::test
