// What sessions and buffers have in common: an id, and an end once they have been idle too long
// with no client renewing them.
//
// A client that doesn't renew may only be suspended. So a table can keep a renewable entry whose
// time is up for some time more, as unclaimed.

#ifndef ATTND_SERVER_STATE_EXPIRING_H_
#define ATTND_SERVER_STATE_EXPIRING_H_

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/time/time.h"
#include "absl/types/span.h"
#include "kernels/check/refuse.h"
#include "kernels/status_macros.h"
#include "server/state/clock.h"
#include "server/state/ids.h"

namespace attnd {

struct Expiring {
  // Fixed at creation.
  std::string id;
  absl::Duration ttl;
  bool renewable = false;  // Its client asked for no ttl, and so can keep it by renewing it.

  // Its table's.
  absl::Time next_expiry_check;
  absl::Time last_renewed = absl::InfinitePast();
  std::optional<absl::Time> unclaimed_since;
  absl::Duration longest_unclaimed = absl::InfiniteDuration();  // By its token's quota.
  // Set if its token has been revoked. It then lasts as a renewable entry of this ttl would.
  std::optional<absl::Duration> ttl_if_revoked;

  // Leases change these with no lock.
  std::atomic<int> leases = 0;
  std::atomic<int64_t> last_used_nanos = 0;

  absl::Duration idle_limit() const { return ttl_if_revoked.value_or(ttl); }
  bool may_be_unclaimed() const { return renewable || ttl_if_revoked; }
  absl::Time last_used() const { return absl::FromUnixNanos(last_used_nanos); }
  void set_last_used(absl::Time time) { last_used_nanos = absl::ToUnixNanos(time); }

  // Takes a new id, and the ttl that a client asked for, if it did.
  absl::Status Name(absl::string_view replica, absl::string_view owner,
                    std::optional<absl::Duration> wanted_ttl, absl::Duration default_ttl) {
    ttl = wanted_ttl.value_or(default_ttl);
    renewable = !wanted_ttl.has_value();
    if (ttl <= absl::ZeroDuration()) {
      return Refuse("ttl is ", absl::FormatDuration(ttl),
                    ", and must be positive. Leave it out for the server's default.");
    }
    ATTND_ASSIGN_OR_RETURN(id, NewId(replica, owner));
    return absl::OkStatus();
  }
};

// A session or buffer whose time is up, for the log.
struct Expiry {
  enum class Kind : uint8_t { kExpired, kUnclaimed, kDisplaced };

  std::string ToString() const {
    const std::string idle = absl::FormatDuration(absl::Trunc(unused, absl::Milliseconds(1)));
    return absl::StrCat(
        "The ", noun, " ", id, kind == Kind::kUnclaimed ? " is unclaimed" : " expired", ", after ",
        idle, " with no use",
        kind == Kind::kUnclaimed   ? ". It is parked on disk, in case its client comes back"
        : kind == Kind::kDisplaced ? ". It was unclaimed, and others needed its room"
                                   : "");
  }

  const char* noun;
  std::string id;
  absl::Duration unused;
  Kind kind = Kind::kExpired;
};

// Keeps something from expiring while a call waits or runs, and restarts its idle time at the end.
// It doesn't stand in the way of a delete. The clock must outlive it.
template <typename T>
class LeaseOf {
 public:
  LeaseOf(std::shared_ptr<T> held, const Clock& clock) : held_(std::move(held)), clock_(&clock) {
    ++held_->leases;
  }
  LeaseOf(LeaseOf&&) noexcept = default;
  LeaseOf& operator=(LeaseOf&&) = delete;

  ~LeaseOf() {
    if (held_ == nullptr) return;
    // In this order, so that whoever sees no lease also sees the new time.
    held_->set_last_used((*clock_)());
    --held_->leases;
  }

  T& get() const { return *held_; }
  const std::shared_ptr<T>& pointer() const { return held_; }

 private:
  std::shared_ptr<T> held_;
  const Clock* clock_;
};

// Thread safety: none. Each store guards its table.
template <typename T>
class ExpiringTable {
 public:
  using Pointer = std::shared_ptr<T>;

  ExpiringTable(const IdKind& kind, std::string replica)
      : kind_(kind), replica_(std::move(replica)) {}

  const std::map<std::string, Pointer>& by_id() const { return by_id_; }
  int64_t size() const { return std::ssize(by_id_); }
  // Since the start.
  int64_t expired() const { return expired_; }
  // The longest unclaimed first.
  const std::set<std::pair<absl::Time, Pointer>>& unclaimed() const { return unclaimed_; }

  // No entry's `longest_unclaimed` ends it before `quotas_apply`.
  void KeepUnclaimedFor(absl::Duration ttl, absl::Time quotas_apply) {
    unclaimed_ttl_ = ttl;
    quotas_apply_ = quotas_apply;
  }

  void Add(const Pointer& entry, absl::Time now) {
    entry->set_last_used(now);
    by_id_.emplace(entry->id, entry);
    hashed_.emplace(entry->id, entry);
    ScheduleCheck(entry, now + entry->ttl);
  }

