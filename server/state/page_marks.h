// How the forks of a format 1 state folder, which were saved one by one, share their pages again.
//
// Each has a mark for each page. A mark says which page it was, and how much of it was saved: a
// fork that had been truncated saved less of a page than the others that shared it.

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

using PageSet = absl::flat_hash_set<PageId>;

// The pages of the sessions that have been loaded so far, which must keep them meanwhile.
//
// Thread safety: none.
class LoadedPages {
 public:
  struct Found {
    std::vector<std::optional<PageId>> shared;  // For each mark.
    PageSet filled;                             // The shared pages that lack nothing.
  };

  Found Find(const std::string& save, absl::Span<const int64_t> marks,
             absl::Span<const LayerInfo> layers);
  void Add(const std::string& save, absl::Span<const int64_t> marks, const SessionState& session);
  // Says that checkpoints hold the pages so far, so nothing may be added to them. A later session
  // that has more of one gets a page of its own.
  void Seal();

 private:
  struct Loaded {
    PageId id = kNoPage;
    int64_t part = 0;
    bool is_sealed = false;
  };

  // By save and size of page, and then by the page that it was. The size keeps a made-up mark
  // within bounds.
  std::map<std::pair<std::string, int64_t>, absl::flat_hash_map<int64_t, Loaded>> pages_;
};

}  // namespace attnd

#endif  // ATTND_SERVER_STATE_PAGE_MARKS_H_
