// Accepts connections on some sockets, and never lets them take the process's last files.
//
// gRPC's own listener stops for good the first time that the files run out. This one closes a
// connection for which there is no room, so its client hears at once, and goes on.
//
// Thread safety: Stop may be called from any thread.

#ifndef ATTND_SERVER_ACCEPTOR_H_
#define ATTND_SERVER_ACCEPTOR_H_

#include <functional>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "absl/base/call_once.h"
#include "absl/status/status.h"
#include "kernels/types/file_descriptor.h"
#include "server/address.h"

namespace attnd {

class Acceptor {
 public:
  // Files that clients' connections leave free, for scrapes and for saving sessions.
  static constexpr int kFilesLeftByClients = 64;
  // Those that scrapes leave in turn.
  static constexpr int kFilesLeftByScrapes = 16;

  // Gets each connection, on the acceptor's thread. It must not wait for the client.
  using Take = std::function<void(FileDescriptor)>;

  ~Acceptor() { Stop(); }

  // Both come before Start. The first fills in a port of 0.
  absl::Status Listen(Address& address);
  void Add(FileDescriptor listening) { sockets_.push_back(std::move(listening)); }

  absl::Status Start(int spare_files, Take take);
  // Closes the sockets and removes their files. Once it returns, `take` is never called.
  void Stop();

 private:
  void Run(int spare_files, const Take& take) const;

  std::vector<FileDescriptor> sockets_;
  std::vector<std::string> files_;
  FileDescriptor stop_event_;
  absl::once_flag stopping_;
  std::thread thread_;
};

}  // namespace attnd

#endif  // ATTND_SERVER_ACCEPTOR_H_
