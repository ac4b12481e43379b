// Who gets in when the server has no tokens, and how little a call costs before it is admitted.

#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/fsuid.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>

#include <array>
#include <string>
#include <thread>
#include <vector>

#include "absl/strings/str_cat.h"
#include "grpcpp/create_channel_posix.h"
#include "gtest/gtest.h"
#include "proto/wire/transport.h"
#include "server/peer_user.h"
#include "tests/support/process.h"
#include "tests/support/raw_call.h"
#include "tests/support/service.h"
#include "tests/support/status.h"

namespace attnd::test {
namespace {

constexpr uid_t kNobody = 65534;

class AccessTest : public ServiceFixture {
 protected:
  void SetUp() override {
    if (const absl::Status able = CheckKernelNamesPeers(); !able.ok()) GTEST_SKIP() << able;
  }

  // A socket belongs to the file-system user of the thread that makes it.
  static std::shared_ptr<grpc::Channel> ChannelAs(uid_t user, const Address& address) {
    const uid_t own = setfsuid(user);
    FileDescriptor connection = Dial(address);
    setfsuid(own);
    fcntl(connection.get(), F_SETFL, O_NONBLOCK);
    return grpc::CreateInsecureChannelFromFd("attnd", connection.release());
  }

  // No request is ever sent, so each refusal has come without one.
  static void ExpectEveryMethodRefused(const std::shared_ptr<grpc::Channel>& channel,
                                       const std::string& cause) {
    const auto& service = *v1::StepRequest::descriptor()->file()->service(0);
    for (int i = 0; i < service.method_count(); ++i) {
      const std::string method =
          absl::StrCat("/", wire::kServiceName, "/", service.method(i)->name());
      EXPECT_ERROR(RawCall(channel, method).Read(), kUnauthenticated, cause) << method;
    }
    EXPECT_EQ(RawCall(channel, "/grpc.health.v1.Health/Check").Send("").Read().value(), "\x08\x01");
  }
};

TEST_F(AccessTest, OnlyTheServersOwnUserGetsInByAnyLoopbackAddress) {
  if (geteuid() != 0) GTEST_SKIP() << "Only root can connect as another user.";
  std::vector<std::pair<std::string, std::string>> routes = {{"127.0.0.1", "127.0.0.1"},
                                                             {"127.0.0.9", "127.0.0.9"}};
  if (CheckAddressIsFree({.host = "[::1]"}).ok()) {
    const std::string mapped = "[::ffff:127.0.0.1]";
    routes.insert(
        routes.end(),
        {{"[::1]", "[::1]"}, {"127.0.0.1", mapped}, {mapped, "127.0.0.1"}, {mapped, mapped}});
  }
  for (const auto& [listen, dial] : routes) {
    SCOPED_TRACE(absl::StrCat(dial, " to ", listen));
    options_.listen = {{.host = "127.0.0.1"}, {.host = listen}};
    ASSERT_NO_FATAL_FAILURE(Start("cpu"));
    const Address address{dial, server_->addresses()[1].port};
    EXPECT_OK(RawCall(ChannelAs(0, address), wire::kGetServerInfo).Send("").Read());
    ExpectEveryMethodRefused(ChannelAs(kNobody, address), "start it with --token-file");
  }
  options_.security.allow_unauthenticated = true;
  Start("cpu");
  EXPECT_OK(
      RawCall(ChannelAs(kNobody, server_->addresses()[0]), wire::kGetServerInfo).Send("").Read());
}

TEST_F(AccessTest, ASocketThatWasClosedHasNoUser) {
  Address address{.host = "127.0.0.1"};
  std::vector<FileDescriptor> listening;
  ASSERT_OK(ListenOn(address, listening));
  for (const bool resets : {false, true}) {
    FileDescriptor client = Dial(address);
    const FileDescriptor accepted(accept(listening[0].get(), nullptr, nullptr));
    EXPECT_EQ(PeerUserOf(accepted.get()).value(), geteuid());
    const linger abort{.l_onoff = resets};
    setsockopt(client.get(), SOL_SOCKET, SO_LINGER, &abort, sizeof(abort));
    close(client.release());
    EXPECT_FALSE(PeerUserOf(accepted.get()).ok());
  }
}

TEST_F(AccessTest, AKernelThatCannotTellLetsNoOneInByTcpAndTheRefusalSaysSo) {
  const TempFolder folder;
  options_.listen = {{.path = folder / "s"}, {.host = "127.0.0.1"}};
  // This thread, and those that it starts, can open no netlink socket, as under gVisor.
  std::thread([this] {
    std::array<sock_filter, 6> rules = {{
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_socket, 0, 3),
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, args)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, AF_NETLINK, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPROTONOSUPPORT),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    }};
    const sock_fprog filter{rules.size(), rules.data()};
    ASSERT_EQ(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
    ASSERT_EQ(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter), 0);
    Start("cpu");
  }).join();
  ASSERT_NE(client_, nullptr) << "The Unix socket still lets its user in.";
  ExpectEveryMethodRefused(RawChannel(server_->addresses()[1].ToString()),
                           "(sock_diag: Protocol not supported). Start it with --listen unix:PATH");
  server_ = nullptr;
}

TEST_F(AccessTest, ATokenIsCheckedBeforeARequestIsReceived) {
  const TempFolder folder;
  options_.security.token_file = folder / "tokens";
  client_options_.security.token = "a-token-0123456789";
  ASSERT_OK(WriteFile(folder / "tokens", {*client_options_.security.token}));
  Start("cpu");
  ExpectEveryMethodRefused(RawChannel(address()), "needs a token");
}

}  // namespace
}  // namespace attnd::test
