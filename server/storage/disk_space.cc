#include "server/storage/disk_space.h"

#include <unistd.h>

#include <algorithm>
#include <system_error>
#include <utility>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "kernels/status_macros.h"

namespace attnd {
namespace {

// An eighth of what pages take is kept ready for more, up to this.
constexpr int64_t kMostReadyBytes = kGiB;

}  // namespace

DiskSpace::DiskSpace(const std::filesystem::path& folder, std::shared_ptr<PageFiles> files,
                     SessionStore& store)
    : reserve_(folder / kReserveName), files_(std::move(files)), store_(store) {
  std::error_code missing;
  const auto bytes = static_cast<int64_t>(std::filesystem::file_size(reserve_, missing));
  // A copy of the folder may have made the file sparse.
  if (!missing && AllocateFile(reserve_, bytes).ok()) reserved_bytes_ = bytes;
}

absl::Status DiskSpace::GrowFor(int64_t page_bytes, int64_t pages) {
  for (;;) {
    // It is let go between files, so that a small call doesn't wait for all of a large one's.
    const absl::MutexLock growing(&growing_);
    int64_t free = 0;
    {
      const SessionStore::Locked locked(store_);
      PageTable& table = locked.pages;
      const int64_t allowed = table.SpareBytes(page_bytes) / page_bytes;
      free = table.disk().FreePages(page_bytes, pages);
      if (pages <= std::min(free, allowed)) return absl::OkStatus();
      // One file beyond the limit leaves room to move pages in, however near they are to it.
      if (pages > allowed ||
          table.disk().committed_bytes() >= table.disk_limit() + kTierChunkBytes) {
        return PoolFull("The state folder is full", pages * page_bytes,
                        (pages > allowed ? allowed : free) * page_bytes,
                        "Delete sessions, or raise --state-bytes.");
      }
    }
    if (absl::Status added = AddChunk(); !added.ok()) {
      if (!IsDiskFull(added)) return added;
      return PoolFull(kDiskIsFull, pages * page_bytes, free * page_bytes,
                      absl::StrCat(added.message(), " Delete sessions, or free some of the disk."));
    }
  }
}

absl::Status DiskSpace::AddChunk() {
  const int64_t chunk = *SessionStore::Locked(store_).pages.disk().NextChunk();
  absl::Status added = files_->AddChunk(chunk);
  if (added.ok()) {
    SessionStore::Locked(store_).pages.disk().AddChunk(chunk);
  } else {
    files_->RemoveChunk(chunk);
  }
  return added;
}

void DiskSpace::RemoveSpareChunks(int64_t kept) {
  std::vector<int64_t> spare;
  {
    const SessionStore::Locked locked(store_);
    spare = locked.pages.disk().SpareChunks(kept);
    for (const int64_t chunk : spare) locked.pages.disk().RemoveChunk(chunk);
  }
  for (const int64_t chunk : spare) files_->RemoveChunk(chunk);
}

absl::Status DiskSpace::Reserve(int64_t bytes) {
  if (bytes > wanted_bytes_) wanted_bytes_ = bytes;
  if (bytes <= reserved_bytes_) return absl::OkStatus();
  const absl::MutexLock lock(&reserving_);
  if (is_closed_ || bytes <= reserved_bytes_) return absl::OkStatus();
  absl::Status reserved;
  for (const int64_t size : {bytes + bytes / 2, bytes}) {
    reserved = AllocateFile(reserve_, size);
    if (reserved.ok()) {
      reserved_bytes_ = size;
      break;
    }
    ShrinkReserve(reserved_bytes_);  // It may have got a part.
  }
  return reserved;
}

void DiskSpace::ShrinkReserve(int64_t bytes) {
  if (truncate(reserve_.c_str(), bytes) == 0) reserved_bytes_ = bytes;
}

bool DiskSpace::FreeSomeReserve() {
  const absl::MutexLock lock(&reserving_);
  const int64_t before = reserved_bytes_;
  ShrinkReserve(std::max<int64_t>(before - before / 8 - 256 * kKiB, 0));
  return reserved_bytes_ < before;
}

absl::Status DiskSpace::Spool(int64_t bytes, absl::FunctionRef<absl::Status(ByteSink)> write,
                              absl::FunctionRef<absl::Status(ByteSource)> read) {
  const int64_t others = spooled_bytes_.fetch_add(bytes);
  const absl::Cleanup leave = [this, bytes] { spooled_bytes_ -= bytes; };
  const std::filesystem::path folder = reserve_.parent_path();
  int64_t room = SessionStore::Locked(store_).pages.disk_limit();
  std::error_code unknown;
  if (const std::filesystem::space_info disk = std::filesystem::space(folder, unknown); !unknown) {
    room = std::min(room, static_cast<int64_t>(disk.available));
  }
  if (others + bytes > room) {
    return PoolFull("There is no room to check the snapshot before unclaimed sessions give way",
                    bytes, std::max<int64_t>(room - others, 0),
                    others > 0 ? "Send it again when other imports have ended."
                               : "Delete sessions, or free some of the disk.");
  }
  return PassThroughFile(folder / absl::StrCat("spool-", ++spools_), write, read);
}

void DiskSpace::Tend() {
  const bool has_reserve = store_.ReserveCatalogue(0).ok();
  if (const int64_t wanted = wanted_bytes_.exchange(0); reserved_bytes_ > 4 * wanted) {
    const absl::MutexLock lock(&reserving_);
    if (!is_closed_) ShrinkReserve(std::max(2 * wanted, wanted_bytes_.load()));
  }
  for (;;) {
    const absl::MutexLock growing(&growing_);
    int64_t ready = 0;
    bool lacks = false;
    {
      const SessionStore::Locked locked(store_);
      const PagePool& disk = locked.pages.disk();
      ready = std::min(disk.used_bytes() / 8, kMostReadyBytes);
      lacks =
          disk.free_committed_bytes() < ready && disk.committed_bytes() < locked.pages.disk_limit();
    }
    // On a full disk, the catalogue's room comes first.
    if (!has_reserve) return RemoveSpareChunks(0);
    if (!lacks) return RemoveSpareChunks(2 * ready / kTierChunkBytes + 1);
    if (!AddChunk().ok()) return;
  }
}

void DiskSpace::Close() {
  const absl::MutexLock growing(&growing_);
  RemoveSpareChunks(0);
  files_->Close();
  const absl::MutexLock lock(&reserving_);
  is_closed_ = true;
}

}  // namespace attnd
