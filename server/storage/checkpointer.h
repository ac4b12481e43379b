// Keeps a checkpoint of each of an engine's sessions in a state folder.
//
// A checkpoint takes a reference to each of its pages, as a fork does, so no step writes to them.
// It puts on the disk those that aren't there yet, and then commits the session's description to
// the catalogue. Only then are the pages of the checkpoint before it released. So nothing that a
// committed checkpoint names is ever written over, and a crash at any point leaves one that is
// whole.
//
// Thread safety: any method may be called from any thread.

#ifndef ATTND_SERVER_STORAGE_CHECKPOINTER_H_
#define ATTND_SERVER_STORAGE_CHECKPOINTER_H_

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/synchronization/mutex.h"
#include "absl/synchronization/notification.h"
#include "server/engine/engine.h"
#include "server/state/storage.h"
#include "server/storage/catalogue.h"
#include "server/storage/checkpoint.h"
#include "server/storage/disk_space.h"

namespace attnd {

class Checkpointer final : public Storage {
 public:
  using Report = std::function<void(const absl::Status&)>;
  // Hears whether a session's checkpoint was written.
  using Outcome = absl::FunctionRef<void(const SessionPtr&, const absl::Status&)>;

  // The engine must have no session, and must outlive this. Pages may take `bytes` of the folder.
  Checkpointer(Engine& engine, const std::filesystem::path& folder,
               std::unique_ptr<Catalogue> catalogue, int64_t bytes, Report report);
  ~Checkpointer() override;

  // Adds the catalogue's sessions to the engine, and gives those that are damaged.
  absl::StatusOr<std::vector<Recovery::Damaged>> Load();
  // Must come before any session changes. From then on checkpoints are written as they fall due.
  absl::Status Start(const std::vector<Recovery::Damaged>& to_remove);
  // A checkpoint that `is_last` says that the session has not changed since, and never will.
  void Write(absl::Span<const SessionPtr> sessions, bool is_last, Outcome outcome);
  // Changes no file after this. True if no checkpoint is left.
  bool Close();

  absl::Status ReserveCatalogue(int64_t bytes) override { return space_.Reserve(bytes); }
  absl::Status ReservePages(int64_t page_bytes, int64_t pages, Displacing displacing) override;
  absl::Status Spool(int64_t bytes, absl::FunctionRef<absl::Status(ByteSink)> write,
                     absl::FunctionRef<absl::Status(ByteSource)> read) override {
    return space_.Spool(bytes, write, read);
  }
  absl::Status Forget(absl::Span<const std::string> ids, absl::FunctionRef<void()> then) override;
  absl::StatusOr<std::vector<std::string>> RemoveUnloaded(
      absl::Span<const std::string> ids) override;
  absl::Status Sync(const SessionPtr& session) override;
  StorageUsage Usage() const override;

 private:
  struct Capture;

  // A session that has changed since its checkpoint.
  struct Pending {
    std::weak_ptr<SessionState> session;
    absl::Time since;
    absl::Time not_before;
  };

  Capture CaptureOf(const SessionPtr& session);
  absl::Status WriteTogether(absl::Span<const SessionPtr> sessions, bool is_last);
  // Describes a capture whose pages are on the disk.
  void Describe(Capture& capture);
  absl::Status Commit(std::vector<Capture>& captures, bool is_last);
  absl::Status Commit(const Catalogue::Change& change) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Unkeep(PageIds pages);
  // Makes sure that no crash can show a commit that failed, and releases its pages.
  absl::Status DiscardFailedCommits();
  // Frees the pages that only old or failed checkpoints hold. After an error some may be left.
  absl::Status ReplaceOldCheckpoints();
  static absl::Status FolderClosed() {
    return absl::UnavailableError("The state folder has been closed.");
  }

  // Moves some pages. True if that left more slots of this size, or there are `pages` already.
  absl::StatusOr<bool> Compact(int64_t page_bytes, int64_t pages);
  void AwaitReaders(PageIds pages);
  // Has the checkpoints name the new slots of the pages that moved, and frees the old ones.
  absl::Status CommitMoves() ABSL_EXCLUSIVE_LOCKS_REQUIRED(moving_);

  void Work();
  void WriteWhatIsDue(std::vector<Pending>& pending);
  // Takes an unclaimed session out of the pool and the host cache.
  void ParkOnDisk(SessionState& session);

  Engine& engine_;
  SessionStore& store_;
  const std::filesystem::path folder_;
  DiskSpace space_;
  const Report report_;

  absl::Mutex moving_;  // A checkpoint shares it, so that the slots that it names stay its pages'.
  // Until CommitMoves succeeds: pages that have moved, and the slots that they left.
  absl::flat_hash_set<PageId> moved_ ABSL_GUARDED_BY(moving_);
  std::vector<int64_t> vacated_ ABSL_GUARDED_BY(moving_);

  absl::Mutex mutex_;
  std::unique_ptr<Catalogue> catalogue_ ABSL_GUARDED_BY(mutex_);  // Null once it is closed.
  absl::flat_hash_map<std::string, Recovery::Restored> committed_ ABSL_GUARDED_BY(mutex_);
  // The pages of commits that failed, which a crash could still show, until another succeeds.
  absl::flat_hash_set<PageId> in_doubt_ ABSL_GUARDED_BY(mutex_);
  std::vector<std::string> expired_ ABSL_GUARDED_BY(mutex_);  // Their rows are yet to go.

  std::atomic<int64_t> checkpoints_ = 0;
  std::atomic<int64_t> failed_checkpoints_ = 0;
  // When the oldest change that no checkpoint has was noticed, by the store's clock.
  std::atomic<int64_t> oldest_change_nanos_ = absl::ToUnixNanos(absl::InfiniteFuture());
  absl::Notification destroyed_;
  std::thread worker_;
};

}  // namespace attnd

#endif  // ATTND_SERVER_STORAGE_CHECKPOINTER_H_
