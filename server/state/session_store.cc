#include "server/state/session_store.h"

#include <algorithm>
#include <cstddef>
#include <iterator>
#include <memory>
#include <random>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "common/error_info.h"
#include "kernels/check/refuse.h"
#include "kernels/status_macros.h"
#include "server/state/ids.h"

namespace attnd {
namespace {

// The pages that are copied or released between two pauses, which takes a few milliseconds. A layer
// counts as some pages too.
constexpr int64_t kSlicePages = 1 << 17;
constexpr int64_t kPagesPerLayer = 16;
// Long enough for a thread that waits for the lock to wake.
constexpr absl::Duration kPauseBetweenSlices = absl::Microseconds(300);

// No session has so many updates, and counting on from here never wraps.
constexpr uint64_t kLargestSeenSerial = uint64_t{1} << 62;

// Far enough from the top that counting never reaches zero.
uint64_t FirstVersion() {
  std::random_device source;
  return std::uniform_int_distribution<uint64_t>(1, uint64_t{1} << 63)(source);
}

absl::Status CheckVersionCount(const Versions& versions, size_t layers) {
  if (versions.empty() || versions.size() == layers) return absl::OkStatus();
  return Refuse("versions has ", versions.size(),
                " numbers, but must have none, or one for each of ", layers, " layers.");
}

absl::Status CheckLayerIndex(const SessionState& session, int32_t layer) {
  if (layer >= 0 && layer < std::ssize(session.layers)) return absl::OkStatus();
  return Refuse("layer is ", layer, ", but session ", session.id, " has layers 0 to ",
                session.layers.size() - 1, ".");
}

// The bytes may be part of a larger message, which they must not keep alive.
absl::StatusOr<absl::Cord> OwnClientState(const absl::Cord& bytes) {
  ATTND_RETURN_IF_ERROR(CheckClientStateSize(bytes.size()));
  return absl::Cord(std::string(bytes));
}

absl::Status CheckLayers(absl::Span<const LayerSpec> layers) {
  if (layers.empty() || layers.size() > kMaxLayers) {
    return absl::InvalidArgumentError(
        absl::StrFormat("A session has 1 to %d layers, not %d.", kMaxLayers, layers.size()));
  }
  for (size_t i = 0; i < layers.size(); ++i) {
    const absl::Status status = CheckLayer(layers[i]);
    if (!status.ok()) return {status.code(), absl::StrCat("Layer ", i, ": ", status.message())};
  }
  return absl::OkStatus();
}

// Of copying or releasing it, in pages.
int64_t WorkOf(const SessionState& session) {
  return PagesOf(session) + std::ssize(session.layers) * kPagesPerLayer;
}

// It is cut to the quota, which may be lower than where and when it was given. A session that was
// given none may have the default, as a new one would.
void InheritTtl(SessionState& copy, const SessionState& original, absl::Duration default_ttl) {
  absl::Duration longest = absl::InfiniteDuration();
  if (original.account != nullptr) longest = original.account->owner.quota.ttl;
  if (original.renewable) longest = std::max(longest, default_ttl);
  copy.ttl = std::min(original.ttl, longest);
  copy.renewable = original.renewable;
}

// Calls a method that releases a layer's pages, credits the account, and gives the work in pages.
int64_t ReleaseCharged(Layer& layer, int64_t (Layer::*release)(PageTable&), Account* account,
                       PageTable& table) {
  const PageCharge charge(account, table);
  return (layer.*release)(table) + kPagesPerLayer;
}

}  // namespace

absl::Status CheckClientStateSize(size_t bytes) {
  if (bytes <= kMaxClientStateBytes) return absl::OkStatus();
  return Refuse("client_state has ", bytes, " bytes, over the limit of ", kMaxClientStateBytes,
                ".");
}

SessionStore::SessionStore(int64_t pool_bytes, SessionOptions options, Clock clock,
                           GrowingMemory* memory)
    : options_(std::move(options)),
      clock_(std::move(clock)),
      pages_(pool_bytes, options_.host_cache_bytes, memory),
      sessions_(kSessionIds, options_.replica),
      last_version_(FirstVersion()) {}

absl::StatusOr<SessionInfo> SessionStore::Create(absl::Span<const LayerSpec> layers,
                                                 std::optional<absl::Duration> ttl,
                                                 const absl::Cord& client_state,
                                                 const std::string& owner, const Labels& labels) {
  ATTND_RETURN_IF_ERROR(CheckLayers(layers));
  ATTND_RETURN_IF_ERROR(CheckLabels(labels));
  const auto session = std::make_shared<SessionState>();
  session->labels = labels;
  ATTND_RETURN_IF_ERROR(session->Name(options_.replica, owner, ttl, options_.default_ttl));
  ATTND_ASSIGN_OR_RETURN(session->client_state, OwnClientState(client_state));

  const absl::MutexLock lock(&mutex_);
  const absl::Time now = Expire();
  const LastChange creation{.version = ++last_version_};
  for (const LayerSpec& spec : layers) session->layers.emplace_back(spec, creation);
  session->account = AccountOf(owner);
  ATTND_RETURN_IF_ERROR(CheckQuota(session->account, 1, OwnBytes(*session)));
  ATTND_RETURN_IF_ERROR(CheckRoomToAdd(1, OwnBytes(*session)));
  Add(session, now);
  return Describe(*session, now);
}

absl::StatusOr<SessionInfo> SessionStore::Get(const std::string& id) {
  const absl::MutexLock lock(&mutex_);
  const absl::Time now = Expire();
  ATTND_ASSIGN_OR_RETURN(const SessionPtr session, Find(id));
  SessionInfo info = Describe(*session, now);
  info.client_state = session->client_state;
  AddTiers(*session, pages_, info);
  return info;
}

std::vector<SessionInfo> SessionStore::List(const std::string& after, int64_t limit,
                                            const std::string& owner, const Labels& labels) {
  const std::string prefix = IdPrefix(options_.replica, owner);
  const absl::MutexLock lock(&mutex_);
  const absl::Time now = Expire();
  std::vector<SessionInfo> page;
  for (std::string last = std::max(after, prefix); std::ssize(page) < limit;) {
    const auto next = sessions_.by_id().upper_bound(last);
    if (next == sessions_.by_id().end() || !next->first.starts_with(prefix)) break;
    last = next->first;
    const SessionState& session = *next->second;
    const bool matches = std::ranges::includes(session.labels, labels);
    if (matches) AddTiers(session, pages_, page.emplace_back(Summarize(session, now)));
    CountWork(matches ? WorkOf(session) : kPagesPerLayer);
  }
  return page;
}

absl::Status SessionStore::Delete(absl::Span<const std::string> ids) {
  absl::StatusOr<std::vector<SessionPtr>> found;
  {
    const absl::MutexLock lock(&mutex_);
    Expire();
    found = sessions_.Find(ids);
    if (storage_ == nullptr ||
        (found.ok() && std::ranges::none_of(*found, &SessionState::may_be_catalogued))) {
      if (found.ok()) DeleteAll(*found);
      return found.status();
    }
  }
  if (absl::IsNotFound(found.status())) {
    ATTND_ASSIGN_OR_RETURN(const std::vector<std::string> rest, storage()->RemoveUnloaded(ids));
    if (rest.size() < ids.size()) return Delete(rest);
  }
  // A client takes NotFound for a delete too, so what has expired must then be gone for good.
  const auto remove = [&] {
    const absl::MutexLock lock(&mutex_);
    if (found.ok()) DeleteAll(*found);
  };
  ATTND_RETURN_IF_ERROR(storage()->Forget(ids.first(found.ok() ? ids.size() : 0), remove));
  return found.status();
}

void SessionStore::DeleteAll(absl::Span<const SessionPtr> sessions) {
  for (const SessionPtr& session : sessions) {
    if (session->deleted) continue;
    sessions_.Remove(session);
    Discard(*session);
  }
  for (const SessionPtr& session : sessions) ReleasePages(*session);
}

absl::Status SessionStore::Sync(const std::string& id, const Versions& versions) {
  std::optional<SessionLease> lease;
  {
    const absl::MutexLock lock(&mutex_);
    ATTND_ASSIGN_OR_RETURN(const SessionPtr session, Use(id, versions, Expire()));
    lease.emplace(session, clock_);
  }
  if (storage_ != nullptr) return storage()->Sync(lease->pointer());
  return WithErrorInfo(
      absl::FailedPreconditionError(
          "There is no state folder, so no session can survive a crash. Give --state-dir one."),
      {.reason = "NO_STATE_DIR"});
}

StoreUsage SessionStore::Usage() {
  const absl::MutexLock lock(&mutex_);
  Expire();
  return {.pool_bytes = pages_.pool().bytes(),
          .pool_free_bytes = pages_.pool().free_bytes(),
          .page_bytes = pages_.bytes(),
          .host_cache_bytes = pages_.host().bytes(),
          .host_cache_used_bytes = pages_.host().used_bytes(),
          .state_bytes = pages_.disk_limit(),
          .state_used_bytes = pages_.disk().used_bytes(),
          .sessions = sessions_.size(),
          .unclaimed_sessions = std::ssize(sessions_.unclaimed()),
          .expired_sessions = sessions_.expired(),
          .prefixes = prefixes_.size(),
          .prefix_used_bytes = prefixes_.page_bytes(),
          .found_prefix_tokens = found_prefix_tokens_};
}

// One empty chunk stays, so that a fork and a delete for each token don't map and unmap it.
bool SessionStore::PoolCanShrink() {
  const absl::MutexLock lock(&mutex_);
  return !pages_.pool().SpareChunks(1).empty();
}

void SessionStore::ShrinkPool() {
  const absl::MutexLock lock(&mutex_);
  for (const int64_t chunk : pages_.pool().SpareChunks(1)) pages_.pool().RemoveChunk(chunk);
}

void SessionStore::StopExpiry() {
  const absl::MutexLock lock(&mutex_);
  Expire();
  expires_ = false;
}

void SessionStore::RestartExpiry() {
  const absl::MutexLock lock(&mutex_);
  const absl::Time now = clock_();
  for (const auto& [id, session] : sessions_.by_id()) {
    if (!session->may_be_unclaimed()) sessions_.Claim(session, now);  // Its token is back.
    if (!session->unclaimed_since) session->set_last_used(now);
  }
  expires_ = true;
}

void SessionStore::Renew(absl::Span<const std::string> ids) {
  const absl::MutexLock lock(&mutex_);
  sessions_.Renew(ids, Expire());
}

std::vector<Expiry> SessionStore::TakeExpiries() {
  const absl::MutexLock lock(&mutex_);
  for (const absl::Time now = Expire(); ExpirePrefix(now);) CountWork(kSlicePages / 16);
  for (const SessionPtr& session : std::exchange(unreleased_, {})) ReleasePages(*session);
  return sessions_.TakeExpiries();
}

absl::StatusOr<uint64_t> SessionStore::SetClientState(const std::string& id,
                                                      const absl::Cord& client_state,
                                                      const Versions& versions,
                                                      uint64_t seen_serial) {
  if (seen_serial > kLargestSeenSerial) {
    return Refuse("client_state_serial is ", seen_serial, ", which no update gave.");
  }
  ATTND_ASSIGN_OR_RETURN(absl::Cord own, OwnClientState(client_state));
  const absl::MutexLock lock(&mutex_);
  const absl::Time now = Expire();
  ATTND_ASSIGN_OR_RETURN(const SessionPtr session, Use(id, versions, now));
  const int64_t growth = std::ssize(own) - std::ssize(session->client_state);
  ATTND_RETURN_IF_ERROR(CheckQuota(session->account, 0, growth));
  ATTND_RETURN_IF_ERROR(CheckRoomToKeep(growth));
  session->client_state = std::move(own);
  session->client_state_serial = std::max(session->client_state_serial, seen_serial) + 1;
  Recount(*session);
  NoteChange(session);
  return session->client_state_serial;
}

absl::Status SessionStore::CheckClientState(const std::string& id, uint64_t seen_serial) {
  if (seen_serial == 0) return absl::OkStatus();
  const absl::MutexLock lock(&mutex_);
  Expire();
  ATTND_ASSIGN_OR_RETURN(const SessionPtr session, Find(id));
  return CheckClientStateKept(*session, seen_serial);
}

absl::StatusOr<std::vector<SessionInfo>> SessionStore::Fork(absl::Span<const std::string> ids,
                                                            std::optional<absl::Duration> ttl,
                                                            absl::Span<const Versions> versions,
                                                            const Labels& label_changes) {
  if (label_changes.size() > 2 * kMaxLabels) return CheckLabels(label_changes);
  if (ids.size() > kMaxForks) {
    return Refuse("The call makes ", ids.size(), " forks, over the limit of ", kMaxForks, ".");
  }
  if (!versions.empty() && versions.size() != ids.size()) {
    return Refuse("versions has ", versions.size(),
                  " lists, but must have none, or one for each of ", ids.size(), " session_ids.");
  }
  std::vector<SessionPtr> forks;
  for (const std::string& id : ids) {
    forks.push_back(std::make_shared<SessionState>());
    ATTND_RETURN_IF_ERROR(
        forks.back()->Name(options_.replica, OwnerOf(id), ttl, options_.default_ttl));
  }
  const absl::MutexLock lock(&mutex_);
  Expire();
  absl::StatusOr<std::vector<SessionInfo>> described =
      FillForks(ids, versions, forks, label_changes);
  if (!described.ok()) {
    for (const SessionPtr& fork : forks) {
      Discard(*fork);
      ReleasePages(*fork);
    }
    return described;
  }
  const absl::Time now = clock_();
  for (const SessionPtr& fork : forks) Add(fork, now);
  return described;
}

// The limits are checked first, to refuse quickly, and again after the pauses.
absl::StatusOr<std::vector<SessionInfo>> SessionStore::FillForks(
    absl::Span<const std::string> ids, absl::Span<const Versions> versions,
    absl::Span<const SessionPtr> forks, const Labels& label_changes) {
  int64_t bytes = 0;
  int64_t own_bytes = 0;
  Account* account = nullptr;  // A call names only one token's sessions.
  for (size_t i = 0; i < ids.size(); ++i) {
    ATTND_ASSIGN_OR_RETURN(const SessionPtr original, Use(ids[i], {}, clock_()));
    ATTND_ASSIGN_OR_RETURN(forks[i]->labels, WithChanges(original->labels, label_changes));
    const int64_t relabelled = BytesOfLabels(forks[i]->labels) - BytesOfLabels(original->labels);
    bytes += BytesOfCopy(*original) + relabelled;
    own_bytes += OwnBytes(*original) + relabelled;
    account = original->account;
  }
  ATTND_RETURN_IF_ERROR(CheckQuota(account, std::ssize(ids), own_bytes));
  ATTND_RETURN_IF_ERROR(CheckRoomToAdd(std::ssize(ids), bytes));

  std::vector<SessionInfo> described;
  // An original may take a step in a pause, so its later forks are copies of its first.
  absl::flat_hash_map<absl::string_view, SessionPtr> first_forks;
  for (size_t i = 0; i < ids.size(); ++i) {
    SessionPtr source = std::exchange(first_forks[ids[i]], forks[i]);
    if (source == nullptr) {
      ATTND_ASSIGN_OR_RETURN(source, Find(ids[i], versions.empty() ? Versions() : versions[i]));
    }
    ATTND_RETURN_IF_ERROR(CheckQuota(
        account, 0,
        OwnBytes(*source) - BytesOfLabels(source->labels) + BytesOfLabels(forks[i]->labels)));
    ATTND_RETURN_IF_ERROR(CheckRoomToKeep(BytesOfCopy(*source)));
    SessionState& fork = *forks[i];
    if (fork.renewable) InheritTtl(fork, *source, options_.default_ttl);  // The call gave no ttl.
    CopyInto(fork, *source, /*may_be_resident=*/true);
    residency_.Add(fork);
    described.push_back(Describe(fork, fork.last_used()));
    CountWork(WorkOf(fork));
  }
  ATTND_RETURN_IF_ERROR(CheckQuota(account, std::ssize(ids), 0));
  ATTND_RETURN_IF_ERROR(CheckRoomFor(std::ssize(ids)));
  return described;
}

absl::StatusOr<uint64_t> SessionStore::Truncate(absl::Span<const Truncation> truncations) {
  std::vector<std::string> ids;
  for (const Truncation& truncation : truncations) ids.push_back(truncation.session_id);
  const absl::MutexLock lock(&mutex_);
  const absl::Time now = Expire();
  ATTND_ASSIGN_OR_RETURN(const std::vector<SessionPtr> found, sessions_.Find(ids));

  std::vector<std::tuple<Layer*, LayerChange, Account*>> changes;
  for (size_t i = 0; i < found.size(); ++i) {
    const auto& [id, named, length, serial, versions, writer] = truncations[i];
    SessionState& session = *found[i];
    session.set_last_used(now);
    sessions_.Claim(found[i], now);
    const size_t count = named.empty() ? session.layers.size() : named.size();
    ATTND_RETURN_IF_ERROR(CheckVersionCount(versions, count));
    for (size_t n = 0; n < count; ++n) {
      const int32_t index = named.empty() ? static_cast<int32_t>(n) : named[n];
      ATTND_RETURN_IF_ERROR(CheckLayerIndex(session, index));
      Layer& layer = session.layers[index];
      const absl::StatusOr<LayerChange> change =
          layer.PlanTruncation(length, {serial, versions.empty() ? 0 : versions[n], writer});
      if (!change.ok()) return InSession(change.status(), session, index);
      changes.emplace_back(&layer, *change, session.account);
    }
  }
  const uint64_t version = ++last_version_;
  for (const auto& [layer, change, account] : changes) layer->Record(change, version);
  for (const SessionPtr& session : found) NoteChange(session);
  for (const auto& [layer, change, account] : changes) {
    CountWork(ReleaseCharged(*layer, &Layer::ReleaseSurplus, account, pages_));
  }
  return version;
}

absl::StatusOr<DetachedSession> SessionStore::Freeze(const std::string& id,
                                                     const Versions& versions) {
  const DetachedSession frozen = NewDetached();
  const absl::MutexLock lock(&mutex_);
  const absl::Time now = Expire();
  ATTND_ASSIGN_OR_RETURN(const SessionPtr session, Use(id, versions, now));
  // A server that is at its limit must still let its sessions leave, one at a time.
  ATTND_RETURN_IF_ERROR(CheckHostRoomFor(0));
  frozen->id = session->id;
  frozen->ttl = session->ttl;
  frozen->renewable = session->renewable;
  frozen->labels = session->labels;
  CopyInto(*frozen, *session, /*may_be_resident=*/false);
  return frozen;
}

absl::StatusOr<DetachedSession> SessionStore::Reserve(absl::Span<const LayerInfo> layers,
                                                      SharedPages shared, const std::string& owner,
                                                      Displacing displacing) {
  const DetachedSession reserved = NewDetached();
  const absl::MutexLock lock(&mutex_);
  Expire();
  // Adopt displaces a session if it must, once the bytes have proved to be whole.
  if (sessions_.unclaimed().empty()) ATTND_RETURN_IF_ERROR(CheckRoomFor(1));
  reserved->account = AccountOf(owner);
  ATTND_RETURN_IF_ERROR(CheckRoomForLayers(layers, shared, reserved->account, displacing));
  for (const auto& [spec, progress, last_change] : layers) {
    const int64_t held = HeldPages(spec, progress);
    const SharedPages own = shared.subspan(0, held);
    shared.remove_prefix(own.size());
    const int64_t added = held - CountShared(own);
    while (!pages_.CanAdd(spec.page_bytes(), added)) {
      if (storage_ != nullptr) {
        ATTND_RETURN_IF_ERROR(ReservePages(spec.page_bytes(), added, displacing));
      } else if (!DropOldestPrefix()) {
        return NoRoomInAnyTier(spec, added, pages_);
      }
    }
    ATTND_RETURN_IF_ERROR(CheckQuota(reserved->account, 0, added * spec.page_bytes(), displacing));
    pages_.pool().GrowFor(spec.page_bytes(), added);
    const LastChange start =
        last_change.version != 0
            ? last_change
            : LastChange{.version = ++last_version_, .sink_stamp = last_change.sink_stamp};
    {
      const PageCharge charge(reserved->account, pages_);
      reserved->layers.emplace_back(spec, start).Resume(progress, own, pages_);
    }
    CountWork(held + kPagesPerLayer);
  }
  return reserved;
}

absl::StatusOr<SessionInfo> SessionStore::Adopt(SessionState& detached, const std::string& id) {
  const auto session = std::make_shared<SessionState>();
  session->id = id;
  session->labels = detached.labels;
  session->account = detached.account;
  InheritTtl(*session, detached, options_.default_ttl);
  const absl::MutexLock lock(&mutex_);
  const absl::Time now = Expire();
  if (sessions_.by_id().contains(id)) return absl::AlreadyExistsError("Session " + id + " exists.");
  ATTND_RETURN_IF_ERROR(CheckQuota(session->account, 1, OwnBytes(detached)));
  ATTND_RETURN_IF_ERROR(CheckRoomToAdd(1, OwnBytes(detached)));
  session->layers = std::exchange(detached.layers, {});
  session->client_state = detached.client_state;
  for (Layer& layer : session->layers) layer.TryResident(pages_);
  session->pace.last_step = residency_.now();
  residency_.Add(*session);
  Add(session, now);
  return Describe(*session, now);
}

absl::StatusOr<LeasedLayers> SessionStore::Lease(absl::Span<const absl::string_view> ids,
                                                 int32_t layer) {
  const absl::MutexLock lock(&mutex_);
  const absl::Time now = Expire();
  ATTND_ASSIGN_OR_RETURN(const std::vector<SessionPtr> found, sessions_.Find(ids));
  residency_.Tick();
  LeasedLayers leased{.index = layer};
  leased.leases.reserve(found.size());
  for (const SessionPtr& session : found) {
    ATTND_RETURN_IF_ERROR(CheckLayerIndex(*session, layer));
    Layer& state = session->layers[layer];
    if (leased.leases.empty()) leased.spec = state.spec();
    if (state.spec() != leased.spec) {
      return absl::InvalidArgumentError(absl::StrFormat(
          "Layer %d differs in operator or shape between sessions %s and %s. Step them apart.",
          layer, found.front()->id, session->id));
    }
    leased.longest = std::max(leased.longest, state.progress().length);
    leased.leases.emplace_back(session, clock_);
    sessions_.Claim(session, now);
    residency_.NoteStep(*session, layer);
    leased.has_parked |= !state.TryResident(pages_);
    leased.precedes_parked |= session->layers[(layer + 1) % session->layers.size()].is_parked();
  }
  return leased;
}

std::vector<absl::StatusOr<PlacedStep>> SessionStore::Place(
    absl::Span<const CheckedStep* const> batch, AdmitStep admit) {
  std::vector<absl::StatusOr<PlacedStep>> placed;
  placed.reserve(batch.size());
  const absl::MutexLock lock(&mutex_);
  Expire();
  for (const CheckedStep* step : batch) {
    placed.push_back(PlaceStep(*step, admit, ++last_version_, pages_));
    for (const SessionLease& lease : step->layers.leases) {
      SessionState& session = lease.get();
      if (!session.deleted) residency_.Add(session);
      const uint64_t version = session.layers[step->layers.index].last_change().version;
      if (version == last_version_) NoteChange(lease.pointer());
    }
  }
  return placed;
}

void SessionStore::Attach(Storage& storage, int64_t bytes) {
  const absl::MutexLock lock(&mutex_);
  storage_ = &storage;
  pages_.AttachDisk(bytes);
  pages_.AllowPages(0);
  // A quota that was mistyped can be put right before it costs a session.
  sessions_.KeepUnclaimedFor(options_.unclaimed_ttl, clock_() + options_.default_ttl);
}

void SessionStore::Detach() {
  const absl::MutexLock lock(&mutex_);
  storage_ = nullptr;
}

SessionPtr SessionStore::Restore(const SessionInfo& info, PageIds pages,
                                 std::optional<absl::Duration> unclaimed_for) {
  auto session = std::make_shared<SessionState>();
  session->id = info.id;
  session->ttl = info.ttl;
  session->renewable = info.renewable;
  session->labels = info.labels;
  session->client_state = info.client_state;
  session->client_state_serial = info.client_state_serial;
  session->may_be_catalogued = true;
  const absl::MutexLock lock(&mutex_);
  for (const auto& [spec, progress, last_change] : info.layers) {
    const PageIds own = pages.first(HeldPages(spec, progress));
    pages.remove_prefix(own.size());
    session->layers.emplace_back(spec, last_change)
        .Resume(progress, std::vector<std::optional<PageId>>(own.begin(), own.end()), pages_);
  }
  Recount(*session);
  const absl::Time now = clock_();
  const absl::Duration idle_limit = info.renewable ? info.ttl : options_.default_ttl;
  sessions_.Add(session, unclaimed_for ? now - *unclaimed_for - idle_limit : now);
  if (unclaimed_for) sessions_.MarkUnclaimed(session, now - *unclaimed_for);
  return session;
}

std::vector<SessionPtr> SessionStore::All() {
  const absl::MutexLock lock(&mutex_);
  std::vector<SessionPtr> all;
  for (const auto& [id, session] : sessions_.by_id()) all.push_back(session);
  return all;
}

SessionStore::News SessionStore::TakeNews() {
  const absl::MutexLock lock(&mutex_);
  Expire();
  return {std::exchange(changed_, {}), sessions_.TakeNewlyUnclaimed()};
}

std::vector<std::string> SessionStore::TakeExpiredCheckpoints() {
  const absl::MutexLock lock(&mutex_);
  return std::exchange(expired_checkpoints_, {});
}

absl::Time SessionStore::Expire() {
  const absl::Time now = clock_();
  if (!expires_) return now;
  int64_t work = 0;
  for (const SessionPtr& session : sessions_.TakeExpired(now)) DiscardExpired(session, work);
  return now;
}

// The callers count on keeping the lock, so this frees a slice at most.
void SessionStore::DiscardExpired(const SessionPtr& session, int64_t& work) {
  Discard(*session);
  if (session->may_be_catalogued) expired_checkpoints_.push_back(session->id);
  if (work >= kSlicePages) return unreleased_.push_back(session);
  for (Layer& layer : session->layers) {
    work += ReleaseCharged(layer, &Layer::Clear, session->account, pages_);
  }
  residency_.Remove(*session);
}

void SessionStore::Add(const SessionPtr& session, absl::Time now) {
  if (Account* account = session->account; account != nullptr) {
    ++account->sessions;
    session->is_in_quota = true;
    session->longest_unclaimed = account->owner.quota.ttl;
  }
  Recount(*session);
  sessions_.Add(session, now);
  NoteChange(session);
}

void SessionStore::NoteChange(const SessionPtr& session) {
  ++session->changes;
  if (storage_ != nullptr && !std::exchange(session->is_noted_as_changed, true)) {
    changed_.push_back(session);
  }
}

absl::StatusOr<SessionPtr> SessionStore::Use(const std::string& id, const Versions& versions,
                                             absl::Time now) {
  ATTND_ASSIGN_OR_RETURN(SessionPtr session, Find(id, versions));
  session->set_last_used(now);
  sessions_.Claim(session, now);
  return session;
}

absl::StatusOr<SessionPtr> SessionStore::Find(const std::string& id, const Versions& versions) {
  ATTND_ASSIGN_OR_RETURN(const std::vector<SessionPtr> found, sessions_.Find({&id, 1}));
  const SessionState& session = *found.front();
  ATTND_RETURN_IF_ERROR(CheckVersionCount(versions, session.layers.size()));
  for (int32_t i = 0; i < std::ssize(versions); ++i) {
    const absl::Status same = session.layers[i].CheckVersion(versions[i]);
    if (!same.ok()) return InSession(same, session, i);
  }
  return found.front();
}

void SessionStore::CopyInto(SessionState& copy, const SessionState& original,
                            bool may_be_resident) {
  copy.account = original.account;
  copy.client_state = original.client_state;
  copy.client_state_serial = original.client_state_serial;
  copy.last_launch = original.last_launch.load();
  copy.pace = original.pace;
  for (const Layer& layer : original.layers) {
    copy.layers.push_back(layer.Fork(may_be_resident, pages_));
  }
  Recount(copy);
}

DetachedSession SessionStore::NewDetached() {
  return {new SessionState(), [this](SessionState* session) {
            const std::unique_ptr<SessionState> ended(session);
            const absl::MutexLock lock(&mutex_);
            Discard(*ended);
            ReleasePages(*ended);
          }};
}

void SessionStore::Discard(SessionState& session) {
  session.client_state.Clear();
  session.deleted = true;
  if (std::exchange(session.is_in_quota, false)) --session.account->sessions;
  Recount(session);
}

void SessionStore::ReleasePages(SessionState& session) {
  for (Layer& layer : session.layers) {
    CountWork(ReleaseCharged(layer, &Layer::Clear, session.account, pages_));
  }
  residency_.Remove(session);
}

void SessionStore::CountWork(int64_t pages) {
  if ((slice_work_ += pages) < kSlicePages) return;
  slice_work_ = 0;
  mutex_.Unlock();
  absl::SleepFor(kPauseBetweenSlices);
  mutex_.Lock();
}

}  // namespace attnd
