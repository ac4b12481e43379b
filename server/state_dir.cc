#include "server/state_dir.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <system_error>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "common/text.h"
#include "kernels/status_macros.h"
#include "server/state/ids.h"
#include "server/storage/checkpointer.h"
#include "server/storage/folder.h"
#include "server/storage/format1.h"
#include "server/storage/migration.h"

namespace attnd {
namespace {

namespace fs = std::filesystem;

// The folders that it has to make are private. False, with errno, if it can't.
bool MakeFolders(const fs::path& path) {
  fs::path folder;
  for (const fs::path& name : path) {
    folder /= name;
    if (access(folder.c_str(), F_OK) == 0) continue;
    if (mkdir(folder.c_str(), S_IRWXU) != 0 && errno != EEXIST) return false;
  }
  return true;
}

// An empty, private file. False, with errno, if it can't be made.
bool MakeEmptyFile(const std::string& path) {
  const int flags = O_WRONLY | O_CREAT | O_NOFOLLOW | O_CLOEXEC;
  return FileDescriptor(open(path.c_str(), flags, S_IRUSR | S_IWUSR)).is_open();
}

bool IsChunk(const fs::path& file) { return PageFiles::ChunkOf(file).has_value(); }

// Half of the disk's room, or up to nine tenths if the pool and the host cache need that. It is
// never less than what is stored already.
int64_t DefaultStateBytes(const fs::path& folder, const std::vector<fs::path>& files,
                          const MemoryPlan& memory) {
  std::error_code unknown;
  const fs::space_info space = fs::space(folder, unknown);
  const int64_t to_migrate = (format1::BytesOf(files) + kTierChunkBytes - 1) / kTierChunkBytes;
  const int64_t held = (std::ranges::count_if(files, IsChunk) + to_migrate) * kTierChunkBytes;
  const int64_t room =
      held + static_cast<int64_t>(std::min<uintmax_t>(space.available, kDiskRangeBytes / 2));
  const int64_t bytes =
      std::clamp(memory.pool_bytes + memory.host_cache_bytes, room / 2, room / 10 * 9);
  return std::max({bytes - bytes % kTierChunkBytes, held, kTierChunkBytes});
}

}  // namespace

StateDir::StateDir(fs::path path, std::unique_ptr<FolderLock> lock, bool is_default,
                   ReportLoss report)
    : path_(std::move(path)),
      lock_(std::move(lock)),
      is_default_(is_default),
      report_(std::move(report)) {}

StateDir::StateDir(StateDir&&) noexcept = default;
StateDir& StateDir::operator=(StateDir&&) noexcept = default;
StateDir::~StateDir() = default;

absl::StatusOr<StateDir> StateDir::Open(const std::string& path, bool is_default,
                                        ReportLoss report) {
  if (rlimit size{}; getrlimit(RLIMIT_FSIZE, &size) == 0 && size.rlim_cur < kTierChunkBytes) {
    return absl::FailedPreconditionError(
        absl::StrCat("Cannot keep sessions in files of under ", FormatBytes(kTierChunkBytes),
                     ". Raise ulimit -f, or give --state-dir off to lose them at each stop."));
  }
  if (!MakeFolders(path)) return CannotUse(path, errno);
  std::unique_ptr<FolderLock> lock = FolderLock::Take(path);
  if (lock == nullptr) {
    if (errno != EWOULDBLOCK) return CannotUse(path, errno);
    return absl::AbortedError(absl::StrCat(
        "Cannot keep sessions in ", path,
        ": another server has it. Wait for that to end, or give --state-dir another folder."));
  }
  // Only a try shows that the folder takes files: root passes any check of its permissions.
  const std::string trial = fs::path(path) / ".attnd-trial";
  if (!MakeEmptyFile(trial) || unlink(trial.c_str()) != 0 ||
      (is_default && fchmod(lock->descriptor(), S_IRWXU) != 0)) {
    return CannotUse(path, errno);
  }
  return StateDir(path, std::move(lock), is_default, std::move(report));
}

absl::Status StateDir::Restore(Engine& engine, std::optional<int64_t> bytes,
                               absl::FunctionRef<absl::Status()> serve) {
  ATTND_ASSIGN_OR_RETURN(const std::vector<fs::path> files, FilesIn(path_));
  std::error_code missing;
  if ((fs::file_size(path_ / Catalogue::kFileName, missing) == 0 || missing) &&
      std::ranges::any_of(files, IsChunk)) {
    return absl::FailedPreconditionError(absl::StrCat(
        "Cannot restore the sessions in ", path_.string(), ": it has .chunk files, but its ",
        Catalogue::kFileName, " is missing or empty. Put that back, or remove them."));
  }
  ATTND_ASSIGN_OR_RETURN(std::unique_ptr<Catalogue> catalogue, Catalogue::Open(path_));
  ATTND_RETURN_IF_ERROR(SyncFolder(path_));
  engine.sessions().StopExpiry();
  checkpointer_ = std::make_unique<Checkpointer>(
      engine, path_, std::move(catalogue),
      std::min(bytes.value_or(DefaultStateBytes(path_, files, engine.memory())),
               kDiskRangeBytes / 2),
      report_);
  ATTND_ASSIGN_OR_RETURN(std::vector<Recovery::Damaged> damaged, checkpointer_->Load());
  for (const auto& [id, why] : damaged) report_(SessionLost(IsId(id) ? id : Quoted(id), why));
  for (const fs::path& file : files) {
    const std::optional<int64_t> chunk = PageFiles::ChunkOf(file);
    if (!chunk || SessionStore::Locked(engine.sessions()).pages.disk().HasChunk(*chunk)) continue;
    unlink(file.c_str());
  }
  absl::Status migrated = Migration(path_, engine, *checkpointer_, is_default_, report_).Run();
  if (!migrated.ok()) {
    if (checkpointer_->Close() && damaged.empty()) RemoveEmptyCatalogue();
    return migrated;
  }
  // A snapshot may have taken the place of a damaged checkpoint.
  std::erase_if(damaged, [&](const auto& one) { return engine.sessions().Get(one.id).ok(); });
  ATTND_RETURN_IF_ERROR(checkpointer_->Start(damaged));
  absl::Status started = serve();
  if (started.ok()) {
    engine.sessions().RestartExpiry();
  } else {
    Save(engine, [](const std::string& /*id*/) {}).IgnoreError();
  }
  return started;
}

absl::Status StateDir::Save(Engine& engine, absl::FunctionRef<void(const std::string&)> settled) {
  int64_t unsaved = 0;
  const auto note = [&](const SessionPtr& session, const absl::Status& saved) {
    if (!saved.ok()) {
      report_(SessionUnsaved(session->id, saved.message()));
      ++unsaved;
    }
    settled(session->id);
  };
  const absl::Status has_settled = engine.SettleAll([&](std::vector<SessionPtr> sessions) {
    {  // Should time run out, those that have nothing new to write are done.
      const SessionStore::Locked locked(engine.sessions());
      std::partition(sessions.begin(), sessions.end(), [](const SessionPtr& session) {
        return session->changes == session->saved_changes;
      });
    }
    checkpointer_->Write(sessions, /*is_last=*/true, note);
  });
  if (checkpointer_->Close() && unsaved == 0) RemoveEmptyCatalogue();
  ATTND_RETURN_IF_ERROR(has_settled);
  if (unsaved == 0) return absl::OkStatus();
  return absl::DataLossError(absl::StrCat(unsaved, " of the sessions could not be saved."));
}

void StateDir::RemoveEmptyCatalogue() const {
  for (const fs::path& file : FilesIn(path_).value_or(std::vector<fs::path>())) {
    if (IsChunk(file) || file.filename() == DiskSpace::kReserveName) unlink(file.c_str());
  }
  // A log that is left has changes that the catalogue itself lacks.
  const fs::path catalogue = path_ / Catalogue::kFileName;
  if (SyncFolder(path_).ok() && access((catalogue.string() + "-wal").c_str(), F_OK) != 0) {
    unlink(catalogue.c_str());
  }
}

}  // namespace attnd
