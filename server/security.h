// Who may connect, by the server's settings. docs/security.md has the model.

#ifndef ATTND_SERVER_SECURITY_H_
#define ATTND_SERVER_SECURITY_H_

#include <string>
#include <vector>

#include "absl/status/status.h"
#include "server/address.h"

namespace attnd {

// The first four are paths, and are not used if they are empty.
struct ServerSecurity {
  // Whether nothing but its user decides who gets in by TCP.
  bool admits_by_user() const {
    return token_file.empty() && tls_client_ca.empty() && !allow_unauthenticated;
  }

  std::string token_file;
  std::string tls_cert;
  std::string tls_key;
  std::string tls_client_ca;
  bool allow_unauthenticated = false;
};

// A server that admits by user can only do so on this host, and must listen nowhere else.
absl::Status CheckExposure(const std::vector<Address>& listen, const ServerSecurity& security);

// What such a server tells those whom it keeps out: why, and the way in.
absl::Status RefusalOfOtherUsers();

// A sentence for the log, on who gets in at this address.
std::string DescribeAccess(const Address& address, const ServerSecurity& security);

}  // namespace attnd

#endif  // ATTND_SERVER_SECURITY_H_
