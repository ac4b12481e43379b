#include "server/state/session_id.h"

#include <sys/random.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstddef>
#include <string>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "common/error_info.h"
#include "common/text.h"
#include "kernels/status_macros.h"

namespace attnd {

absl::Status CheckReplicaName(absl::string_view replica) {
  const auto allowed = [](char c) { return absl::ascii_isalnum(c) || c == '-' || c == '_'; };
  if (!replica.empty() && replica.size() <= 63 && std::ranges::all_of(replica, allowed)) {
    return absl::OkStatus();
  }
  return absl::InvalidArgumentError(absl::StrCat("The replica name ", Quoted(replica),
                                                 " must be 1 to 63 letters, digits, '-' or '_'."));
}

absl::StatusOr<std::string> NewSessionId(absl::string_view replica) {
  std::array<char, 16> random{};
  if (getentropy(random.data(), random.size()) != 0) {
    return absl::ErrnoToStatus(errno, "The system gave no random bytes for a session id");
  }
  return absl::StrCat(replica, ".", absl::BytesToHexString({random.data(), random.size()}));
}

absl::Status CheckRightReplica(absl::string_view wanted, absl::string_view replica) {
  if (wanted == replica) return absl::OkStatus();
  return WithErrorInfo(
      absl::UnavailableError(absl::StrCat(
          "The call is for replica ", Quoted(wanted), ", and this is ", Quoted(replica),
          ". Connect to that server, or have the proxy route by the attnd-replica metadata.")),
      {"WRONG_REPLICA", {{"replica", std::string(replica)}}});
}

absl::Status NoSuchSession(absl::string_view id, absl::string_view replica) {
  if (id.empty()) {
    return absl::InvalidArgumentError(
        "The session id is empty. Send the one that CreateSession returned.");
  }
  if (const size_t dot = id.find('.'); dot != absl::string_view::npos) {
    ATTND_RETURN_IF_ERROR(CheckRightReplica(id.substr(0, dot), replica));
  }
  return WithErrorInfo(
      absl::NotFoundError(absl::StrCat(
          "There is no session ", Quoted(id),
          ". It may have been deleted, have expired, or have been lost in a restart.")),
      {.reason = "SESSION_NOT_FOUND"});
}

}  // namespace attnd
