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
// A clearing is this big at most, or one page.
constexpr int64_t kClearedBytes = 32 * kMiB;

}  // namespace

PagePool::PagePool(int64_t bytes, int64_t chunk_bytes, GrowingMemory* memory)
    : bytes_(bytes),
      chunk_bytes_(chunk_bytes),
      slab_bytes_(std::min(kSlabBytes, bytes / kFewestSlabs)),
      memory_(memory) {}

PagePool::PagePool(int64_t bytes, GrowingMemory* memory)
    : PagePool(bytes, memory == nullptr ? bytes : GrowingMemory::kChunkBytes, memory) {
  if (memory == nullptr || memory->Commit(0)) AddChunk(0);
}

PagePool PagePool::InChunks(int64_t bytes, int64_t chunk_bytes) {
  return {bytes, chunk_bytes, nullptr};
}

int64_t PagePool::GrowFor(int64_t page_bytes, int64_t wanted) {
  for (;;) {
    const int64_t free = FreePages(page_bytes, wanted);
    if (free == wanted || memory_ == nullptr || !NextChunk() || !memory_->Commit(next_chunk_)) {
      return free;
    }
    AddChunk(next_chunk_);
  }
}

int64_t PagePool::Provide(int64_t page_bytes, int64_t wanted) {
  const int64_t most = free_bytes() / page_bytes;
  return wanted > most && NextChunk() ? most : GrowFor(page_bytes, wanted);
}

std::optional<int64_t> PagePool::NextChunk() const {
  return next_chunk_ < bytes_ ? std::optional(next_chunk_) : std::nullopt;
}

void PagePool::AddChunk(int64_t offset) {
  committed_.insert(offset);
  committed_bytes_ += ChunkBytes(offset);
  AddGap(offset, ChunkBytes(offset));
  while (HasChunk(next_chunk_)) next_chunk_ += chunk_bytes_;
}

std::vector<int64_t> PagePool::SpareChunks(int64_t kept) const {
  std::vector<int64_t> chunks;
  const int64_t smallest = (bytes_ - 1) % chunk_bytes_ + 1;
  for (auto gap = gaps_by_size_.lower_bound({smallest, 0}); gap != gaps_by_size_.end(); ++gap) {
    const auto [bytes, offset] = *gap;
    for (int64_t chunk = RoundUp(offset, chunk_bytes_);
         chunk < bytes_ && chunk + ChunkBytes(chunk) <= offset + bytes; chunk += chunk_bytes_) {
      chunks.push_back(chunk);
    }
  }
  std::ranges::sort(chunks);
  chunks.erase(chunks.begin(), chunks.begin() + std::min<int64_t>(kept, std::ssize(chunks)));
  return chunks;
}

