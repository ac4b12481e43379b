#include "server/state/prefix_table.h"

#include <algorithm>
#include <iterator>

#include "absl/algorithm/container.h"
#include "kernels/check/refuse.h"

namespace attnd {
namespace {

// Texts that agree in one hash agree in all before it, so this can bisect.
int32_t SharedTokens(absl::string_view one, absl::string_view other) {
  int64_t shared = 0;
  for (int64_t most = std::min(std::ssize(one), std::ssize(other)) / kTokenHashBytes;
       shared < most;) {
    const int64_t middle = (shared + most) / 2;
    const int64_t at = middle * kTokenHashBytes;
    if (one.substr(at, kTokenHashBytes) == other.substr(at, kTokenHashBytes)) {
      shared = middle + 1;
    } else {
      most = middle;
    }
  }
  return static_cast<int32_t>(shared);
}

}  // namespace

absl::StatusOr<int32_t> CountHashedTokens(absl::string_view hashes) {
  const int64_t tokens = std::ssize(hashes) / kTokenHashBytes;
  if (tokens * kTokenHashBytes == std::ssize(hashes) && tokens > 0 && tokens <= kMaxTokens) {
    return static_cast<int32_t>(tokens);
  }
  return Refuse("hashes has ", hashes.size(), " bytes, but must have ", kTokenHashBytes,
                " for each of 1 to ", kMaxTokens, " tokens.");
}

std::optional<PrefixTable::Match> PrefixTable::Longest(absl::string_view owner,
                                                       absl::string_view hashes) const {
  std::optional<Match> best;
  // Away from the text's place, each prefix shares no more than the one before.
  const auto walk = [&](auto next, auto end) {
    for (; next != end && next->second->owner == owner; ++next) {
      const int32_t shared = SharedTokens(hashes, next->second->hashes);
      if (shared <= (best ? best->tokens : 0)) return;
      if (shared >= next->second->shortest) best = {next->second, shared};
    }
  };
  const auto place = by_text_.lower_bound({owner, hashes});
  walk(place, by_text_.end());
  walk(std::make_reverse_iterator(place), by_text_.rend());
  return best;
}

std::optional<PrefixTable::Entry> PrefixTable::Oldest(std::optional<absl::string_view> owner) {
  const auto found = std::ranges::find_if(
      by_use_, [&owner](const Prefix& prefix) { return !owner || prefix.owner == *owner; });
  if (found == by_use_.end()) return std::nullopt;
  return found;
}

std::vector<PrefixTable::Entry> PrefixTable::CoveredBy(Entry entry) const {
  std::vector<Entry> covered;
  const auto end = by_text_.upper_bound({entry->owner, entry->hashes});
  const absl::string_view least =
      absl::string_view(entry->hashes).substr(0, entry->shortest * kTokenHashBytes);
  for (auto next = by_text_.lower_bound({entry->owner, least}); next != end; ++next) {
    const Entry other = next->second;
    if (other != entry && other->shortest >= entry->shortest &&
        SharedTokens(entry->hashes, other->hashes) == other->tokens()) {
      covered.push_back(other);
    }
  }
  return covered;
}

std::vector<PrefixTable::Entry> PrefixTable::Holding(PageId page) const {
  if (!holders_.contains(page)) return {};
  const auto holds = [page](const Layer& layer) {
    return absl::c_linear_search(layer.pages(), page);
  };
  std::vector<Entry> holding;
  for (const auto& [key, entry] : by_text_) {
    if (std::ranges::any_of(entry->session->layers, holds)) holding.push_back(entry);
  }
  return holding;
}

PrefixTable::Entry PrefixTable::Add(Prefix prefix) {
  const auto entry = by_use_.insert(by_use_.end(), std::move(prefix));
  by_text_.emplace(Key(entry->owner, entry->hashes), entry);
  CountPages(*entry->session, 1);
  return entry;
}

void PrefixTable::Touch(Entry entry, absl::Time now) {
  entry->last_used = now;
  by_use_.splice(by_use_.end(), by_use_, entry);
}

Prefix PrefixTable::Remove(Entry entry) {
  auto indexed = by_text_.lower_bound({entry->owner, entry->hashes});
  while (indexed->second != entry) ++indexed;
  by_text_.erase(indexed);
  CountPages(*entry->session, -1);
  Prefix removed = std::move(*entry);
  by_use_.erase(entry);
  return removed;
}

void PrefixTable::CountPages(const SessionState& session, int32_t change) {
  for (const Layer& layer : session.layers) {
    const int64_t bytes = layer.spec().page_bytes();
    for (const PageId id : layer.pages()) {
      int32_t& holders = holders_[id];
      if (holders == 0) page_bytes_ += bytes;
      if ((holders += change) > 0) continue;
      page_bytes_ -= bytes;
      holders_.erase(id);
    }
  }
}

}  // namespace attnd
