// The folder in which sessions wait out a restart, a snapshot each. The pages that forks share
// are in page files beside them.
//
// A snapshot is removed before its session takes another step. So after a crash there is none, and
// a client finds its session gone, and never as it was at some earlier time. A draft stands for a
// session that is on its way in or out, so that the next server can say which were lost.
//
// Thread safety: none.

#ifndef ATTND_SERVER_STATE_DIR_H_
#define ATTND_SERVER_STATE_DIR_H_

#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "kernels/types/file_descriptor.h"
#include "server/engine/engine.h"

namespace attnd {

// The report of a loss.
absl::Status SessionLost(const std::string& id, absl::string_view why);

class StateDir {
 public:
  // Hears of each session that is lost, or is left in the folder, with the reason.
  using ReportLoss = std::function<void(const absl::Status&)>;

  // Makes the folder if need be, and keeps other servers out of it. Aborted if one has it now. The
  // default folder is the server's alone, so it is made private even if it exists.
  static absl::StatusOr<StateDir> Open(const std::string& path, bool is_default, ReportLoss report);

  // Loads the sessions, newest first, and sets damaged files aside. One that this engine can't hold
  // stays in the default folder for a later start, and in any other is an error. Then it calls
  // `serve`, which must have served nothing if it fails. After any error, the snapshots are still
  // there.
  absl::Status Restore(Engine& engine, absl::FunctionRef<absl::Status()> serve) const;
  // Closes the engine, and saves as many sessions as it can, each as soon as no step is writing to
  // it. `settled` hears the id of each that has been saved, or reported as lost.
  absl::Status Save(Engine& engine, absl::FunctionRef<void(const std::string&)> settled) const;
  // Lets another server have the folder, even while a forked child holds a copy of its descriptor.
  void Unlock() const;

 private:
  StateDir(std::filesystem::path path, FileDescriptor folder, bool is_default, ReportLoss report);

  // The snapshots, newest first. It removes the drafts that an earlier server left.
  absl::StatusOr<std::vector<std::filesystem::path>> List() const;
  // Gives those of them that are now sessions.
  absl::StatusOr<std::vector<std::filesystem::path>> Load(Engine& engine) const;
  // Removes the page files and the pieces that no snapshot in the folder needs.
  void RemoveUnneeded() const;
  // For a snapshot that is whole, but that this server can't take.
  absl::Status KeepOrRefuse(const std::filesystem::path& file, absl::string_view why) const;
  // Makes the folder's changes last.
  absl::Status Sync() const;

  std::filesystem::path path_;
  FileDescriptor folder_;
  bool is_default_;
  ReportLoss report_;
};

}  // namespace attnd

#endif  // ATTND_SERVER_STATE_DIR_H_
