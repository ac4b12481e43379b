#include "server/security.h"

#include <unistd.h>

#include "absl/strings/str_cat.h"
#include "kernels/check/refuse.h"
#include "server/peer_user.h"

namespace attnd {
namespace {

// Whom a server that admits by user lets in, and how to let in more.
std::string UsersAdmitted() {
  if (const absl::Status able = CheckKernelNamesPeers(); !able.ok()) {
    return absl::StrCat(
        "no one by TCP, since this kernel or sandbox can't tell which user a connection is from (",
        able.message(),
        "). Start it with --listen unix:PATH and connect there, or with --token-file and set "
        "ATTND_TOKEN, or with --allow-unauthenticated to let in every user of the host.");
  }
  return absl::StrCat("only its own user (uid ", geteuid(),
                      ") and root, where the kernel shows that a connection is theirs. For others, "
                      "start it with --token-file and have them set ATTND_TOKEN, or with "
                      "--allow-unauthenticated to let in every user of the host.");
}

std::string Admitted(const Address& address, const ServerSecurity& security) {
  const char* and_token = security.token_file.empty() ? "." : " and have a token.";
  if (address.is_unix()) return absl::StrCat("those who may write to that file", and_token);
  if (!security.tls_client_ca.empty()) {
    return absl::StrCat("those who show a client certificate", and_token);
  }
  if (!security.token_file.empty()) return "those who have a token.";
  return security.allow_unauthenticated ? "anyone who can reach it, to use every session."
                                        : UsersAdmitted();
}

}  // namespace

absl::Status CheckExposure(const std::vector<Address>& listen, const ServerSecurity& security) {
  if (!security.admits_by_user()) return absl::OkStatus();
  for (const Address& address : listen) {
    if (IsOnThisHostOnly(address)) continue;
    return Refuse("--listen ", address.ToString(),
                  " is not a loopback address, so the server could not tell who connects. Give "
                  "--token-file or --tls-client-ca, or else --allow-unauthenticated to let anyone "
                  "read and delete every session.");
  }
  return absl::OkStatus();
}

absl::Status RefusalOfOtherUsers() {
  return absl::UnauthenticatedError(absl::StrCat("This server lets in ", UsersAdmitted()));
}

std::string DescribeAccess(const Address& address, const ServerSecurity& security) {
  return absl::StrCat("On ", address.ToString(), " the server lets in ",
                      Admitted(address, security));
}

}  // namespace attnd
