#include "server/rpc/keyring.h"

#include <openssl/sha.h>

#include <array>
#include <cstring>
#include <utility>

#include "absl/hash/hash.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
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

size_t PieceAt(absl::string_view text, size_t at) {
  return absl::Hash<absl::string_view>()(text.substr(at, kShortestToken));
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
    keyring.NotePieces(secret);
  }
  return keyring;
}

absl::Status Keyring::Add(const std::string& digest, Owner token) {
  ATTND_ASSIGN_OR_RETURN(const std::string key, RandomToken());
  const std::string owner = digest.substr(0, kOwnerDigits);
  if (token.name.empty()) token.name = owner;
  by_token_[digest] = by_local_key_[HexDigest(key)] = {owner, key, std::move(token)};
  NotePieces(key);
  return absl::OkStatus();
}

std::map<std::string, Owner> Keyring::Owners() const {
  std::map<std::string, Owner> owners;
  for (const auto& [digest, caller] : by_token_) {
    if (!caller.owner.empty()) owners.emplace(caller.owner, caller.token);
  }
  return owners;
}

void Keyring::NotePieces(absl::string_view secret) {
  for (const std::string& text : {std::string(secret), absl::CHexEscape(secret)}) {
    for (size_t at = 0; at + kShortestToken <= text.size(); ++at) pieces_.insert(PieceAt(text, at));
  }
}

std::string Keyring::WithoutSecrets(absl::string_view text) const {
  std::string shown;
  size_t hidden_until = 0;
  for (size_t at = 0; at < text.size(); ++at) {
    if (at + kShortestToken <= text.size() && pieces_.contains(PieceAt(text, at))) {
      if (at >= hidden_until) shown += "[secret]";
      hidden_until = at + kShortestToken;
    }
    if (at >= hidden_until) shown += text[at];
  }
  return shown;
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
