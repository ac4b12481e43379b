#include "server/state/save_order.h"

#include <algorithm>
#include <cstdint>
#include <map>
#include <utility>

#include "absl/functional/function_ref.h"
#include "server/state/ids.h"

namespace attnd {
namespace {

// Asks for each session's turn once, in their present order.
void SortByTurn(std::vector<DetachedSession>& sessions,
                absl::FunctionRef<int64_t(const SessionState&)> turn_of) {
  std::multimap<int64_t, DetachedSession> sorted;
  for (const DetachedSession& session : sessions) sorted.emplace(turn_of(*session), session);
  sessions.clear();
  for (auto& [turn, session] : sorted) sessions.push_back(std::move(session));
}

}  // namespace

void SortForSaving(std::vector<DetachedSession>& sessions) {
  // Forks that share any of a layer's pages nearly always share its first or its middle one.
  std::map<int64_t, int64_t> holders;
  SortByTurn(sessions, [&holders](const SessionState& session) {
    int64_t kin = 0;
    for (const Layer& layer : session.layers) {
      const auto pages = layer.pages();
      if (pages.empty()) continue;
      kin = std::max(kin, holders[pages.front()]++);
      if (pages.size() > 1) kin = std::max(kin, holders[pages[pages.size() / 2]]++);
    }
    return kin;
  });
  std::map<absl::string_view, int64_t> saved;
  SortByTurn(sessions,
             [&saved](const SessionState& session) { return saved[OwnerOf(session.id)]++; });
}

}  // namespace attnd
