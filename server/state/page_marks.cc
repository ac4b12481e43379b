#include "server/state/page_marks.h"

#include <algorithm>
#include <iterator>

namespace attnd {

LoadedPages::Found LoadedPages::Find(const std::string& save, absl::Span<const int64_t> marks,
                                     absl::Span<const LayerInfo> layers) {
  Found found;
  for (const auto& [spec, progress, last_change] : layers) {
    const auto& known = pages_[{save, spec.page_bytes()}];
    for (const int64_t mark : marks.subspan(found.shared.size(), HeldPages(spec, progress))) {
      std::optional<PageId>& shared = found.shared.emplace_back();
      const auto page = known.find(mark / kPageAlignment);
      if (page == known.end()) continue;
      const bool is_filled = page->second.part >= mark % kPageAlignment;
      if (is_filled || !page->second.is_sealed) shared = page->second.id;
      if (is_filled) found.filled.insert(*shared);
    }
  }
  return found;
}

void LoadedPages::Add(const std::string& save, absl::Span<const int64_t> marks,
                      const SessionState& session) {
  if (marks.empty()) return;
  const int64_t* mark = marks.data();
  for (const Layer& layer : session.layers) {
    auto& known = pages_[{save, layer.spec().page_bytes()}];
    for (const PageId id : layer.pages()) {
      Loaded& page = known[*mark / kPageAlignment];
      page = {id, std::max(page.part, *mark++ % kPageAlignment), page.is_sealed && page.id == id};
    }
  }
}

void LoadedPages::Seal() {
  for (auto& [kind, known] : pages_) {
    for (auto& [number, page] : known) page.is_sealed = true;
  }
}

}  // namespace attnd
