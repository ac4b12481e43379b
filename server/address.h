// An address to listen on: HOST:PORT, or unix:PATH.

#ifndef ATTND_SERVER_ADDRESS_H_
#define ATTND_SERVER_ADDRESS_H_

#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "kernels/types/file_descriptor.h"

namespace attnd {

struct Address {
  static absl::StatusOr<Address> Parse(absl::string_view text);

  bool is_unix() const { return !path.empty(); }
  std::string ToString() const;

  std::string host;  // An IPv6 one keeps its brackets.
  int port = 0;
  std::string path;
};

// Whether it is a Unix socket, or a name with none but loopback addresses.
bool IsOnThisHostOnly(const Address& address);

// FailedPrecondition, with the cause, if the address is taken or is not this machine's.
absl::Status CheckAddressIsFree(const Address& address);

// Adds a listening socket for each address that the name has, or gives the same error. It fills in
// a port of 0, and replaces a Unix socket that a crash left.
absl::Status ListenOn(Address& address, std::vector<FileDescriptor>& sockets);

}  // namespace attnd

#endif  // ATTND_SERVER_ADDRESS_H_
