// How a client proves who it is, and checks its server. docs/security.md has the model.

#ifndef ATTND_CLIENT_CPP_SECURITY_H_
#define ATTND_CLIENT_CPP_SECURITY_H_

#include <optional>
#include <string>

#include "absl/status/statusor.h"

namespace attnd {

// They default to ATTND_TOKEN, ATTND_TLS_CA, ATTND_CLIENT_CERT and ATTND_CLIENT_KEY. An empty one
// is not used.
struct SecurityOptions {
  std::optional<std::string> token;
  // Paths of PEM files. The first turns TLS on for a TCP address, and may be "system" for this
  // system's roots. The other two are for mutual TLS.
  std::optional<std::string> tls_ca;
  std::optional<std::string> tls_cert;
  std::optional<std::string> tls_key;
};

// Security options that have been checked, with their files read.
struct Credentials {
  static absl::StatusOr<Credentials> Load(const SecurityOptions& options);

  std::string token;
  bool uses_tls = false;
  std::string ca_pem;
  std::string cert_pem;
  std::string key_pem;
};

}  // namespace attnd

#endif  // ATTND_CLIENT_CPP_SECURITY_H_
