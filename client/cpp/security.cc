#include "client/cpp/security.h"

#include "client/cpp/environment.h"
#include "kernels/check/refuse.h"
#include "kernels/status_macros.h"
#include "proto/wire/transport.h"

namespace attnd {

absl::StatusOr<Credentials> Credentials::Load(const SecurityOptions& options) {
  const std::string ca = options.tls_ca.value_or(VariableOr("ATTND_TLS_CA"));
  const std::string cert = options.tls_cert.value_or(VariableOr("ATTND_CLIENT_CERT"));
  const std::string key = options.tls_key.value_or(VariableOr("ATTND_CLIENT_KEY"));
  Credentials credentials{.token = options.token.value_or(VariableOr("ATTND_TOKEN")),
                          .uses_tls = !ca.empty()};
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
