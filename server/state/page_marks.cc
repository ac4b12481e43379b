#include "server/state/page_marks.h"

#include <algorithm>
#include <iterator>

namespace attnd {
namespace {

int64_t SavedPart(const Layer& layer, int64_t index) {
  const LayerProgress& progress = layer.progress();
  if (IsRecurrent(layer.spec().op)) {
    return (index == 0 ? progress.SavesStartState() : progress.SavesEndState()) ? 1 : 0;
  }
  return index == std::ssize(layer.pages()) - 1 ? progress.TokensInLastPage() : kPageTokens;
}

}  // namespace

int64_t PageMark(const Layer& layer, size_t index) {
  static_assert(kPageTokens < kPageAlignment, "The part must fit below the bits of an offset.");
  return layer.pages()[index] + SavedPart(layer, static_cast<int64_t>(index));
}

std::vector<int64_t> PageMarks(const SessionState& session) {
  std::vector<int64_t> marks;
  for (const Layer& layer : session.layers) {
    for (size_t i = 0; i < layer.pages().size(); ++i) marks.push_back(PageMark(layer, i));
  }
  return marks;
}

LoadedPages::Found LoadedPages::Find(const std::string& save, absl::Span<const int64_t> marks,
                                     absl::Span<const LayerInfo> layers) {
  Found found;
  for (const auto& [spec, progress, last_change] : layers) {
    const auto& known = pages_[{save, spec.page_bytes()}];
    for (const int64_t mark : marks.subspan(found.shared.size(), HeldPages(spec, progress))) {
      std::optional<int64_t>& shared = found.shared.emplace_back();
      const auto page = known.find(mark / kPageAlignment);
      if (page == known.end()) continue;
      shared = page->second.offset;
      if (page->second.part >= mark % kPageAlignment) found.filled.insert(*shared);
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
    for (const int64_t offset : layer.pages()) {
      Page& page = known[*mark / kPageAlignment];
      page = {offset, std::max(page.part, *mark++ % kPageAlignment)};
    }
  }
}

}  // namespace attnd
