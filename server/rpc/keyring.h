// Who may use the server: the holders of its bearer tokens, or anyone if it has none.
//
// Secrets are looked up by their SHA-256, so the time taken says nothing of how right a guess was.
//
// Thread safety: it never changes once it is made.

#ifndef ATTND_SERVER_RPC_KEYRING_H_
#define ATTND_SERVER_RPC_KEYRING_H_

#include <map>
#include <optional>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace attnd::rpc {

struct Caller {
  // Part of each id that the caller makes. It follows from the token alone, and so outlasts a
  // restart. Empty if the server has no tokens.
  std::string owner;
  std::string local_key;  // Stands for the token on the local socket.
};

class Keyring {
 public:
  // The file has a token on each line, and may have blank lines and comments. Empty for no tokens.
  static absl::StatusOr<Keyring> Load(const std::string& token_file);

  // Takes a call's `authorization` metadata, or is Unauthenticated.
  absl::StatusOr<Caller> Authenticate(std::optional<absl::string_view> authorization) const;
  std::optional<Caller> ByLocalKey(absl::string_view key) const;

 private:
  absl::Status Add(const std::string& digest, std::string owner);

  std::map<std::string, Caller> by_token_;  // With no tokens, the one caller is under "".
  std::map<std::string, Caller> by_local_key_;
};

}  // namespace attnd::rpc

#endif  // ATTND_SERVER_RPC_KEYRING_H_
