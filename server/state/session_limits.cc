// The part of SessionStore that keeps sessions within its limits, their tokens' quotas and its
// Storage's room.

#include <algorithm>
#include <limits>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "common/error_info.h"
#include "kernels/status_macros.h"
#include "server/state/session_store.h"

namespace attnd {
namespace {

// The most that the catalogue takes for a page's checksum, for a session besides its layers and
// their references, and for itself.
constexpr int64_t kCataloguedPageBytes = 48;
constexpr int64_t kCataloguedSessionBytes = 1024;
constexpr int64_t kEmptyCatalogueBytes = kMiB;
// The catalogue has room for this many pages beyond those that there are, so steps seldom wait.
constexpr int64_t kSparePages = 1 << 14;

// Of the layers' pages that are not shared. It refuses a layer that could take no step.
absl::StatusOr<int64_t> BytesToAdd(absl::Span<const LayerInfo> layers, SharedPages shared,
                                   PageTable& table) {
  int64_t bytes = 0;
  for (const auto& [spec, progress, last_change] : layers) {
    const int64_t held = HeldPages(spec, progress);
    if (held > table.pool().bytes() / spec.page_bytes()) return NoRoomInPool(spec, held, table);
    const SharedPages own = shared.subspan(0, held);
    shared.remove_prefix(own.size());
    bytes += (held - CountShared(own)) * spec.page_bytes();
  }
  return bytes;
}

}  // namespace

absl::Status SessionStore::ReserveCatalogue(int64_t pages) {
  // Each page has an entry in the table too, in the host's memory.
  const int64_t limit = std::clamp<int64_t>(options_.max_host_bytes / int64_t{sizeof(Page)},
                                            1 << 20, std::numeric_limits<PageId>::max());
  int64_t most_pages = 0;
  int64_t bytes = 0;
  {
    const absl::MutexLock lock(&mutex_);
    if (pages > 0 && pages_.count() + pages > limit) {
      return WithErrorInfo(absl::ResourceExhaustedError(absl::StrCat(
                               "Sessions have ", pages_.count(),
                               " pages, and the host's memory for their list is full. Delete "
                               "some, or raise --session-host-bytes.")),
                           {.reason = "HOST_MEMORY_FULL"});
    }
    most_pages = std::min(pages_.count() + pages + kSparePages, limit);
    bytes = CatalogueBytes(0, pages);
  }
  ATTND_RETURN_IF_ERROR(storage()->ReserveCatalogue(bytes));
  const absl::MutexLock lock(&mutex_);
  pages_.AllowPages(most_pages);
  return absl::OkStatus();
}

bool SessionStore::DisplaceUnclaimed(int64_t bytes) {
  const absl::MutexLock lock(&mutex_);
  Expire();
  return prefixes_.size() == 0 && Displace(bytes, Room::kPageBytes);
}

bool SessionStore::CouldDisplaceFor(absl::Span<const LayerInfo> layers, const std::string& owner) {
  const absl::MutexLock lock(&mutex_);
  const absl::StatusOr<int64_t> bytes = BytesToAdd(layers, {}, pages_);
  if (!bytes.ok()) return false;
  const Account* account = AccountOf(owner);
  if (const int64_t excess = account != nullptr ? account->ExcessBytes(*bytes) : 0; excess > 0) {
    return !Displaceable(excess, Room::kQuotaBytes, account).empty();
  }
  // The limit may leave room that the folder's files have no slots for.
  return !Displaceable(std::max<int64_t>(*bytes - pages_.SpareBytes(0), 1), Room::kPageBytes)
              .empty();
}

void SessionStore::OpenAccounts(const std::map<std::string, Owner>& owners) {
  const absl::MutexLock lock(&mutex_);
  for (const auto& [digits, owner] : owners) accounts_[digits] = {digits, owner};
  std::vector<bool> is_counted;  // By page.
  for (const auto& [id, session] : sessions_.by_id()) {
    Account* const account = session->account = AccountOf(OwnerOf(id));
    if (account == nullptr) session->ttl_if_revoked = options_.default_ttl;
    if (account != nullptr) session->longest_unclaimed = account->owner.quota.ttl;
    sessions_.Reschedule(session, clock_());
    if (account == nullptr) continue;
    ++account->sessions;
    session->is_in_quota = true;
    account->bytes += session->counted_bytes;
    for (const Layer& layer : session->layers) {
      for (const PageId page : layer.pages()) {
        if (page >= std::ssize(is_counted)) is_counted.resize(page + 1);
        if (!is_counted[page]) account->bytes += pages_[page].bytes;
        is_counted[page] = true;
      }
    }
  }
}

std::vector<Account> SessionStore::Accounts(const std::string& owner) {
  const absl::MutexLock lock(&mutex_);
  Expire();
  if (const Account* own = AccountOf(owner); own != nullptr) return {*own};
  std::vector<Account> all;
  all.reserve(accounts_.size());
  for (const auto& [digits, account] : accounts_) all.push_back(account);
  return all;
}

Account* SessionStore::AccountOf(absl::string_view owner) {
  const auto found = accounts_.find(std::string(owner));
  return found != accounts_.end() ? &found->second : nullptr;
}

absl::Status SessionStore::MakeRoomInQuota(const CheckedStep& step) {
  const Account* account = step.layers.account();
  if (account == nullptr || !account->owner.quota.bytes) return absl::OkStatus();
  const absl::MutexLock lock(&mutex_);
  int64_t bytes = 0;
  do {  // A prefix may be what shares the pages that the step writes to.
    const absl::StatusOr<PageNeeds> needs = NeedsOf(step, pages_);
    // A step that is refused now may be right once those before it have been placed.
    if (!needs.ok()) return absl::OkStatus();
    bytes = needs->in_quota * step.layers.spec.page_bytes();
    if (account->ExcessBytes(bytes) <= 0) return absl::OkStatus();
    // Nothing gives way to a step that would still be refused.
    const int64_t added = std::max<int64_t>(needs->in_layers, 0);
    if (!FitsAlone(step, added, pages_)) return NoRoomInPool(step.layers.spec, added, pages_);
  } while (bytes <= account->owner.quota.bytes && DropOldestPrefix(account->digits));
  return CheckQuota(account, 0, bytes);
}

absl::Status SessionStore::CheckQuota(const Account* account, int64_t sessions, int64_t bytes,
                                      Displacing displacing) {
  if (account == nullptr) return absl::OkStatus();
  if (bytes > account->owner.quota.bytes.value_or(bytes)) return account->NoRoomForBytes(bytes);
  // None is displaced for its bytes unless the number of sessions can then be met too.
  const auto is_own = [account](const auto& one) { return one.second->account == account; };
  if (const int64_t excess = account->ExcessSessions(sessions);
      excess > 0 && excess > std::ranges::count_if(sessions_.unclaimed(), is_own)) {
    return account->NoRoomForSessions(sessions);
  }
  while (account->ExcessBytes(bytes) > 0 && DropOldestPrefix(account->digits)) {
  }
  if (const int64_t excess = account->ExcessBytes(bytes);
      excess > 0 &&
      (displacing == Displacing::kNo || !Displace(excess, Room::kQuotaBytes, account))) {
    return account->NoRoomForBytes(bytes);
  }
  const int64_t excess = account->ExcessSessions(sessions);
  if (excess <= 0 || Displace(excess, Room::kSessions, account)) return absl::OkStatus();
  return account->NoRoomForSessions(sessions);
}

std::vector<SessionPtr> SessionStore::Displaceable(int64_t wanted, Room room,
                                                   const Account* account) {
  if (!expires_) return {};
  std::vector<SessionPtr> leaving;
  // A page is freed only if all the layers that hold it leave.
  absl::flat_hash_map<PageId, int32_t> leaving_holders;
  for (const auto& [since, session] : sessions_.unclaimed()) {
    if (wanted <= 0) break;
    if (account != nullptr && session->account != account) continue;
    leaving.push_back(session);
    if (room == Room::kSessions) {
      --wanted;
      continue;
    }
    if (room != Room::kPageBytes) wanted -= OwnBytes(*session);
    for (const Layer& layer : session->layers) {
      for (const PageId id : layer.pages()) {
        const Page& page = pages_[id];
        const bool is_freed = page.layers == 1 || ++leaving_holders[id] == page.layers;
        if (room != Room::kHostBytes && is_freed) wanted -= page.bytes;
        if (room == Room::kHostBytes && !is_freed) wanted -= kReferenceBytes;
      }
    }
  }
  if (wanted > 0) return {};
  if (room == Room::kPageBytes) {
    const PageTable& table = pages_;
    const auto is_freed = [&](PageId id) {
      return table[id].layers == 1 || leaving_holders[id] == table[id].layers;
    };
    std::erase_if(leaving, [&](const SessionPtr& session) {
      return std::ranges::none_of(session->layers, [&](const Layer& layer) {
        return std::ranges::any_of(layer.pages(), is_freed);
      });
    });
  }
  return leaving;
}

bool SessionStore::Displace(int64_t wanted, Room room, const Account* account) {
  const std::vector<SessionPtr> leaving = Displaceable(wanted, room, account);
  for (const SessionPtr& session : leaving) {
    sessions_.Expire(session, clock_(), Expiry::Kind::kDisplaced);
    int64_t work = 0;
    DiscardExpired(session, work);
  }
  return !leaving.empty();
}

absl::Status SessionStore::CheckRoomFor(int64_t sessions) {
  const int64_t excess = sessions_.size() + sessions - options_.max_sessions;
  if (excess <= 0 || Displace(excess, Room::kSessions)) return absl::OkStatus();
  return WithErrorInfo(absl::ResourceExhaustedError(absl::StrFormat(
                           "The server has %d sessions, and its limit is %d. Delete some, or raise "
                           "--max-sessions.",
                           sessions_.size(), options_.max_sessions)),
                       {.reason = "TOO_MANY_SESSIONS"});
}

int64_t SessionStore::HostBytes() const {
  const int64_t shared = std::max<int64_t>(pages_.layer_references() - pages_.count(), 0);
  return counted_bytes_ + shared * kReferenceBytes;
}

absl::Status SessionStore::CheckHostRoomFor(int64_t bytes) {
  int64_t used = 0;
  int64_t free = 0;
  do {
    used = HostBytes();
    free = options_.max_host_bytes - used;
    if (bytes < 0 || bytes <= free) return absl::OkStatus();
  } while (DropOldestPrefix() || (bytes > 0 && Displace(bytes - free, Room::kHostBytes)));
  return WithErrorInfo(
      absl::ResourceExhaustedError(absl::StrFormat(
          "Sessions keep %s in host memory, and the call needs %s more, over the limit of %s. "
          "Delete some, or raise --session-host-bytes.",
          FormatBytes(used), FormatBytes(bytes), FormatBytes(options_.max_host_bytes))),
      {"HOST_MEMORY_FULL",
       {{"needed_bytes", absl::StrCat(bytes)},
        {"free_bytes", absl::StrCat(std::max<int64_t>(free, 0))}}});
}

absl::Status SessionStore::CheckRoomToKeep(int64_t bytes) {
  ATTND_RETURN_IF_ERROR(CheckHostRoomFor(bytes));
  if (storage_ == nullptr || bytes <= 0) return absl::OkStatus();
  absl::Status has_room;
  do {
    has_room = storage()->ReserveCatalogue(CatalogueBytes(bytes, 0));
  } while (!has_room.ok() && DropOldestPrefix());
  return has_room;
}

absl::Status SessionStore::CheckRoomToAdd(int64_t sessions, int64_t bytes) {
  const int64_t claimed = sessions_.size() - std::ssize(sessions_.unclaimed());
  if (claimed + sessions <= options_.max_sessions) ATTND_RETURN_IF_ERROR(CheckRoomToKeep(bytes));
  return CheckRoomFor(sessions);
}

absl::Status SessionStore::CheckRoomForLayers(absl::Span<const LayerInfo> layers,
                                              SharedPages shared, const Account* account,
                                              Displacing displacing) {
  ATTND_ASSIGN_OR_RETURN(const int64_t bytes, BytesToAdd(layers, shared, pages_));
  int64_t largest = 1;
  for (const LayerInfo& layer : layers) largest = std::max(largest, layer.spec.page_bytes());
  ATTND_RETURN_IF_ERROR(CheckQuota(account, 0, bytes, displacing));
  if (storage_ == nullptr || pages_.CanAdd(largest, bytes / largest)) return absl::OkStatus();
  return ReservePages(largest, bytes / largest, displacing);
}

absl::Status SessionStore::ReservePages(int64_t page_bytes, int64_t pages, Displacing displacing) {
  absl::Status has_room;
  do {
    mutex_.Unlock();
    has_room = storage()->ReservePages(page_bytes, pages, displacing);
    mutex_.Lock();
  } while (!has_room.ok() && DropOldestPrefix());
  return has_room;
}

// A change is written twice: to the catalogue's log, and then in its place.
int64_t SessionStore::CatalogueBytes(int64_t more_bytes, int64_t pages) const {
  pages += kSparePages;
  return 2 * (kEmptyCatalogueBytes + counted_bytes_ + more_bytes +
              (sessions_.size() + kMaxForks) * kCataloguedSessionBytes +
              (pages_.layer_references() + pages) * kReferenceBytes +
              (pages_.count() + pages) * kCataloguedPageBytes);
}

void SessionStore::Recount(SessionState& session) {
  const int64_t bytes = session.deleted ? 0 : OwnBytes(session);
  const int64_t growth = bytes - std::exchange(session.counted_bytes, bytes);
  counted_bytes_ += growth;
  if (session.account != nullptr) session.account->bytes += growth;
}

}  // namespace attnd
