// All of a server's sessions, and the table of their pages.
//
// The store keeps books and never touches the device. A page that it frees may still be read by a
// launch that is under way. That is safe because Place's caller runs the batches in the order in
// which they were placed, on one lane, and Reserve's waits for those that have begun.
//
// Every method first deletes the sessions whose time is up, so none can be seen after that time.
//
// Every step needs the store's lock. So a call that copies or frees the page lists of many sessions
// does that in slices of a few milliseconds, and lets go of the lock between them.
//
// Thread safety: any method may be called from any thread.

#ifndef ATTND_SERVER_STATE_SESSION_STORE_H_
#define ATTND_SERVER_STATE_SESSION_STORE_H_

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "absl/types/span.h"
#include "common/text.h"
#include "server/state/clock.h"
#include "server/state/layer.h"
#include "server/state/page_table.h"
#include "server/state/prefix_table.h"
#include "server/state/residency.h"
#include "server/state/session.h"
#include "server/state/step.h"
#include "server/state/storage.h"

namespace attnd {

inline constexpr int32_t kMaxLayers = 1024;
inline constexpr int32_t kMaxForks = 1024;  // In a call.
inline constexpr int64_t kMaxClientStateBytes = 4 << 20;

absl::Status CheckClientStateSize(size_t bytes);

// What a call expects of a session's layers, as `Versions` in attention_service.proto describes it.
using Versions = std::vector<uint64_t>;

// One session's part in a truncation, as attention_service.proto describes it.
struct Truncation {
  std::string session_id;
  std::vector<int32_t> layers;
  int64_t length = 0;
  uint64_t serial = 0;
  Versions versions;
  uint64_t writer = 0;
};

// As `KeepPrefixRequest` in attention_service.proto describes it.
struct PrefixToKeep {
  std::string session_id;
  Versions versions;
  absl::string_view hashes;
  absl::Cord client_state;
  bool only_whole = false;
};

struct SessionOptions {
  std::string replica = "local";  // Passes CheckReplicaName.
  absl::Duration default_ttl = absl::Minutes(10);
  // With a Storage, how much longer a session that was given no ttl is kept once its time is up.
  absl::Duration unclaimed_ttl = absl::Hours(7 * 24);
  int64_t max_sessions = 10'000;
  // For what sessions keep outside the pool: their layers' descriptions, their client_state, and
  // their lists of shared pages. A step never adds to it, and a restart leaves it the same.
  int64_t max_host_bytes = 4 * kGiB;
  int64_t host_cache_bytes = 0;  // For parked pages.
  // What the pages of kept prefixes may take, in any tier, and how long one lasts unused.
  int64_t prefix_bytes = 0;
  absl::Duration prefix_ttl = absl::Hours(1);
};

struct StoreUsage {
  int64_t pool_bytes = 0;
  int64_t pool_free_bytes = 0;
  int64_t page_bytes = 0;  // In any tier, each page once.
  int64_t host_cache_bytes = 0;
  int64_t host_cache_used_bytes = 0;
  int64_t state_bytes = 0;
  int64_t state_used_bytes = 0;
  int64_t sessions = 0;
  int64_t unclaimed_sessions = 0;
  int64_t expired_sessions = 0;  // Since the start.
  int64_t prefixes = 0;
  int64_t prefix_used_bytes = 0;
  int64_t found_prefix_tokens = 0;  // Since the start.
};

class SessionStore {
 public:
  // Holds the store's lock, for those that move its pages and write its checkpoints.
  class Locked {
   public:
    explicit Locked(SessionStore& store)
        : lock_(&store.mutex_), pages(store.pages_), residency(store.residency_) {}

   private:
    const absl::MutexLock lock_;

   public:
    PageTable& pages;
    Residency& residency;
  };

  // What has happened to sessions, for their Storage to act on.
  struct News {
    // Each is there once, and not again until its `is_noted_as_changed` has been cleared.
    std::vector<std::weak_ptr<SessionState>> changed;
    std::vector<SessionPtr> unclaimed;
  };

  SessionStore(int64_t pool_bytes, SessionOptions options, Clock clock,
               GrowingMemory* memory = nullptr);

  const SessionOptions& options() const { return options_; }

  absl::StatusOr<SessionInfo> Create(absl::Span<const LayerSpec> layers,
                                     std::optional<absl::Duration> ttl = std::nullopt,
                                     const absl::Cord& client_state = {},
                                     const std::string& owner = "", const Labels& labels = {});
  absl::StatusOr<SessionInfo> Get(const std::string& id);
  // The first `limit` sessions whose ids come after `after`, and that have these labels: this
  // owner's, or else anyone's.
  std::vector<SessionInfo> List(const std::string& after, int64_t limit,
                                const std::string& owner = "", const Labels& labels = {});
  // All or none. Their pages are free at once, and their waiting steps will be NotFound.
  absl::Status Delete(absl::Span<const std::string> ids);
  // FailedPrecondition if there is no Storage.
  absl::Status Sync(const std::string& id, const Versions& versions = {});
  StoreUsage Usage();
  // For a pool over GrowingMemory, as PagePool describes.
  bool PoolCanShrink();
  void ShrinkPool();
  // For when clients can no longer reach their sessions to keep them alive.
  void StopExpiry();
  // For when they can. The idle time of each session that isn't unclaimed starts again.
  void RestartExpiry();
  void Renew(absl::Span<const std::string> ids);
  // The sessions that have expired since the last call. It also frees what pages they still hold.
  std::vector<Expiry> TakeExpiries();

