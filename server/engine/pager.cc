#include "server/engine/pager.h"

#include <algorithm>
#include <limits>
#include <optional>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/time/clock.h"
#include "kernels/status_macros.h"

namespace attnd {
namespace {

// Below any layer's wait.
constexpr double kAnyWait = -1;
// So many pages are pinned under the store's lock at once.
constexpr size_t kFetchedPages = 4096;
constexpr int64_t kWrittenBytes = 8 * kMiB;
// Freeing pinned memory holds up the device, so it waits until no step has come for this long.
constexpr absl::Duration kQuietBeforeShrinking = absl::Seconds(10);

}  // namespace

Pager::Claim::Claim(Pager& pager, std::vector<SessionPtr> sessions, int32_t layer)
    : pager_(pager), sessions_(std::move(sessions)), layer_(layer) {
  const SessionStore::Locked locked(pager_.store_);
  for (const SessionPtr& session : sessions_) session->layers[layer_].Claim(locked.pages);
}

Pager::Claim::~Claim() {
  const SessionStore::Locked locked(pager_.store_);
  for (const SessionPtr& session : sessions_) {
    session->layers[layer_].Unclaim(locked.pages);
    if (!session->deleted) locked.residency.Add(*session);
  }
  locked.pages.pool().Release(slots_);
  if (is_ready_) --pager_.ready_claims_;
}

Pager::Pager(Backend& backend, SessionStore& store, Executor& executor, Mover& mover,
             absl::Span<std::byte> pool, std::function<void()> on_device_full)
    : backend_(backend),
      store_(store),
      executor_(executor),
      mover_(mover),
      pool_(pool),
      on_device_full_(std::move(on_device_full)),
      copier_(backend, store, executor, mover, pool.data()),
      evictor_(store, executor, copier_, std::ssize(pool)),
      worker_(&Pager::Work, this) {}

Pager::~Pager() {
  {
    const absl::MutexLock lock(&mutex_);
    is_destroyed_ = true;
  }
  worker_.join();
}

absl::StatusOr<std::unique_ptr<Pager::Claim>> Pager::MakeReady(const CheckedStep& step,
                                                               CheckWanted check_wanted) {
  const absl::StatusOr<bool> is_ready = ReserveInTiers(step);
  // A page that is being moved looks shared, as if a step that writes to it needed another.
  const bool may_fit_later = IsPoolFull(is_ready.status()) && store_.storage() == nullptr;
  if (!may_fit_later) ATTND_RETURN_IF_ERROR(is_ready.status());
  if (is_ready.value_or(false)) return nullptr;
  const auto count_waiting = [this](int change) {
    const absl::MutexLock lock(&mutex_);
    waiting_steps_ += change;
  };
  count_waiting(1);
  const absl::MutexLock paging(&paging_);
  count_waiting(-1);
  if (may_fit_later) ATTND_RETURN_IF_ERROR(ReserveInTiers(step).status());

  std::vector<SessionPtr> sessions;
  for (const SessionLease& lease : step.layers.leases) sessions.push_back(lease.pointer());
  auto claim = std::make_unique<Claim>(*this, std::move(sessions), step.layers.index);
  for (const SessionLease& lease : step.layers.leases) {
    ATTND_RETURN_IF_ERROR(check_wanted());
    const absl::Status fetched = Fetch(step.layers.of(lease), check_wanted);
    if (absl::IsDataLoss(fetched)) return InSession(fetched, lease.get(), step.layers.index);
    ATTND_RETURN_IF_ERROR(fetched);
  }
  absl::StatusOr<int64_t> needed = SlotsNeeded(step);
  // A prefix may be what shares the pages that the step writes to.
  while (IsPoolFull(needed.status()) && store_.DisplacePrefix()) needed = SlotsNeeded(step);
  ATTND_ASSIGN_OR_RETURN(const int64_t count, needed);
  if (count > 0) {
    ATTND_RETURN_IF_ERROR(
        AwaitSlots(step.layers.spec.page_bytes(), count, count, claim->slots(), check_wanted));
  }
  claim->is_ready_ = true;
  ++ready_claims_;
  return claim;
}

absl::StatusOr<bool> Pager::ReserveInTiers(const CheckedStep& step) {
  const LayerSpec& spec = step.layers.spec;
  for (PageNeeds needs;;) {
    absl::Status has_room;
    {
      const SessionStore::Locked locked(store_);
      PageTable& pages = locked.pages;
      const auto is_resident = [&](const SessionLease& lease) {
        return step.layers.of(lease).is_resident();
      };
      ATTND_ASSIGN_OR_RETURN(needs, NeedsOf(step, pages));
      const int64_t added = std::max<int64_t>(needs.in_layers, 0);
      if (!FitsAlone(step, added, pages)) return NoRoomInPool(spec, added, pages);
      if (pages.CanAdd(spec.page_bytes(), needs.in_all)) {
        return std::ranges::all_of(step.layers.leases, is_resident) &&
               (needs.in_pool <= 0 ||
                pages.pool().Provide(spec.page_bytes(), needs.in_pool) >= needs.in_pool);
      }
      if (store_.storage() == nullptr) has_room = NoRoomInAnyTier(spec, needs.in_all, pages);
    }
    if (has_room.ok()) {
      has_room = store_.storage()->ReservePages(spec.page_bytes(), needs.in_all, Displacing::kYes);
    }
    if (!has_room.ok() && !store_.DisplacePrefix()) return has_room;
  }
}

absl::StatusOr<int64_t> Pager::SlotsNeeded(const CheckedStep& step) {
  // A shared page that is written needs a second slot, unless those who share it can do with a copy
  // on the disk. So a step that would not fit puts its pages there, and parks everything else.
  for (bool is_on_disk = false;; is_on_disk = true) {
    Pinned own(store_);
    {
      const SessionStore::Locked locked(store_);
      PageTable& pages = locked.pages;
      ATTND_ASSIGN_OR_RETURN(const PageNeeds needs, NeedsOf(step, pages));
      if (FitsAlone(step, needs.in_pool, pages)) return needs.in_pool;
      if (is_on_disk || !pages.has_disk()) {
        return NoRoomInPool(step.layers.spec, needs.in_pool, pages);
      }
      while (locked.residency.Park(std::numeric_limits<int64_t>::max(), kAnyWait, pages)) {
      }
      for (const SessionLease& lease : step.layers.leases) {
        for (const PageId id : step.layers.of(lease).pages()) own.Add(id, locked);
      }
    }
    ATTND_RETURN_IF_ERROR(executor_.AwaitLaunches());
    ATTND_RETURN_IF_ERROR(copier_.ToDisk(own.ids));
  }
}

absl::Status Pager::AwaitSlots(int64_t page_bytes, int64_t least, int64_t count,
                               std::vector<int64_t>& slots, CheckWanted check_wanted) {
  // The most slots that a pool can have, if it is the device that keeps it from growing.
  const auto most_on_full_device = [&]() -> std::optional<int64_t> {
    const SessionStore::Locked locked(store_);
    PagePool& pool = locked.pages.pool();
    if (pool.GrowFor(page_bytes, count) == count || !pool.NextChunk()) return std::nullopt;
    return pool.committed_bytes() / page_bytes;
  };
  std::optional<int64_t> most = most_on_full_device();
  if (most && on_device_full_ &&
      (*most < least || SteadyNow() - device_last_full_ > absl::Seconds(1))) {
    on_device_full_();
    device_last_full_ = SteadyNow();
    most = most_on_full_device();
  }
  if (most && *most < least) {
    return PoolFull("The device is full", least * page_bytes, *most * page_bytes,
                    "Free some of its memory, or take shorter steps.");
  }
  const auto turnover = [&] { return SessionStore::Locked(store_).pages.turnover(); };
  // An attempt shows that there is no room only if no other thread came between its parts.
  for (;;) {
    const bool others_claim = ready_claims_ > 0;
    const int64_t pinnings = copier_.pinnings().ended;
    const int64_t turnover_before = turnover();
    ATTND_RETURN_IF_ERROR(evictor_.TakeSlots(page_bytes, count, kAnyWait, slots));
    if (std::ssize(slots) >= least) return absl::OkStatus();
    const bool was_alone =
        !others_claim && copier_.pinnings().begun == pinnings && turnover() == turnover_before;
    if (was_alone && !store_.DisplacePrefix()) {
      return PoolFull("The pool is full, and no lower tier has room for what is in it",
                      count * page_bytes, std::ssize(slots) * page_bytes,
                      "Delete sessions, or raise --pool-bytes or --host-cache-bytes.");
    }
    ATTND_RETURN_IF_ERROR(check_wanted());
    absl::SleepFor(absl::Microseconds(200));
  }
}

void Pager::PinMissing(Layer& layer, Pinned& missing) {
  const SessionStore::Locked locked(store_);
  if (layer.TryResident(locked.pages)) return;
  for (const PageId id : layer.pages()) {
    if (!locked.pages.IsInPool(id)) missing.Add(id, locked);
    if (missing.ids.size() == kFetchedPages) return;
  }
}

absl::Status Pager::Load(Pinned& missing) {
  const PageIds ids = PageIds(missing.ids).first(missing.slots.size());
  std::ranges::sort(missing.slots);  // Neighbours go in one copy.
  ATTND_RETURN_IF_ERROR(executor_.AwaitLaunches());
  ATTND_RETURN_IF_ERROR(copier_.ToPool(ids, missing.slots));
  const SessionStore::Locked locked(store_);
  for (size_t i = 0; i < ids.size(); ++i) locked.pages.SetPoolSlot(ids[i], missing.slots[i]);
  missing.slots.clear();
  return absl::OkStatus();
}

// With no disk and little room, each round frees the host's slots through which the next makes
// room.
absl::Status Pager::Fetch(Layer& layer, CheckWanted check_wanted) {
  for (;;) {
    Pinned missing(store_);
    PinMissing(layer, missing);
    if (missing.ids.empty()) return absl::OkStatus();
    ATTND_RETURN_IF_ERROR(AwaitSlots(layer.spec().page_bytes(), 1, std::ssize(missing.ids),
                                     missing.slots, check_wanted));
    ATTND_RETURN_IF_ERROR(Load(missing));
  }
}

absl::Status Pager::Write(PageIds ids, int64_t offset, const absl::Cord& parts) {
  const size_t part_bytes = parts.size() / std::max<size_t>(ids.size(), 1);
  for (size_t first = 0; first < ids.size();) {
    // Only pages that must come into the pool have to wait for those who make room there.
    std::optional<absl::MutexLock> paging;
    const absl::Cleanup count_end = [&] { copier_.pinnings().ended += paging ? 0 : 1; };
    Pinned all(store_);
    Pinned missing(store_);
    int64_t page_bytes = 0;
    for (;; paging.emplace(&paging_)) {
      const SessionStore::Locked locked(store_);
      page_bytes = locked.pages[ids[first]].bytes;
      const int64_t most = std::min(kWrittenBytes, std::ssize(pool_) / 4) / page_bytes;
      const PageIds some = ids.subspan(first, std::max<int64_t>(most, 1));
      const auto is_at_rest = [&locked](PageId id) {
        return locked.pages.IsInPool(id) && locked.pages[id].pins == 0;
      };
      if (!paging && !std::ranges::all_of(some, is_at_rest)) continue;
      copier_.pinnings().begun += paging ? 0 : 1;
      for (const PageId id : some) {
        all.Add(id, locked);
        if (!locked.pages.IsInPool(id)) missing.Add(id, locked);
      }
      break;
    }
    if (const int64_t count = std::ssize(missing.ids); count > 0) {
      ATTND_RETURN_IF_ERROR(AwaitSlots(page_bytes, count, count, missing.slots, absl::OkStatus));
      ATTND_RETURN_IF_ERROR(Load(missing));
    }
    std::vector<Extent> extents;
    {
      const SessionStore::Locked locked(store_);
      for (const PageId id : all.ids) {
        locked.pages.VoidLowerCopies(id);
        extents.push_back(pool_.subspan(locked.pages.pool_slot(id) + offset, part_bytes));
      }
    }
    ATTND_RETURN_IF_ERROR(
        mover_.Upload(extents, parts.Subcord(first * part_bytes, extents.size() * part_bytes)));
    first += extents.size();
  }
  return absl::OkStatus();
}

void Pager::Prefetch(const LeasedLayers& layers) {
  const absl::MutexLock lock(&mutex_);
  for (const SessionLease& lease : layers.leases) {
    if (queued_.insert(&lease.get()).second) ahead_.push_back(lease.pointer());
  }
}

int64_t Pager::LackOfHeadroom(const SessionStore::Locked& locked) const {
  return locked.pages.has_lower_tier() ? evictor_.headroom() - locked.pages.pool().free_bytes() : 0;
}

void Pager::Tend() {
  const absl::MutexLock lock(&mutex_);
  const SessionStore::Locked locked(store_);
  const absl::Time now = SteadyNow();
  if (std::exchange(steps_seen_, locked.residency.now()) != locked.residency.now())
    last_busy_ = now;
  may_shrink_ =
      now - last_busy_ > kQuietBeforeShrinking && !locked.pages.host().SpareChunks(0).empty();
  needs_upkeep_ = may_shrink_ || LackOfHeadroom(locked) > evictor_.headroom() / 2;
}

void Pager::Work() {
  const KeepCurrentGpu keep(backend_.info().is_gpu);
  const auto has_work = [this] {
    return is_destroyed_ || (waiting_steps_ == 0 && (needs_upkeep_ || !ahead_.empty()));
  };
  // A step that needs what failed here tries for itself, and reports it.
  for (;;) {
    SessionPtr session;
    bool may_shrink = false;
    {
      const absl::MutexLock lock(&mutex_);
      mutex_.Await(absl::Condition(&has_work));
      if (is_destroyed_) return;
      may_shrink = may_shrink_;
      if (!std::exchange(needs_upkeep_, false)) {
        session = std::move(ahead_.front());
        ahead_.pop_front();
        queued_.erase(session.get());
      }
    }
    const absl::MutexLock paging(&paging_);
    if (session == nullptr) {
      const int64_t lack = LackOfHeadroom(SessionStore::Locked(store_));
      evictor_.Evict(lack, Residency::kIdleWait).IgnoreError();
      if (may_shrink) copier_.ShrinkHost();
    } else if (FetchAhead(session).value_or(false)) {
      const absl::MutexLock lock(&mutex_);
      if (queued_.insert(session.get()).second) ahead_.push_back(session);
    }
  }
}

absl::StatusOr<bool> Pager::FetchAhead(const SessionPtr& session) {
  int32_t index = 0;
  double least_wait = Residency::kIdleWait;
  {
    const SessionStore::Locked locked(store_);
    const auto count = static_cast<int32_t>(session->layers.size());
    int32_t ahead = 1;
    for (; ahead < count; ++ahead) {
      index = (session->pace.layer + ahead) % count;
      if (!session->layers[index].TryResident(locked.pages)) break;
    }
    if (session->deleted) return false;
    locked.residency.Add(*session);
    const double wait = locked.residency.WaitOf(*session, index);
    if (ahead == count || wait > Residency::kIdleWait) return false;
    // Each busy layer that gives way early must be fetched once more, so only the very next may
    // take one's place.
    if (ahead == 1) least_wait = wait;
  }
  const Claim claim(*this, {session}, index);
  Layer& layer = session->layers[index];
  for (;;) {
    Pinned missing(store_);
    PinMissing(layer, missing);
    const int64_t count = std::ssize(missing.ids);
    if (count == 0) return true;
    ATTND_RETURN_IF_ERROR(
        evictor_.TakeSlots(layer.spec().page_bytes(), count, least_wait, missing.slots));
    if (std::ssize(missing.slots) < count ||
        LackOfHeadroom(SessionStore::Locked(store_)) > evictor_.headroom() / 2) {
      return false;
    }
    ATTND_RETURN_IF_ERROR(Load(missing));
  }
}

}  // namespace attnd
