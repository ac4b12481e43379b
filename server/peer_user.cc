#include "server/peer_user.h"

#include <linux/inet_diag.h>
#include <linux/netlink.h>
#include <linux/sock_diag.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <cerrno>
#include <cstring>
#include <vector>

#include "kernels/status_macros.h"
#include "kernels/types/file_descriptor.h"
#include "server/address.h"

namespace attnd {
namespace {

union SocketName {
  sockaddr any;
  sockaddr_in v4;
  sockaddr_in6 v6;
};

// False, with errno, if it fails. `read` is getsockname or getpeername.
bool ReadName(decltype(&getsockname) read, int socket, SocketName& name) {
  socklen_t size = sizeof(name);
  return read(socket, &name.any, &size) == 0;
}

// The kernel itself looks for an IPv4 socket behind two mapped IPv6 addresses.
void PutEnd(const SocketName& name, void* host, __be16& port) {
  if (name.any.sa_family == AF_INET) {
    std::memcpy(host, &name.v4.sin_addr, sizeof(in_addr));
    port = name.v4.sin_port;
  } else {
    std::memcpy(host, &name.v6.sin6_addr, sizeof(in6_addr));
    port = name.v6.sin6_port;
  }
}

absl::Status LookUpFailed(int error) { return absl::ErrnoToStatus(error, "sock_diag"); }

}  // namespace

absl::StatusOr<uid_t> PeerUserOf(int connection) {
  SocketName ours{};
  SocketName theirs{};
  if (!ReadName(getsockname, connection, ours) || !ReadName(getpeername, connection, theirs)) {
    return LookUpFailed(errno);
  }
  struct {
    nlmsghdr header;
    inet_diag_req_v2 body;
  } request{{.nlmsg_len = sizeof(request),
             .nlmsg_type = SOCK_DIAG_BY_FAMILY,
             .nlmsg_flags = NLM_F_REQUEST},
            {.sdiag_family = static_cast<__u8>(theirs.any.sa_family),
             .sdiag_protocol = IPPROTO_TCP,
             .id = {.idiag_cookie = {INET_DIAG_NOCOOKIE, INET_DIAG_NOCOOKIE}}}};
  PutEnd(theirs, request.body.id.idiag_src, request.body.id.idiag_sport);
  PutEnd(ours, request.body.id.idiag_dst, request.body.id.idiag_dport);

  // The kernel answers before `send` returns. What follows these fields is cut off.
  struct {
    nlmsghdr header;
    union {
      inet_diag_msg found;
      nlmsgerr failure;
    };
  } reply{};
  const FileDescriptor kernel(socket(AF_NETLINK, SOCK_DGRAM | SOCK_CLOEXEC, NETLINK_SOCK_DIAG));
  if (!kernel.is_open() || send(kernel.get(), &request, sizeof(request), 0) < 0 ||
      recv(kernel.get(), &reply, sizeof(reply), MSG_DONTWAIT) < 0) {
    return LookUpFailed(errno);
  }
  if (reply.header.nlmsg_type != SOCK_DIAG_BY_FAMILY) {
    return LookUpFailed(reply.failure.error < 0 ? -reply.failure.error : EPROTO);
  }
  // A socket that was closed is reported as root's. And if this connection has been reset by now,
  // the socket that was found may be a later one, with the same ports.
  if (reply.found.idiag_state != TCP_ESTABLISHED || reply.found.idiag_inode == 0 ||
      !ReadName(getpeername, connection, theirs)) {
    return LookUpFailed(ENOTCONN);
  }
  return reply.found.idiag_uid;
}

absl::Status CheckKernelNamesPeers() {
  Address loopback{.host = "127.0.0.1"};
  std::vector<FileDescriptor> listening;
  ATTND_RETURN_IF_ERROR(ListenOn(loopback, listening));
  SocketName name{};
  const FileDescriptor client(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
  if (!ReadName(getsockname, listening.front().get(), name) ||
      connect(client.get(), &name.any, sizeof(name.v4)) != 0) {
    return LookUpFailed(errno);
  }
  const FileDescriptor accepted(accept4(listening.front().get(), nullptr, nullptr, SOCK_CLOEXEC));
  return PeerUserOf(accepted.get()).status();
}

}  // namespace attnd
