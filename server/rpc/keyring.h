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

#include "absl/container/flat_hash_set.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "server/state/account.h"

namespace attnd::rpc {

struct Caller {
  // The owner whose sessions it may see. Empty for all.
  std::string visible_owner() const { return token.is_admin ? "" : owner; }

  // Part of each id that the caller makes. It follows from the token alone, and so outlasts a
  // restart. Empty if the server has no tokens.
  std::string owner;
  std::string local_key;  // Stands for the token on the local socket.
  Owner token;            // Its name is `owner` unless the file gives one.
};

class Keyring {
 public:
  // The path is empty for no tokens.
  static absl::StatusOr<Keyring> Load(const std::string& token_file);

  // Takes a call's `authorization` metadata, or is Unauthenticated.
  absl::StatusOr<Caller> Authenticate(std::optional<absl::string_view> authorization) const;
  std::optional<Caller> ByLocalKey(absl::string_view key) const;
  // By `Caller::owner`. Empty if the server has no tokens.
  std::map<std::string, Owner> Owners() const;
  // The text, less whatever it has of a token or a local key, if that is as long as the shortest
  // token. A message may quote what a client sent, or a part of it.
  std::string WithoutSecrets(absl::string_view text) const;

 private:
  absl::Status Add(const std::string& digest, Owner token);
  void NotePieces(absl::string_view secret);

  std::map<std::string, Caller> by_token_;  // With no tokens, the one caller is under "".
  std::map<std::string, Caller> by_local_key_;
  absl::flat_hash_set<size_t> pieces_;  // The hashes of what WithoutSecrets looks for.
};

}  // namespace attnd::rpc

#endif  // ATTND_SERVER_RPC_KEYRING_H_
