// The local socket, as a client in another language would use it.

#include <filesystem>
#include <string>
#include <vector>

#include "common/error_info.h"
#include "gtest/gtest.h"
#include "proto/wire/local_channel.h"
#include "proto/wire/status.h"
#include "proto/wire/transport.h"
#include "tests/support/process.h"
#include "tests/support/service.h"
#include "tests/support/status.h"

namespace attnd::test {
namespace {

class LocalListenerTest : public ServiceFixture {
 protected:
  void SetUp() override {
    options_.listen = {{.path = folder_ / "attnd.sock"}};
    Start("cpu");
    socket_ = client_->GetServerInfo().value().local_socket();
  }

  wire::LocalChannel Connect() const {
    return wire::LocalChannel::Connect(*wire::LocalAddress::Abstract(socket_.name()),
                                       absl::InfiniteDuration())
        .value();
  }

  static absl::Status Answer(wire::LocalChannel& channel, FileDescriptor* file = nullptr) {
    ATTND_ASSIGN_OR_RETURN(const absl::Cord reply, channel.Receive(wire::kMaxMessageBytes, file));
    v1::StreamStepsResponse response;
    ATTND_RETURN_IF_ERROR(wire::Decode(reply, response));
    return response.has_refusal() ? wire::FromRefusal(response.refusal()) : absl::OkStatus();
  }

  // The server may refuse a message before it has all been sent.
  static absl::Status Ask(wire::LocalChannel& channel, const std::string& bytes,
                          FileDescriptor* file = nullptr) {
    channel.Send(absl::Cord(bytes)).IgnoreError();
    return Answer(channel, file);
  }

  static std::string Greeting(const std::string& key, const std::string& buffer_id = "") {
    v1::LocalRequest request;
    request.set_key(key);
    request.set_buffer_id(buffer_id);
    return request.SerializeAsString();
  }

  const TempFolder folder_;
  v1::LocalSocket socket_;
};

TEST_F(LocalListenerTest, OnlyTheKeyAndABuffersIdGetItsFile) {
  ASSERT_OK_AND_ASSIGN(const Buffer buffer, client_->CreateBuffer(10));
  const auto open = [&](const std::string& greeting) {
    wire::LocalChannel channel = Connect();
    FileDescriptor file;
    absl::Status status = Ask(channel, greeting, &file);
    EXPECT_EQ(file.is_open(), status.ok());
    EXPECT_ERROR(Answer(channel), kUnavailable, "local socket failed");
    return status;
  };
  EXPECT_ERROR(open(Greeting("", buffer.id())), kUnavailable, "not this socket's key");
  EXPECT_ERROR(open(Greeting(std::string(32, '0'), buffer.id())), kUnavailable, "key");
  EXPECT_ERROR(open(Greeting(socket_.key(), "test.0")), kNotFound, "no buffer");
  EXPECT_ERROR(open("\xFF"), kInvalidArgument, "not an attnd.v1.LocalRequest");
  EXPECT_ERROR(open(std::string(2000, 'x')), kResourceExhausted, "limit is 1024");
  EXPECT_OK(open(Greeting(socket_.key(), buffer.id())));
}

TEST_F(LocalListenerTest, AStreamGoesOnAfterARefusalButNotAfterTooLongAMessage) {
  ASSERT_OK_AND_ASSIGN(const Session session,
                       client_->CreateSession({LayerOf(Op(R"({"dense": {}})"), kSmall)}));
  const auto step = [&](int64_t position) {
    v1::StreamStepsRequest request;
    *request.mutable_step() = StepOf(session.id(), position, Random(2));
    return request.SerializeAsString();
  };
  wire::LocalChannel channel = Connect();
  ASSERT_OK(Ask(channel, Greeting(socket_.key())));
  EXPECT_ERROR(Ask(channel, "\xFF"), kInvalidArgument, "not an attnd.v1.StreamStepsRequest");
  EXPECT_EQ(GetErrorInfo(Ask(channel, step(1))).reason, "WRONG_POSITION");
  EXPECT_OK(Ask(channel, step(0)));
  EXPECT_ERROR(Ask(channel, std::string(socket_.max_message_bytes() + 1, 'x')), kResourceExhausted,
               "Put its tensors in buffers");
  EXPECT_ERROR(Ask(channel, step(2)), kUnavailable, "");
  EXPECT_EQ(client_->GetSession(session.id()).value().tokens(), 2);
}

TEST_F(LocalListenerTest, AClientRefusesASocketThatAnotherUserHolds) {
  wire::LocalAddress address = *wire::LocalAddress::Abstract(socket_.name());
  address.user = geteuid();
  EXPECT_OK(wire::LocalChannel::Connect(address, absl::InfiniteDuration()));
  address.user = geteuid() + 1;
  EXPECT_ERROR(wire::LocalChannel::Connect(address, absl::InfiniteDuration()), kUnavailable,
               "not permitted");
}

TEST_F(LocalListenerTest, ItIsAlsoBesideAUnixSocketUntilTheServerStops) {
  ASSERT_OK_AND_ASSIGN(
      wire::LocalChannel channel,
      wire::LocalChannel::Connect(*wire::LocalAddress::Beside(folder_ / "attnd.sock"),
                                  absl::InfiniteDuration()));
  ASSERT_OK(Ask(channel, Greeting(socket_.key())));
  EXPECT_OK(server_->Stop(absl::ZeroDuration()));
  EXPECT_ERROR(Answer(channel), kUnavailable, "closed");
  EXPECT_TRUE(std::filesystem::is_empty(folder_.path()));
}

}  // namespace
}  // namespace attnd::test
