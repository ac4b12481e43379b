// A real server on a real socket, and a client of it.

#ifndef ATTND_TESTS_SUPPORT_SERVICE_H_
#define ATTND_TESTS_SUPPORT_SERVICE_H_

#include <cstdint>
#include <memory>
#include <random>
#include <string>

#include "absl/status/statusor.h"
#include "attnd/v1/attention_service.pb.h"
#include "client/cpp/client.h"
#include "client/cpp/connection.h"
#include "gtest/gtest.h"
#include "kernels/backend.h"
#include "server/server.h"
#include "tests/support/time.h"
#include "tests/support/tokens.h"

namespace attnd::test {

// Parses the proto3 JSON of an operator.
v1::Operator Op(const std::string& json);
v1::LayerSpec LayerOf(const v1::Operator& op, const LayerGeometry& geometry);
StepInputs InputsOf(const Tokens& tokens);
// A step of one session, as a plain stub would send it.
v1::StepRequest StepOf(const std::string& id, int64_t position, const Tokens& tokens);

absl::Status Exchange(MessageStream& stream, const google::protobuf::Message& request,
                      google::protobuf::Message& response);

std::string Export(const Client& client, const std::string& id);
absl::StatusOr<Session> Import(const Client& client, const std::string& snapshot);

// "SERVING" or "NOT_SERVING", or else what went wrong.
std::string Health(const Connection& connection, const std::string& service = "");
// A plain TCP connection to a loopback port, or one to a Unix socket.
FileDescriptor Dial(const Address& address);
// The body of the reply to GET /metrics on a loopback port.
std::string Scrape(int port);

// Small enough to start at once, on a free loopback port. Where the kernel can't tell who connects,
// it lets anyone in.
ServerOptions SmallServer();

// A test or a subclass calls Start. Sessions age by `clock_`.
class ServiceFixture : public testing::Test {
 protected:
  ServiceFixture();

  // Replaces the server, with `options_` as they now are. All its memory starts as NaN.
  void Start(std::unique_ptr<Backend> backend);
  // `device` is "cpu", "cuda", or "lazy" for a LazyGpu. It skips the test if there is no GPU.
  void Start(const std::string& device);

  std::string address() const { return server_->addresses().front().ToString(); }
  int64_t UsedBytes() const;
  Tokens Random(int64_t count, const Geometry& geometry = kSmall) {
    return Tokens::Random(geometry, count, random_);
  }
  // What a session that holds `history` must give these queries: a stateless call over it all.
  AttentionResult Oracle(const v1::Operator& op, const HostTensor& queries,
                         const Tokens& history) const;

  std::mt19937 random_{42};
  FakeClock clock_;
  ServerOptions options_ = SmallServer();
  ClientOptions client_options_ = {.retry = absl::ZeroDuration(), .fastest = Path::kCudaIpc};
  std::unique_ptr<Server> server_;
  std::unique_ptr<Client> client_;
  std::unique_ptr<Connection> raw_;
};

// Runs each test on every device.
class DeviceFixture : public ServiceFixture, public testing::WithParamInterface<std::string> {
 protected:
  void SetUp() override { Start(GetParam()); }
};

#define ATTND_ON_EVERY_DEVICE(suite)                                          \
  INSTANTIATE_TEST_SUITE_P(On, suite, testing::Values("cpu", "lazy", "cuda"), \
                           [](const auto& test) { return test.param; })

}  // namespace attnd::test

#endif  // ATTND_TESTS_SUPPORT_SERVICE_H_
