// The SQLite database in which a state folder lists its sessions' checkpoints, and the checksums of
// their pages. docs/state-folder.md has its tables.
//
// Thread safety: none.

#ifndef ATTND_SERVER_STORAGE_CATALOGUE_H_
#define ATTND_SERVER_STORAGE_CATALOGUE_H_

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"

struct sqlite3;

namespace attnd {

class Catalogue {
 public:
  static constexpr char kFileName[] = "catalogue.db";

  struct Row {
    std::string id;
    std::string checkpoint;
    bool is_intact = true;
  };
  struct PageRow {
    int64_t slot = 0;
    int64_t bytes = 0;
    uint64_t checksum = 0;
  };
  // Says that a session's checkpoint was the last of it when its server stopped.
  struct Stop {
    std::optional<absl::Duration> unclaimed_for;
  };

  struct Contents {
    std::vector<Row> sessions;
    absl::flat_hash_map<int64_t, uint64_t> checksums;  // By slot.
    absl::flat_hash_map<std::string, Stop> stops;      // By id.
  };

  struct Change {
    std::vector<Row> sessions;
    std::vector<PageRow> pages;
    std::vector<std::string> removed;
    absl::flat_hash_map<std::string, Stop> stops;
    bool clears_stops = false;
    // Writes to the log even if no row changes, and so over what a failed commit left there.
    bool always_writes = false;
  };

  // Frees some of the disk, or else gives false.
  using FreeRoom = absl::FunctionRef<bool()>;

  // Makes one if the folder has none.
  static absl::StatusOr<std::unique_ptr<Catalogue>> Open(const std::filesystem::path& folder);
  ~Catalogue();

  absl::StatusOr<Contents> Read();
  // A row that is missing is not intact.
  absl::StatusOr<Row> ReadSession(const std::string& id);
  // All or nothing, and on the disk when it returns. After an error a crash may show either.
  absl::Status Commit(const Change& change, FreeRoom free_room);

 private:
  class Statement;

  explicit Catalogue(std::filesystem::path file) : file_(std::move(file)) {}

  absl::Status SetUp();
  absl::Status Apply(const Change& change);
  absl::Status Execute(const char* sql);
  absl::StatusOr<int64_t> NumberOf(const char* sql);
  // SQLite's last error.
  absl::Status Failure();

  const std::filesystem::path file_;
  sqlite3* database_ = nullptr;
  bool is_disk_full_ = false;  // At the last failure.
};

}  // namespace attnd

#endif  // ATTND_SERVER_STORAGE_CATALOGUE_H_
