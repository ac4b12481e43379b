// What one token's sessions may take, and what they do.
//
// No page is shared between two tokens' sessions. So whatever a change to one session adds to the
// pages that layers hold, or frees of them, is its own token's.

#ifndef ATTND_SERVER_STATE_ACCOUNT_H_
#define ATTND_SERVER_STATE_ACCOUNT_H_

#include <cstdint>
#include <optional>
#include <string>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "server/state/page_table.h"

namespace attnd {

struct Quota {
  std::optional<int64_t> bytes;
  std::optional<int64_t> sessions;
  absl::Duration ttl = absl::InfiniteDuration();

  // Refuses a ttl that a call asks for, if it is too long.
  absl::Status CheckTtl(std::optional<absl::Duration> wanted) const;

  bool operator==(const Quota&) const = default;
};

// The token behind some ids.
struct Owner {
  std::string name;
  Quota quota;
  bool is_admin = false;

  bool operator==(const Owner&) const = default;
};

struct Account {
  // How far adding these would take it beyond its quota. Zero or less if they fit.
  int64_t ExcessBytes(int64_t more) const;
  int64_t ExcessSessions(int64_t more) const;
  // The refusals of calls that have such an excess.
  absl::Status NoRoomForBytes(int64_t more) const;
  absl::Status NoRoomForSessions(int64_t more) const;

  bool IsOverBytes() const { return owner.quota.bytes && bytes > *owner.quota.bytes; }

  // Fixed.
  std::string digits;  // As in its ids.
  Owner owner;

  // Guarded by the store's mutex.
  int64_t sessions = 0;
  int64_t bytes = 0;  // The OwnBytes of its sessions and prefixes, and their pages, each once.
};

// Charges an account, unless it is null, for the pages that layers take or release during its life.
// The store's lock must be held throughout.
class PageCharge {
 public:
  PageCharge(Account* account, const PageTable& table)
      : account_(account), table_(table), before_(table.held_bytes()) {}
  PageCharge(const PageCharge&) = delete;
  ~PageCharge() {
    if (account_ != nullptr) account_->bytes += table_.held_bytes() - before_;
  }

 private:
  Account* const account_;
  const PageTable& table_;
  const int64_t before_;
};

}  // namespace attnd

#endif  // ATTND_SERVER_STATE_ACCOUNT_H_
