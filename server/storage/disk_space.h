// Takes room on the disk before it is needed, so that a disk which fills up refuses new data and
// never costs what was accepted.
//
// Pages have their slots in the page files. The catalogue's room is held by a file of its own, the
// reserve, which gives way when the catalogue finds the disk full.
//
// Thread safety: any method may be called from any thread.

#ifndef ATTND_SERVER_STORAGE_DISK_SPACE_H_
#define ATTND_SERVER_STORAGE_DISK_SPACE_H_

#include <atomic>
#include <cstdint>
#include <filesystem>
#include <memory>

#include "absl/base/thread_annotations.h"
#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"
#include "server/engine/page_files.h"
#include "server/state/session_store.h"

namespace attnd {

class DiskSpace {
 public:
  static constexpr char kReserveName[] = "reserve";
  // How GrowFor's message starts if the disk is what is in the way, and not the limit.
  static constexpr char kDiskIsFull[] = "The disk has no room to save more";

  DiskSpace(const std::filesystem::path& folder, std::shared_ptr<PageFiles> files,
            SessionStore& store);

  const std::shared_ptr<PageFiles>& files() const { return files_; }

  // Adds page files until these pages have slots. PoolFull if the limit or a full disk forbids it.
  absl::Status GrowFor(int64_t page_bytes, int64_t pages);
  // Makes the reserve this large at least. It doesn't take the store's lock.
  absl::Status Reserve(int64_t bytes);
  // Gives up some of the reserve. False if there is none left.
  bool FreeSomeReserve();
  // As Storage's. Such files may take as much again as the limit of the pages.
  absl::Status Spool(int64_t bytes, absl::FunctionRef<absl::Status(ByteSink)> write,
                     absl::FunctionRef<absl::Status(ByteSource)> read);
  // Keeps some room ready, so that steps seldom wait for the disk, and gives back the rest.
  void Tend();
  // Removes the empty page files, and changes no file again.
  void Close();

 private:
  absl::Status AddChunk() ABSL_EXCLUSIVE_LOCKS_REQUIRED(growing_);
  void RemoveSpareChunks(int64_t kept) ABSL_EXCLUSIVE_LOCKS_REQUIRED(growing_);
  void ShrinkReserve(int64_t bytes) ABSL_EXCLUSIVE_LOCKS_REQUIRED(reserving_);

  const std::filesystem::path reserve_;
  const std::shared_ptr<PageFiles> files_;
  SessionStore& store_;

  absl::Mutex growing_;
  absl::Mutex reserving_;
  bool is_closed_ ABSL_GUARDED_BY(reserving_) = false;
  std::atomic<int64_t> reserved_bytes_ = 0;
  std::atomic<int64_t> wanted_bytes_ = 0;   // The most that Reserve was asked for since Tend.
  std::atomic<int64_t> spools_ = 0;         // Since the start.
  std::atomic<int64_t> spooled_bytes_ = 0;  // Of those under way.
};

}  // namespace attnd

#endif  // ATTND_SERVER_STORAGE_DISK_SPACE_H_
