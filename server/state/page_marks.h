// How forks that are saved one by one come to share their pages again.
//
// Each is saved with a mark for each page. A mark says which page it was, and how much of it was
// saved: a fork that has been truncated saves less of a page than the others that share it.

#ifndef ATTND_SERVER_STATE_PAGE_MARKS_H_
#define ATTND_SERVER_STATE_PAGE_MARKS_H_

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/types/span.h"
#include "server/state/session.h"

namespace attnd {

int64_t PageMark(const Layer& layer, size_t index);
// For each page of each layer, in order.
std::vector<int64_t> PageMarks(const SessionState& session);

// By their offsets in the pool.
using PageSet = absl::flat_hash_set<int64_t>;

// The pages of the sessions that have been loaded so far, which must keep them meanwhile.
//
// Thread safety: none.
class LoadedPages {
 public:
  struct Found {
    std::vector<std::optional<int64_t>> shared;  // For each mark.
    PageSet filled;                              // Those of them that lack nothing.
  };

  Found Find(const std::string& save, absl::Span<const int64_t> marks,
             absl::Span<const LayerInfo> layers);
  void Add(const std::string& save, absl::Span<const int64_t> marks, const SessionState& session);

 private:
  struct Page {
    int64_t offset = 0;
    int64_t part = 0;
  };

  // By save and size of page, and then by the page that it was. The size keeps a made-up mark
  // within bounds.
  std::map<std::pair<std::string, int64_t>, absl::flat_hash_map<int64_t, Page>> pages_;
};

}  // namespace attnd

#endif  // ATTND_SERVER_STATE_PAGE_MARKS_H_
