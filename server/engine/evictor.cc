#include "server/engine/evictor.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "kernels/status_macros.h"

namespace attnd {
namespace {

constexpr int64_t kLargestHeadroom = 256 * kMiB;
// A batch of pages is chosen under the store's lock, and then waits for the device once.
constexpr int64_t kEvictedBatchBytes = 256 * kMiB;
constexpr int64_t kEvictedBatchPages = 4096;
constexpr int64_t kPassedOnBytes = 32 * kMiB;

}  // namespace

Pinned::~Pinned() {
  if (ids.empty() && slots.empty()) return;
  const SessionStore::Locked locked(store_);
  Unpin(locked);
  locked.pages.pool().Release(slots);
}

void Pinned::Unpin(const SessionStore::Locked& locked) {
  for (const PageId id : std::exchange(ids, {})) locked.pages.Unpin(id);
}

Evictor::Evictor(SessionStore& store, Executor& executor, PageCopier& copier, int64_t pool_bytes)
    : store_(store),
      executor_(executor),
      copier_(copier),
      headroom_(std::min(pool_bytes / 64, kLargestHeadroom)) {}

absl::Status Evictor::TakeSlots(int64_t page_bytes, int64_t count, double least_wait,
                                std::vector<int64_t>& slots) {
  const auto wanted = [&] { return count - std::ssize(slots); };
  const auto lack = [&](int64_t more) -> int64_t {
    const SessionStore::Locked locked(store_);
    PagePool& pool = locked.pages.pool();
    if (pool.GrowFor(page_bytes, wanted()) == wanted() && pool.NextChunk()) return 0;
    return wanted() * page_bytes + more - pool.free_committed_bytes();
  };
  for (;;) {
    // The headroom alone is not worth a busy session's layer.
    ATTND_RETURN_IF_ERROR(
        Evict(lack(headroom_), std::max(least_wait, Residency::kIdleWait)).status());
    if (lack(0) > 0) ATTND_RETURN_IF_ERROR(Evict(lack(headroom_), least_wait).status());
    {
      const SessionStore::Locked locked(store_);
      PagePool& pool = locked.pages.pool();
      for (int64_t free = pool.FreePages(page_bytes, wanted()); free > 0; --free) {
        slots.push_back(pool.Take(page_bytes, kNoPage, wanted()));
      }
    }
    if (wanted() == 0) return absl::OkStatus();
    ATTND_ASSIGN_OR_RETURN(const bool has_slot, Compact(Tier::kPool, page_bytes, wanted()));
    if (has_slot) continue;
    ATTND_ASSIGN_OR_RETURN(const int64_t freed, Evict(wanted() * page_bytes, least_wait));
    if (freed == 0) return absl::OkStatus();
  }
}

absl::StatusOr<int64_t> Evictor::Evict(int64_t bytes, double least_wait) {
  int64_t freed = 0;
  while (freed < bytes) {
    const int64_t freed_before = freed;
    Pinned leaving(store_);
    {
      const SessionStore::Locked locked(store_);
      PageTable& pages = locked.pages;
      if (!pages.has_lower_tier()) break;
      const int64_t batch_bytes = std::min(bytes - freed, kEvictedBatchBytes);
      if (pages.cold_bytes() < batch_bytes) {
        // Layers whose pages others share make nothing cold, so there may be more to park.
        const bool has_parked = locked.residency.Park(batch_bytes, least_wait, pages);
        if (has_parked && pages.cold_bytes() == 0) continue;
      }
      int64_t taken = 0;
      for (int64_t n = 0; n < kEvictedBatchPages && taken < batch_bytes; ++n) {
        const PageId id = pages.Oldest(PageTable::kCold);
        if (id == kNoPage) break;
        taken += pages[id].bytes;
        if (pages[id].host_slot == kNoSlot) {
          leaving.Add(id, locked);
        } else {
          freed += pages[id].bytes;
          pages.SetPoolSlot(id, kNoSlot);
        }
      }
    }
    if (!leaving.ids.empty()) {
      ATTND_RETURN_IF_ERROR(CopyDown(leaving.ids));
      const SessionStore::Locked locked(store_);
      for (const PageId id : leaving.ids) {
        const Page& page = locked.pages[id];
        const bool is_saved = page.has_lower_copy() || page.references == 1;
        if (page.residents > 0 || page.pins > 1 || !is_saved) continue;
        freed += page.bytes;
        locked.pages.SetPoolSlot(id, kNoSlot);
      }
      leaving.Unpin(locked);
    }
    if (freed == freed_before) break;
  }
  return freed;
}

absl::Status Evictor::CopyDown(PageIds ids) {
  ATTND_RETURN_IF_ERROR(executor_.AwaitLaunches());
  std::vector<int64_t> slots;
  absl::Status copied = TakeHostSlots(ids, slots);
  if (copied.ok()) copied = copier_.ToHost(ids.first(slots.size()), slots);
  {
    const SessionStore::Locked locked(store_);
    for (size_t i = 0; i < slots.size(); ++i) {
      copied.ok() ? locked.pages.SetHostSlot(ids[i], slots[i])
                  : locked.pages.host().Release(slots[i]);
    }
    if (!copied.ok() || !locked.pages.has_disk()) return copied;
  }
  return copier_.ToDisk(ids.subspan(slots.size()));
}

absl::Status Evictor::TakeHostSlots(PageIds ids, std::vector<int64_t>& slots) {
  for (bool may_grow = true;;) {
    int64_t bytes = 0;
    {
      const SessionStore::Locked locked(store_);
      PageTable& pages = locked.pages;
      while (slots.size() < ids.size()) {
        bytes = pages[ids[slots.size()]].bytes;
        if (bytes > pages.host().bytes()) return absl::OkStatus();
        if (pages.host().FreePages(bytes, 1) == 1) {
          slots.push_back(pages.host().Take(bytes));
        } else if (!may_grow && pages.Oldest(PageTable::kSpare) != kNoPage) {
          pages.SetHostSlot(pages.Oldest(PageTable::kSpare), kNoSlot);
        } else {
          break;
        }
      }
    }
    if (slots.size() == ids.size()) return absl::OkStatus();
    if (may_grow) {
      may_grow = copier_.GrowHost();
      continue;
    }
    ATTND_ASSIGN_OR_RETURN(const bool has_freed, PassToDisk());
    if (has_freed) continue;
    ATTND_ASSIGN_OR_RETURN(const bool has_slot, Compact(Tier::kHost, bytes, 1));
    if (!has_slot) return absl::OkStatus();
  }
}

absl::StatusOr<bool> Evictor::PassToDisk() {
  Pinned leaving(store_);
  {
    const SessionStore::Locked locked(store_);
    PageTable& pages = locked.pages;
    if (!pages.has_disk()) return false;
    const int64_t most_bytes = std::clamp<int64_t>(pages.host().bytes() / 16, 1, kPassedOnBytes);
    for (int64_t bytes = 0; bytes < most_bytes && std::ssize(leaving.ids) < kEvictedBatchPages;) {
      const PageId id = pages.Oldest(PageTable::kCached);
      if (id == kNoPage || pages[id].due > locked.residency.now()) break;
      bytes += pages[id].bytes;
      leaving.Add(id, locked);
    }
  }
  ATTND_RETURN_IF_ERROR(copier_.ToDisk(leaving.ids));
  const SessionStore::Locked locked(store_);
  bool has_freed = false;
  for (const PageId id : leaving.ids) {
    if (locked.pages[id].pins > 1) continue;
    locked.pages.SetHostSlot(id, kNoSlot);
    has_freed = true;
  }
  return has_freed;
}

absl::StatusOr<bool> Evictor::Compact(Tier tier, int64_t page_bytes, int64_t count) {
  const bool in_pool = tier == Tier::kPool;
  const auto slots_of = [&](PageTable& pages) -> PagePool& {
    return in_pool ? pages.pool() : pages.host();
  };
  // Whether other threads may be reading or writing the pages that they have pinned. This one's own
  // pins are for later.
  const auto others_copy = [&] { return copier_.pinnings().begun > copier_.pinnings().ended; };
  std::optional<PagePool::Clearing> clearing;
  Pinned moving(store_);
  {
    const SessionStore::Locked locked(store_);
    PagePool& slots = slots_of(locked.pages);
    clearing = slots.PlanClearing(page_bytes, count);
    if (!clearing) return slots.FreePages(page_bytes, 1) == 1;
    const auto is_pinned = [&](PageId id) { return locked.pages[id].pins > 0; };
    if (others_copy() && std::ranges::any_of(clearing->pages, is_pinned)) {
      slots.Release(clearing->slots);
      slots.Release(clearing->fences);
      return false;
    }
    // No write begins on a pinned page, though a read may.
    for (const PageId id : clearing->pages) moving.Add(id, locked);
  }
  absl::Status copied =
      in_pool ? executor_.AwaitLaunches() : copier_.WithinHost(moving.ids, clearing->slots);
  if (in_pool && copied.ok()) copied = copier_.ToPool(moving.ids, clearing->slots);
  const SessionStore::Locked locked(store_);
  PageTable& pages = locked.pages;
  for (size_t i = 0; i < moving.ids.size(); ++i) {
    const PageId id = moving.ids[i];
    const int64_t slot = clearing->slots[i];
    if (!copied.ok() || (pages[id].pins > 1 && others_copy())) {
      slots_of(pages).Release(slot);
    } else {
      in_pool ? pages.SetPoolSlot(id, slot) : pages.SetHostSlot(id, slot);
    }
  }
  slots_of(pages).Release(clearing->fences);
  ATTND_RETURN_IF_ERROR(copied);
  return slots_of(pages).FreePages(page_bytes, 1) == 1;
}

}  // namespace attnd
