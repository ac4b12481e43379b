// One end of a connection to a server's local socket, which local.proto describes.
//
// Thread safety: one thread at a time, except for Interrupt.

#ifndef ATTND_PROTO_WIRE_LOCAL_CHANNEL_H_
#define ATTND_PROTO_WIRE_LOCAL_CHANNEL_H_

#include <sys/socket.h>
#include <sys/un.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/cord.h"
#include "absl/time/time.h"
#include "kernels/types/file_descriptor.h"

namespace attnd::wire {

inline constexpr char kLocalNamePrefix[] = "attnd-";
inline constexpr char kLocalPathSuffix[] = ".local";

// The two names that a local socket can have. Each is nothing if it is too long.
struct LocalAddress {
  static std::optional<LocalAddress> Abstract(const std::string& name);
  static std::optional<LocalAddress> Beside(const std::string& grpc_socket_path);

  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&name); }

  sockaddr_un name;
  socklen_t size;
  // Who must be listening, if that is known. Once a server has gone, anyone can take its name.
  std::optional<uid_t> user;
};

// Its errors are Unavailable unless they say otherwise. After any, it is of no further use.
class LocalChannel {
 public:
  explicit LocalChannel(FileDescriptor socket) : socket_(std::move(socket)) {}
  static absl::StatusOr<LocalChannel> Connect(const LocalAddress& address, absl::Duration timeout);

  // For each later wait, which is then DeadlineExceeded.
  void SetTimeout(absl::Duration timeout);

  // The other end gets a copy of `file`, if there is one.
  absl::Status Send(const absl::Cord& message, const FileDescriptor* file = nullptr);
  // ResourceExhausted if the message is longer than `most_bytes`. `make_room`, if there is one,
  // hears its length before any memory is taken for it.
  absl::StatusOr<absl::Cord> Receive(int64_t most_bytes, FileDescriptor* file = nullptr,
                                     const std::function<absl::Status(int64_t)>& make_room = {});

  // As wire::Linger, until there is something to receive.
  void Linger() const;

  // Who listens, or has connected.
  std::optional<uid_t> PeerUser() const;
  // Whether the other end has closed, and so can't be sent anything.
  bool HasHungUp() const;
  // Makes Send and Receive fail, now and from now on.
  void Interrupt() const { shutdown(socket_.get(), SHUT_RDWR); }

 private:
  absl::Status ReceiveAll(void* to, size_t size, FileDescriptor* file);

  FileDescriptor socket_;
  absl::Duration timeout_ = absl::InfiniteDuration();
};

}  // namespace attnd::wire

#endif  // ATTND_PROTO_WIRE_LOCAL_CHANNEL_H_
