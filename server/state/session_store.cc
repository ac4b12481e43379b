#include "server/state/session_store.h"

#include <algorithm>
#include <cstddef>
#include <iterator>
#include <memory>
#include <random>
#include <string>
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

int64_t OwnBytes(const SessionState& session) {
  return static_cast<int64_t>(session.layers.size() * sizeof(Layer) + session.client_state.size());
}

constexpr int64_t kReferenceBytes = sizeof(int64_t);

int64_t PagesOf(const SessionState& session) {
  int64_t pages = 0;
  for (const Layer& layer : session.layers) pages += std::ssize(layer.pages());
  return pages;
}

int64_t BytesOfCopy(const SessionState& session) {
  return OwnBytes(session) + PagesOf(session) * kReferenceBytes;
}

// Of copying or releasing it, in pages.
int64_t WorkOf(const SessionState& session) {
  return PagesOf(session) + std::ssize(session.layers) * kPagesPerLayer;
}

SessionInfo Summarize(const SessionState& session, absl::Time now) {
  SessionInfo info{.id = session.id,
                   .layer_count = static_cast<int32_t>(session.layers.size()),
                   .ttl = session.ttl,
                   .renewable = session.renewable};
  if (session.leases == 0) {
    info.idle = std::max(now - session.last_used(), absl::ZeroDuration());
  }
  for (const Layer& layer : session.layers) {
    info.tokens = std::max<int64_t>(info.tokens, layer.progress().length);
    info.pool_bytes += std::ssize(layer.pages()) * layer.spec().page_bytes();
  }
  return info;
}

