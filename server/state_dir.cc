#include "server/state_dir.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <fstream>
#include <map>
#include <system_error>
#include <utility>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "common/file.h"
#include "kernels/status_macros.h"
#include "server/rpc/snapshot.h"
#include "server/state/ids.h"
#include "server/state/save_order.h"

namespace attnd {
namespace {

namespace fs = std::filesystem;

constexpr char kSavedSuffix[] = ".session";
constexpr char kDamagedSuffix[] = ".damaged";

absl::Status CannotUse(const fs::path& path, int error) {
  return absl::FailedPreconditionError(absl::StrCat(
      "Cannot use --state-dir ", path.string(), ": ",
      error == EWOULDBLOCK ? "another server has it" : std::generic_category().message(error),
      "."));
}

absl::Status CannotRestore(const fs::path& file, absl::string_view why) {
  return absl::FailedPreconditionError(
      absl::StrCat("Cannot restore ", file.string(), ": ", why,
                   " Start with the flags of the last run, or move the file away."));
}

bool IsSnapshotName(const fs::path& file) {
  return file.extension() == kSavedSuffix && IsId(file.stem().string());
}

absl::StatusOr<DetachedSession> ReadSession(const fs::path& file, Engine& engine,
                                            LoadedPages& pages) {
  // To open a pipe would wait for ever.
  if (std::error_code unknown; !fs::is_regular_file(file, unknown)) {
    return absl::InvalidArgumentError(absl::StrCat(file.string(), " is not a regular file."));
  }
  ATTND_RETURN_IF_ERROR(ReadFile(file, rpc::VerifySnapshot));
  DetachedSession session;
  ATTND_RETURN_IF_ERROR(ReadFile(file, [&](ByteSource source) {
    ATTND_ASSIGN_OR_RETURN(session, rpc::RestoreSnapshot(engine, source, pages));
    return absl::OkStatus();
  }));
  return session;
}

}  // namespace

StateDir::StateDir(fs::path path, FileDescriptor folder, ReportLoss report)
    : path_(std::move(path)), folder_(std::move(folder)), report_(std::move(report)) {}

absl::StatusOr<StateDir> StateDir::Open(const std::string& path, ReportLoss report) {
  std::error_code error;
  // A file's name is its session's id, which is all that it takes to use the session.
  if (fs::create_directories(path, error)) fs::permissions(path, fs::perms::owner_all, error);
  if (error) return CannotUse(path, error.value());
  FileDescriptor folder(open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (!folder.is_open() || access(path.c_str(), W_OK) != 0 ||
      flock(folder.get(), LOCK_EX | LOCK_NB) != 0) {
    return CannotUse(path, errno);
  }
  return StateDir(path, std::move(folder), std::move(report));
}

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
  Sync().IgnoreError();
  return started;
}

absl::Status StateDir::Save(Engine& engine) const {
  ATTND_ASSIGN_OR_RETURN(std::vector<DetachedSession> sessions, engine.FreezeAll());
  ATTND_ASSIGN_OR_RETURN(const std::string save, RandomToken());
  SortForSaving(sessions);
  const auto file_of = [this](const DetachedSession& session) {
    return path_ / (session->id + kSavedSuffix);
  };
  for (const DetachedSession& session : sessions) {
    const std::ofstream draft(DraftOf(file_of(session)));
  }
  int64_t lost = 0;
  for (const DetachedSession& session : sessions) {
    const absl::Status saved = WriteFile(file_of(session), [&](ByteSink sink) {
      return rpc::WriteSnapshot(engine, *session, sink, save);
    });
    if (saved.ok()) continue;
    report_(
        absl::DataLossError(absl::StrCat("Session ", session->id, " is lost. ", saved.message())));
    ++lost;
  }
  ATTND_RETURN_IF_ERROR(Sync());
  if (lost == 0) return absl::OkStatus();
  return absl::DataLossError(absl::StrCat(lost, " of the sessions could not be saved."));
}

absl::StatusOr<std::vector<fs::path>> StateDir::List() const {
  std::vector<fs::path> files;
  std::error_code error;
  for (fs::directory_iterator entry(path_, error), end; !error && entry != end;
       entry.increment(error)) {
    const fs::path& file = entry->path();
    if (IsSnapshotName(file)) files.push_back(file);
    const fs::path unfinished = FileOfDraft(file).value_or("");
    if (!IsSnapshotName(unfinished)) continue;
    if (unlink(file.c_str()) != 0) return CannotUse(path_, errno);
    report_(absl::DataLossError(
        absl::StrCat("Session ", unfinished.stem().string(),
                     " is lost. The last server ended before it had saved it.")));
  }
  if (error) return CannotUse(path_, error.value());
  return files;
}

absl::StatusOr<std::vector<fs::path>> StateDir::Load(Engine& engine) const {
  ATTND_ASSIGN_OR_RETURN(const std::vector<fs::path> files, List());
  // No session joins the store until all are read, so that none expires meanwhile.
  std::map<fs::path, DetachedSession> sessions;
  LoadedPages pages;
  const std::string& replica = engine.sessions().options().replica;
  for (const fs::path& file : files) {
    if (!absl::StartsWith(file.stem().string(), replica + ".")) {
      return CannotRestore(file, absl::StrCat("it is not of --replica ", replica, "."));
    }
    const absl::StatusOr<DetachedSession> session = ReadSession(file, engine, pages);
    if (session.ok()) {
      sessions.emplace(file, *session);
      continue;
    }
    const absl::Status& why = session.status();
    if (absl::IsResourceExhausted(why) || absl::IsInternal(why) || absl::IsPermissionDenied(why)) {
      return CannotRestore(file, why.message());
    }
    const std::string aside = file.string() + kDamagedSuffix;
    if (rename(file.c_str(), aside.c_str()) != 0) return CannotUse(path_, errno);
    report_(absl::DataLossError(absl::StrCat(why.message(), " The file is now ", aside, ".")));
  }
  std::vector<fs::path> loaded;
  for (const auto& [file, session] : sessions) {
    const absl::Status adopted = engine.sessions().Adopt(*session, file.stem()).status();
    if (!adopted.ok()) return CannotRestore(file, adopted.message());
    loaded.push_back(file);
  }
  return loaded;
}

absl::Status StateDir::Sync() const {
  return fsync(folder_.get()) == 0 ? absl::OkStatus() : CannotUse(path_, errno);
}

}  // namespace attnd
