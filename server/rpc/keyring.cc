#include "server/rpc/keyring.h"

#include <openssl/sha.h>

#include <array>
#include <cstring>
#include <utility>
#include <vector>

#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "kernels/status_macros.h"
#include "proto/wire/transport.h"
#include "server/rpc/token_file.h"
#include "server/state/ids.h"

namespace attnd::rpc {
namespace {

std::string HexDigest(absl::string_view secret) {
  std::array<unsigned char, SHA256_DIGEST_LENGTH> digest{};
  SHA256(reinterpret_cast<const unsigned char*>(secret.data()), secret.size(), digest.data());
  return absl::BytesToHexString({reinterpret_cast<const char*>(digest.data()), digest.size()});
}

}  // namespace

absl::StatusOr<Keyring> Keyring::Load(const std::string& token_file) {
  Keyring keyring;
  if (token_file.empty()) {
    ATTND_RETURN_IF_ERROR(keyring.Add("", {}));
    return keyring;
  }
  ATTND_ASSIGN_OR_RETURN(const auto tokens, ReadTokenFile(token_file));
  for (const auto& [secret, token] : tokens) {
    ATTND_RETURN_IF_ERROR(keyring.Add(HexDigest(secret), token));
  }
  return keyring;
}

absl::Status Keyring::Add(const std::string& digest, Owner token) {
  ATTND_ASSIGN_OR_RETURN(const std::string key, RandomToken());
  const std::string owner = digest.substr(0, kOwnerDigits);
  if (token.name.empty()) token.name = owner;
  by_token_[digest] = by_local_key_[HexDigest(key)] = {owner, key, std::move(token)};
  return absl::OkStatus();
}

std::map<std::string, Owner> Keyring::Owners() const {
  std::map<std::string, Owner> owners;
  for (const auto& [digest, caller] : by_token_) {
    if (!caller.owner.empty()) owners.emplace(caller.owner, caller.token);
  }
  return owners;
}

std::string Keyring::WithoutSecrets(absl::string_view text) const {
  std::vector<std::pair<absl::string_view, absl::string_view>> secrets;
  for (const absl::string_view word : absl::StrSplit(text, absl::ByAnyChar(" \""))) {
    std::string unescaped;
    const std::string digest = HexDigest(absl::CUnescape(word, &unescaped) ? unescaped : word);
    if (by_token_.contains(digest) || by_local_key_.contains(digest)) {
      secrets.emplace_back(word, "[secret]");
    }
  }
  return absl::StrReplaceAll(text, secrets);
}

absl::StatusOr<Caller> Keyring::Authenticate(std::optional<absl::string_view> authorization) const {
  if (const auto anyone = by_token_.find(""); anyone != by_token_.end()) return anyone->second;
  if (!authorization || !absl::StartsWithIgnoreCase(*authorization, wire::kBearer)) {
    return absl::UnauthenticatedError(
        "This server needs a token. Set ATTND_TOKEN, or send the metadata `authorization: Bearer "
        "TOKEN`.");
  }
  const auto found = by_token_.find(HexDigest(authorization->substr(std::strlen(wire::kBearer))));
  if (found == by_token_.end())
    return absl::UnauthenticatedError("That token is not in the server's --token-file.");
  return found->second;
}

std::optional<Caller> Keyring::ByLocalKey(absl::string_view key) const {
  const auto found = by_local_key_.find(HexDigest(key));
  return found != by_local_key_.end() ? std::optional(found->second) : std::nullopt;
}

}  // namespace attnd::rpc
