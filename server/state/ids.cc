#include "server/state/ids.h"

#include <sys/random.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstddef>
#include <string>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "common/error_info.h"
#include "common/text.h"
#include "kernels/status_macros.h"

namespace attnd {
namespace {

constexpr size_t kLongestReplica = 63;
constexpr size_t kTokenDigits = 32;
constexpr size_t kLongestId = kLongestReplica + 1 + kOwnerDigits + 1 + kTokenDigits;

}  // namespace

absl::Status CheckReplicaName(absl::string_view replica) {
  const auto allowed = [](char c) { return absl::ascii_isalnum(c) || c == '-' || c == '_'; };
  if (!replica.empty() && replica.size() <= kLongestReplica &&
      std::ranges::all_of(replica, allowed)) {
    return absl::OkStatus();
  }
  return absl::InvalidArgumentError(absl::StrCat("The replica name ", Quoted(replica),
                                                 " must be 1 to 63 letters, digits, '-' or '_'."));
}

absl::StatusOr<std::string> RandomToken() {
  std::array<char, kTokenDigits / 2> random{};
  if (getentropy(random.data(), random.size()) != 0) {
    return absl::ErrnoToStatus(errno, "The system gave no random bytes");
  }
  return absl::BytesToHexString({random.data(), random.size()});
}

absl::StatusOr<std::string> NewId(absl::string_view replica, absl::string_view owner) {
  ATTND_ASSIGN_OR_RETURN(const std::string token, RandomToken());
  return IdPrefix(replica, owner) + token;
}

std::string IdPrefix(absl::string_view replica, absl::string_view owner) {
  return absl::StrCat(replica, ".", owner, owner.empty() ? "" : "-");
}

absl::string_view OwnerOf(absl::string_view id) {
  id.remove_prefix(id.find('.') + 1);
  return id.size() > kOwnerDigits && id[kOwnerDigits] == '-' ? id.substr(0, kOwnerDigits) : "";
}

bool IsId(absl::string_view text) {
  const absl::string_view replica = text.substr(0, text.find('.'));
  return CheckReplicaName(replica).ok() &&
         absl::ConsumePrefix(&text, IdPrefix(replica, OwnerOf(text))) &&
         text.size() == kTokenDigits && std::ranges::all_of(text, absl::ascii_isxdigit);
}

absl::Status CheckRightReplica(absl::string_view wanted, absl::string_view replica) {
  if (wanted == replica) return absl::OkStatus();
  return WithErrorInfo(
      absl::UnavailableError(absl::StrCat(
          "The call is for replica ", Quoted(wanted), ", and this is ", Quoted(replica),
          ". Connect to that server, or have the proxy route by the attnd-replica metadata.")),
      {"WRONG_REPLICA", {{"replica", std::string(replica)}}});
}

absl::Status SessionLost(const std::string& id, absl::string_view why) {
  return absl::DataLossError(absl::StrCat("Session ", id, " is lost. ", why));
}

absl::Status SessionUnsaved(const std::string& id, absl::string_view why) {
  return absl::DataLossError(absl::StrCat(
      "Session ", id, " is not saved, and has lost what came after its last checkpoint. ", why));
}

absl::Status NoSuch(const IdKind& kind, absl::string_view id, absl::string_view replica) {
  if (id.empty()) {
    return absl::InvalidArgumentError(absl::StrCat(
        "The ", kind.noun, " id is empty. Send the one that ", kind.creator, " returned."));
  }
  if (const size_t dot = id.find('.'); dot != absl::string_view::npos) {
    ATTND_RETURN_IF_ERROR(CheckRightReplica(id.substr(0, dot), replica));
  }
  ErrorInfo info{.reason = kind.not_found};
  // An id that isn't one may not fit in a trailer, or be text at all.
  if (id.size() <= kLongestId && std::ranges::all_of(id, absl::ascii_isgraph)) {
    info.metadata[absl::StrCat(kind.noun, "_id")] = std::string(id);
  }
  return WithErrorInfo(
      absl::NotFoundError(absl::StrCat(
          "There is no ", kind.noun, " ", Quoted(id),
          ". It may have been deleted, have expired, or have been lost in a restart.")),
      info);
}

}  // namespace attnd
