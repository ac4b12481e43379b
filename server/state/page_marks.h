// How forks that are saved one by one come to share their pages again.
//
// Each is saved whole, so that a damaged file costs one session, and with a mark for each page.
// Among the sessions of one save, pages with the same mark have the same saved contents.

#ifndef ATTND_SERVER_STATE_PAGE_MARKS_H_
#define ATTND_SERVER_STATE_PAGE_MARKS_H_

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/types/span.h"
#include "server/state/session.h"

namespace attnd {

// For each page of each layer, in order.
std::vector<int64_t> PageMarks(const SessionState& session);

// The pages of the sessions that have been loaded so far, which must keep them meanwhile.
//
// Thread safety: none.
class LoadedPages {
 public:
  // Which of them have these marks.
  std::vector<std::optional<int64_t>> Find(const std::string& save, absl::Span<const int64_t> marks,
                                           absl::Span<const LayerInfo> layers);
  void Add(const std::string& save, absl::Span<const int64_t> marks, const SessionState& session);

 private:
  // By save and size of page, and then by mark. The size keeps a damaged mark within bounds.
  std::map<std::pair<std::string, int64_t>, absl::flat_hash_map<int64_t, int64_t>> pages_;
};

}  // namespace attnd

#endif  // ATTND_SERVER_STATE_PAGE_MARKS_H_