  void MarkUnclaimed(const Pointer& entry, absl::Time since) {
    entry->unclaimed_since = since;
    unclaimed_.emplace(since, entry);
    ScheduleCheck(entry, std::min(since + unclaimed_ttl_,
                                  std::max(since + entry->longest_unclaimed, quotas_apply_)));
  }

  // For an entry whose `longest_unclaimed` or `ttl_if_revoked` has been set.
  void Reschedule(const Pointer& entry, absl::Time now) {
    if (entry->unclaimed_since) return MarkUnclaimed(entry, *entry->unclaimed_since);
    ScheduleCheck(entry, now + entry->idle_limit());
  }

  // For every use of an entry that may be unclaimed.
  void Claim(const Pointer& entry, absl::Time now) {
    if (!entry->unclaimed_since) return;
    unclaimed_.erase({*std::exchange(entry->unclaimed_since, std::nullopt), entry});
    ScheduleCheck(entry, now + entry->ttl);
  }

  // Removes an entry as expired.
  void Expire(const Pointer& entry, absl::Time now, Expiry::Kind kind) {
    const absl::Duration unclaimed = now - entry->unclaimed_since.value_or(now);
    expiries_.push_back({kind_.noun, entry->id, entry->idle_limit() + unclaimed, kind});
    ++expired_;
    Remove(entry);
  }

  void Remove(const Pointer& entry) {
    if (entry->unclaimed_since) unclaimed_.erase({*entry->unclaimed_since, entry});
    checks_.erase({entry->next_expiry_check, entry});
    hashed_.erase(entry->id);
    by_id_.erase(entry->id);
  }

  // All or none, each named once.
  template <typename Ids = absl::Span<const std::string>>
  absl::StatusOr<std::vector<Pointer>> Find(const Ids& ids) const {
    std::vector<Pointer> found;
    absl::flat_hash_set<const T*> seen;
    found.reserve(std::min(ids.size(), hashed_.size()));
    seen.reserve(found.capacity());
    for (const absl::string_view id : ids) {
      const auto entry = hashed_.find(id);
      if (entry == hashed_.end()) return NoSuch(kind_, id, replica_);
      if (!seen.insert(entry->second.get()).second) {
        return Refuse(id, " is named twice. A request names each ", kind_.noun, " once.");
      }
      found.push_back(entry->second);
    }
    return found;
  }

  // Skips ids that it doesn't have, and entries that aren't renewable.
  void Renew(absl::Span<const std::string> ids, absl::Time now) {
    for (const std::string& id : ids) {
      const auto entry = hashed_.find(id);
      if (entry == hashed_.end() || !entry->second->renewable) continue;
      entry->second->last_renewed = now;
      Claim(entry->second, now);
    }
  }

  // Those that have expired or become unclaimed since the last call.
  std::vector<Expiry> TakeExpiries() { return std::exchange(expiries_, {}); }
  // Those that have become unclaimed since the last call, and may have been claimed or removed.
  std::vector<Pointer> TakeNewlyUnclaimed() { return std::exchange(newly_unclaimed_, {}); }

  // Removes those whose time is up.
  std::vector<Pointer> TakeExpired(absl::Time now) {
    std::vector<Pointer> taken;
    while (!checks_.empty() && checks_.begin()->first <= now) {
      const Pointer entry = checks_.begin()->second;
      const absl::Time expiry =
          (entry->leases > 0 ? now : std::max(entry->last_used(), entry->last_renewed)) +
          entry->idle_limit();
      if (expiry > now) {
        ScheduleCheck(entry, expiry);
      } else if (entry->may_be_unclaimed() && !entry->unclaimed_since &&
                 unclaimed_ttl_ > absl::ZeroDuration()) {
        MarkUnclaimed(newly_unclaimed_.emplace_back(entry), expiry);
        expiries_.push_back({kind_.noun, entry->id, entry->idle_limit(), Expiry::Kind::kUnclaimed});
      } else {
        Expire(taken.emplace_back(entry), now, Expiry::Kind::kExpired);
      }
    }
    return taken;
  }

 private:
  void ScheduleCheck(const Pointer& entry, absl::Time when) {
    checks_.erase({entry->next_expiry_check, entry});
    entry->next_expiry_check = when;
    checks_.emplace(when, entry);
  }

  const IdKind kind_;
  const std::string replica_;
  std::map<std::string, Pointer> by_id_;
  // `by_id_` again, to find an id in constant time. Its keys are views of the entries' ids.
  absl::flat_hash_map<absl::string_view, Pointer> hashed_;
  // Each entry, at a time no later than its expiry. Use doesn't move it: a check that comes too
  // early schedules another.
  std::set<std::pair<absl::Time, Pointer>> checks_;
  absl::Duration unclaimed_ttl_;
  absl::Time quotas_apply_;
  std::set<std::pair<absl::Time, Pointer>> unclaimed_;
  std::vector<Pointer> newly_unclaimed_;
  int64_t expired_ = 0;
  std::vector<Expiry> expiries_;
};

}  // namespace attnd

#endif  // ATTND_SERVER_STATE_EXPIRING_H_
