// Makes room in the pool: it parks layers, moves their pages down, and gathers scattered free
// memory into one piece, there and in the host cache.
//
// A page goes to the host cache, which makes room first by dropping what the pool has too, and then
// by passing to the disk what has not come back when it was due. If all that it has is still due,
// the page goes straight to the disk. So layers that take turns in a circle don't flush each other.
//
// Thread safety: none. Pager guards it.

#ifndef ATTND_SERVER_ENGINE_EVICTOR_H_
#define ATTND_SERVER_ENGINE_EVICTOR_H_

#include <cstdint>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "server/engine/executor.h"
#include "server/engine/page_copier.h"
#include "server/state/session_store.h"

namespace attnd {

// Some pages that are pinned, and some slots of the pool that are taken, for as long as it lasts.
class Pinned {
 public:
  explicit Pinned(SessionStore& store) : store_(store) {}
  Pinned(const Pinned&) = delete;
  ~Pinned();

  void Add(PageId id, const SessionStore::Locked& locked) {
    locked.pages.Pin(ids.emplace_back(id));
  }
  void Unpin(const SessionStore::Locked& locked);

  std::vector<PageId> ids;
  std::vector<int64_t> slots;

 private:
  SessionStore& store_;
};

class Evictor {
 public:
  Evictor(SessionStore& store, Executor& executor, PageCopier& copier, int64_t pool_bytes);

  // What it keeps free in a full pool, so that resident layers can grow without waiting for it.
  int64_t headroom() const { return headroom_; }

  // Takes slots until `slots` has `count`, or it can find no more. It parks only layers whose wait
  // exceeds `least_wait`.
  absl::Status TakeSlots(int64_t page_bytes, int64_t count, double least_wait,
                         std::vector<int64_t>& slots);
  // Frees `bytes` of the pool, or as many as it can, and says how many.
  absl::StatusOr<int64_t> Evict(int64_t bytes, double least_wait);

 private:
  enum class Tier : uint8_t { kPool, kHost };

  // Gives each of these pages of the pool a lower copy, if there is room.
  absl::Status CopyDown(PageIds ids);
  // Slots for the first of these, as many as it can make room for.
  absl::Status TakeHostSlots(PageIds ids, std::vector<int64_t>& slots);
  // Frees some of the host cache, of pages that are overdue. False if there are none.
  absl::StatusOr<bool> PassToDisk();
  // Moves pages within a tier. True if it then has a slot of this size.
  absl::StatusOr<bool> Compact(Tier tier, int64_t page_bytes, int64_t count);

  SessionStore& store_;
  Executor& executor_;
  PageCopier& copier_;
  const int64_t headroom_;
};

}  // namespace attnd

#endif  // ATTND_SERVER_ENGINE_EVICTOR_H_
