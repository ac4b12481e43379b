#include "server/state_dir.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <limits>
#include <optional>
#include <set>
#include <system_error>
#include <utility>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "common/file.h"
#include "common/text.h"
#include "kernels/status_macros.h"
#include "server/page_files.h"
#include "server/pieced_file.h"
#include "server/rpc/snapshot.h"
#include "server/state/ids.h"
#include "server/state/save_order.h"

namespace attnd {
namespace {

namespace fs = std::filesystem;

constexpr char kSavedSuffix[] = ".session";
constexpr char kDamagedSuffix[] = ".damaged";
// Under a lower limit on the size of files, a session would take too many pieces.
constexpr int64_t kLeastFileSizeLimit = 4 * kKiB;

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

void MakePrivate(const fs::path& file) {
  std::error_code ignored;  // It may be another user's, or on a disk that has no permissions.
  if (fs::is_symlink(file, ignored)) return;
  fs::permissions(file, fs::perms::group_all | fs::perms::others_all, fs::perm_options::remove,
                  ignored);
}

bool IsSnapshotName(const fs::path& file) {
  return file.extension() == kSavedSuffix && IsId(file.stem().string());
}

bool IsSnapshotOrDamaged(const fs::path& file) {
  return IsSnapshotName(file.extension() == kDamagedSuffix ? file.stem() : file);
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

absl::StatusOr<DetachedSession> ReadSession(const fs::path& file, Engine& engine,
                                            LoadedPages& pages) {
  ATTND_RETURN_IF_ERROR(ReadPieces(file, rpc::VerifySnapshot));
  PageFileReader page_files(file.parent_path());
  DetachedSession session;
  ATTND_RETURN_IF_ERROR(ReadPieces(file, [&](ByteSource source) {
    ATTND_ASSIGN_OR_RETURN(session,
                           rpc::RestoreSnapshot(engine, source, pages, [&](const auto&... part) {
                             return page_files.Read(part...);
                           }));
    return absl::OkStatus();
  }));
  return session;
}

absl::Status WriteSession(const fs::path& file, Engine& engine, const SessionState& session,
                          const std::string& save, PageFileWriter& page_files) {
  ATTND_ASSIGN_OR_RETURN(const std::vector<rpc::PartPlace> places, page_files.WriteShared(session));
  return WritePieces(
      file, [&](ByteSink sink) { return rpc::WriteSnapshot(engine, session, sink, save, places); });
}

}  // namespace

absl::Status SessionLost(const std::string& id, absl::string_view why) {
  return absl::DataLossError(absl::StrCat("Session ", id, " is lost. ", why));
}

StateDir::StateDir(fs::path path, FileDescriptor folder, bool is_default, ReportLoss report)
    : path_(std::move(path)),
      folder_(std::move(folder)),
      is_default_(is_default),
      report_(std::move(report)) {}

absl::StatusOr<StateDir> StateDir::Open(const std::string& path, bool is_default,
                                        ReportLoss report) {
  if (FileSizeLimit() < kLeastFileSizeLimit) {
    return absl::FailedPreconditionError(
        "Cannot keep sessions in files of under 4 KiB. Raise ulimit -f, or give --state-dir off to "
        "lose them at each stop.");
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

absl::Status StateDir::Restore(Engine& engine, absl::FunctionRef<absl::Status()> serve) const {
  ATTND_ASSIGN_OR_RETURN(const std::vector<fs::path> loaded, Load(engine));
  absl::Status started = [&] {
    for (const fs::path& file : loaded) {
      if (rename(file.c_str(), DraftOf(file).c_str()) != 0) return CannotUse(path_, errno);
    }
    ATTND_RETURN_IF_ERROR(Sync());
    return serve();
  }();
  for (const fs::path& file : loaded) {
    const std::string draft = DraftOf(file);
    started.ok() ? unlink(draft.c_str()) : rename(draft.c_str(), file.c_str());
  }
  if (started.ok()) RemoveUnneeded();
  Sync().IgnoreError();
  return started;
}

absl::Status StateDir::Save(Engine& engine,
                            absl::FunctionRef<void(const std::string&)> settled) const {
  engine.Close();
  ATTND_ASSIGN_OR_RETURN(const std::string save, RandomToken());
  const auto file_of = [this](const std::string& id) { return path_ / (id + kSavedSuffix); };
  MakeFolders(path_);  // A cleaner may have removed it, since it was empty.
  const std::vector<SessionInfo> listed =
      engine.sessions().List("", std::numeric_limits<int64_t>::max());
  for (const SessionInfo& session : listed) MakeEmptyFile(DraftOf(file_of(session.id)));

  // The files name pages by their place in the pool, so none may be reused until all are written.
  std::vector<DetachedSession> written;
  PageFileWriter page_files(engine, path_, save);
  int64_t lost = 0;
  ATTND_RETURN_IF_ERROR(engine.FreezeAll([&](std::vector<DetachedSession> sessions) {
    SortForSaving(sessions);
    for (const DetachedSession& session : sessions) page_files.Note(*session);
    for (const DetachedSession& session : sessions) {
      const absl::Status saved =
          WriteSession(file_of(session->id), engine, *session, save, page_files);
      if (!saved.ok()) {
        report_(SessionLost(session->id, saved.message()));
        ++lost;
      }
      settled(written.emplace_back(session)->id);
    }
  }));
  // A draft that is left is of a session that was deleted meanwhile.
  for (const SessionInfo& session : listed) unlink(DraftOf(file_of(session.id)).c_str());
  ATTND_RETURN_IF_ERROR(Sync());
  if (lost == 0) return absl::OkStatus();
  return absl::DataLossError(absl::StrCat(lost, " of the sessions could not be saved."));
}

absl::StatusOr<std::vector<fs::path>> StateDir::List() const {
  ATTND_ASSIGN_OR_RETURN(const std::vector<fs::path> all, FilesIn(path_));
  std::vector<fs::path> files;
  for (const fs::path& file : all) {
    if (IsSnapshotOrDamaged(file)) MakePrivate(file);
    if (IsSnapshotName(file)) files.push_back(file);
    const fs::path unfinished = FileOfDraft(file).value_or("");
    if (!IsSnapshotName(unfinished)) continue;
    if (unlink(file.c_str()) != 0) return CannotUse(path_, errno);
    report_(SessionLost(unfinished.stem(), "The last server ended before it had saved it."));
  }
  std::error_code error;
  std::ranges::sort(files, std::greater(),
                    [&error](const fs::path& file) { return fs::last_write_time(file, error); });
  return files;
}

absl::StatusOr<std::vector<fs::path>> StateDir::Load(Engine& engine) const {
  ATTND_ASSIGN_OR_RETURN(const std::vector<fs::path> files, List());
  // No session joins the store until all are read, so that none expires meanwhile.
  std::vector<std::pair<fs::path, DetachedSession>> sessions;
  LoadedPages pages;
  const std::string& replica = engine.sessions().options().replica;
  for (const fs::path& file : files) {
    if (!absl::StartsWith(file.stem().string(), replica + ".")) {
      ATTND_RETURN_IF_ERROR(
          KeepOrRefuse(file, absl::StrCat("It is not of --replica ", replica, ".")));
      continue;
    }
    const absl::StatusOr<DetachedSession> session = ReadSession(file, engine, pages);
    if (session.ok()) {
      sessions.emplace_back(file, *session);
      continue;
    }
    const absl::Status& why = session.status();
    if (absl::IsInternal(why)) return why;
    if (!absl::IsInvalidArgument(why)) {
      ATTND_RETURN_IF_ERROR(KeepOrRefuse(file, why.message()));
      continue;
    }
    const std::string aside = file.string() + kDamagedSuffix;
    if (rename(file.c_str(), aside.c_str()) != 0) return CannotUse(path_, errno);
    report_(absl::DataLossError(absl::StrCat(why.message(), " The file is now ", aside, ".")));
  }
  std::vector<fs::path> loaded;
  for (const auto& [file, session] : sessions) {
    const absl::Status adopted = engine.sessions().Adopt(*session, file.stem()).status();
    if (adopted.ok()) {
      loaded.push_back(file);
    } else {
      ATTND_RETURN_IF_ERROR(KeepOrRefuse(file, adopted.message()));
    }
  }
  return loaded;
}

void StateDir::RemoveUnneeded() const {
  const std::vector<fs::path> files = FilesIn(path_).value_or(std::vector<fs::path>());
  std::set<fs::path> snapshots;
  std::set<std::string> saves;
  for (const fs::path& file : files) {
    if (!IsSnapshotOrDamaged(file)) continue;
    snapshots.insert(IsSnapshotName(file) ? file : path_ / file.stem());
    const absl::Status read = ReadPieces(file, [&saves](ByteSource source) {
      ATTND_ASSIGN_OR_RETURN(std::string save, rpc::SaveNeededBy(source));
      saves.insert(std::move(save));
      return absl::OkStatus();
    });
    if (!read.ok() && !absl::IsInvalidArgument(read)) return;  // It could need any page file.
  }
  for (const fs::path& file : files) {
    const fs::path whole = FileOfPiece(FileOfDraft(file).value_or(file));
    const std::optional<std::string> save = SaveOfPageFile(whole);
    if (save ? !saves.contains(*save) : IsSnapshotName(whole) && !snapshots.contains(whole)) {
      unlink(file.c_str());
    }
  }
}

absl::Status StateDir::KeepOrRefuse(const fs::path& file, absl::string_view why) const {
  const std::string cause = absl::StrCat("Cannot restore ", file.string(), ": ", why);
  if (!is_default_) {
    return absl::FailedPreconditionError(
        absl::StrCat(cause,
                     " Start with the flags of the last run, or move the file away, with a copy of "
                     "any .pages and .piece files."));
  }
  report_(absl::FailedPreconditionError(
      absl::StrCat(cause, " The file is kept, for a start that has room for it.")));
  return absl::OkStatus();
}

absl::Status StateDir::Sync() const {
  return fsync(folder_.get()) == 0 ? absl::OkStatus() : CannotUse(path_, errno);
}

}  // namespace attnd
