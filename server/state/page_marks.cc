#include "server/state/page_marks.h"

#include <iterator>

namespace attnd {
namespace {

// Forks can share a page and yet save different amounts of it, if one has been truncated.
int64_t SavedPart(const Layer& layer, int64_t index) {
  const LayerProgress& progress = layer.progress();
  if (IsRecurrent(layer.spec().op)) {
    return (index == 0 ? progress.SavesStartState() : progress.SavesEndState()) ? 1 : 0;
  }
  return index == std::ssize(layer.pages()) - 1 ? progress.TokensInLastPage() : kPageTokens;
}

}  // namespace

std::vector<int64_t> PageMarks(const SessionState& session) {
  static_assert(kPageTokens < kPageAlignment, "The part must fit below the bits of an offset.");
  std::vector<int64_t> marks;
  for (const Layer& layer : session.layers) {
    for (int64_t i = 0; i < std::ssize(layer.pages()); ++i) {
      marks.push_back(layer.pages()[i] + SavedPart(layer, i));
    }
  }
  return marks;
}

std::vector<std::optional<int64_t>> LoadedPages::Find(const std::string& save,
                                                      absl::Span<const int64_t> marks,
                                                      absl::Span<const LayerInfo> layers) {
  std::vector<std::optional<int64_t>> found;
  for (const auto& [spec, progress] : layers) {
    const auto& by_mark = pages_[{save, spec.page_bytes()}];
    for (const int64_t mark : marks.subspan(found.size(), HeldPages(spec, progress))) {
      const auto page = by_mark.find(mark);
      found.push_back(page != by_mark.end() ? std::optional(page->second) : std::nullopt);
    }
  }
  return found;
}

void LoadedPages::Add(const std::string& save, absl::Span<const int64_t> marks,
                      const SessionState& session) {
  if (marks.empty()) return;
  const int64_t* mark = marks.data();
  for (const Layer& layer : session.layers) {
    auto& by_mark = pages_[{save, layer.spec().page_bytes()}];
    for (const int64_t page : layer.pages()) by_mark.emplace(*mark++, page);
  }
}

}  // namespace attnd
