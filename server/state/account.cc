#include "server/state/account.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "common/error_info.h"
#include "common/text.h"

namespace attnd {

absl::Status Quota::CheckTtl(std::optional<absl::Duration> wanted) const {
  if (!wanted || *wanted <= ttl) return absl::OkStatus();
  return WithErrorInfo(absl::ResourceExhaustedError(absl::StrFormat(
                           "ttl is %s, and this token's quota is %s. Ask for less, or for none.",
                           absl::FormatDuration(*wanted), absl::FormatDuration(ttl))),
                       {"QUOTA_EXCEEDED", {{"quota", "ttl"}}});
}

int64_t Account::ExcessBytes(int64_t more) const {
  return owner.quota.bytes && more > 0 ? bytes + more - *owner.quota.bytes : 0;
}

int64_t Account::ExcessSessions(int64_t more) const {
  return owner.quota.sessions && more > 0 ? sessions + more - *owner.quota.sessions : 0;
}

absl::Status Account::NoRoomForBytes(int64_t more) const {
  const int64_t limit = owner.quota.bytes.value_or(0);
  return WithErrorInfo(
      absl::ResourceExhaustedError(absl::StrFormat(
          "The sessions of the token %s take %s, and the call needs %s more, over its quota of %s. "
          "Delete some, or have its bytes= raised in the server's --token-file.",
          owner.name, FormatBytes(bytes), FormatBytes(more), FormatBytes(limit))),
      {"QUOTA_EXCEEDED",
       {{"quota", "bytes"},
        {"needed_bytes", absl::StrCat(more)},
        {"free_bytes", absl::StrCat(std::max<int64_t>(limit - bytes, 0))}}});
}

absl::Status Account::NoRoomForSessions(int64_t more) const {
  return WithErrorInfo(
      absl::ResourceExhaustedError(absl::StrFormat(
          "The token %s has %d sessions, and the call makes %d more, over its quota of %d. Delete "
          "some, or have its sessions= raised in the server's --token-file.",
          owner.name, sessions, more, owner.quota.sessions.value_or(0))),
      {"QUOTA_EXCEEDED", {{"quota", "sessions"}}});
}

}  // namespace attnd
