// The folder in which sessions wait out a restart, a snapshot each.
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
#include "kernels/file_descriptor.h"
#include "server/engine/engine.h"

namespace attnd {

class StateDir {
 public:
  // Hears of each session that is lost, with the reason.
  using ReportLoss = std::function<void(const absl::Status&)>;

  // Makes the folder if need be, and keeps other servers out of it.
  static absl::StatusOr<StateDir> Open(const std::string& path, ReportLoss report);

  // Loads the sessions, and sets damaged files aside. It is an error if this engine can't hold them
  // all, which is mended by starting again with other flags. Then it calls `serve`, which must have
  // served nothing if it fails. After any error, the snapshots are still there.
  absl::Status Restore(Engine& engine, absl::FunctionRef<absl::Status()> serve) const;
  // Saves as many sessions as it can. The engine must take no more steps.
  absl::Status Save(Engine& engine) const;

 private:
  StateDir(std::filesystem::path path, FileDescriptor folder, ReportLoss report);

  // The snapshots. It removes the drafts that an earlier server left.
  absl::StatusOr<std::vector<std::filesystem::path>> List() const;
  // Gives those of them that are now sessions.
  absl::StatusOr<std::vector<std::filesystem::path>> Load(Engine& engine) const;
  // Makes the folder's changes last.
  absl::Status Sync() const;

  std::filesystem::path path_;
  FileDescriptor folder_;
  ReportLoss report_;
};

}  // namespace attnd

#endif  // ATTND_SERVER_STATE_DIR_H_
