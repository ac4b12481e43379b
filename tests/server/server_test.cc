// The server as a service: addresses, health, metrics, load, lost clients and faults.

#include "server/server.h"

#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <atomic>
#include <fstream>
#include <future>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "common/error_info.h"
#include "common/text.h"
#include "google/protobuf/empty.pb.h"
#include "google/protobuf/unknown_field_set.h"
#include "gtest/gtest.h"
#include "proto/wire/transport.h"
#include "tests/support/lazy_gpu.h"
#include "tests/support/process.h"
#include "tests/support/service.h"
#include "tests/support/status.h"

namespace attnd::test {
namespace {

class ServerTest : public ServiceFixture {
 protected:
  void StartLazy() {
    auto gpu = std::make_unique<LazyGpu>();
    gpu_ = gpu.get();
    Start(std::move(gpu));
  }

  static absl::Status StartAnother(const std::vector<std::string>& listen,
                                   const std::optional<Address>& metrics = std::nullopt) {
    ServerOptions options = SmallServer();
    options.listen.clear();
    for (const std::string& text : listen) options.listen.push_back(Address::Parse(text).value());
    options.metrics = metrics;
    return Server::Start(std::make_unique<LazyGpu>(), options).status();
  }

  std::string Create() { return client_->CreateSession({layer_}).value().Release(); }

  std::future<absl::Status> StepLater(const Tokens& tokens) {
    return std::async(std::launch::async, [this, step = StepOf(Create(), 0, tokens)] {
      v1::StepResponse response;
      return raw_->Call(wire::kStep, step, response);
    });
  }

