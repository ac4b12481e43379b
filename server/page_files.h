// The files of a state folder that hold the pages which forks share, so that each is written once.
//
// A page file is nothing but parts of pages, back to back. Each fork's own file says where its
// parts lie, and has a checksum for each. So damage costs only the forks that hold the damaged
// page.
//
// Thread safety: none.

#ifndef ATTND_SERVER_PAGE_FILES_H_
#define ATTND_SERVER_PAGE_FILES_H_

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "absl/strings/cord.h"
#include "server/engine/engine.h"
#include "server/pieced_file.h"
#include "server/rpc/snapshot.h"

namespace attnd {

// The save that wrote this, if it has the name of a page file.
std::optional<std::string> SaveOfPageFile(const std::filesystem::path& file);

// For the sessions of one save, which must keep their pages until it ends.
class PageFileWriter {
 public:
  PageFileWriter(Engine& engine, std::filesystem::path folder, std::string save)
      : engine_(engine), folder_(std::move(folder)), save_(std::move(save)) {}

  // A page counts as shared once two sessions that hold it have been noted.
  void Note(const SessionState& session);
  // Puts the session's shared pages that are in no file yet in a new one. Gives the places for
  // WriteSnapshot, or none if the session shares nothing.
  absl::StatusOr<std::vector<rpc::PartPlace>> WriteShared(const SessionState& session);

 private:
  // A page's mark, and the part's offset in the page.
  using Part = std::pair<int64_t, int64_t>;

  Engine& engine_;
  const std::filesystem::path folder_;
  const std::string save_;
  absl::flat_hash_map<int64_t, int64_t> holders_;  // By mark.
  absl::flat_hash_map<Part, rpc::PartPlace> written_;
  int64_t files_ = 0;
};

class PageFileReader {
 public:
  explicit PageFileReader(std::filesystem::path folder) : folder_(std::move(folder)) {}

  // InvalidArgument if the part is missing or damaged.
  absl::StatusOr<absl::Cord> Read(const std::string& save, const rpc::PartPlace& place,
                                  int64_t bytes);

 private:
  const std::filesystem::path folder_;
  std::optional<PieceReader> last_file_;
};

}  // namespace attnd

#endif  // ATTND_SERVER_PAGE_FILES_H_
