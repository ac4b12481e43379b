#include "server/state_dir.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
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

absl::Status StateDir::Restore(Engine& engine) const {
  std::vector<fs::path> files;
  std::error_code error;
  for (fs::directory_iterator file(path_, error), end; !error && file != end;
       file.increment(error)) {
    files.push_back(file->path());
  }
  if (error) return CannotUse(path_, error.value());

  // No session joins the store until all are loaded, so that none expires while others are read.
  std::map<fs::path, DetachedSession> sessions;
  LoadedPages pages;
  std::vector<fs::path> spent;
  const std::string& replica = engine.sessions().options().replica;
  for (const fs::path& file : files) {
    if (absl::StrContains(file.filename().string(), absl::StrCat(kSavedSuffix, kDraftSuffix))) {
      report_(
          absl::DataLossError(absl::StrCat(file.string(), " was never finished, and is removed.")));
      spent.push_back(file);
    }
    const std::string id = file.stem().string();
    if (file.extension() != kSavedSuffix || !IsId(id)) continue;
    if (!absl::StartsWith(id, replica + ".")) {
      return CannotRestore(file, absl::StrCat("it is not of --replica ", replica, "."));
    }
    const absl::Status loaded = ReadFile(file, [&](ByteSource source) {
      ATTND_ASSIGN_OR_RETURN(DetachedSession session, rpc::RestoreSnapshot(engine, source, pages));
      sessions.emplace(file, std::move(session));
      return absl::OkStatus();
    });
    if (loaded.ok()) continue;
    if (absl::IsResourceExhausted(loaded) || absl::IsInternal(loaded) ||
        absl::IsPermissionDenied(loaded)) {
      return CannotRestore(file, loaded.message());
    }
    const std::string aside = file.string() + kDamagedSuffix;
    if (rename(file.c_str(), aside.c_str()) != 0) return CannotUse(path_, errno);
    report_(absl::DataLossError(absl::StrCat(loaded.message(), " The file is now ", aside, ".")));
  }
  for (const auto& [file, session] : sessions) {
    const absl::Status adopted = engine.sessions().Adopt(*session, file.stem()).status();
    if (!adopted.ok()) return CannotRestore(file, adopted.message());
    spent.push_back(file);
  }
  for (const fs::path& file : spent) {
    if (unlink(file.c_str()) != 0) return CannotUse(path_, errno);
  }
  return Sync();
}

absl::Status StateDir::Save(Engine& engine) const {
  // They are frozen together, so that none expires while others are written.
  ATTND_ASSIGN_OR_RETURN(const std::vector<DetachedSession> sessions, engine.FreezeAll());
  ATTND_ASSIGN_OR_RETURN(const std::string save, RandomToken());
  int64_t lost = 0;
  for (const DetachedSession& session : sessions) {
    const absl::Status saved = WriteFile(path_ / (session->id + kSavedSuffix), [&](ByteSink sink) {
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

absl::Status StateDir::Sync() const {
  return fsync(folder_.get()) == 0 ? absl::OkStatus() : CannotUse(path_, errno);
}

}  // namespace attnd
