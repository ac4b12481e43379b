#include "server/engine/page_copier.h"

#include <xxhash.h>

#include <algorithm>
#include <future>
#include <optional>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_cat.h"
#include "common/bytes.h"
#include "common/error_info.h"
#include "kernels/status_macros.h"

namespace attnd {
namespace {

// At most two batches of copies are queued, which take under half a millisecond.
constexpr int64_t kQueuedCopyBytes = 8 * kMiB;
// So many threads read the disk and take checksums, each of about so many bytes at a time.
constexpr int64_t kDiskReaders = 4;
constexpr int64_t kDiskReadBytes = 8 * kMiB;
// Each batch waits for the disk.
constexpr int64_t kDiskWriteBytes = 32 * kMiB;
// So many pages are looked at under the store's lock at once.
constexpr size_t kPagesPerLook = 4096;
// Each takes some milliseconds.
constexpr int kHostChunksFreedAtOnce = 64;

}  // namespace

// Queues copies on a lane, and joins those that continue each other.
class PageCopier::CopyQueue {
 public:
  CopyQueue(PageCopier& copier, Lane lane) : copier_(copier), lane_(lane) {}

  // One copy can't span two allocations, even if they touch.
  absl::Status Add(std::byte* to, const std::byte* from, int64_t bytes, bool begins_allocation) {
    if (queued_ >= kQueuedCopyBytes) ATTND_RETURN_IF_ERROR(EndBatch());
    queued_ += bytes;
    if (bytes_ > 0 && !begins_allocation && to == to_ + bytes_ && from == from_ + bytes_) {
      bytes_ += bytes;
      return absl::OkStatus();
    }
    if (bytes_ > 0) ATTND_RETURN_IF_ERROR(copier_.backend_.Copy(lane_, to_, from_, bytes_));
    to_ = to;
    from_ = from;
    bytes_ = bytes;
    return absl::OkStatus();
  }

  // Returns once all have arrived.
  absl::Status Finish() {
    if (queued_ > 0) ATTND_RETURN_IF_ERROR(EndBatch());
    return under_way_ == nullptr ? absl::OkStatus() : std::exchange(under_way_, nullptr)->Wait();
  }

 private:
  // Queues the batch, and waits for the one before. A GPU's copy engine serves one lane until that
  // is empty, so while a short job may need it, this waits for both.
  absl::Status EndBatch() {
    auto& [first, second] = copier_.batch_ends_;
    std::unique_ptr<Event>& end =
        under_way_ == nullptr || under_way_ != first.get() ? first : second;
    if (end == nullptr) {
      ATTND_ASSIGN_OR_RETURN(end, copier_.backend_.NewEvent());
    }
    queued_ = 0;
    ATTND_RETURN_IF_ERROR(copier_.backend_.Copy(lane_, to_, from_, std::exchange(bytes_, 0)));
    ATTND_RETURN_IF_ERROR(copier_.backend_.Record(lane_, *end));
    const Event* before = std::exchange(under_way_, end.get());
    if (copier_.executor_.MayHaveShortJob()) before = std::exchange(under_way_, nullptr);
    return before == nullptr ? absl::OkStatus() : before->Wait();
  }

