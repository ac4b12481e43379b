#include "server/state/residency.h"

#include <algorithm>
#include <cmath>
#include <optional>
#include <queue>
#include <tuple>
#include <vector>

namespace attnd {
namespace {

// How much of a session's longest pause is still remembered one step later.
constexpr double kPauseDecay = 63.0 / 64;
// Parking this many pages takes under a millisecond.
constexpr int64_t kParkedPagesPerSlice = 1 << 15;

double IdleAfter(const SessionState::Pace& pace) { return 2 * pace.pause + 2; }

bool HasResidentPages(const Layer& layer) { return !layer.is_parked() && !layer.pages().empty(); }

// The layer that may be parked and that the model will reach last.
std::optional<int32_t> FurthestLayer(const SessionState& session) {
  const auto count = static_cast<int32_t>(session.layers.size());
  // A step that waits for the device is about to use the layer that it named.
  for (int32_t back = session.leases > 0 ? 1 : 0; back <= count; ++back) {
    const int32_t index = (session.pace.layer + count - back) % count;
    const Layer& layer = session.layers[index];
    if (HasResidentPages(layer) && !layer.is_claimed()) return index;
  }
  return std::nullopt;
}

}  // namespace

void Residency::NoteStep(SessionState& session, int32_t layer) {
  SessionState::Pace& pace = session.pace;
  const double pause = std::min(static_cast<double>(now_ - pace.last_step), IdleAfter(pace));
  pace = {.last_step = now_, .layer = layer, .pause = std::max(pause, pace.pause * kPauseDecay)};
  Add(session);
}

void Residency::Add(SessionState& session) {
  if (!std::exchange(session.may_be_resident, true)) sessions_.insert(&session);
}

void Residency::Remove(SessionState& session) {
  if (std::exchange(session.may_be_resident, false)) sessions_.erase(&session);
}

bool Residency::IsIdle(const SessionState& session) const {
  return session.leases == 0 &&
         static_cast<double>(now_ - session.pace.last_step) > IdleAfter(session.pace);
}

double Residency::WaitOf(const SessionState& session, int32_t layer) const {
  const SessionState::Pace& pace = session.pace;
  if (IsIdle(session)) return kIdleWait + static_cast<double>(now_ - pace.last_step);
  if (layer == pace.layer && session.leases > 0) return 0;
  const auto count = static_cast<int32_t>(session.layers.size());
  return ((layer - pace.layer - 1 + count) % count + 1) * pace.pause;
}

bool Residency::Park(int64_t bytes, double least_wait, PageTable& pages) {
  std::priority_queue<std::tuple<double, SessionState*, int32_t>> candidates;
  const auto consider = [&](SessionState& session) {
    const std::optional<int32_t> layer = FurthestLayer(session);
    if (layer && WaitOf(session, *layer) > least_wait) {
      candidates.emplace(WaitOf(session, *layer), &session, *layer);
    } else if (!layer && std::ranges::none_of(session.layers, HasResidentPages)) {
      Remove(session);
    }
  };
  for (auto next = sessions_.begin(); next != sessions_.end();) consider(**next++);

  int64_t parked = 0;
  while (pages.cold_bytes() < bytes && parked < kParkedPagesPerSlice && !candidates.empty()) {
    const auto [wait, session, index] = candidates.top();
    candidates.pop();
    Layer& layer = session->layers[index];
    layer.Park(wait > kIdleWait ? 0 : now_ + 2 * std::llround(wait), pages);
    parked += std::ssize(layer.pages());
    consider(*session);
  }
  return parked > 0;
}

}  // namespace attnd