  // Gives each owner an account, once, before any client's call. The sessions of any other owner
  // are then revoked. Those that are over a quota stay, but cannot grow.
  void OpenAccounts(const std::map<std::string, Owner>& owners);
  // This owner's, or else all.
  std::vector<Account> Accounts(const std::string& owner = "");
  // Refuses a step that is over its token's quota, unless the token's unclaimed sessions make room.
  absl::Status MakeRoomInQuota(const CheckedStep& step);

  // Gives the new client_state_serial, which is above `seen_serial` too.
  absl::StatusOr<uint64_t> SetClientState(const std::string& id, const absl::Cord& client_state,
                                          const Versions& versions = {}, uint64_t seen_serial = 0);
  // CheckClientStateKept. Serials only rise while a store lasts, so what passes stays true.
  absl::Status CheckClientState(const std::string& id, uint64_t seen_serial);
  // These two are all or none. A truncation gives its layers' new version.
  absl::StatusOr<std::vector<SessionInfo>> Fork(absl::Span<const std::string> ids,
                                                std::optional<absl::Duration> ttl = std::nullopt,
                                                absl::Span<const Versions> versions = {},
                                                const Labels& label_changes = {});
  absl::StatusOr<uint64_t> Truncate(absl::Span<const Truncation> truncations);

  // False if there is no room. Only older prefixes make room for one, and they all give way to any
  // other call before unclaimed sessions do.
  absl::StatusOr<bool> KeepPrefix(const PrefixToKeep& wanted);
  // A new session of the longest beginning of the text that this owner's prefixes hold, if any
  // does.
  absl::StatusOr<std::optional<SessionInfo>> FindPrefix(absl::string_view hashes,
                                                        std::optional<absl::Duration> ttl,
                                                        const std::string& owner = "");
  void ForgetPrefixes(const std::string& owner = "");
  // For a step that lacks room, which should then try again. False if there was no prefix to drop.
  bool DisplacePrefix();
  // For a page that has proved to be damaged.
  void DropPrefixesHolding(PageId page);

  // A parked fork, whose pages may still be being written by launches that are under way.
  absl::StatusOr<DetachedSession> Freeze(const std::string& id, const Versions& versions = {});
  // A session of these checked layers. The pages that it doesn't share hold anything, and may still
  // be in use by such launches. A layer with no version gets a new one.
  absl::StatusOr<DetachedSession> Reserve(absl::Span<const LayerInfo> layers, SharedPages shared,
                                          const std::string& owner = "",
                                          Displacing displacing = Displacing::kYes);
  // Whether unclaimed sessions could make the room that this owner lacks for these layers.
  bool CouldDisplaceFor(absl::Span<const LayerInfo> layers, const std::string& owner);
  // Moves a detached session's layers into a new session with this id.
  absl::StatusOr<SessionInfo> Adopt(SessionState& detached, const std::string& id);

  // Finds one layer of each of these sessions, of which there must be at least one.
  absl::StatusOr<LeasedLayers> Lease(absl::Span<const absl::string_view> ids, int32_t layer);

  // Places each step of a batch, or refuses that step alone. No two may share a session's layer.
  // It is all one transaction, or a delete could pass one step's pages to another of the batch.
  std::vector<absl::StatusOr<PlacedStep>> Place(absl::Span<const CheckedStep* const> batch,
                                                AdmitStep admit);

  // From now on sessions are kept in `storage`, where their pages may take `bytes`. The store must
  // have none yet. No call may be under way at either of these.
  void Attach(Storage& storage, int64_t bytes);
  void Detach();
  Storage* storage() const { return storage_; }

  // The rest are for the Storage.

  // Adds a session as its checkpoint describes it, whatever the limits.
  SessionPtr Restore(const SessionInfo& info, PageIds pages,
                     std::optional<absl::Duration> unclaimed_for);
  std::vector<SessionPtr> All();
  // Since the last call.
  News TakeNews();
  // The ids of those that have expired since the last call, and may have a checkpoint.
  std::vector<std::string> TakeExpiredCheckpoints();
  // Reserves the catalogue's room for all that there is, and for this many more pages.
  absl::Status ReserveCatalogue(int64_t pages);
  // Expires the longest unclaimed sessions to free `bytes` of pages, or none if they can't, or if
  // there are prefixes to drop first.
  bool DisplaceUnclaimed(int64_t bytes);
  // The time by which sessions age.
  absl::Time Now() const { return clock_(); }

