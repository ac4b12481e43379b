// What sessions and buffers have in common: an id, and an end once they have been idle too long.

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
#include "absl/time/time.h"
#include "absl/types/span.h"
#include "kernels/refuse.h"
#include "kernels/status_macros.h"
#include "server/state/clock.h"
#include "server/state/ids.h"

namespace attnd {

struct Expiring {
  // Fixed at creation.
  std::string id;
  absl::Duration ttl;

  absl::Time next_expiry_check;  // Its table's.

  // Leases change these with no lock.
  std::atomic<int> leases = 0;
  std::atomic<int64_t> last_used_nanos = 0;

  absl::Time last_used() const { return absl::FromUnixNanos(last_used_nanos); }
  void set_last_used(absl::Time time) { last_used_nanos = absl::ToUnixNanos(time); }

  // Takes a new id, and the ttl that a client asked for.
  absl::Status Name(absl::string_view replica, absl::string_view owner, absl::Duration wanted_ttl) {
    if (wanted_ttl <= absl::ZeroDuration()) {
      return Refuse("ttl is ", absl::FormatDuration(wanted_ttl),
                    ", and must be positive. Leave it out for the server's default.");
    }
    ttl = wanted_ttl;
    ATTND_ASSIGN_OR_RETURN(id, NewId(replica, owner));
    return absl::OkStatus();
  }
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

  void Add(const Pointer& entry, absl::Time now) {
    entry->set_last_used(now);
    by_id_.emplace(entry->id, entry);
    hashed_.emplace(entry->id, entry);
    ScheduleCheck(entry, now + entry->ttl);
  }

  void Remove(const Pointer& entry) {
    checks_.erase({entry->next_expiry_check, entry});
    hashed_.erase(entry->id);
    by_id_.erase(entry->id);
  }

  // All or none, each named once.
  absl::StatusOr<std::vector<Pointer>> Find(absl::Span<const std::string> ids) const {
    std::vector<Pointer> found;
    absl::flat_hash_set<const T*> seen;
    seen.reserve(std::min(ids.size(), hashed_.size()));
    for (const std::string& id : ids) {
      const auto entry = hashed_.find(id);
      if (entry == hashed_.end()) return NoSuch(kind_, id, replica_);
      if (!seen.insert(entry->second.get()).second) {
        return Refuse(id, " is named twice. A request names each ", kind_.noun, " once.");
      }
      found.push_back(entry->second);
    }
    return found;
  }

  // Removes those whose time is up.
  std::vector<Pointer> TakeExpired(absl::Time now) {
    std::vector<Pointer> taken;
    while (!checks_.empty() && checks_.begin()->first <= now) {
      const Pointer entry = checks_.begin()->second;
      const absl::Time expiry = (entry->leases > 0 ? now : entry->last_used()) + entry->ttl;
      if (expiry > now) {
        ScheduleCheck(entry, expiry);
      } else {
        Remove(taken.emplace_back(entry));
      }
    }
    expired_ += std::ssize(taken);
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
  // The same, so that a step takes no longer for there being more. The keys are the entries' own.
  absl::flat_hash_map<absl::string_view, Pointer> hashed_;
  // Each entry, at a time no later than its expiry. Use doesn't move it: a check that comes too
  // early schedules another.
  std::set<std::pair<absl::Time, Pointer>> checks_;
  int64_t expired_ = 0;
};

}  // namespace attnd

#endif  // ATTND_SERVER_STATE_EXPIRING_H_
