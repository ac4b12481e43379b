// Hands out slots for pages of any size from one range of bytes. Each tier has one.
//
// The pool only keeps the books: a slot is an offset, and the memory is never touched. Slots of one
// size are cut from slabs, so that the small pages of one model don't splinter the room that the
// large pages of another need. A slab is a whole number of slots, and so wastes nothing. When its
// last slot is released it rejoins the free bytes around it.
//
// The range may come in chunks, of which only those that are committed have memory behind them. A
// pool over GrowingMemory commits them by itself. In any other, its owner adds them.
//
// Thread safety: none. SessionStore guards its pools.

#ifndef ATTND_SERVER_STATE_PAGE_POOL_H_
#define ATTND_SERVER_STATE_PAGE_POOL_H_

#include <algorithm>
#include <cstdint>
#include <limits>
#include <map>
#include <optional>
#include <set>
#include <utility>
#include <vector>

#include "absl/types/span.h"
#include "kernels/backend.h"

namespace attnd {

// A page of a PageTable.
using PageId = int32_t;
inline constexpr PageId kNoPage = -1;

class PagePool {
 public:
  explicit PagePool(int64_t bytes, GrowingMemory* memory = nullptr);
  // With no chunk committed.
  static PagePool InChunks(int64_t bytes, int64_t chunk_bytes);

  int64_t bytes() const { return bytes_; }
  int64_t slab_bytes() const { return slab_bytes_; }
  int64_t used_bytes() const { return used_bytes_; }
  int64_t committed_bytes() const { return committed_bytes_; }
  // What no slot takes. FreePages says how much of it one size of page can use.
  int64_t free_bytes() const { return bytes_ - used_bytes_; }
  int64_t free_committed_bytes() const { return committed_bytes_ - used_bytes_; }

  // How many slots of this size could be taken, or `at_most` if that is fewer.
  int64_t FreePages(int64_t page_bytes, int64_t at_most) const;
  // FreePages, once a pool over GrowingMemory has grown to have `wanted`, or as far as it can.
  int64_t GrowFor(int64_t page_bytes, int64_t wanted);
  // As GrowFor, but it doesn't grow for more than it could ever have.
  int64_t Provide(int64_t page_bytes, int64_t wanted);

  // The offset of the first chunk that isn't committed.
  std::optional<int64_t> NextChunk() const;
  int64_t ChunkBytes(int64_t offset) const { return std::min(chunk_bytes_, bytes_ - offset); }
  bool HasChunk(int64_t offset) const { return committed_.contains(offset); }
  void AddChunk(int64_t offset);
  // The offsets of the empty chunks, but for the first `kept`.
  std::vector<int64_t> SpareChunks(int64_t kept) const;
  // No queued work may be using its released slots.
  void RemoveChunk(int64_t offset);

  // FreePages must have said that there is a slot. A caller that knows how many it will take, this
  // one included, strands no room in a slab by saying so.
  int64_t Take(int64_t page_bytes, PageId owner = kNoPage,
               int64_t expected = std::numeric_limits<int64_t>::max());
  // Takes consecutive slots at `offset`, one for each owner. False if they aren't all free.
  bool TakeAt(int64_t offset, int64_t page_bytes, absl::Span<const PageId> owners);
  void SetOwner(int64_t slot, PageId owner);
  void Release(int64_t slot);
  void Release(absl::Span<const int64_t> slots);

  // Some neighbouring slabs and gaps. Once the pages have moved out and the fences are released,
  // they are one gap.
  struct Clearing {
    std::vector<PageId> pages;
    std::vector<int64_t> slots;   // One has been taken for each page to move to.
    std::vector<int64_t> fences;  // Slots that take all that was free.
  };
  // Of the emptiest stretch that would give up to `count` more slots of a size, unless the rest has
  // no room for its pages.
  std::optional<Clearing> PlanClearing(int64_t page_bytes, int64_t count);

 private:
  struct Slab {
    int64_t bytes() const { return std::ssize(owners) * page_bytes; }

    int64_t page_bytes = 0;
    std::vector<PageId> owners;  // By slot. A free slot has none.
    std::vector<int32_t> free;
  };

  // The slabs of one size of page that have any free slot.
  struct OpenSlabs {
    std::set<int64_t> offsets;
    int64_t free_pages = 0;
  };

  PagePool(int64_t bytes, int64_t chunk_bytes, GrowingMemory* memory);

  // The bounds of the emptiest stretch of these bytes that has no slot of this size.
  std::optional<std::pair<int64_t, int64_t>> EmptiestStretch(int64_t page_bytes,
                                                             int64_t bytes) const;
  // Takes what is free in [begin, end) as fences, lists its pages, and returns their sizes.
  std::vector<int64_t> Fence(int64_t begin, int64_t end, Clearing& clearing);
  void CutSlab(int64_t page_bytes, int64_t most_pages);
  // Takes a slab out of those that are open.
  void CloseSlab(int64_t offset, const Slab& slab);
  // False if the range is not within one gap.
  bool CutFromGap(int64_t offset, int64_t bytes);
  void AddGap(int64_t offset, int64_t bytes);
  void RemoveGap(int64_t offset, int64_t bytes);

  const int64_t bytes_;
  const int64_t chunk_bytes_;
  const int64_t slab_bytes_;
  GrowingMemory* const memory_;
  std::set<int64_t> committed_;  // The offsets of chunks.
  int64_t next_chunk_ = 0;
  int64_t committed_bytes_ = 0;
  int64_t used_bytes_ = 0;
  std::map<int64_t, Slab> slabs_;      // By offset.
  std::map<int64_t, OpenSlabs> open_;  // By size of page.

  // The committed ranges that no slab takes, of which no two touch.
  std::map<int64_t, int64_t> gaps_;                     // Offset to size.
  std::set<std::pair<int64_t, int64_t>> gaps_by_size_;  // Size and offset.
};

}  // namespace attnd

#endif  // ATTND_SERVER_STATE_PAGE_POOL_H_
