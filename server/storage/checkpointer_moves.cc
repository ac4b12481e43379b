// The part of Checkpointer that moves pages on the disk, so that scattered free slots serve a page
// of any size.
//
// A page is copied and synced, the checkpoints that name it are then committed again with its new
// slot, and only after that is the old slot free. So a crash finds it whole in one or the other.

#include <algorithm>
#include <optional>
#include <utility>

#include "absl/time/clock.h"
#include "kernels/status_macros.h"
#include "server/storage/checkpointer.h"

namespace attnd {

absl::StatusOr<bool> Checkpointer::Compact(int64_t page_bytes, int64_t pages) {
  if (pages > SessionStore::Locked(store_).pages.SpareBytes(page_bytes) / page_bytes) return false;
  const absl::MutexLock moving(&moving_);
  // A move whose commit failed could wait until now, since its old slots count in no limit.
  ATTND_RETURN_IF_ERROR(CommitMoves());
  ATTND_RETURN_IF_ERROR(DiscardFailedCommits());  // A crash could show the slots that they name.
  int64_t had = 0;
  std::optional<PagePool::Clearing> clearing;
  {
    const SessionStore::Locked locked(store_);
    had = locked.pages.disk().FreePages(page_bytes, pages);
    if (had == pages) return true;
    clearing = locked.pages.disk().PlanClearing(page_bytes, pages - had);
    if (!clearing) return false;
    locked.pages.Keep(clearing->pages);
  }
  absl::Status moved = engine_.MoveOnDisk(clearing->pages, absl::MakeSpan(clearing->slots));
  if (moved.ok()) {
    AwaitReaders(clearing->pages);
    moved_.insert(clearing->pages.begin(), clearing->pages.end());
    vacated_ = std::exchange(clearing->slots, {});
    moved = CommitMoves();
  }
  const SessionStore::Locked locked(store_);
  locked.pages.Unkeep(clearing->pages);
  locked.pages.disk().Release(clearing->slots);
  locked.pages.disk().Release(clearing->fences);
  ATTND_RETURN_IF_ERROR(moved);
  return locked.pages.disk().FreePages(page_bytes, pages) > had;
}

// A reader pins a page before it looks up the slot, and may have found the old one.
void Checkpointer::AwaitReaders(PageIds pages) {
  for (const PageId id : pages) {
    while (SessionStore::Locked(store_).pages[id].pins > 0) absl::SleepFor(absl::Microseconds(200));
  }
}

absl::Status Checkpointer::CommitMoves() {
  if (vacated_.empty()) return absl::OkStatus();
  const absl::MutexLock lock(&mutex_);
  if (catalogue_ == nullptr) return FolderClosed();
  Catalogue::Change change;
  absl::flat_hash_set<PageId> named;
  for (const auto& [id, last] : committed_) {
    if (std::ranges::none_of(last.pages, [this](PageId page) { return moved_.contains(page); }))
      continue;
    ATTND_ASSIGN_OR_RETURN(Catalogue::Row row, catalogue_->ReadSession(id));
    std::vector<int64_t> slots;
    {
      const SessionStore::Locked locked(store_);
      for (const PageId page : last.pages) {
        const Page& found = locked.pages[page];
        slots.push_back(found.disk_slot);
        if (!found.is_catalogued && named.insert(page).second) {
          change.pages.push_back({found.disk_slot, found.bytes, found.checksum});
        }
      }
    }
    if (MoveCheckpoint(row, slots)) change.sessions.push_back(std::move(row));
  }
  if (!change.sessions.empty()) {
    ATTND_RETURN_IF_ERROR(Commit(change));
    const SessionStore::Locked locked(store_);
    for (const PageId page : named) locked.pages.NoteCatalogued(page);
  }
  SessionStore::Locked(store_).pages.disk().Release(std::exchange(vacated_, {}));
  moved_.clear();
  return absl::OkStatus();
}

}  // namespace attnd
