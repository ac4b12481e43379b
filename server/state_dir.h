// The folder that is an engine's disk tier, and in which its sessions outlast the process.
// docs/state-folder.md describes its files.
//
// Thread safety: none.

#ifndef ATTND_SERVER_STATE_DIR_H_
#define ATTND_SERVER_STATE_DIR_H_

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "server/engine/engine.h"
#include "server/folder_lock.h"

namespace attnd {

class Checkpointer;

class StateDir {
 public:
  // Hears of each session that is lost or left in the folder, and of checkpoints that fail.
  using ReportLoss = std::function<void(const absl::Status&)>;

  // Makes the folder if need be, and keeps other servers out of it. Aborted if one has it now. The
  // default folder is the server's alone, so it is made private even if it exists.
  static absl::StatusOr<StateDir> Open(const std::string& path, bool is_default, ReportLoss report);

  StateDir(StateDir&&) noexcept;
  StateDir& operator=(StateDir&&) noexcept;
  ~StateDir();

  // Gives an engine that has no session those of the folder, whose pages it reads when they are
  // used, and keeps checkpoints from then on. The engine must outlive this. Pages may take `bytes`,
  // which by default follow the disk's room. It then calls `serve`, which must have served nothing
  // if it fails. After any error, the sessions are still there.
  absl::Status Restore(Engine& engine, std::optional<int64_t> bytes,
                       absl::FunctionRef<absl::Status()> serve);
  // Closes the engine, and writes what is new of each session as soon as no step is writing to it.
  // `settled` hears the id of each that has been saved, or reported as unsaved.
  absl::Status Save(Engine& engine, absl::FunctionRef<void(const std::string&)> settled);
  // Lets another server have the folder.
  void Unlock() const { lock_->Release(); }

 private:
  StateDir(std::filesystem::path path, std::unique_ptr<FolderLock> lock, bool is_default,
           ReportLoss report);

  // Leaves nothing behind of a folder that has no session.
  void RemoveEmptyCatalogue() const;

  std::filesystem::path path_;
  std::unique_ptr<FolderLock> lock_;
  bool is_default_;
  ReportLoss report_;
  std::unique_ptr<Checkpointer> checkpointer_;
};

}  // namespace attnd

#endif  // ATTND_SERVER_STATE_DIR_H_
