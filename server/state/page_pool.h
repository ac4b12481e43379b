// Hands out reference-counted pages of any size from one range of bytes.
//
// The pool only keeps the books: a page is an offset, and the memory is never touched. Pages of one
// size are cut from slabs, so that the small pages of one model don't splinter the room that the
// large pages of another need. A slab is a whole number of pages, and so wastes nothing. When its
// last page is released it rejoins the free bytes around it.
//
// A pool over GrowingMemory commits chunks as it needs them, and can release those that are empty.
//
// Thread safety: none. SessionStore guards its pool.

#ifndef ATTND_SERVER_STATE_PAGE_POOL_H_
#define ATTND_SERVER_STATE_PAGE_POOL_H_

#include <cstdint>
#include <limits>
#include <map>
#include <set>
#include <utility>
#include <vector>

#include "absl/types/span.h"
#include "kernels/backend.h"

namespace attnd {

class PagePool {
 public:
  explicit PagePool(int64_t bytes, GrowingMemory* memory = nullptr);

  int64_t bytes() const { return bytes_; }
  // What no page takes. FreePages says how much of it one size of page can use.
  int64_t free_bytes() const { return bytes_ - used_bytes_; }

  // How many pages of this size could be taken, or `at_most` if that is fewer.
  int64_t FreePages(int64_t page_bytes, int64_t at_most) const;
  // FreePages, once the pool has grown to have `wanted` of them, or as far as it can.
  int64_t Provide(int64_t page_bytes, int64_t wanted);
  // The offsets of the chunks that Shrink would release: the empty ones, but for a spare.
  std::vector<int64_t> SpareChunks() const;
  // No queued work may be using pages that have been released.
  void Shrink();

  // The references beyond each page's first.
  int64_t shared_references() const { return shared_references_; }

  // A page with one reference. FreePages must have said that there is one. A caller that knows how
  // many it will take, this one included, strands no room in a slab by saying so.
  int64_t Take(int64_t page_bytes, int64_t expected = std::numeric_limits<int64_t>::max());
  void AddReferences(absl::Span<const int64_t> pages);
  // Drops a reference to each. A page's last one frees it.
  void Release(absl::Span<const int64_t> pages);
  bool IsShared(int64_t page) const;

 private:
  struct Slab {
    int64_t page_bytes = 0;
    std::vector<int32_t> references;  // By page.
    std::vector<int32_t> free;        // The pages that have none.
  };

  // The slabs of one size of page that have any free.
  struct OpenSlabs {
    std::set<int64_t> offsets;
    int64_t free_pages = 0;
  };

  using SlabIterator = std::map<int64_t, Slab>::iterator;

  // The slab of a page that is taken. A layer's next page is often in the same one, the `hint`.
  SlabIterator SlabOf(int64_t page, SlabIterator hint);
  // Frees a page that has no reference left. True if its slab has gone with it.
  bool Free(SlabIterator found, int32_t index);
  // Commits the first chunk that isn't, if it can.
  bool Grow();
  void CutSlab(int64_t page_bytes, int64_t most_pages);
  void AddGap(int64_t offset, int64_t bytes);
  void RemoveGap(int64_t offset, int64_t bytes);

  const int64_t bytes_;
  const int64_t slab_bytes_;
  GrowingMemory* const memory_;
  std::set<int64_t> uncommitted_;  // The offsets of its chunks.
  int64_t used_bytes_ = 0;
  int64_t shared_references_ = 0;
  std::map<int64_t, Slab> slabs_;      // By offset.
  std::map<int64_t, OpenSlabs> open_;  // By size of page.

  // The ranges that no slab takes, of which no two touch.
  std::map<int64_t, int64_t> gaps_;                     // Offset to size.
  std::set<std::pair<int64_t, int64_t>> gaps_by_size_;  // Size and offset.
};

}  // namespace attnd

#endif  // ATTND_SERVER_STATE_PAGE_POOL_H_
