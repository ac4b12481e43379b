#include "server/rpc/keyring.h"

#include <openssl/sha.h>

#include <array>
#include <cstring>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "common/file.h"
#include "kernels/check/refuse.h"
#include "kernels/status_macros.h"
#include "proto/wire/transport.h"
#include "server/state/ids.h"

namespace attnd::rpc {
namespace {

// An id shows part of its token's digest, against which a short token could be guessed.
constexpr size_t kShortestToken = 16;

std::string HexDigest(absl::string_view secret) {
  std::array<unsigned char, SHA256_DIGEST_LENGTH> digest{};
  SHA256(reinterpret_cast<const unsigned char*>(secret.data()), secret.size(), digest.data());
  return absl::BytesToHexString({reinterpret_cast<const char*>(digest.data()), digest.size()});
}

}  // namespace

absl::StatusOr<Keyring> Keyring::Load(const std::string& token_file) {
  Keyring keyring;
  if (token_file.empty()) {
    ATTND_RETURN_IF_ERROR(keyring.Add("", ""));
    return keyring;
  }
  ATTND_ASSIGN_OR_RETURN(const std::string text, ReadFile(token_file));
  constexpr absl::string_view kByteOrderMark = "\xEF\xBB\xBF";
  int number = 0;
  for (const absl::string_view line :
       absl::StrSplit(absl::StripPrefix(text, kByteOrderMark), '\n')) {
    ++number;
    const absl::string_view token = absl::StripAsciiWhitespace(line);
    if (token.empty() || token.front() == '#') continue;
    if (token.size() < kShortestToken || !wire::IsToken(token)) {
      return Refuse("Line ", number, " of ", token_file, " is not a token: at least ",
                    kShortestToken,
                    " ASCII characters, with no space. `openssl rand -hex 32` makes one.");
    }
    const std::string digest = HexDigest(token);
    ATTND_RETURN_IF_ERROR(keyring.Add(digest, digest.substr(0, kOwnerDigits)));
  }
  if (keyring.by_token_.empty())
    return Refuse(token_file, " has no token, so no one could connect.");
  return keyring;
}

absl::Status Keyring::Add(const std::string& digest, std::string owner) {
  ATTND_ASSIGN_OR_RETURN(const std::string key, RandomToken());
  by_token_[digest] = by_local_key_[HexDigest(key)] = {std::move(owner), key};
  return absl::OkStatus();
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
