// The lines of a --token-file, which docs/security.md describes.

#ifndef ATTND_SERVER_RPC_TOKEN_FILE_H_
#define ATTND_SERVER_RPC_TOKEN_FILE_H_

#include <map>
#include <string>

#include "absl/status/statusor.h"
#include "server/state/account.h"

namespace attnd::rpc {

// An id shows part of its token's digest, against which a short token could be guessed.
inline constexpr size_t kShortestToken = 16;

// Each token, and what its line says of it. One that has no name there has an empty one. An error
// names the line, but shows no word of it, since any may be a secret.
absl::StatusOr<std::map<std::string, Owner>> ReadTokenFile(const std::string& path);

}  // namespace attnd::rpc

#endif  // ATTND_SERVER_RPC_TOKEN_FILE_H_