 private:
  enum class Room : uint8_t { kSessions, kHostBytes, kPageBytes, kQuotaBytes };

  // Deletes the sessions whose time is up, and returns the time.
  absl::Time Expire() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::StatusOr<SessionPtr> Find(const std::string& id, const Versions& versions = {})
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Copies the session of each id into its fork, which is in no table yet. It may pause.
  absl::StatusOr<std::vector<SessionInfo>> FillForks(absl::Span<const std::string> ids,
                                                     absl::Span<const Versions> versions,
                                                     absl::Span<const SessionPtr> forks,
                                                     const Labels& label_changes)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Find, for a call that counts as use.
  absl::StatusOr<SessionPtr> Use(const std::string& id, const Versions& versions, absl::Time now)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Add(const SessionPtr& session, absl::Time now) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void NoteChange(const SessionPtr& session) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // For a session that the table has expired. It adds to `work`, and keeps the lock.
  void DiscardExpired(const SessionPtr& session, int64_t& work)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // The longest unclaimed sessions that would free `wanted` of some room, or none if they can't.
  // With an account, it takes only that one's.
  std::vector<SessionPtr> Displaceable(int64_t wanted, Room room, const Account* account = nullptr)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Expires those, and says whether there were any.
  bool Displace(int64_t wanted, Room room, const Account* account = nullptr)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // The least recently used, of this owner's or of all. False if there is none.
  bool DropOldestPrefix(std::optional<absl::string_view> owner = std::nullopt)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Gives the work that it took.
  int64_t DropPrefix(PrefixTable::Entry entry) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Drops the oldest prefix if its time is up, and says whether it did.
  bool ExpirePrefix(absl::Time now) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // What counts towards `max_host_bytes`.
  int64_t HostBytes() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Null if the owner has none.
  Account* AccountOf(absl::string_view owner) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // These three displace unclaimed sessions if they must.
  absl::Status CheckQuota(const Account* account, int64_t sessions, int64_t bytes,
                          Displacing displacing = Displacing::kYes)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status CheckRoomFor(int64_t sessions) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status CheckHostRoomFor(int64_t bytes) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // That, and the catalogue's room, for bytes that a checkpoint will hold.
  absl::Status CheckRoomToKeep(int64_t bytes) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Room for new sessions that keep these bytes. It displaces none for one limit that the other
  // would make useless.
  absl::Status CheckRoomToAdd(int64_t sessions, int64_t bytes)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Refuses what Reserve would at some layer, before sessions are displaced for an earlier one.
  absl::Status CheckRoomForLayers(absl::Span<const LayerInfo> layers, SharedPages shared,
                                  const Account* account, Displacing displacing)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // The Storage's, for which it lets go of the lock.
  absl::Status ReservePages(int64_t page_bytes, int64_t pages, Displacing displacing)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  int64_t CatalogueBytes(int64_t more_bytes, int64_t pages) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Counts what the session now keeps towards `max_host_bytes`, and its quota.
  void Recount(SessionState& session) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void CopyInto(SessionState& copy, const SessionState& original, bool may_be_resident)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  DetachedSession NewDetached();
  // Marks a session that is in no table as deleted. Until they are released its pages stay taken,
  // and may be parked.
  void Discard(SessionState& session) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // These three let go of the lock for a moment whenever a slice of work is over.
  void DeleteAll(absl::Span<const SessionPtr> sessions) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void ReleasePages(SessionState& session) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void CountWork(int64_t pages) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const SessionOptions options_;
  const Clock clock_;

  absl::Mutex mutex_;
  std::atomic<Storage*> storage_ = nullptr;
  PageTable pages_ ABSL_GUARDED_BY(mutex_);
  Residency residency_ ABSL_GUARDED_BY(mutex_);
  std::vector<std::weak_ptr<SessionState>> changed_ ABSL_GUARDED_BY(mutex_);
  std::vector<std::string> expired_checkpoints_ ABSL_GUARDED_BY(mutex_);
  ExpiringTable<SessionState> sessions_ ABSL_GUARDED_BY(mutex_);
  PrefixTable prefixes_ ABSL_GUARDED_BY(mutex_);
  int64_t found_prefix_tokens_ ABSL_GUARDED_BY(mutex_) = 0;
  std::map<std::string, Account> accounts_ ABSL_GUARDED_BY(mutex_);  // By owner.
  int64_t counted_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  bool expires_ ABSL_GUARDED_BY(mutex_) = true;
  // Those that have expired, and were too large to release in passing.
  std::vector<SessionPtr> unreleased_ ABSL_GUARDED_BY(mutex_);
  // The work that has been done on page lists since the last pause, in pages.
  int64_t slice_work_ ABSL_GUARDED_BY(mutex_) = 0;
  // It starts at random, so that a server doesn't repeat the versions of those before it.
  uint64_t last_version_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace attnd

#endif  // ATTND_SERVER_STATE_SESSION_STORE_H_
