// Tokens, TLS, and what a server asks before it listens beyond this host.

#include <cstdlib>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "common/text.h"
#include "gtest/gtest.h"
#include "proto/wire/local_channel.h"
#include "proto/wire/transport.h"
#include "tests/support/lazy_gpu.h"
#include "tests/support/process.h"
#include "tests/support/service.h"
#include "tests/support/status.h"

namespace attnd::test {
namespace {

constexpr char kOurToken[] = "our-token-0123456789";
constexpr char kTheirToken[] = "their-token-0123456789";

class SecurityTest : public ServiceFixture {
 protected:
  void TearDown() override { server_ = nullptr; }

  void UseTokens(const std::string& text) {
    options_.security.token_file = folder_ / "tokens";
    ASSERT_OK(WriteFile(options_.security.token_file, {text}));
    client_options_.security.token = kOurToken;
  }

  // NAME.pem, for 127.0.0.1, is its own authority.
  void MakeCertificate(const std::string& name) const {
    const std::string command = absl::StrCat(
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1 -subj /CN=",
        name, " -addext subjectAltName=IP:127.0.0.1 -out '", folder_ / name, ".pem' -keyout '",
        folder_ / name, ".key' 2>/dev/null");
    ASSERT_EQ(std::system(command.c_str()), 0);
  }

  absl::StatusOr<Client> Connect(SecurityOptions security, Path fastest = Path::kCudaIpc) const {
    return Client::Connect(address(), {.security = std::move(security), .fastest = fastest});
  }

  absl::Status TryToStart() const {
    return Server::Start(std::make_unique<LazyGpu>(), options_).status();
  }