  PageCopier& copier_;
  const Lane lane_;
  int64_t queued_ = 0;
  const Event* under_way_ = nullptr;
  // The last copy, which the next may still lengthen.
  std::byte* to_ = nullptr;
  const std::byte* from_ = nullptr;
  int64_t bytes_ = 0;
};

std::vector<PageCopier::Location> PageCopier::Locate(PageIds ids) {
  std::vector<Location> found;
  found.reserve(ids.size());
  const SessionStore::Locked locked(store_);
  for (const PageId id : ids) found.push_back({id, locked.pages.pool_slot(id), locked.pages[id]});
  return found;
}

template <typename Visit>
absl::Status PageCopier::ForEachHostPiece(int64_t offset, int64_t bytes, Visit visit) {
  for (int64_t done = 0; done < bytes;) {
    const int64_t within = (offset + done) % kTierChunkBytes;
    Extent piece;
    {
      const absl::MutexLock lock(&mutex_);
      piece = Extent(host_chunks_.at(offset + done - within).get() + within,
                     std::min(bytes - done, kTierChunkBytes - within));
    }
    ATTND_RETURN_IF_ERROR(visit(done, piece, /*begins_chunk=*/within == 0));
    done += std::ssize(piece);
  }
  return absl::OkStatus();
}

absl::Status PageCopier::FromDisk(absl::Span<const Location> pages, std::byte* to) {
  std::vector<PageFiles::Range> ranges;
  for (const auto& [id, pool_slot, page] : pages) {
    ranges.push_back({page.disk_slot, Extent(std::exchange(to, to + page.bytes), page.bytes)});
  }
  ATTND_RETURN_IF_ERROR(files_->Read(ranges));
  for (size_t i = 0; i < pages.size(); ++i) {
    const auto [offset, bytes] = ranges[i];
    traffic_.from_disk_bytes += std::ssize(bytes);
    if (XXH3_64bits(bytes.data(), bytes.size()) == pages[i].page.checksum) continue;
    ++traffic_.damaged_reads;
    store_.DropPrefixesHolding(pages[i].id);
    return WithErrorInfo(absl::DataLossError(absl::StrCat(
                             "a page of it is damaged, at byte ", offset % kTierChunkBytes, " of ",
                             files_->FileOf(offset).string(),
                             ". Delete the session, or truncate it to before that page.")),
                         {.reason = "SESSION_DAMAGED"});
  }
  return absl::OkStatus();
}

absl::Status PageCopier::FromDiskInParallel(absl::Span<const Location> pages, std::byte* to) {
  std::vector<std::future<absl::Status>> others;
  absl::Status read;
  while (!pages.empty()) {
    size_t count = 0;
    std::byte* const start = to;
    while (count < pages.size() && to - start < kDiskReadBytes) to += pages[count++].page.bytes;
    const auto read_some = [this, some = pages.first(count), start] {
      return FromDisk(some, start);
    };
    pages.remove_prefix(count);
    if (pages.empty()) {
      read = read_some();
    } else {  // If the system has no thread for it, it runs when it is waited for.
      others.push_back(std::async(std::launch::async | std::launch::deferred, read_some));
    }
  }
  for (std::future<absl::Status>& other : others) read.Update(other.get());
  return read;
}

absl::StatusOr<std::vector<PageCopier::Location>> PageCopier::Gather(PageIds ids, int64_t offset,
                                                                     int64_t bytes, std::byte* to) {
  ++pinnings_.begun;
  {
    const SessionStore::Locked locked(store_);
    for (const PageId id : ids) locked.pages.Pin(id);
  }
  const absl::Cleanup unpin = [&] {
    const SessionStore::Locked locked(store_);
    for (const PageId id : ids) locked.pages.Unpin(id);
    ++pinnings_.ended;
  };
  std::vector<Location> pages = Locate(ids);
  for (auto next = pages.begin(); next != pages.end();) {
    const auto size_of = [bytes](const Location& one) {
      return bytes > 0 ? bytes : one.page.bytes;
    };
    std::vector<Extent> in_pool;
    std::byte* const start = to;
    for (; next != pages.end() && next->pool_slot != kNoSlot; ++next) {
      to += in_pool.emplace_back(pool_ + next->pool_slot + offset, size_of(*next)).size();
    }
    if (!in_pool.empty()) {
      ATTND_RETURN_IF_ERROR(mover_.Download(start, in_pool));
      continue;
    }
    if (const Page& page = next->page; page.host_slot != kNoSlot) {
      ATTND_RETURN_IF_ERROR(ForEachHostPiece(page.host_slot + offset, size_of(*next),
                                             [start](int64_t at, Extent piece, bool) {
                                               std::ranges::copy(piece, start + at);
                                               return absl::OkStatus();
                                             }));
    } else if (page.is_on_disk) {
      const auto [whole, read] = UninitializedCord(page.bytes);
      ATTND_RETURN_IF_ERROR(FromDisk({&*next, 1}, read));
      std::copy_n(read + offset, size_of(*next), start);
    } else {  // It has never been written.
      std::fill_n(start, size_of(*next), std::byte{0});
    }
    to += size_of(*next++);
  }
  return pages;
}

absl::Status PageCopier::Read(PageIds ids, int64_t offset, int64_t bytes, std::byte* to) {
  return Gather(ids, offset, bytes, to).status();
}

absl::Status PageCopier::ToDisk(PageIds ids) {
  while (!ids.empty()) {
    const absl::MutexLock writing(&writing_);
    absl::flat_hash_set<PageId> batch;
    int64_t bytes = 0;
    const auto has_room = [&] { return bytes < kDiskWriteBytes && batch.size() < kPagesPerLook; };
    while (!ids.empty() && has_room()) {
      const SessionStore::Locked locked(store_);
      for (size_t seen = 0; seen < kPagesPerLook && !ids.empty() && has_room(); ++seen) {
        const Page& page = locked.pages[ids.front()];
        if (!page.is_on_disk && batch.insert(ids.front()).second) bytes += page.bytes;
        ids.remove_prefix(1);
      }
    }
    if (!batch.empty()) ATTND_RETURN_IF_ERROR(WriteBatch({batch.begin(), batch.end()}, bytes));
  }
  return absl::OkStatus();
}

absl::Status PageCopier::WriteBatch(std::vector<PageId> ids, int64_t bytes) {
  {
    const SessionStore::Locked locked(store_);
    std::ranges::sort(ids, {}, [&locked](PageId id) { return locked.pages[id].disk_slot; });
  }
  auto [buffer, next] = UninitializedCord(bytes);
  ATTND_ASSIGN_OR_RETURN(const std::vector<Location> pages, Gather(ids, 0, 0, next));
  std::vector<PageFiles::Range> ranges;
  std::vector<uint64_t> checksums;
  for (const auto& [id, pool_slot, page] : pages) {
    checksums.push_back(XXH3_64bits(next, page.bytes));
    ranges.push_back({page.disk_slot, Extent(std::exchange(next, next + page.bytes), page.bytes)});
  }
  ATTND_RETURN_IF_ERROR(files_->Write(ranges));
  traffic_.to_disk_bytes += bytes;
  const SessionStore::Locked locked(store_);
  for (size_t i = 0; i < ids.size(); ++i) locked.pages.NoteOnDisk(ids[i], checksums[i]);
  return absl::OkStatus();
}

absl::Status PageCopier::MoveOnDisk(PageIds ids, absl::Span<int64_t> slots) {
  const absl::MutexLock writing(&writing_);
  const std::vector<Location> pages = Locate(ids);
  int64_t bytes = 0;
  for (const Location& one : pages) bytes += one.page.is_on_disk ? one.page.bytes : 0;
  auto [buffer, next] = UninitializedCord(bytes);
  std::vector<PageFiles::Range> from;
  std::vector<PageFiles::Range> to;
  for (size_t i = 0; i < pages.size(); ++i) {
    const Page& page = pages[i].page;
    if (!page.is_on_disk) continue;
    const Extent room(std::exchange(next, next + page.bytes), page.bytes);
    from.push_back({page.disk_slot, room});
    to.push_back({slots[i], room});
  }
  // A damaged page moves as it is, and its checksum still shows that.
  ATTND_RETURN_IF_ERROR(files_->Read(from));
  std::ranges::sort(to, {}, &PageFiles::Range::offset);
  ATTND_RETURN_IF_ERROR(files_->Write(to));
  traffic_.from_disk_bytes += bytes;
  traffic_.to_disk_bytes += bytes;
  const SessionStore::Locked locked(store_);
  for (size_t i = 0; i < ids.size(); ++i) slots[i] = locked.pages.MoveOnDisk(ids[i], slots[i]);
  return absl::OkStatus();
}

absl::Status PageCopier::ToPool(PageIds ids, absl::Span<const int64_t> slots) {
  const std::vector<Location> pages = Locate(ids);
  CopyQueue copies(*this, Lane::kCopyIn);
  std::vector<Location> on_disk;
  std::vector<int64_t> their_slots;
  for (size_t i = 0; i < pages.size(); ++i) {
    const auto& [id, pool_slot, page] = pages[i];
    std::byte* to = pool_ + slots[i];
    if (pool_slot != kNoSlot) {
      ATTND_RETURN_IF_ERROR(copies.Add(to, pool_ + pool_slot, page.bytes, false));
    } else if (page.host_slot != kNoSlot) {
      traffic_.from_host_bytes += page.bytes;
      ATTND_RETURN_IF_ERROR(
          ForEachHostPiece(page.host_slot, page.bytes, [&](int64_t at, Extent piece, bool begins) {
            return copies.Add(to + at, piece.data(), std::ssize(piece), begins);
          }));
    } else if (page.is_on_disk) {
      on_disk.push_back(pages[i]);
      their_slots.push_back(slots[i]);
    }
  }
  ATTND_RETURN_IF_ERROR(copies.Finish());

  for (size_t first = 0, end = 0; first < on_disk.size(); first = end) {
    if (const int64_t bytes = std::max(on_disk[first].page.bytes, kDiskReaders * kDiskReadBytes);
        bytes > staging_bytes_) {
      ATTND_ASSIGN_OR_RETURN(staging_, backend_.Allocate(MemoryKind::kPinnedHost, bytes));
      staging_bytes_ = bytes;
    }
    for (int64_t room = staging_bytes_; end < on_disk.size() && on_disk[end].page.bytes <= room;) {
      room -= on_disk[end++].page.bytes;
    }
    ATTND_RETURN_IF_ERROR(FromDiskInParallel({&on_disk[first], end - first}, staging_.get()));
    const std::byte* from = staging_.get();
    for (size_t i = first; i < end; from += on_disk[i++].page.bytes) {
      ATTND_RETURN_IF_ERROR(copies.Add(pool_ + their_slots[i], from, on_disk[i].page.bytes, false));
    }
    ATTND_RETURN_IF_ERROR(copies.Finish());
  }
  return absl::OkStatus();
}

absl::Status PageCopier::ToHost(PageIds ids, absl::Span<const int64_t> slots) {
  CopyQueue copies(*this, Lane::kCopyOut);
  const int64_t* slot = slots.data();
  for (const Location& one : Locate(ids)) {
    traffic_.to_host_bytes += one.page.bytes;
    ATTND_RETURN_IF_ERROR(
        ForEachHostPiece(*slot++, one.page.bytes, [&](int64_t at, Extent piece, bool begins) {
          return copies.Add(piece.data(), pool_ + one.pool_slot + at, std::ssize(piece), begins);
        }));
  }
  return copies.Finish();
}

absl::Status PageCopier::WithinHost(PageIds ids, absl::Span<const int64_t> slots) {
  const int64_t* slot = slots.data();
  for (const Location& one : Locate(ids)) {
    const int64_t to = *slot++;
    const auto move = [&](int64_t start, Extent from, bool) {
      return ForEachHostPiece(to + start, std::ssize(from), [&](int64_t at, Extent piece, bool) {
        std::ranges::copy(from.subspan(at, piece.size()), piece.begin());
        return absl::OkStatus();
      });
    };
    ATTND_RETURN_IF_ERROR(ForEachHostPiece(one.page.host_slot, one.page.bytes, move));
  }
  return absl::OkStatus();
}

bool PageCopier::GrowHost() {
  std::optional<int64_t> chunk;
  int64_t bytes = 0;
  {
    const SessionStore::Locked locked(store_);
    chunk = locked.pages.host().NextChunk();
    if (!chunk) return false;
    bytes = locked.pages.host().ChunkBytes(*chunk);
  }
  absl::StatusOr<Memory> memory = backend_.Allocate(MemoryKind::kPinnedHost, bytes);
  if (!memory.ok()) return false;
  {
    const absl::MutexLock lock(&mutex_);
    host_chunks_[*chunk] = *std::move(memory);
  }
  SessionStore::Locked(store_).pages.host().AddChunk(*chunk);
  return true;
}

void PageCopier::ShrinkHost() {
  std::vector<int64_t> spare;
  {
    const SessionStore::Locked locked(store_);
    spare = locked.pages.host().SpareChunks(0);
    if (std::ssize(spare) > kHostChunksFreedAtOnce) {
      spare.erase(spare.begin(), spare.end() - kHostChunksFreedAtOnce);
    }
    for (const int64_t chunk : spare) locked.pages.host().RemoveChunk(chunk);
  }
  std::vector<Memory> freed;
  freed.reserve(spare.size());
  const absl::MutexLock lock(&mutex_);
  for (const int64_t chunk : spare)
    freed.push_back(std::move(host_chunks_.extract(chunk).mapped()));
}

}  // namespace attnd
