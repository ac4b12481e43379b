#include "client/cpp/security.h"

#include <cstdlib>

#include "kernels/refuse.h"
#include "kernels/status_macros.h"
#include "proto/wire/transport.h"

namespace attnd {
namespace {

std::string OptionOr(const std::optional<std::string>& option, const char* variable) {
  const char* value = std::getenv(variable);
  return option.value_or(value != nullptr ? value : "");
}

}  // namespace

absl::StatusOr<Credentials> Credentials::Load(const SecurityOptions& options) {
  const std::string ca = OptionOr(options.tls_ca, "ATTND_TLS_CA");
  const std::string cert = OptionOr(options.tls_cert, "ATTND_CLIENT_CERT");
  const std::string key = OptionOr(options.tls_key, "ATTND_CLIENT_KEY");
  Credentials credentials{.token = OptionOr(options.token, "ATTND_TOKEN"), .uses_tls = !ca.empty()};
  if (!wire::IsToken(credentials.token)) {
    return Refuse("The token has a space, a line's end or a character that isn't ASCII.");
  }
  if (cert.empty() != key.empty() || (!cert.empty() && ca.empty())) {
    return Refuse("Mutual TLS needs all of ATTND_TLS_CA, ATTND_CLIENT_CERT and ATTND_CLIENT_KEY.");
  }
  ATTND_ASSIGN_OR_RETURN(credentials.ca_pem, wire::ReadPem(ca == "system" ? "" : ca));
  ATTND_ASSIGN_OR_RETURN(credentials.cert_pem, wire::ReadPem(cert));
  ATTND_ASSIGN_OR_RETURN(credentials.key_pem, wire::ReadPem(key));
  return credentials;
}

}  // namespace attnd
