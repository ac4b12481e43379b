// Turns the snapshots of a format 1 state folder into checkpoints.
//
// A server of format 1 may run in the folder between two tries, and change or delete any session
// whose snapshot it finds. So a session is never both catalogued and under its snapshot's name: the
// file is renamed before the commit, and removed after it.
//
// Sessions are committed all together, so that a start which fails leaves the folder as it was.
// Only when the disk is full are those that have been read committed early, to free their files'
// room.
//
// Thread safety: none.

#ifndef ATTND_SERVER_STORAGE_MIGRATION_H_
#define ATTND_SERVER_STORAGE_MIGRATION_H_

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "server/engine/engine.h"
#include "server/state/page_marks.h"
#include "server/storage/checkpointer.h"
#include "server/storage/format1.h"

namespace attnd {

class Migration {
 public:
  // The checkpointer must have loaded its sessions, and none may expire meanwhile. A session that
  // the engine can't hold is an error, unless it `may_leave` that for a later start.
  Migration(std::filesystem::path folder, Engine& engine, Checkpointer& checkpointer,
            bool may_leave, format1::Report report);

  // After an error the engine has only sessions that are catalogued.
  absl::Status Run();

 private:
  absl::Status MigrateAll();
  // Removes the renamed files whose sessions were committed, and gives the others their names back.
  absl::Status SettleRenamed();
  absl::Status Load(const std::filesystem::path& file);
  absl::Status LeaveOrRefuse(const std::filesystem::path& file, absl::string_view why);
  absl::Status Commit();

  const std::filesystem::path folder_;
  Engine& engine_;
  SessionStore& store_;
  Checkpointer& checkpointer_;
  const bool may_leave_;
  const format1::Report report_;

  LoadedPages pages_;
  std::vector<DetachedSession> read_;  // One that the store refuses still has pages in `pages_`.
  std::map<std::string, std::filesystem::path> uncommitted_;  // Their files, by id.
};

}  // namespace attnd

#endif  // ATTND_SERVER_STORAGE_MIGRATION_H_
