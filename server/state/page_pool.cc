#include "server/state/page_pool.h"

#include <algorithm>
#include <cstdint>
#include <iterator>
#include <numeric>

#include "common/text.h"
#include "kernels/types/host_device.h"

namespace attnd {
namespace {

// A slab is about this big, or one page if that is more. A small pool gets smaller slabs, so that
// it too has room for many sizes of page.
constexpr int64_t kSlabBytes = 2 * kMiB;
constexpr int64_t kFewestSlabs = 64;
constexpr int64_t kPoolChunkBytes = GrowingMemory::kChunkBytes;

}  // namespace

PagePool::PagePool(int64_t bytes, GrowingMemory* memory)
    : bytes_(bytes), slab_bytes_(std::min(kSlabBytes, bytes / kFewestSlabs)), memory_(memory) {
  if (memory == nullptr) {
    AddGap(0, bytes);
    return;
  }
  for (int64_t offset = 0; offset < bytes; offset += kPoolChunkBytes) uncommitted_.insert(offset);
  Grow();
}

int64_t PagePool::Provide(int64_t page_bytes, int64_t wanted) {
  int64_t free = FreePages(page_bytes, wanted);
  if (free < wanted && wanted > free_bytes() / page_bytes) {  // No growth would do.
    return uncommitted_.empty() ? free : free_bytes() / page_bytes;
  }
  while (free < wanted && Grow()) free = FreePages(page_bytes, wanted);
  return free;
}

bool PagePool::Grow() {
  if (uncommitted_.empty() || !memory_->Commit(*uncommitted_.begin())) return false;
  const int64_t offset = uncommitted_.extract(uncommitted_.begin()).value();
  AddGap(offset, std::min(kPoolChunkBytes, bytes_ - offset));
  return true;
}

std::vector<int64_t> PagePool::SpareChunks() const {
  std::vector<int64_t> chunks;
  if (memory_ == nullptr) return chunks;
  for (const auto& [offset, bytes] : gaps_) {
    for (int64_t chunk = RoundUp(offset, kPoolChunkBytes);
         chunk < bytes_ && std::min(chunk + kPoolChunkBytes, bytes_) <= offset + bytes;
         chunk += kPoolChunkBytes) {
      chunks.push_back(chunk);
    }
  }
  // The first one stays, so that a fork and a delete for each token don't map and unmap it. The
  // pool's own first chunk therefore never goes.
  if (!chunks.empty()) chunks.erase(chunks.begin());
  return chunks;
}

void PagePool::Shrink() {
  for (const int64_t chunk : SpareChunks()) {
    const auto [offset, bytes] = *std::prev(gaps_.upper_bound(chunk));
    const int64_t end = std::min(chunk + kPoolChunkBytes, bytes_);
    RemoveGap(offset, bytes);
    AddGap(offset, chunk - offset);
    AddGap(end, offset + bytes - end);
    memory_->Release(chunk);
    uncommitted_.insert(chunk);
  }
}

int64_t PagePool::FreePages(int64_t page_bytes, int64_t at_most) const {
  const auto open = open_.find(page_bytes);
  int64_t pages = open == open_.end() ? 0 : open->second.free_pages;
  for (auto gap = gaps_by_size_.rbegin();
       pages < at_most && gap != gaps_by_size_.rend() && gap->first >= page_bytes; ++gap) {
    pages += gap->first / page_bytes;
  }
  return std::min(pages, at_most);
}

int64_t PagePool::Take(int64_t page_bytes, int64_t expected) {
  if (!open_.contains(page_bytes)) CutSlab(page_bytes, expected);
  OpenSlabs& open = open_[page_bytes];
  const int64_t offset = *open.offsets.begin();
  Slab& slab = slabs_[offset];
  const int32_t index = slab.free.back();
  slab.free.pop_back();
  slab.references[index] = 1;
  used_bytes_ += page_bytes;

  if (slab.free.empty()) open.offsets.erase(offset);
  if (--open.free_pages == 0) open_.erase(page_bytes);
  return offset + index * page_bytes;
}

PagePool::SlabIterator PagePool::SlabOf(int64_t page, SlabIterator hint) {
  if (hint != slabs_.end()) {
    const auto& [offset, slab] = *hint;
    if (page >= offset && page < offset + std::ssize(slab.references) * slab.page_bytes)
      return hint;
  }
  return std::prev(slabs_.upper_bound(page));
}

void PagePool::AddReferences(absl::Span<const int64_t> pages) {
  auto found = slabs_.end();
  for (const int64_t page : pages) {
    found = SlabOf(page, found);
    auto& [offset, slab] = *found;
    ++slab.references[(page - offset) / slab.page_bytes];
  }
  shared_references_ += std::ssize(pages);
}

bool PagePool::IsShared(int64_t page) const {
  const auto& [offset, slab] = *std::prev(slabs_.upper_bound(page));
  return slab.references[(page - offset) / slab.page_bytes] > 1;
}

void PagePool::Release(absl::Span<const int64_t> pages) {
  auto found = slabs_.end();
  for (const int64_t page : pages) {
    found = SlabOf(page, found);
    auto& [offset, slab] = *found;
    const auto index = static_cast<int32_t>((page - offset) / slab.page_bytes);
    if (--slab.references[index] > 0) {
      --shared_references_;
    } else if (Free(found, index)) {
      found = slabs_.end();
    }
  }
}

bool PagePool::Free(SlabIterator found, int32_t index) {
  auto& [offset, slab] = *found;
  used_bytes_ -= slab.page_bytes;
  slab.free.push_back(index);
  OpenSlabs& open = open_[slab.page_bytes];
  open.offsets.insert(offset);
  ++open.free_pages;
  if (slab.free.size() < slab.references.size()) return false;

  open.offsets.erase(offset);
  open.free_pages -= std::ssize(slab.free);
  if (open.free_pages == 0) open_.erase(slab.page_bytes);
  AddGap(offset, std::ssize(slab.free) * slab.page_bytes);
  slabs_.erase(found);
  return true;
}

// Uses the smallest gap that holds a whole slab, or else as much as it can of the largest.
void PagePool::CutSlab(int64_t page_bytes, int64_t most_pages) {
  int64_t pages = std::clamp<int64_t>(slab_bytes_ / page_bytes, 1, most_pages);
  auto gap = gaps_by_size_.lower_bound({pages * page_bytes, 0});
  if (gap == gaps_by_size_.end()) --gap;
  const auto [gap_bytes, offset] = *gap;
  pages = std::min(pages, gap_bytes / page_bytes);
  RemoveGap(offset, gap_bytes);
  AddGap(offset + pages * page_bytes, gap_bytes - pages * page_bytes);

  Slab& slab = slabs_[offset];
  slab.page_bytes = page_bytes;
  slab.references.resize(pages);
  slab.free.resize(pages);
  std::iota(slab.free.rbegin(), slab.free.rend(), 0);
  open_[page_bytes] = {.offsets = {offset}, .free_pages = pages};
}

void PagePool::AddGap(int64_t offset, int64_t bytes) {
  if (bytes == 0) return;
  if (const auto after = gaps_.find(offset + bytes); after != gaps_.end()) {
    bytes += after->second;
    RemoveGap(after->first, after->second);
  }
  if (const auto next = gaps_.lower_bound(offset); next != gaps_.begin()) {
    const auto [before, before_bytes] = *std::prev(next);
    if (before + before_bytes == offset) {
      RemoveGap(before, before_bytes);
      offset = before;
      bytes += before_bytes;
    }
  }
  gaps_.emplace(offset, bytes);
  gaps_by_size_.emplace(bytes, offset);
}

void PagePool::RemoveGap(int64_t offset, int64_t bytes) {
  gaps_.erase(offset);
  gaps_by_size_.erase({bytes, offset});
}

}  // namespace attnd