void PagePool::RemoveChunk(int64_t offset) {
  CutFromGap(offset, ChunkBytes(offset));
  if (memory_ != nullptr) memory_->Release(offset);
  committed_.erase(offset);
  committed_bytes_ -= ChunkBytes(offset);
  next_chunk_ = std::min(next_chunk_, offset);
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

int64_t PagePool::Take(int64_t page_bytes, PageId owner, int64_t expected) {
  if (!open_.contains(page_bytes)) CutSlab(page_bytes, expected);
  OpenSlabs& open = open_[page_bytes];
  const int64_t offset = *open.offsets.begin();
  Slab& slab = slabs_[offset];
  const int32_t index = slab.free.back();
  slab.free.pop_back();
  slab.owners[index] = owner;
  used_bytes_ += page_bytes;

  if (slab.free.empty()) open.offsets.erase(offset);
  if (--open.free_pages == 0) open_.erase(page_bytes);
  return offset + index * page_bytes;
}

bool PagePool::TakeAt(int64_t offset, int64_t page_bytes, absl::Span<const PageId> owners) {
  if (!CutFromGap(offset, std::ssize(owners) * page_bytes)) return false;
  used_bytes_ += std::ssize(owners) * page_bytes;
  while (!owners.empty()) {
    const auto some = owners.subspan(0, std::max<int64_t>(slab_bytes_ / page_bytes, 1));
    slabs_[offset] = {.page_bytes = page_bytes, .owners = {some.begin(), some.end()}};
    offset += std::ssize(some) * page_bytes;
    owners.remove_prefix(some.size());
  }
  return true;
}

void PagePool::SetOwner(int64_t slot, PageId owner) {
  auto& [offset, slab] = *std::prev(slabs_.upper_bound(slot));
  slab.owners[(slot - offset) / slab.page_bytes] = owner;
}

void PagePool::Release(int64_t slot) {
  const auto found = std::prev(slabs_.upper_bound(slot));
  auto& [offset, slab] = *found;
  const auto index = static_cast<int32_t>((slot - offset) / slab.page_bytes);
  used_bytes_ -= slab.page_bytes;
  slab.owners[index] = kNoPage;
  slab.free.push_back(index);
  OpenSlabs& open = open_[slab.page_bytes];
  open.offsets.insert(offset);
  ++open.free_pages;
  if (slab.free.size() < slab.owners.size()) return;

  CloseSlab(offset, slab);
  AddGap(offset, slab.bytes());
  slabs_.erase(found);
}

void PagePool::Release(absl::Span<const int64_t> slots) {
  for (const int64_t slot : slots) Release(slot);
}

std::optional<std::pair<int64_t, int64_t>> PagePool::EmptiestStretch(int64_t page_bytes,
                                                                     int64_t bytes) const {
  struct Piece {
    int64_t offset;
    int64_t bytes;
    int64_t used;
  };
  std::vector<Piece> pieces;
  for (const auto& [offset, slab] : slabs_) {
    if (slab.page_bytes == page_bytes) continue;
    pieces.push_back(
        {offset, slab.bytes(), slab.bytes() - std::ssize(slab.free) * slab.page_bytes});
  }
  for (const auto& [offset, size] : gaps_) pieces.push_back({offset, size, 0});
  std::ranges::inplace_merge(pieces, pieces.end() - std::ssize(gaps_), {}, &Piece::offset);

  std::optional<std::pair<int64_t, int64_t>> best;
  int64_t least_used = std::numeric_limits<int64_t>::max();
  int64_t used = 0;
  int64_t end = 0;
  auto first = pieces.begin();
  for (auto last = first; last != pieces.end(); ++last) {
    if (last->offset != end) {
      first = last;
      used = 0;
    }
    used += last->used;
    end = last->offset + last->bytes;
    while (end - first->offset - first->bytes >= bytes) used -= (first++)->used;
    if (end - first->offset < bytes || used >= least_used) continue;
    best = {first->offset, end};
    least_used = used;
  }
  return best;
}

std::vector<int64_t> PagePool::Fence(int64_t begin, int64_t end, Clearing& clearing) {
  std::vector<int64_t> sizes;
  for (int64_t offset = begin; offset < end; offset += slabs_[offset].bytes()) {
    if (const auto gap = gaps_.find(offset); gap != gaps_.end()) {
      TakeAt(offset, gap->second, {kNoPage});
      clearing.fences.push_back(offset);
      continue;
    }
    Slab& slab = slabs_[offset];
    std::ranges::remove_copy(slab.owners, std::back_inserter(clearing.pages), kNoPage);
    sizes.resize(clearing.pages.size(), slab.page_bytes);
    if (!slab.free.empty()) CloseSlab(offset, slab);
    for (const int32_t index : std::exchange(slab.free, {})) {
      clearing.fences.push_back(offset + index * slab.page_bytes);
      used_bytes_ += slab.page_bytes;
    }
  }
  return sizes;
}

std::optional<PagePool::Clearing> PagePool::PlanClearing(int64_t page_bytes, int64_t count) {
  for (count = std::clamp<int64_t>(kClearedBytes / page_bytes, 1, count); count > 0; count /= 2) {
    Clearing clearing;
    // The pages that move must not take the slots that there are already.
    while (FreePages(page_bytes, 1) == 1) clearing.fences.push_back(Take(page_bytes));
    const int64_t bytes = count * page_bytes;
    if (const auto bounds =
            free_committed_bytes() < bytes ? std::nullopt : EmptiestStretch(page_bytes, bytes)) {
      for (const int64_t size : Fence(bounds->first, bounds->second, clearing)) {
        if (FreePages(size, 1) == 0) break;
        clearing.slots.push_back(Take(size));
      }
      if (clearing.slots.size() == clearing.pages.size()) return clearing;
    }
    Release(clearing.slots);
    Release(clearing.fences);
  }
  return std::nullopt;
}

// Uses the smallest gap that holds a whole slab, or else as much as it can of the largest.
void PagePool::CutSlab(int64_t page_bytes, int64_t most_pages) {
  int64_t pages = std::clamp<int64_t>(slab_bytes_ / page_bytes, 1, most_pages);
  auto gap = gaps_by_size_.lower_bound({pages * page_bytes, 0});
  if (gap == gaps_by_size_.end()) --gap;
  const auto [gap_bytes, offset] = *gap;
  pages = std::min(pages, gap_bytes / page_bytes);
  CutFromGap(offset, pages * page_bytes);

  Slab& slab = slabs_[offset];
  slab.page_bytes = page_bytes;
  slab.owners.assign(pages, kNoPage);
  slab.free.resize(pages);
  std::iota(slab.free.rbegin(), slab.free.rend(), 0);
  open_[page_bytes] = {.offsets = {offset}, .free_pages = pages};
}

void PagePool::CloseSlab(int64_t offset, const Slab& slab) {
  OpenSlabs& open = open_[slab.page_bytes];
  open.offsets.erase(offset);
  open.free_pages -= std::ssize(slab.free);
  if (open.free_pages == 0) open_.erase(slab.page_bytes);
}

bool PagePool::CutFromGap(int64_t offset, int64_t bytes) {
  const auto after = gaps_.upper_bound(offset);
  if (after == gaps_.begin()) return false;
  const auto [start, size] = *std::prev(after);
  if (offset + bytes > start + size) return false;
  RemoveGap(start, size);
  AddGap(start, offset - start);
  AddGap(offset + bytes, start + size - offset - bytes);
  return true;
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