  const TempFolder folder_;
  const v1::Operator op_ = Op(R"({"dense": {"causal": true, "window": 4}})");
};

TEST_F(SecurityTest, OnlyATokenFromTheFileLetsAClientIn) {
  UseTokens(absl::StrCat("\xEF\xBB\xBF# ours\r\n\r\n  ", kOurToken, "\r\n"));
  Start("cpu");
  EXPECT_ERROR(Connect({}), kUnauthenticated, "needs a token");
  EXPECT_ERROR(Connect({kTheirToken}), kUnauthenticated, "not in the server's");
  EXPECT_ERROR(Connect({"a token\n"}), kInvalidArgument, "has a space");
  for (const char* method : {wire::kStreamSteps, wire::kExportSession, wire::kImportSession}) {
    EXPECT_ERROR(MessageStream(*raw_, method).Exchange({}), kUnauthenticated, "needs a token");
  }
  EXPECT_EQ(Health(*raw_), "SERVING");

  UseTokens("short\n");
  EXPECT_ERROR(TryToStart(), kInvalidArgument, "Line 1 of");
  UseTokens("# none\n");
  EXPECT_ERROR(TryToStart(), kInvalidArgument, "has no token");
}

TEST_F(SecurityTest, SessionsAndBuffersBelongToTheirTokenEvenAfterARestart) {
  UseTokens(absl::StrCat(kOurToken, "\n", kTheirToken));
  options_.state_dir = folder_ / "state";
  Start("cpu");
  std::vector<std::string> ids = {client_->CreateSession({LayerOf(op_, kSmall)}).value().Release()};
  Start("cpu");
  ASSERT_OK_AND_ASSIGN(Session session, client_->ResumeSession(ids[0]));
  ids.push_back(session.Fork().value().Release());
  ids.push_back(Import(*client_, Export(*client_, ids[0])).value().Release());
  ASSERT_OK_AND_ASSIGN(const Buffer buffer, client_->CreateBuffer(kKiB));

  ASSERT_OK_AND_ASSIGN(const Client them, Connect({kTheirToken}));
  ASSERT_OK_AND_ASSIGN(Session theirs, them.CreateSession({LayerOf(op_, kSmall)}));
  const Connection their_stub(address(), {.token = kTheirToken});
  const Tokens token = Random(1);
  v1::StepResponse ignored;
  for (const std::string& id : ids) {
    EXPECT_OK(client_->GetSession(id));
    EXPECT_ERROR(them.GetSession(id), kNotFound, "no session");
    EXPECT_ERROR(them.DeleteSessions({theirs.id(), id}), kNotFound, "no session");
    EXPECT_ERROR(them.ExportSession(id, [](const absl::Cord&) { return absl::OkStatus(); }),
                 kNotFound, "no session");
    EXPECT_ERROR(their_stub.Call(wire::kStep, StepOf(id, 0, token), ignored), kNotFound,
                 "no session");
    v1::ForkSessionRequest fork;
    fork.add_session_ids(id);
    EXPECT_ERROR(their_stub.Call(wire::kForkSession, fork, ignored), kNotFound, "no session");
    v1::TruncateSessionRequest truncate;
    truncate.add_truncations()->set_session_id(id);
    EXPECT_ERROR(their_stub.Call(wire::kTruncateSession, truncate, ignored), kNotFound,
                 "no session");
  }
  EXPECT_EQ(client_->ListSessions().value().size(), 3);
  EXPECT_EQ(them.ListSessions().value().size(), 1);

  // These steps go by the local socket.
  StepInputs inputs = InputsOf(token);
  inputs.into.out = buffer.At(0);
  EXPECT_ERROR(theirs.Append(0, inputs), kNotFound, "no buffer");
  EXPECT_EQ(session.Append(0, inputs).value().path, Path::kLocalSocket);
  ForwardInputs forward = token.Views();
  forward.k = buffer.Tensor(kSmall.dtype, token.k.shape);
  EXPECT_ERROR(them.Forward(op_, forward), kNotFound, "no buffer");

  const v1::LocalSocket socket = them.GetServerInfo().value().local_socket();
  ASSERT_OK_AND_ASSIGN(wire::LocalChannel channel,
                       wire::LocalChannel::Connect(*wire::LocalAddress::Abstract(socket.name()),
                                                   absl::InfiniteDuration()));
  v1::LocalRequest map;
  map.set_key(socket.key());
  map.set_buffer_id(buffer.id());
  ASSERT_OK(channel.Send(absl::Cord(map.SerializeAsString())));
  FileDescriptor file;
  EXPECT_PRED2(Contains, std::string(channel.Receive(kKiB, &file).value()), "no buffer");
  EXPECT_FALSE(file.is_open());
}

TEST_F(SecurityTest, TlsChecksTheServerAndMutualTlsTheClient) {
  for (const char* name : {"server", "client", "stranger"}) MakeCertificate(name);
  const std::string ca = folder_ / "server.pem";
  options_.security.tls_cert = ca;
  options_.security.tls_key = folder_ / "server.key";
  client_options_.security = {.tls_ca = ca};
  Start("cpu");
  EXPECT_ERROR(Connect({}), kUnavailable, "No attnd server answers");
  EXPECT_ERROR(Connect({.tls_ca = folder_ / "stranger.pem"}), kUnavailable,
               "No attnd server answers");
  EXPECT_ERROR(Connect({.tls_ca = ca, .tls_cert = ca}), kInvalidArgument, "needs all of");
  EXPECT_ERROR(Connect({.tls_ca = "/dev/null"}), kInvalidArgument, "not a PEM file");

  options_.security.tls_client_ca = folder_ / "client.pem";
  client_options_.security = {"", ca, folder_ / "client.pem", folder_ / "client.key"};
  Start("cpu");
  EXPECT_ERROR(Connect({.tls_ca = ca}), kUnavailable, "No attnd server answers");
  EXPECT_ERROR(Connect({"", ca, folder_ / "stranger.pem", folder_ / "stranger.key"}), kUnavailable,
               "No attnd server answers");
  const Tokens many = Random(3000, kTuned);
  ASSERT_OK_AND_ASSIGN(
      const AttentionResult striped,
      Connect(client_options_.security, Path::kStriped).value().Forward(op_, many.Views()));
  EXPECT_EQ(striped.path, Path::kStriped);
  EXPECT_TRUE(striped.out == client_->Forward(op_, many.Views()).value().out);

  options_.security.tls_key = folder_ / "stranger.key";
  EXPECT_ERROR(TryToStart(), kInvalidArgument, "Is the key the certificate's?");
  options_.security.tls_key.clear();
  EXPECT_ERROR(TryToStart(), kInvalidArgument, "--tls-key");
}

// Only the check is run: no test listens beyond loopback.
TEST(ListeningTest, BeyondLoopbackNeedsAuthenticationOrConsent) {
  for (const char* text :
       {"127.0.0.9:1", "localhost:1", "[::1]:1", "[::ffff:127.0.0.1]:1", "unix:a"}) {
    EXPECT_OK(CheckExposure({Address::Parse(text).value()}, {})) << text;
  }
  for (const char* text : {"0.0.0.0:1", "[::]:1", "192.0.2.1:1", "[::ffff:192.0.2.1]:1"}) {
    const std::vector<Address> listen = {{.host = "127.0.0.1"}, Address::Parse(text).value()};
    EXPECT_ERROR(CheckExposure(listen, {}), kInvalidArgument, "--allow-unauthenticated");
    EXPECT_ERROR(CheckExposure(listen, {.tls_cert = "a", .tls_key = "b"}), kInvalidArgument, text);
    EXPECT_OK(CheckExposure(listen, {.token_file = "a"}));
    EXPECT_OK(CheckExposure(listen, {.tls_client_ca = "a"}));
    EXPECT_OK(CheckExposure(listen, {.allow_unauthenticated = true}));
  }
}

}  // namespace
}  // namespace attnd::test
