// Copies pages between the pool, the host cache and the disk, on its caller's thread and beside
// whatever the device is computing. It owns the host cache's memory.
//
// No kernel may be writing to a page that is copied, nor using a slot that is filled. A page that
// comes from the disk is checked against its checksum, and is DataLoss if it is damaged.
//
// Thread safety: as each method says.

#ifndef ATTND_SERVER_ENGINE_PAGE_COPIER_H_
#define ATTND_SERVER_ENGINE_PAGE_COPIER_H_

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/container/flat_hash_map.h"
#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"
#include "absl/types/span.h"
#include "kernels/backend.h"
#include "server/engine/executor.h"
#include "server/engine/mover.h"
#include "server/engine/page_files.h"
#include "server/state/session_store.h"

namespace attnd {

// Since the start.
struct TierTraffic {
  std::atomic<int64_t> to_host_bytes = 0;
  std::atomic<int64_t> to_disk_bytes = 0;
  std::atomic<int64_t> from_host_bytes = 0;
  std::atomic<int64_t> from_disk_bytes = 0;
  std::atomic<int64_t> damaged_reads = 0;
};

class PageCopier {
 public:
  PageCopier(Backend& backend, SessionStore& store, const Executor& executor, Mover& mover,
             std::byte* pool)
      : backend_(backend), store_(store), executor_(executor), mover_(mover), pool_(pool) {}

  // Before there is any page.
  void AttachDisk(std::shared_ptr<PageFiles> files) { files_ = std::move(files); }
  const TierTraffic& traffic() const { return traffic_; }

  // These three may be called from any thread that holds a reference to each page.

  // Writes those that are not on the disk yet, and notes that they are.
  absl::Status ToDisk(PageIds ids);
  // The same part of each, back to back, from whichever tier has it.
  absl::Status Read(PageIds ids, int64_t offset, int64_t bytes, std::byte* to);
  // Gives each page one of these slots of the disk, which have been taken, and puts its old one in
  // that one's place. After an error nothing has changed.
  absl::Status MoveOnDisk(PageIds ids, absl::Span<int64_t> slots);
  // The first two pin pages for a moment, as others may. This counts how often that has begun and
  // ended.
  struct Pinnings {
    std::atomic<int64_t> begun = 0;
    std::atomic<int64_t> ended = 0;
  };
  Pinnings& pinnings() { return pinnings_; }

  // The rest are for one thread at a time. The pages must be pinned, and the slots taken.

  absl::Status ToPool(PageIds ids, absl::Span<const int64_t> slots);
  absl::Status ToHost(PageIds ids, absl::Span<const int64_t> slots);
  absl::Status WithinHost(PageIds ids, absl::Span<const int64_t> slots);
  // Adds a chunk to the host cache, unless it is at its limit or the host has no memory for it.
  bool GrowHost();
  // Frees some of its empty chunks. That waits for the device.
  void ShrinkHost();

 private:
  class CopyQueue;

  // A page's copies, at a time when it was pinned.
  struct Location {
    PageId id = 0;
    int64_t pool_slot = kNoSlot;
    Page page;
  };

  std::vector<Location> Locate(PageIds ids);
  // Calls visit(offset in the range, bytes, begins_chunk) for each piece of a range of the host
  // cache.
  template <typename Visit>
  absl::Status ForEachHostPiece(int64_t offset, int64_t bytes, Visit visit);
  // Reads whole pages, back to back.
  absl::Status FromDisk(absl::Span<const Location> pages, std::byte* to);
  absl::Status FromDiskInParallel(absl::Span<const Location> pages, std::byte* to);
  // As Read, but for whole pages if `bytes` is zero. Gives the pages as it found them.
  absl::StatusOr<std::vector<Location>> Gather(PageIds ids, int64_t offset, int64_t bytes,
                                               std::byte* to);
  absl::Status WriteBatch(std::vector<PageId> ids, int64_t bytes);

  Backend& backend_;
  SessionStore& store_;
  const Executor& executor_;
  Mover& mover_;
  std::byte* const pool_;
  std::shared_ptr<PageFiles> files_;
  TierTraffic traffic_;
  Pinnings pinnings_;

  // So that no page is written twice, and so over what a checkpoint may name by then.
  absl::Mutex writing_;
  absl::Mutex mutex_;
  absl::flat_hash_map<int64_t, Memory> host_chunks_ ABSL_GUARDED_BY(mutex_);  // By offset.
  // Pinned memory, through which pages go from the disk to the pool.
  Memory staging_;
  int64_t staging_bytes_ = 0;
  std::array<std::unique_ptr<Event>, 2> batch_ends_;
};

}  // namespace attnd

#endif  // ATTND_SERVER_ENGINE_PAGE_COPIER_H_
