#include "server/state_dir.h"

#include <fcntl.h>
#include <sys/file.h>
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
#include "server/storage/format1.h"

namespace attnd {
namespace {

namespace fs = std::filesystem;

absl::Status CannotUse(const fs::path& path, int error) {
  return absl::FailedPreconditionError(absl::StrCat(
      "Cannot keep sessions in ", path.string(), ": ", std::generic_category().message(error),
      ". Give --state-dir another folder, or off to lose them at each stop."));
}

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

absl::StatusOr<std::vector<fs::path>> FilesIn(const fs::path& folder) {
  std::vector<fs::path> files;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error), end; !error && entry != end;
       entry.increment(error)) {
    files.push_back(entry->path());
  }
  if (error) return CannotUse(folder, error.value());
  return files;
}

bool IsChunk(const fs::path& file) { return PageFiles::ChunkOf(file).has_value(); }

// Half of the disk's room, or up to nine tenths if the pool and the host cache need that.
int64_t DefaultStateBytes(const fs::path& folder, const std::vector<fs::path>& files,
                          const MemoryPlan& memory) {
  std::error_code unknown;
  const fs::space_info space = fs::space(folder, unknown);
  const int64_t held = std::ranges::count_if(files, IsChunk) * kTierChunkBytes;
  const int64_t room =
      held + static_cast<int64_t>(std::min<uintmax_t>(space.available, kDiskRangeBytes / 2));
  const int64_t bytes =
      std::clamp(memory.pool_bytes + memory.host_cache_bytes, room / 2, room / 10 * 9);
  return std::max({bytes - bytes % kTierChunkBytes, held, kTierChunkBytes});
}

}  // namespace

StateDir::StateDir(fs::path path, FileDescriptor folder, bool is_default, ReportLoss report)
    : path_(std::move(path)),
      folder_(std::move(folder)),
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
  FileDescriptor folder(open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (!folder.is_open()) return CannotUse(path, errno);
  if (flock(folder.get(), LOCK_EX | LOCK_NB) != 0) {
    if (errno != EWOULDBLOCK) return CannotUse(path, errno);
    return absl::AbortedError(absl::StrCat(
        "Cannot keep sessions in ", path,
        ": another server has it. Wait for that to end, or give --state-dir another folder."));
  }
  // Only a try shows that the folder takes files: root passes any check of its permissions.
  const std::string trial = fs::path(path) / ".attnd-trial";
  if (!MakeEmptyFile(trial) || unlink(trial.c_str()) != 0 ||
      (is_default && fchmod(folder.get(), S_IRWXU) != 0)) {
    return CannotUse(path, errno);
  }
  return StateDir(path, std::move(folder), is_default, std::move(report));
}

void StateDir::Unlock() const { flock(folder_.get(), LOCK_UN); }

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
  ATTND_RETURN_IF_ERROR(Sync());
  checkpointer_ = std::make_unique<Checkpointer>(
      engine, path_, std::move(catalogue),
      std::min(bytes.value_or(DefaultStateBytes(path_, files, engine.memory())),
               kDiskRangeBytes / 2),
      report_);
  ATTND_ASSIGN_OR_RETURN(const std::vector<Recovery::Damaged> damaged, checkpointer_->Load());
  for (const auto& [id, why] : damaged) report_(SessionLost(IsId(id) ? id : Quoted(id), why));
  for (const fs::path& file : files) {
    const std::optional<int64_t> chunk = PageFiles::ChunkOf(file);
    if (!chunk || SessionStore::Locked(engine.sessions()).pages.disk().HasChunk(*chunk)) continue;
    unlink(file.c_str());
  }
  ATTND_RETURN_IF_ERROR(Migrate(engine, files));
  ATTND_RETURN_IF_ERROR(checkpointer_->Start(damaged));
  absl::Status started = serve();
  if (!started.ok()) Save(engine, [](const std::string& /*id*/) {}).IgnoreError();
  return started;
}

absl::Status StateDir::Migrate(Engine& engine, const std::vector<fs::path>& files) {
  ATTND_ASSIGN_OR_RETURN(const std::vector<fs::path> loaded,
                         format1::Load(files, engine, /*may_leave=*/is_default_, report_));
  if (!loaded.empty()) {
    absl::Status written;
    checkpointer_->Write(engine.sessions().All(), /*is_last=*/true,
                         [&](const SessionPtr&, const absl::Status& one) { written.Update(one); });
    ATTND_RETURN_IF_ERROR(written);
    // A file that outlived its session's deletion would bring it back.
    for (const fs::path& file : loaded) {
      if (unlink(file.c_str()) != 0) return CannotUse(path_, errno);
    }
    ATTND_RETURN_IF_ERROR(Sync());
  }
  ATTND_ASSIGN_OR_RETURN(const std::vector<fs::path> left, FilesIn(path_));
  format1::RemoveUnneeded(left);
  return absl::OkStatus();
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
  if (Sync().ok() && access((catalogue.string() + "-wal").c_str(), F_OK) != 0) {
    unlink(catalogue.c_str());
  }
}

absl::Status StateDir::Sync() const {
  return fsync(folder_.get()) == 0 ? absl::OkStatus() : CannotUse(path_, errno);
}

}  // namespace attnd
