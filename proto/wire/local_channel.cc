#include "proto/wire/local_channel.h"

#include <poll.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cerrno>
#include <cstring>
#include <system_error>

#include "absl/strings/str_cat.h"
#include "common/bytes.h"
#include "common/error_info.h"
#include "kernels/status_macros.h"
#include "proto/wire/linger.h"

namespace attnd::wire {
namespace {

static_assert(std::endian::native == std::endian::little, "Lengths and tensors are little-endian.");

constexpr size_t kPiecesAtOnce = 64;

// Room for one file descriptor beside a message.
struct alignas(cmsghdr) DescriptorRoom {
  std::array<char, CMSG_SPACE(sizeof(int))> bytes{};

  void AttachTo(msghdr& message) {
    message.msg_control = bytes.data();
    message.msg_controllen = CMSG_LEN(sizeof(int));
  }
};

absl::Status SocketError(int error) {
  if (error == EAGAIN) return absl::DeadlineExceededError("The local socket ran out of time.");
  return absl::UnavailableError(absl::StrCat(
      "The local socket failed: ",
      error == 0 ? "the other end closed it" : std::generic_category().message(error), "."));
}

std::optional<LocalAddress> AddressOf(const std::string& bytes) {
  LocalAddress address{.name = {.sun_family = AF_UNIX}};
  if (bytes.size() >= sizeof(address.name.sun_path)) return std::nullopt;
  address.size = offsetof(sockaddr_un, sun_path) + bytes.copy(address.name.sun_path, bytes.size());
  return address;
}

}  // namespace

std::optional<LocalAddress> LocalAddress::Abstract(const std::string& name) {
  return AddressOf('\0' + name);
}

std::optional<LocalAddress> LocalAddress::Beside(const std::string& grpc_socket_path) {
  return AddressOf(grpc_socket_path + kLocalPathSuffix);
}

absl::StatusOr<LocalChannel> LocalChannel::Connect(const LocalAddress& address,
                                                   absl::Duration timeout) {
  LocalChannel channel(FileDescriptor(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0)));
  channel.SetTimeout(timeout);
  if (connect(channel.socket_.get(), address.get(), address.size) != 0) return SocketError(errno);
  if (address.user && channel.PeerUser() != address.user) return SocketError(EPERM);
  return channel;
}

std::optional<uid_t> LocalChannel::PeerUser() const {
  ucred peer{};
  socklen_t size = sizeof(peer);
  if (getsockopt(socket_.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size) != 0) return std::nullopt;
  return peer.uid;
}

void LocalChannel::SetTimeout(absl::Duration timeout) {
  if (timeout == std::exchange(timeout_, timeout)) return;
  // To the kernel, zero is no limit.
  const timeval limit = timeout == absl::InfiniteDuration()
                            ? timeval{}
                            : absl::ToTimeval(std::max(timeout, absl::Microseconds(1)));
  for (const int direction : {SO_RCVTIMEO, SO_SNDTIMEO}) {
    setsockopt(socket_.get(), SOL_SOCKET, direction, &limit, sizeof(limit));
  }
}

absl::Status LocalChannel::Send(const absl::Cord& message, const FileDescriptor* file) {
  const auto length = static_cast<uint32_t>(message.size());
  absl::Cord unsent(absl::string_view(reinterpret_cast<const char*>(&length), sizeof(length)));
  unsent.Append(message);
  while (!unsent.empty()) {
    std::array<iovec, kPiecesAtOnce> pieces;
    msghdr some{.msg_iov = pieces.data()};
    for (const absl::string_view piece : unsent.Chunks()) {
      pieces[some.msg_iovlen] = {const_cast<char*>(piece.data()), piece.size()};
      if (++some.msg_iovlen == pieces.size()) break;
    }
    DescriptorRoom room;
    if (file != nullptr) {
      room.AttachTo(some);
      cmsghdr& header = *CMSG_FIRSTHDR(&some);
      header = {.cmsg_len = some.msg_controllen, .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
      const int number = file->get();
      std::memcpy(CMSG_DATA(&header), &number, sizeof(number));
    }
    const ssize_t sent = sendmsg(socket_.get(), &some, MSG_NOSIGNAL);
    if (sent < 0 && errno == EINTR) continue;
    if (sent < 0) return SocketError(errno);
    unsent.RemovePrefix(sent);
    file = nullptr;
  }
  return absl::OkStatus();
}

absl::StatusOr<absl::Cord> LocalChannel::Receive(
    int64_t most_bytes, FileDescriptor* file,
    const std::function<absl::Status(int64_t)>& make_room) {
  uint32_t length = 0;
  ATTND_RETURN_IF_ERROR(ReceiveAll(&length, sizeof(length), file));
  if (length > most_bytes) {
    return WithErrorInfo(
        absl::ResourceExhaustedError(absl::StrCat(
            "A message of ", length, " bytes came on the local socket, whose limit is ", most_bytes,
            ". Put its tensors in buffers, or send it through gRPC.")),
        {.reason = "CALL_TOO_LARGE"});
  }
  if (make_room) ATTND_RETURN_IF_ERROR(make_room(length));
  const auto [message, bytes] = UninitializedCord(length);
  ATTND_RETURN_IF_ERROR(ReceiveAll(bytes, length, nullptr));
  return message;
}

void LocalChannel::Linger() const {
  pollfd state{.fd = socket_.get(), .events = POLLIN};
  wire::Linger([&state] { return poll(&state, 1, /*timeout=*/0) != 0; });
}

bool LocalChannel::HasHungUp() const {
  pollfd state{.fd = socket_.get()};
  return poll(&state, 1, /*timeout=*/0) > 0;
}

// The kernel closes any file descriptor for which there is no room.
absl::Status LocalChannel::ReceiveAll(void* to, size_t size, FileDescriptor* file) {
  for (iovec unfilled{to, size}; unfilled.iov_len > 0;) {
    msghdr some{.msg_iov = &unfilled, .msg_iovlen = 1};
    DescriptorRoom room;
    if (file != nullptr) room.AttachTo(some);
    const ssize_t got = recvmsg(socket_.get(), &some, MSG_CMSG_CLOEXEC);
    if (got < 0 && errno == EINTR) continue;
    if (got <= 0) return SocketError(got == 0 ? 0 : errno);
    if (cmsghdr* header = CMSG_FIRSTHDR(&some);
        header != nullptr && header->cmsg_type == SCM_RIGHTS) {
      int number = -1;
      std::memcpy(&number, CMSG_DATA(header), sizeof(number));
      *file = FileDescriptor(number);
    }
    unfilled = {static_cast<char*>(unfilled.iov_base) + got, unfilled.iov_len - got};
  }
  return absl::OkStatus();
}

}  // namespace attnd::wire
