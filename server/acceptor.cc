#include "server/acceptor.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>

#include "absl/time/clock.h"
#include "kernels/status_macros.h"

namespace attnd {
namespace {

// Under a lower limit on open files, fewer are spared, in proportion.
constexpr rlim_t kFilesForFullSpare = 256;

// A new file gets the lowest free number, so a high one shows that few are left.
bool LeavesFilesFree(const FileDescriptor& newest, int spare_files) {
  rlimit files{};
  if (getrlimit(RLIMIT_NOFILE, &files) != 0) return true;
  const rlim_t spare =
      spare_files * std::min(files.rlim_cur, kFilesForFullSpare) / kFilesForFullSpare;
  return newest.get() + spare < files.rlim_cur;
}

}  // namespace

absl::Status Acceptor::Listen(Address& address) {
  ATTND_RETURN_IF_ERROR(ListenOn(address, sockets_));
  if (address.is_unix()) files_.push_back(address.path);
  return absl::OkStatus();
}

absl::Status Acceptor::Start(int spare_files, Take take) {
  stop_event_ = FileDescriptor(eventfd(0, EFD_CLOEXEC));
  if (!stop_event_.is_open()) return absl::ErrnoToStatus(errno, "Cannot accept connections");
  for (const FileDescriptor& socket : sockets_) fcntl(socket.get(), F_SETFL, O_NONBLOCK);
  thread_ = std::thread(&Acceptor::Run, this, spare_files, std::move(take));
  return absl::OkStatus();
}

void Acceptor::Stop() {
  absl::call_once(stopping_, [this] {
    if (thread_.joinable()) {
      eventfd_write(stop_event_.get(), 1);
      thread_.join();
    }
    // In this order, since the next server may take a path as soon as nothing answers there.
    for (const std::string& path : files_) unlink(path.c_str());
    sockets_.clear();
  });
}

void Acceptor::Run(int spare_files, const Take& take) const {
  std::vector<pollfd> watched = {{.fd = stop_event_.get(), .events = POLLIN}};
  for (const FileDescriptor& socket : sockets_) watched.push_back({socket.get(), POLLIN});
  for (;;) {
    if (poll(watched.data(), watched.size(), /*timeout=*/-1) <= 0) continue;
    if (watched.front().revents != 0) return;
    for (const pollfd& socket : watched) {
      if (socket.revents == 0) continue;
      FileDescriptor connection(accept4(socket.fd, nullptr, nullptr, SOCK_CLOEXEC));
      if (!connection.is_open()) {
        absl::SleepFor(absl::Milliseconds(5));  // Something else has the last files, perhaps.
      } else if (LeavesFilesFree(connection, spare_files)) {
        take(std::move(connection));
      }
    }
  }
}

}  // namespace attnd