SessionInfo Describe(const SessionState& session, absl::Time now) {
  SessionInfo info = Summarize(session, now);
  info.layers = LayersOf(session);
  return info;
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
      pool_(pool_bytes, memory),
      sessions_(kSessionIds, options_.replica),
      last_version_(FirstVersion()) {}

absl::StatusOr<SessionInfo> SessionStore::Create(absl::Span<const LayerSpec> layers,
                                                 std::optional<absl::Duration> ttl,
                                                 const absl::Cord& client_state,
                                                 const std::string& owner) {
  ATTND_RETURN_IF_ERROR(CheckLayers(layers));
  const auto session = std::make_shared<SessionState>();
  ATTND_RETURN_IF_ERROR(session->Name(options_.replica, owner, ttl, options_.default_ttl));
  ATTND_ASSIGN_OR_RETURN(session->client_state, OwnClientState(client_state));

  const absl::MutexLock lock(&mutex_);
  const absl::Time now = Expire();
  ATTND_RETURN_IF_ERROR(CheckRoomFor(1));
  const LastChange creation{.version = ++last_version_};
  for (const LayerSpec& spec : layers) session->layers.emplace_back(spec, creation);
  ATTND_RETURN_IF_ERROR(CheckHostRoomFor(OwnBytes(*session)));
  Recount(*session);
  sessions_.Add(session, now);
  return Describe(*session, now);
}

absl::StatusOr<SessionInfo> SessionStore::Get(const std::string& id) {
  const absl::MutexLock lock(&mutex_);
  const absl::Time now = Expire();
  ATTND_ASSIGN_OR_RETURN(const SessionPtr session, Find(id));
  SessionInfo info = Describe(*session, now);
  info.client_state = session->client_state;
  return info;
}

std::vector<SessionInfo> SessionStore::List(const std::string& after, int64_t limit,
                                            const std::string& owner) {
  const std::string prefix = IdPrefix(options_.replica, owner);
  const absl::MutexLock lock(&mutex_);
  const absl::Time now = Expire();
  std::vector<SessionInfo> page;
  for (auto next = sessions_.by_id().upper_bound(std::max(after, prefix));
       next != sessions_.by_id().end() && next->first.starts_with(prefix) &&
       std::ssize(page) < limit;
       ++next) {
    page.push_back(Summarize(*next->second, now));
  }
  return page;
}

absl::Status SessionStore::Delete(absl::Span<const std::string> ids) {
  const absl::MutexLock lock(&mutex_);
  Expire();
  ATTND_ASSIGN_OR_RETURN(const std::vector<SessionPtr> found, sessions_.Find(ids));
  for (const SessionPtr& session : found) {
    sessions_.Remove(session);
    Discard(*session);
  }
  for (const SessionPtr& session : found) ReleasePages(*session);
  return absl::OkStatus();
}

StoreUsage SessionStore::Usage() {
  const absl::MutexLock lock(&mutex_);
  Expire();
  return {.pool_bytes = pool_.bytes(),
          .pool_free_bytes = pool_.free_bytes(),
          .sessions = sessions_.size(),
          .expired_sessions = sessions_.expired()};
}

bool SessionStore::PoolCanShrink() {
  const absl::MutexLock lock(&mutex_);
  return !pool_.SpareChunks().empty();
}

void SessionStore::ShrinkPool() {
  const absl::MutexLock lock(&mutex_);
  pool_.Shrink();
}

void SessionStore::StopExpiry() {
  const absl::MutexLock lock(&mutex_);
  Expire();
  expires_ = false;
}

void SessionStore::Renew(absl::Span<const std::string> ids) {
  const absl::MutexLock lock(&mutex_);
  sessions_.Renew(ids, Expire());
}

std::vector<Expiry> SessionStore::TakeExpiries() {
  const absl::MutexLock lock(&mutex_);
  Expire();
  for (const SessionPtr& session : std::exchange(unreleased_, {})) ReleasePages(*session);
  return sessions_.TakeExpiries();
}

absl::Status SessionStore::SetClientState(const std::string& id, const absl::Cord& client_state,
                                          const Versions& versions) {
  ATTND_ASSIGN_OR_RETURN(absl::Cord own, OwnClientState(client_state));
  const absl::MutexLock lock(&mutex_);
  const absl::Time now = Expire();
  ATTND_ASSIGN_OR_RETURN(const SessionPtr session, Find(id, versions));
  ATTND_RETURN_IF_ERROR(CheckHostRoomFor(std::ssize(own) - std::ssize(session->client_state)));
  session->client_state = std::move(own);
  Recount(*session);
  session->set_last_used(now);
  return absl::OkStatus();
}

absl::StatusOr<std::vector<SessionInfo>> SessionStore::Fork(absl::Span<const std::string> ids,
                                                            std::optional<absl::Duration> ttl,
                                                            absl::Span<const Versions> versions) {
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
  absl::StatusOr<std::vector<SessionInfo>> described = FillForks(ids, versions, forks);
  if (!described.ok()) {
    for (const SessionPtr& fork : forks) {
      Discard(*fork);
      ReleasePages(*fork);
    }
    return described;
  }
  const absl::Time now = clock_();
  for (const SessionPtr& fork : forks) sessions_.Add(fork, now);
  return described;
}

// The limits are checked first, to refuse quickly, and again after the pauses.
absl::StatusOr<std::vector<SessionInfo>> SessionStore::FillForks(
    absl::Span<const std::string> ids, absl::Span<const Versions> versions,
    absl::Span<const SessionPtr> forks) {
  int64_t bytes = 0;
  for (const std::string& id : ids) {
    ATTND_ASSIGN_OR_RETURN(const SessionPtr original, Find(id));
    original->set_last_used(clock_());
    bytes += BytesOfCopy(*original);
  }
  ATTND_RETURN_IF_ERROR(CheckRoomFor(std::ssize(ids)));
  ATTND_RETURN_IF_ERROR(CheckHostRoomFor(bytes));

  std::vector<SessionInfo> described;
  // An original may take a step in a pause, so its later forks are copies of its first.
  absl::flat_hash_map<absl::string_view, SessionPtr> first_forks;
  for (size_t i = 0; i < ids.size(); ++i) {
    SessionPtr source = std::exchange(first_forks[ids[i]], forks[i]);
    if (source == nullptr) {
      ATTND_ASSIGN_OR_RETURN(source, Find(ids[i], versions.empty() ? Versions() : versions[i]));
    }
    ATTND_RETURN_IF_ERROR(CheckHostRoomFor(BytesOfCopy(*source)));
    SessionState& fork = *forks[i];
    if (fork.renewable) {  // The call gave no ttl.
      fork.ttl = source->ttl;
      fork.renewable = source->renewable;
    }
    CopyInto(fork, *source);
    described.push_back(Describe(fork, fork.last_used()));
    CountWork(WorkOf(fork));
  }
  ATTND_RETURN_IF_ERROR(CheckRoomFor(std::ssize(ids)));
  return described;
}

absl::StatusOr<uint64_t> SessionStore::Truncate(absl::Span<const Truncation> truncations) {
  std::vector<std::string> ids;
  for (const Truncation& truncation : truncations) ids.push_back(truncation.session_id);
  const absl::MutexLock lock(&mutex_);
  const absl::Time now = Expire();
  ATTND_ASSIGN_OR_RETURN(const std::vector<SessionPtr> found, sessions_.Find(ids));

  std::vector<std::pair<Layer*, LayerChange>> changes;
  for (size_t i = 0; i < found.size(); ++i) {
    const auto& [id, named, length, serial, versions, writer] = truncations[i];
    SessionState& session = *found[i];
    session.set_last_used(now);
    const size_t count = named.empty() ? session.layers.size() : named.size();
    ATTND_RETURN_IF_ERROR(CheckVersionCount(versions, count));
    for (size_t n = 0; n < count; ++n) {
      const int32_t index = named.empty() ? static_cast<int32_t>(n) : named[n];
      ATTND_RETURN_IF_ERROR(CheckLayerIndex(session, index));
      Layer& layer = session.layers[index];
      const absl::StatusOr<LayerChange> change =
          layer.PlanTruncation(length, {serial, versions.empty() ? 0 : versions[n], writer});
      if (!change.ok()) return InSession(change.status(), session, index);
      changes.emplace_back(&layer, *change);
    }
  }
  const uint64_t version = ++last_version_;
  for (const auto& [layer, change] : changes) layer->Record(change, version);
  for (const auto& [layer, change] : changes) {
    CountWork(layer->ReleaseSurplus(pool_) + kPagesPerLayer);
  }
  return version;
}

absl::StatusOr<DetachedSession> SessionStore::Freeze(const std::string& id,
                                                     const Versions& versions) {
  const absl::MutexLock lock(&mutex_);
  const absl::Time now = Expire();
  ATTND_ASSIGN_OR_RETURN(const SessionPtr session, Find(id, versions));
  session->set_last_used(now);
  // A server that is at its limit must still let its sessions leave, one at a time.
  ATTND_RETURN_IF_ERROR(CheckHostRoomFor(0));
  return FrozenCopy(*session);
}

std::vector<DetachedSession> SessionStore::FreezeEach(
    absl::FunctionRef<bool(const SessionState&)> wanted) {
  const absl::MutexLock lock(&mutex_);
  Expire();
  std::vector<DetachedSession> frozen;
  for (const auto& [id, session] : sessions_.by_id()) {
    if (wanted(*session)) frozen.push_back(FrozenCopy(*session));
  }
  return frozen;
}

absl::StatusOr<DetachedSession> SessionStore::Reserve(absl::Span<const LayerInfo> layers,
                                                      SharedPages shared) {
  const DetachedSession reserved = NewDetached();
  const absl::MutexLock lock(&mutex_);
  Expire();
  ATTND_RETURN_IF_ERROR(CheckRoomFor(1));
  for (const auto& [spec, progress, last_change] : layers) {
    const int64_t held = HeldPages(spec, progress);
    const SharedPages own = shared.subspan(0, held);
    shared.remove_prefix(own.size());
    ATTND_RETURN_IF_ERROR(CheckFreePages(spec, held - CountShared(own), pool_));
    const LastChange start =
        last_change.version != 0 ? last_change : LastChange{.version = ++last_version_};
    reserved->layers.emplace_back(spec, start).Resume(progress, own, pool_);
  }
  return reserved;
}

absl::StatusOr<SessionInfo> SessionStore::Adopt(SessionState& detached, const std::string& id) {
  const auto session = std::make_shared<SessionState>();
  session->id = id;
  session->ttl = detached.ttl;
  session->renewable = detached.renewable;
  const absl::MutexLock lock(&mutex_);
  const absl::Time now = Expire();
  ATTND_RETURN_IF_ERROR(CheckRoomFor(1));
  if (sessions_.by_id().contains(id)) return absl::AlreadyExistsError("Session " + id + " exists.");
  ATTND_RETURN_IF_ERROR(CheckHostRoomFor(OwnBytes(detached)));
  session->layers = std::exchange(detached.layers, {});
  session->client_state = detached.client_state;
  Recount(*session);
  sessions_.Add(session, now);
  return Describe(*session, now);
}

absl::StatusOr<LeasedLayers> SessionStore::Lease(absl::Span<const std::string> ids, int32_t layer) {
  const absl::MutexLock lock(&mutex_);
  Expire();
  ATTND_ASSIGN_OR_RETURN(const std::vector<SessionPtr> found, sessions_.Find(ids));
  LeasedLayers leased{.index = layer};
  leased.leases.reserve(found.size());
  for (const SessionPtr& session : found) {
    ATTND_RETURN_IF_ERROR(CheckLayerIndex(*session, layer));
    const Layer& state = session->layers[layer];
    if (leased.leases.empty()) leased.spec = state.spec();
    if (state.spec() != leased.spec) {
      return absl::InvalidArgumentError(absl::StrFormat(
          "Layer %d differs in operator or shape between sessions %s and %s. Step them apart.",
          layer, found.front()->id, session->id));
    }
    leased.longest = std::max(leased.longest, state.progress().length);
    leased.leases.emplace_back(session, clock_);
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
    placed.push_back(PlaceStep(*step, admit, ++last_version_, pool_));
  }
  return placed;
}

absl::Time SessionStore::Expire() {
  const absl::Time now = clock_();
  if (!expires_) return now;
  // The callers count on keeping the lock, so this frees a slice at most.
  int64_t work = 0;
  for (const SessionPtr& session : sessions_.TakeExpired(now)) {
    Discard(*session);
    if (work >= kSlicePages) {
      unreleased_.push_back(session);
      continue;
    }
    for (Layer& layer : session->layers) work += layer.Clear(pool_) + kPagesPerLayer;
  }
  return now;
}

absl::StatusOr<SessionStore::SessionPtr> SessionStore::Find(const std::string& id,
                                                            const Versions& versions) {
  ATTND_ASSIGN_OR_RETURN(const std::vector<SessionPtr> found, sessions_.Find({&id, 1}));
  const SessionState& session = *found.front();
  ATTND_RETURN_IF_ERROR(CheckVersionCount(versions, session.layers.size()));
  for (int32_t i = 0; i < std::ssize(versions); ++i) {
    const absl::Status same = session.layers[i].CheckVersion(versions[i]);
    if (!same.ok()) return InSession(same, session, i);
  }
  return found.front();
}

absl::Status SessionStore::CheckRoomFor(int64_t sessions) const {
  if (sessions_.size() + sessions <= options_.max_sessions) return absl::OkStatus();
  return WithErrorInfo(absl::ResourceExhaustedError(absl::StrFormat(
                           "The server has %d sessions, and its limit is %d. Delete some, or raise "
                           "--max-sessions.",
                           sessions_.size(), options_.max_sessions)),
                       {.reason = "TOO_MANY_SESSIONS"});
}

absl::Status SessionStore::CheckHostRoomFor(int64_t bytes) const {
  const int64_t used = counted_bytes_ + pool_.shared_references() * kReferenceBytes;
  const int64_t free = options_.max_host_bytes - used;
  if (bytes < 0 || bytes <= free) return absl::OkStatus();
  return WithErrorInfo(
      absl::ResourceExhaustedError(absl::StrFormat(
          "Sessions keep %s in host memory, and the call needs %s more, over the limit of %s. "
          "Delete some, or raise --session-host-bytes.",
          FormatBytes(used), FormatBytes(bytes), FormatBytes(options_.max_host_bytes))),
      {"HOST_MEMORY_FULL",
       {{"needed_bytes", absl::StrCat(bytes)},
        {"free_bytes", absl::StrCat(std::max<int64_t>(free, 0))}}});
}

void SessionStore::Recount(SessionState& session) {
  const int64_t bytes = session.deleted ? 0 : OwnBytes(session);
  counted_bytes_ += bytes - std::exchange(session.counted_bytes, bytes);
}

void SessionStore::CopyInto(SessionState& copy, const SessionState& original) {
  copy.client_state = original.client_state;
  copy.last_launch = original.last_launch.load();
  for (const Layer& layer : original.layers) copy.layers.push_back(layer.Fork(pool_));
  Recount(copy);
}

DetachedSession SessionStore::FrozenCopy(const SessionState& session) {
  DetachedSession frozen = NewDetached();
  frozen->id = session.id;
  frozen->ttl = session.ttl;
  frozen->renewable = session.renewable;
  CopyInto(*frozen, session);
  return frozen;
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
  Recount(session);
}

void SessionStore::ReleasePages(SessionState& session) {
  for (Layer& layer : session.layers) CountWork(layer.Clear(pool_) + kPagesPerLayer);
}

void SessionStore::CountWork(int64_t pages) {
  if ((slice_work_ += pages) < kSlicePages) return;
  slice_work_ = 0;
  mutex_.Unlock();
  absl::SleepFor(kPauseBetweenSlices);
  mutex_.Lock();
}

}  // namespace attnd
