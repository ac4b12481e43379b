// The settings that decide who may connect. docs/security.md has the model.

#ifndef ATTND_SERVER_SECURITY_H_
#define ATTND_SERVER_SECURITY_H_

#include <string>
#include <vector>

#include "absl/status/status.h"
#include "kernels/refuse.h"
#include "server/address.h"

namespace attnd {

// The first four are paths, and are not used if they are empty.
struct ServerSecurity {
  std::string token_file;
  std::string tls_cert;
  std::string tls_key;
  std::string tls_client_ca;
  bool allow_unauthenticated = false;
};

inline absl::Status CheckExposure(const std::vector<Address>& listen,
                                  const ServerSecurity& security) {
  if (security.allow_unauthenticated || !security.token_file.empty() ||
      !security.tls_client_ca.empty()) {
    return absl::OkStatus();
  }
  for (const Address& address : listen) {
    if (IsOnThisHostOnly(address)) continue;
    return Refuse(
        "--listen ", address.ToString(),
        " is not a loopback address, and anyone who reached it could read and delete every "
        "session. Give --token-file or --tls-client-ca, or else --allow-unauthenticated.");
  }
  return absl::OkStatus();
}

}  // namespace attnd

#endif  // ATTND_SERVER_SECURITY_H_
