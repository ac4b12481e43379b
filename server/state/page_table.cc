#include "server/state/page_table.h"

#include <algorithm>
#include <utility>

namespace attnd {

PageTable::PageTable(int64_t pool_bytes, int64_t host_bytes, GrowingMemory* memory)
    : pool_(pool_bytes, memory),
      host_(PagePool::InChunks(host_bytes, kTierChunkBytes)),
      disk_(PagePool::InChunks(kDiskRangeBytes, kTierChunkBytes)) {}

// With one size of page a slot will do. With several, each tier needs room to clear a stretch in.
int64_t PageTable::TradingBytes(int64_t page_bytes) const {
  const int64_t sizes =
      std::ssize(counts_by_size_) + (counts_by_size_.contains(page_bytes) ? 0 : 1);
  if (sizes == 1) return page_bytes;
  const int64_t largest = std::max(page_bytes, counts_by_size_.rbegin()->first);
  return (sizes + 1) * (2 * largest + pool_.slab_bytes() + host_.slab_bytes());
}

int64_t PageTable::SpareBytes(int64_t page_bytes) const {
  const int64_t all =
      has_disk() ? disk_limit_
                 : pool_.bytes() + std::max<int64_t>(host_.bytes() - TradingBytes(page_bytes), 0);
  return std::max<int64_t>(all - bytes_, 0);
}

bool PageTable::CanAdd(int64_t page_bytes, int64_t pages) const {
  if (pages <= 0) return true;
  return pages <= SpareBytes(page_bytes) / page_bytes && count() + pages <= most_pages_ &&
         (!has_disk() || disk_.FreePages(page_bytes, pages) == pages);
}

PageId PageTable::NewPage(int64_t page_bytes) {
  if (free_ids_.empty()) {
    free_ids_.push_back(static_cast<PageId>(pages_.size()));
    pages_.emplace_back();
    pool_slots_.push_back(kNoSlot);
  }
  const PageId id = free_ids_.back();
  free_ids_.pop_back();
  pages_[id] = {.bytes = page_bytes};
  bytes_ += page_bytes;
  ++counts_by_size_[page_bytes];
  return id;
}

PageId PageTable::NewHeldPage(int64_t page_bytes) {
  const PageId id = NewPage(page_bytes);
  // A small folder gets small slabs, so that it too has room for many sizes of page.
  const int64_t slab_pages = std::max<int64_t>(disk_limit_ / 64 / page_bytes, 1);
  if (has_disk()) pages_[id].disk_slot = disk_.Take(page_bytes, id, slab_pages);
  Hold({id}, /*is_resident=*/false);
  return id;
}

PageId PageTable::Add(int64_t page_bytes) {
  const PageId id = NewHeldPage(page_bytes);
  pages_[id].residents = 1;
  pool_slots_[id] = pool_.Take(page_bytes, id);
  return id;
}

PageId PageTable::AddBlank(int64_t page_bytes, int64_t expected) {
  const PageId id = NewHeldPage(page_bytes);
  if (pool_.FreePages(page_bytes, 1) == 1) pool_slots_[id] = pool_.Take(page_bytes, id, expected);
  Settle(id);
  return id;
}

std::vector<PageId> PageTable::AddFromDisk(int64_t slot, int64_t page_bytes,
                                           absl::Span<const uint64_t> checksums) {
  std::vector<PageId> ids(checksums.size());
  for (PageId& id : ids) id = NewPage(page_bytes);
  if (!disk_.TakeAt(slot, page_bytes, ids)) {
    for (const PageId id : std::exchange(ids, {})) Settle(id);
  }
  for (int64_t i = 0; i < std::ssize(ids); ++i) {
    pages_[ids[i]].disk_slot = slot + i * page_bytes;
    NoteOnDisk(ids[i], checksums[i]);
    NoteCatalogued(ids[i]);
  }
  Keep(ids);
  return ids;
}

void PageTable::Hold(PageIds ids, bool is_resident) {
  for (const PageId id : ids) {
    ++pages_[id].references;
    if (++pages_[id].layers == 1) held_bytes_ += pages_[id].bytes;
  }
  layer_references_ += std::ssize(ids);
  if (is_resident) AddResident(ids);
}

void PageTable::Release(PageIds ids, bool is_resident) {
  for (const PageId id : ids) {
    if (is_resident && LeavesPoolOnRelease(id)) SetPoolSlot(id, kNoSlot);
    Page& page = pages_[id];
    --page.references;
    if (--page.layers == 0) held_bytes_ -= page.bytes;
    page.residents -= is_resident ? 1 : 0;
    if (page.residents == 0) Settle(id);
  }
  layer_references_ -= std::ssize(ids);
  turnover_ += std::ssize(ids);
}

void PageTable::AddResident(PageIds ids) {
  for (const PageId id : ids) {
    if (++pages_[id].residents > 1) continue;
    Settle(id);
    ++turnover_;
  }
}

void PageTable::RemoveResident(PageIds ids, int64_t due) {
  for (const PageId id : ids) {
    pages_[id].due = due;
    if (--pages_[id].residents == 0) Settle(id);
  }
}

void PageTable::Keep(PageIds ids) {
  for (const PageId id : ids) ++pages_[id].references;
}

void PageTable::Unkeep(PageIds ids) {
  for (const PageId id : ids) {
    if (--pages_[id].references == 0) Settle(id);
  }
}

void PageTable::Pin(PageId id) {
  ++pages_[id].references;
  ++pages_[id].pins;
  Settle(id);
}

void PageTable::Unpin(PageId id) {
  --pages_[id].references;
  --pages_[id].pins;
  Settle(id);
}

bool PageTable::LeavesPoolOnRelease(PageId id) const {
  const Page& page = pages_[id];
  return IsInPool(id) && page.residents == 1 && page.pins == 0 &&
         (page.references == 1 || page.has_lower_copy());
}

PageCopy PageTable::MakeWritable(PageId& id) {
  const int64_t from = pool_slots_[id];
  if (!IsShared(id)) {
    if (pages_[id].has_lower_copy()) VoidLowerCopies(id);
    return {from, from};
  }
  const PageId shared = id;
  if (LeavesPoolOnRelease(shared)) {  // The others do with its lower copy, so nothing need move.
    id = NewHeldPage(pages_[shared].bytes);
    pages_[id].residents = 1;
    SetPoolSlot(id, std::exchange(pool_slots_[shared], kNoSlot));
  } else {
    id = Add(pages_[shared].bytes);
  }
  Release({shared}, /*is_resident=*/true);
  return {from, pool_slots_[id]};
}

void PageTable::VoidLowerCopies(PageId id) {
  pages_[id].is_on_disk = pages_[id].is_catalogued = false;
  SetHostSlot(id, kNoSlot);
}

void PageTable::SetPoolSlot(PageId id, int64_t slot) {
  if (IsInPool(id)) pool_.Release(pool_slots_[id]);
  if (slot != kNoSlot) pool_.SetOwner(slot, id);
  pool_slots_[id] = slot;
  Settle(id);
}

void PageTable::SetHostSlot(PageId id, int64_t slot) {
  const int64_t old = std::exchange(pages_[id].host_slot, slot);
  if (old != kNoSlot) host_.Release(old);
  if (slot != kNoSlot) host_.SetOwner(slot, id);
  Settle(id);
}

int64_t PageTable::MoveOnDisk(PageId id, int64_t slot) {
  disk_.SetOwner(pages_[id].disk_slot, kNoPage);
  disk_.SetOwner(slot, id);
  pages_[id].is_catalogued = false;
  return std::exchange(pages_[id].disk_slot, slot);
}

void PageTable::NoteOnDisk(PageId id, uint64_t checksum) {
  pages_[id].is_on_disk = true;
  pages_[id].checksum = checksum;
}

void PageTable::Settle(PageId id) {
  Page& page = pages_[id];
  const bool may_move = page.references > 0 && page.pins == 0;
  const bool is_in_host = may_move && page.host_slot != kNoSlot;
  SetListed(id, kCold, may_move && IsInPool(id) && page.residents == 0);
  // These two lists share their links, so the page leaves one before it joins the other.
  SetListed(id, IsInPool(id) ? kCached : kSpare, false);
  SetListed(id, IsInPool(id) ? kSpare : kCached, is_in_host);
  if (page.references > 0) return;

  if (IsInPool(id)) pool_.Release(std::exchange(pool_slots_[id], kNoSlot));
  if (page.host_slot != kNoSlot) host_.Release(page.host_slot);
  if (page.disk_slot != kNoSlot) disk_.Release(page.disk_slot);
  bytes_ -= page.bytes;
  if (--counts_by_size_[page.bytes] == 0) counts_by_size_.erase(page.bytes);
  free_ids_.push_back(id);
}

void PageTable::SetListed(PageId id, List list, bool is_listed) {
  Page& page = pages_[id];
  if (((page.lists >> list & 1) != 0) == is_listed) return;
  page.lists ^= 1 << list;
  if (list == kCold) cold_bytes_ += is_listed ? page.bytes : -page.bytes;

  const auto links = [this, list](PageId of) -> Page::Links& {
    if (of == kNoPage) return lists_[list];
    return list == kCold ? pages_[of].pool_links : pages_[of].host_links;
  };
  Page::Links& own = links(id);
  if (is_listed) own = {.before = lists_[list].before};
  links(own.before).after = is_listed ? id : own.after;
  links(own.after).before = is_listed ? id : own.before;
}

}  // namespace attnd
