#include "server/storage/migration.h"

#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "common/error_info.h"
#include "kernels/status_macros.h"
#include "server/storage/folder.h"

namespace attnd {
namespace {

namespace fs = std::filesystem;

constexpr char kMigratingSuffix[] = ".migrating";

bool IsForLackOfDisk(const absl::Status& status) {
  return GetErrorInfo(status).reason == "DISK_FAILED" ||
         absl::StrContains(status.message(), DiskSpace::kDiskIsFull);
}

}  // namespace

Migration::Migration(fs::path folder, Engine& engine, Checkpointer& checkpointer, bool may_leave,
                     format1::Report report)
    : folder_(std::move(folder)),
      engine_(engine),
      store_(engine.sessions()),
      checkpointer_(checkpointer),
      may_leave_(may_leave),
      report_(report) {}

absl::Status Migration::Run() {
  absl::Status migrated = MigrateAll();
  if (migrated.ok()) return migrated;
  std::vector<std::string> ids;
  for (const auto& [id, file] : uncommitted_) ids.push_back(id);
  // If this fails too, the next start finds out which were committed.
  if (store_.Delete(ids).ok()) SettleRenamed().IgnoreError();
  return migrated;
}

absl::Status Migration::MigrateAll() {
  ATTND_RETURN_IF_ERROR(SettleRenamed());
  ATTND_ASSIGN_OR_RETURN(const std::vector<fs::path> files, FilesIn(folder_));
  const std::vector<fs::path> snapshots = format1::ListSnapshots(files, report_);
  std::vector<std::string> outdated;
  for (const fs::path& file : snapshots) {
    if (!store_.Get(file.stem()).ok()) continue;
    outdated.push_back(file.stem());
    report_(absl::DataLossError(absl::StrCat(
        file.string(), " came after its session was migrated, so it replaces the checkpoint.")));
  }
  ATTND_RETURN_IF_ERROR(store_.Delete(outdated));
  for (const fs::path& file : snapshots) ATTND_RETURN_IF_ERROR(Load(file));
  return Commit();
}

absl::Status Migration::SettleRenamed() {
  ATTND_ASSIGN_OR_RETURN(const std::vector<fs::path> files, FilesIn(folder_));
  for (const fs::path& file : files) {
    const fs::path snapshot = folder_ / file.stem();
    if (file.extension() != kMigratingSuffix || !format1::IsSnapshotName(snapshot)) continue;
    const bool is_spent = store_.Get(snapshot.stem()).ok() || access(snapshot.c_str(), F_OK) == 0;
    if ((is_spent ? unlink(file.c_str()) : rename(file.c_str(), snapshot.c_str())) != 0) {
      return CannotUse(folder_, errno);
    }
  }
  return SyncFolder(folder_);
}

absl::Status Migration::Load(const fs::path& file) {
  const std::string id = file.stem();
  const std::string& replica = store_.options().replica;
  if (!absl::StartsWith(id, replica + ".")) {
    return LeaveOrRefuse(file, absl::StrCat("It is not of --replica ", replica, "."));
  }
  DetachedSession session;
  const auto adopt = [&]() -> absl::Status {
    if (session == nullptr) {
      ATTND_ASSIGN_OR_RETURN(session, format1::ReadSession(file, engine_, pages_));
      read_.push_back(session);
    }
    return store_.Adopt(*session, id).status();
  };
  absl::Status loaded = adopt();
  if (IsForLackOfDisk(loaded) && !uncommitted_.empty()) {
    ATTND_RETURN_IF_ERROR(Commit());
    loaded = adopt();
  }
  if (loaded.ok()) uncommitted_.emplace(id, file);
  if (loaded.ok() || absl::IsInternal(loaded)) return loaded;
  if (absl::IsInvalidArgument(loaded) && format1::SetAside(file, loaded, report_)) {
    return absl::OkStatus();
  }
  return LeaveOrRefuse(file, loaded.message());
}

absl::Status Migration::LeaveOrRefuse(const fs::path& file, absl::string_view why) {
  const absl::Status refusal = absl::FailedPreconditionError(absl::StrCat(
      "Cannot restore ", file.string(), ": ", why,
      may_leave_ ? " The file is kept, for a start that has room for it."
                 : " Start with the flags of the last run, or move the file away, with a copy of "
                   "any .pages and .piece files."));
  if (may_leave_) report_(refusal);
  return may_leave_ ? absl::OkStatus() : refusal;
}

absl::Status Migration::Commit() {
  std::vector<SessionPtr> sessions = store_.All();
  std::erase_if(sessions,
                [this](const SessionPtr& one) { return !uncommitted_.contains(one->id); });
  // The slow part comes first, while a kill would still leave the snapshots as they were.
  std::vector<PageId> pages;
  for (const SessionPtr& session : sessions) {
    const SessionStore::Locked locked(store_);
    for (const Layer& layer : session->layers) {
      pages.insert(pages.end(), layer.pages().begin(), layer.pages().end());
    }
  }
  if (!pages.empty()) ATTND_RETURN_IF_ERROR(engine_.WriteToDisk(pages, {}));
  for (const auto& [id, file] : uncommitted_) {
    const std::string renamed = file.string() + kMigratingSuffix;
    if (rename(file.c_str(), renamed.c_str()) != 0) return CannotUse(folder_, errno);
  }
  ATTND_RETURN_IF_ERROR(SyncFolder(folder_));
  absl::Status written;
  checkpointer_.Write(sessions, /*is_last=*/true,
                      [&](const SessionPtr&, const absl::Status& one) { written.Update(one); });
  ATTND_RETURN_IF_ERROR(written);
  uncommitted_.clear();
  pages_.Seal();
  ATTND_RETURN_IF_ERROR(SettleRenamed());
  ATTND_ASSIGN_OR_RETURN(const std::vector<fs::path> files, FilesIn(folder_));
  format1::RemoveUnneeded(files);
  return absl::OkStatus();
}

}  // namespace attnd
