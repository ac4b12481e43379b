// Every page of keys, values or state: who holds it, and which tiers have a copy of it.
//
// The tiers are the pool on the device, the cache in the host's memory, and the disk. All of a
// page's copies are the same, since a write voids those below the pool. A page that has more than
// one reference is never written, so a fork, a checkpoint and a copy under way all just take one.
//
// A page stays in the pool while a resident layer holds it. Any other page there is cold, and may
// be moved down. With a disk, each page has its slot there from the start, so whatever was accepted
// can be saved.
//
// The table only keeps the books. Thread safety: none. SessionStore guards its table.

#ifndef ATTND_SERVER_STATE_PAGE_TABLE_H_
#define ATTND_SERVER_STATE_PAGE_TABLE_H_

#include <array>
#include <cstdint>
#include <deque>
#include <limits>
#include <map>
#include <vector>

#include "absl/types/span.h"
#include "common/text.h"
#include "server/state/page_pool.h"

namespace attnd {

using PageIds = absl::Span<const PageId>;

inline constexpr int64_t kNoSlot = -1;
// The host cache and the disk grow by this much. It is the size of a state folder's page files.
inline constexpr int64_t kTierChunkBytes = 16 * kMiB;
// No slot on the disk ends beyond this.
inline constexpr int64_t kDiskRangeBytes = int64_t{1} << 50;

struct Page {
  struct Links {
    PageId before = kNoPage;
    PageId after = kNoPage;
  };

  bool has_lower_copy() const { return host_slot != kNoSlot || is_on_disk; }

  int64_t bytes = 0;
  int64_t host_slot = kNoSlot;
  int64_t disk_slot = kNoSlot;
  uint64_t checksum = 0;  // Of the copy on the disk.
  int64_t due = 0;        // When a parked page should have been used again, in Residency's time.
  int32_t references = 0;
  // How many of the references are from layers, resident layers, and copies under way.
  int32_t layers = 0;
  int32_t residents = 0;
  int32_t pins = 0;
  Links pool_links;
  Links host_links;
  bool is_on_disk = false;
  bool is_catalogued = false;  // The catalogue has its checksum.
  uint8_t lists = 0;           // A bit for each of the table's lists that it is in.
};

// Offsets in the pool.
struct PageCopy {
  int64_t from = 0;
  int64_t to = 0;
};

class PageTable {
 public:
  // The pages that may be moved or dropped, each oldest first. A pinned page is in none.
  enum List : uint8_t {
    kCold,    // In the pool.
    kSpare,   // In the host cache, and in the pool too.
    kCached,  // In the host cache, and not in the pool.
  };

  PageTable(int64_t pool_bytes, int64_t host_bytes, GrowingMemory* memory = nullptr);
  // Before there is any page. Pages may take `bytes` of it.
  void AttachDisk(int64_t bytes) { disk_limit_ = bytes; }
  void AllowPages(int64_t most_pages) { most_pages_ = most_pages; }

  PagePool& pool() { return pool_; }
  PagePool& host() { return host_; }
  PagePool& disk() { return disk_; }
  bool has_disk() const { return disk_limit_ > 0; }
  bool has_lower_tier() const { return has_disk() || host_.bytes() > 0; }
  int64_t disk_limit() const { return disk_limit_; }

  const Page& operator[](PageId id) const { return pages_[id]; }
  int64_t pool_slot(PageId id) const { return pool_slots_[id]; }
  bool IsInPool(PageId id) const { return pool_slots_[id] != kNoSlot; }
  int64_t count() const { return std::ssize(pages_) - std::ssize(free_ids_); }
  int64_t bytes() const { return bytes_; }
  int64_t held_bytes() const { return held_bytes_; }  // Of the pages that some layer holds.
  int64_t layer_references() const { return layer_references_; }
  int64_t cold_bytes() const { return cold_bytes_; }
  // Rises whenever a layer releases pages, or takes cold ones back into use.
  int64_t turnover() const { return turnover_; }
  PageId Oldest(List list) const { return lists_[list].after; }

  // What the tiers together could still take of such pages, if the disk grew to its limit.
  int64_t SpareBytes(int64_t page_bytes) const;
  // Whether this many can be made now, wherever they are put.
  bool CanAdd(int64_t page_bytes, int64_t pages) const;

  // These two give a page that one layer holds, and need CanAdd. The first is a resident layer's,
  // and needs a slot in the pool. The second is a parked layer's. It gets a slot only if the pool
  // has one, and `expected` is as for PagePool::Take.
  PageId Add(int64_t page_bytes);
  PageId AddBlank(int64_t page_bytes, int64_t expected);
  // Pages that lie back to back on the disk, and that only a checkpoint keeps. None if their slots
  // are not all free.
  std::vector<PageId> AddFromDisk(int64_t slot, int64_t page_bytes,
                                  absl::Span<const uint64_t> checksums);

  // A layer's references.
  void Hold(PageIds ids, bool is_resident);
  void Release(PageIds ids, bool is_resident);
  void AddResident(PageIds ids);
  void RemoveResident(PageIds ids, int64_t due);
  // A checkpoint's.
  void Keep(PageIds ids);
  void Unkeep(PageIds ids);
  // A copy's. A pinned page keeps its slots in every tier.
  void Pin(PageId id);
  void Unpin(PageId id);

  bool IsShared(PageId id) const { return pages_[id].references > 1; }
  // Whether a resident layer that released the page would free its slot in the pool.
  bool LeavesPoolOnRelease(PageId id) const;
  // For a resident layer that is about to write to a page, which may be replaced by one of its own.
  // The copy is from the old page's slot to the new one's, and these may be the same.
  PageCopy MakeWritable(PageId& id);
  void VoidLowerCopies(PageId id);

  // These take over a slot that has been taken and filled, or drop a copy if it is kNoSlot.
  void SetPoolSlot(PageId id, int64_t slot);
  void SetHostSlot(PageId id, int64_t slot);
  // To a slot that has been taken, and filled if the page is on the disk. It returns the old slot,
  // which stays taken.
  int64_t MoveOnDisk(PageId id, int64_t slot);
  void NoteOnDisk(PageId id, uint64_t checksum);
  void NoteCatalogued(PageId id) { pages_[id].is_catalogued = true; }

 private:
  // What the pool and the host cache keep free, if there is no disk, to trade pages through.
  int64_t TradingBytes(int64_t page_bytes) const;
  // With no reference and no slot.
  PageId NewPage(int64_t page_bytes);
  // A layer's page, with its slot on the disk.
  PageId NewHeldPage(int64_t page_bytes);
  // Frees a page that has no reference left, and puts any other in the lists that it belongs in.
  void Settle(PageId id);
  void SetListed(PageId id, List list, bool is_listed);

  PagePool pool_;
  PagePool host_;
  PagePool disk_;
  int64_t disk_limit_ = 0;
  int64_t most_pages_ = std::numeric_limits<PageId>::max();

  std::deque<Page> pages_;
  std::vector<int64_t> pool_slots_;  // Apart from the rest, since every step reads them.
  std::vector<PageId> free_ids_;
  std::map<int64_t, int64_t> counts_by_size_;
  int64_t bytes_ = 0;
  int64_t held_bytes_ = 0;
  int64_t layer_references_ = 0;
  int64_t cold_bytes_ = 0;
  int64_t turnover_ = 0;
  std::array<Page::Links, 3> lists_;  // The last page of each is `before`, and the first `after`.
};

}  // namespace attnd

#endif  // ATTND_SERVER_STATE_PAGE_TABLE_H_