  const v1::LayerSpec layer_ = LayerOf(Op(R"({"dense": {"window": 4}})"), kSmall);
  LazyGpu* gpu_ = nullptr;
};

TEST(AddressTest, ReadsEachFormAndRefusesTheRest) {
  for (const char* text : {"127.0.0.1:0", "localhost:8471", "[::1]:65535", "unix:a.sock"}) {
    EXPECT_EQ(Address::Parse(text).value().ToString(), text);
  }
  EXPECT_EQ(Address::Parse("unix:///run/a.sock").value().path, "/run/a.sock");
  for (const char* text : {"", "8471", ":8471", "host", "host:65536", "host:-1", "::1:80"}) {
    EXPECT_ERROR(Address::Parse(text), kInvalidArgument, "is not an address") << text;
  }
  EXPECT_ERROR(Address::Parse("unix:" + std::string(200, 'x')), kInvalidArgument, "1 to 107 bytes");
}

TEST_F(ServerTest, ASecondServerOnATakenAddressFailsAndHarmsNothing) {
  const TempFolder folder;
  const std::string local = "unix:" + folder / "attnd.sock";
  options_.listen.push_back(Address::Parse(local).value());
  options_.metrics = {.host = "127.0.0.1"};
  Start("cpu");
  const std::string by_name = absl::StrCat("localhost:", server_->addresses()[0].port);
  for (const std::string& taken : {address(), by_name, local}) {
    EXPECT_ERROR(StartAnother({taken}), kFailedPrecondition, taken + ": it is in use");
    EXPECT_OK(Client::Connect(taken));
  }
  EXPECT_ERROR(StartAnother({"127.0.0.1:0"}, server_->metrics_address()), kFailedPrecondition,
               "in use");
}

TEST_F(ServerTest, AStaleSocketIsReplacedButNoOtherFileIs) {
  const TempFolder folder;
  sockaddr_un name{.sun_family = AF_UNIX};
  (folder / "stale").copy(name.sun_path, sizeof(name.sun_path) - 1);
  const int stale = socket(AF_UNIX, SOCK_STREAM, 0);
  ASSERT_EQ(bind(stale, reinterpret_cast<sockaddr*>(&name), sizeof(name)), 0);
  close(stale);
  EXPECT_OK(StartAnother({"unix:" + folder / "stale"}));

  std::ofstream(folder / "notes") << "keep";
  EXPECT_ERROR(StartAnother({"unix:" + folder / "notes"}), kFailedPrecondition, "not a socket");
  EXPECT_ERROR(StartAnother({"unix:" + folder / "a", "unix:" + folder / "a"}), kInvalidArgument,
               "given twice");
}

TEST_F(ServerTest, HealthAndReflectionKnowTheService) {
  Start("cpu");
  EXPECT_EQ(Health(*raw_), "SERVING");
  EXPECT_EQ(Health(*raw_, wire::kServiceName), "SERVING");

  for (const std::string service :
       {"grpc.reflection.v1.ServerReflection", "grpc.reflection.v1alpha.ServerReflection"}) {
    const std::string method = "/" + service + "/ServerReflectionInfo";
    MessageStream reflection(*raw_, method.c_str());
    const auto ask = [&](int field, const std::string& value) {
      google::protobuf::Empty request;
      google::protobuf::Empty response;
      request.GetReflection()->MutableUnknownFields(&request)->AddLengthDelimited(field, value);
      EXPECT_OK(Exchange(reflection, request, response));
      return response.SerializeAsString();
    };
    constexpr int kFileContainingSymbol = 4;
    constexpr int kListServices = 7;
    EXPECT_PRED2(Contains, ask(kListServices, "*"), wire::kServiceName);
    EXPECT_PRED2(Contains, ask(kListServices, "*"), service);
    EXPECT_PRED2(Contains, ask(kFileContainingSymbol, wire::kServiceName), "StreamSteps");
    EXPECT_PRED2(Contains, ask(kFileContainingSymbol, service), "ServerReflectionInfo");
    reflection.EndWriting();
    EXPECT_EQ(reflection.Read().value(), std::nullopt);
  }
}

TEST_F(ServerTest, MetricsCountStagesBatchesPagesAndErrors) {
  options_.metrics = {.host = "127.0.0.1"};
  StartLazy();
  gpu_->Hold();
  std::vector<std::future<absl::Status>> steps;
  for (int i = 0; i < kBatchSlots + 5; ++i) {
    steps.push_back(StepLater(Random(1)));
    WaitUntil([&] {
      return std::ssize(gpu_->counts().launches) + server_->engine().waiting_calls() == i + 1;
    });
  }
  gpu_->Resume();
  for (std::future<absl::Status>& step : steps) ASSERT_OK(step.get());
  ASSERT_OK_AND_ASSIGN(Session session, client_->CreateSession({layer_}));
  EXPECT_ERROR(session.Append(0, {}), kInvalidArgument, "no q");
  EXPECT_ERROR(client_->GetSession("test.0"), kNotFound, "test.0");
  ASSERT_OK_AND_ASSIGN(const Buffer buffer, client_->CreateBuffer(1));

  const std::string page = Scrape(server_->metrics_address()->port);
  for (const char* stage : {"receive", "queue", "copy_in", "kernel", "copy_out", "total"}) {
    EXPECT_PRED2(Contains, page,
                 absl::StrCat("attnd_stage_seconds_count{stage=\"", stage, "\"} 7\n"));
  }
  for (const char* line :
       {R"(attnd_stage_seconds_sum{stage="kernel"} 70)", "attnd_batch_size_count 3",
        "attnd_batch_size_sum 7", "attnd_sessions 8", "attnd_pool_used_bytes 71680",
        R"(attnd_errors_total{code="INVALID_ARGUMENT"} 1)",
        R"(attnd_errors_total{code="NOT_FOUND"} 1)", R"(attnd_errors_total{code="INTERNAL"} 0)",
        R"(attnd_requests_total{method="Step"} 7)", "attnd_in_flight_bytes 0", "attnd_buffers 1",
        R"(attnd_buffer_used_bytes{location="device"} 65536)",
        R"(attnd_requests_total{method="LocalStep"} 1)"}) {
    EXPECT_PRED2(Contains, page, absl::StrCat("\n", line, "\n"));
  }
}

TEST_F(ServerTest, LoadBeyondTheLimitIsRefusedWhileTheDeviceIsStillBusy) {
  options_.engine.max_call_bytes = options_.engine.max_bytes_in_flight = kMiB;
  StartLazy();
  gpu_->Hold();
  const Tokens tokens = Random(1500);
  std::future<absl::Status> admitted = StepLater(tokens);
  WaitUntil([&] { return server_->engine().bytes_in_flight() > 0; });
  for (int i = 0; i < 5; ++i) {
    EXPECT_EQ(GetErrorInfo(StepLater(tokens).get()).reason, "OVERLOADED");
  }
  gpu_->Resume();
  EXPECT_OK(admitted.get());
  EXPECT_OK(StepLater(tokens).get());
}

TEST_F(ServerTest, StreamsBeyondTheLimitAreRefusedButRenewalsAreNot) {
  options_.max_calls = 8;
  Start("cpu");
  const Tokens token = Random(1);
  std::vector<Session> sessions;
  sessions.reserve(20);
  for (int i = 0; i < 20; ++i) sessions.push_back(client_->CreateSession({layer_}).value());
  int open = 0;
  for (Session& session : sessions) {
    const absl::Status status = session.Append(0, InputsOf(token)).status();
    open += status.ok();
    EXPECT_TRUE(status.ok() || absl::IsResourceExhausted(status)) << status;
  }
  // As many on the local socket, and then as many on gRPC.
  EXPECT_EQ(open, 2 * options_.max_calls);
  EXPECT_OK(sessions.front().Append(0, InputsOf(token)));
  EXPECT_EQ(Health(*raw_), "SERVING");
  EXPECT_ERROR(client_->GetServerInfo(), kResourceExhausted, "--max-calls");

  v1::RenewRequest renewal;
  renewal.add_session_ids(sessions.front().id());
  for (int i = 0; i < 3; ++i) {
    clock_.Advance(options_.engine.sessions.default_ttl / 2);
    v1::RenewResponse response;
    EXPECT_OK(raw_->Call(wire::kRenew, renewal, response));
  }
  EXPECT_EQ(server_->engine().sessions().Usage().sessions, 1);
}

TEST_F(ServerTest, BuffersCannotTakeTheFilesThatConnectionsNeed) {
  rlimit files{};
  ASSERT_EQ(getrlimit(RLIMIT_NOFILE, &files), 0);
  const rlimit few{.rlim_cur = 600, .rlim_max = files.rlim_max};
  ASSERT_EQ(setrlimit(RLIMIT_NOFILE, &few), 0);
  Start("cpu");
  ASSERT_EQ(setrlimit(RLIMIT_NOFILE, &files), 0);
  EXPECT_EQ(client_->GetServerInfo().value().limits().max_buffers(), 300);
}

TEST_F(ServerTest, AReplyTooBigToSendIsRefusedBeforeTheStepIsTaken) {
  options_.engine.max_result_bytes = 1000;
  Start("cpu");
  ASSERT_OK_AND_ASSIGN(Session session, client_->CreateSession({layer_}));
  EXPECT_ERROR(session.Append(0, InputsOf(Random(10))), kResourceExhausted, "outputs take");
  EXPECT_EQ(UsedBytes(), 0);
}

TEST_F(ServerTest, AClientThatGivesUpInMidCallLeaksNothing) {
  StartLazy();
  const std::string id = Create();
  gpu_->Hold();
  const v1::StepRequest step = StepOf(id, 0, Random(100));
  v1::StepResponse response;
  // However slow the machine, some attempt reaches the device before its deadline.
  for (absl::Duration timeout = absl::Milliseconds(10); gpu_->counts().launches.empty();
       timeout *= 2) {
    EXPECT_ERROR(raw_->Call(wire::kStep, step, response, {.timeout = timeout}), kDeadlineExceeded,
                 "");
  }
  gpu_->Resume();
  EXPECT_OK(raw_->Call(wire::kStep, step, response)) << "A retry must be harmless.";
  EXPECT_EQ(client_->GetSession(id).value().tokens(), 100);
  WaitUntil([&] {
    clock_.Advance(absl::Hours(1));
    return UsedBytes() == 0 && server_->engine().bytes_in_flight() == 0;
  });
}

TEST_F(ServerTest, AQueuedCallIsDroppedOnceItsDeadlinePasses) {
  StartLazy();
  gpu_->Hold();
  std::vector<std::future<absl::Status>> blockers;
  for (const int64_t tokens : {1, 1, 5000}) {
    blockers.push_back(StepLater(Random(tokens)));
    WaitUntil([&] { return gpu_->counts().launches.size() == blockers.size(); });
  }
  const std::string id = Create();
  for (const int64_t tokens : {1, 5000}) {
    const v1::StepRequest step = StepOf(id, 0, Random(tokens));
    // However slow the machine, some attempt is queued before its deadline.
    bool queued = false;
    for (absl::Duration timeout = absl::Milliseconds(50); !queued; timeout *= 2) {
      auto call = std::async(std::launch::async, [&] {
        v1::StepResponse response;
        return raw_->Call(wire::kStep, step, response, {.timeout = timeout});
      });
      while (call.wait_for(std::chrono::milliseconds(1)) != std::future_status::ready) {
        queued |= server_->engine().waiting_calls() > 0;
      }
      EXPECT_FALSE(call.get().ok());
    }
    WaitUntil([&] { return server_->engine().waiting_calls() == 0; });
  }
  gpu_->Resume();
  for (std::future<absl::Status>& blocker : blockers) EXPECT_OK(blocker.get());
  EXPECT_EQ(client_->GetSession(id).value().tokens(), 0);
}

TEST_F(ServerTest, ACallOfTooMuchWorkIsRefused) {
  // 100 queries x 100 keys x 4 heads x (8 + 12).
  options_.engine.max_call_work = 800'000;
  Start("cpu");
  const v1::Operator op = Op(R"({"dense": {}})");
  EXPECT_OK(client_->Forward(op, Random(100).Views()));
  EXPECT_EQ(GetErrorInfo(client_->Forward(op, Random(101).Views()).status()).reason,
            "TOO_MUCH_WORK");
}

TEST_F(ServerTest, StopFinishesOpenCallsAndTakesNoNewOnes) {
  StartLazy();
  gpu_->Hold();
  std::future<absl::Status> open = StepLater(Random(1));
  WaitUntil([&] { return !gpu_->counts().launches.empty(); });
  auto stopped =
      std::async(std::launch::async, [&] { EXPECT_OK(server_->Stop(absl::Minutes(1))); });
  WaitUntil([&] { return absl::IsUnavailable(Client::Connect(address()).status()); });
  gpu_->Resume();
  EXPECT_OK(open.get());
  raw_ = nullptr;
  client_ = nullptr;
}

TEST_F(ServerTest, ADeviceFaultTurnsHealthNotServing) {
  std::atomic<int> faults = 0;
  options_.engine.hooks.on_fault = [&](const absl::Status&) { ++faults; };
  StartLazy();
  gpu_->Break(/*launches_too=*/false);
  const absl::Status lost = StepLater(Random(1)).get();
  EXPECT_ERROR(lost, kInternal, "illegal memory access");
  EXPECT_EQ(GetErrorInfo(lost).reason, "DEVICE_FAILED");
  EXPECT_EQ(Health(*raw_), "NOT_SERVING");
  EXPECT_EQ(Health(*raw_, wire::kServiceName), "NOT_SERVING");
  EXPECT_EQ(faults, 1);
}

}  // namespace
}  // namespace attnd::test
