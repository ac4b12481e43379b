#include "server/state/session_store.h"

#include <algorithm>
#include <cstddef>
#include <iterator>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "common/error_info.h"
#include "kernels/calls.h"
#include "kernels/check.h"
#include "kernels/status_macros.h"
#include "server/state/ids.h"

namespace attnd {
namespace {

absl::Status CheckLayer(const LayerSpec& spec) {
  ATTND_RETURN_IF_ERROR(CheckSessionOperator(spec.op));
  if (IsRecurrent(spec.op) != std::holds_alternative<ScanGeometry>(spec.geometry)) {
    return absl::InvalidArgumentError(
        absl::StrCat(KindName(spec.op), " needs the other kind of geometry."));
  }
  return std::visit([](const auto& geometry) { return CheckGeometry(geometry); }, spec.geometry);
}

absl::Status CheckLayers(absl::Span<const LayerSpec> layers) {
  if (layers.empty() || layers.size() > kMaxLayers) {
    return absl::InvalidArgumentError(
        absl::StrFormat("A session has 1 to %d layers, not %d.", kMaxLayers, layers.size()));
  }
  for (size_t i = 0; i < layers.size(); ++i) {
    const absl::Status status = CheckLayer(layers[i]);
    if (!status.ok()) return {status.code(), absl::StrCat("Layer ", i, ": ", status.message())};
  }
  return absl::OkStatus();
}

SessionInfo Summarize(const SessionState& session, absl::Time now) {
  SessionInfo info{.id = session.id,
                   .layer_count = static_cast<int32_t>(session.layers.size()),
                   .ttl = session.ttl};
  if (session.leases == 0) {
    info.idle = std::max(now - session.last_used(), absl::ZeroDuration());
  }
  for (const Layer& layer : session.layers) {
    info.tokens = std::max<int64_t>(info.tokens, layer.progress().length);
    info.pool_bytes += std::ssize(layer.pages()) * layer.spec().page_bytes();
  }
  return info;
}

SessionInfo Describe(const SessionState& session, absl::Time now) {
  SessionInfo info = Summarize(session, now);
  for (const Layer& layer : session.layers) info.layers.push_back({layer.spec(), layer.progress()});
  return info;
}

}  // namespace

SessionStore::SessionStore(int64_t pool_bytes, SessionOptions options, Clock clock)
    : options_(std::move(options)),
      clock_(std::move(clock)),
      pool_(pool_bytes),
      sessions_(kSessionIds, options_.replica) {}

absl::StatusOr<SessionInfo> SessionStore::Create(absl::Span<const LayerSpec> layers,
                                                 std::optional<absl::Duration> ttl) {
  ATTND_RETURN_IF_ERROR(CheckLayers(layers));
  const auto session = std::make_shared<SessionState>();
  ATTND_RETURN_IF_ERROR(session->Name(options_.replica, ttl.value_or(options_.default_ttl)));
  session->layers = std::vector<Layer>(layers.begin(), layers.end());

  const absl::MutexLock lock(&mutex_);
  const absl::Time now = Expire();
  if (sessions_.size() >= options_.max_sessions) {
    return WithErrorInfo(absl::ResourceExhaustedError(absl::StrFormat(
                             "The server has %d sessions, which is its limit. Delete some, or "
                             "raise --max-sessions.",
                             sessions_.size())),
                         {.reason = "TOO_MANY_SESSIONS"});
  }
  sessions_.Add(session, now);
  return Describe(*session, now);
}

absl::StatusOr<SessionInfo> SessionStore::Get(const std::string& id) {
  const absl::MutexLock lock(&mutex_);
  const absl::Time now = Expire();
  ATTND_ASSIGN_OR_RETURN(const std::vector<SessionPtr> found, sessions_.Find({&id, 1}));
  return Describe(*found.front(), now);
}

std::vector<SessionInfo> SessionStore::List(const std::string& after, int64_t limit) {
  const absl::MutexLock lock(&mutex_);
  const absl::Time now = Expire();
  std::vector<SessionInfo> page;
  for (auto next = sessions_.by_id().upper_bound(after);
       next != sessions_.by_id().end() && std::ssize(page) < limit; ++next) {
    page.push_back(Summarize(*next->second, now));
  }
  return page;
}

absl::Status SessionStore::Delete(absl::Span<const std::string> ids) {
  const absl::MutexLock lock(&mutex_);
  Expire();
  ATTND_ASSIGN_OR_RETURN(const std::vector<SessionPtr> found, sessions_.Find(ids));
  for (const SessionPtr& session : found) {
    sessions_.Remove(session);
    ReleasePages(*session);
  }
  return absl::OkStatus();
}

StoreUsage SessionStore::Usage() {
  const absl::MutexLock lock(&mutex_);
  Expire();
  return {.pool_bytes = pool_.bytes(),
          .pool_free_bytes = pool_.free_bytes(),
          .sessions = sessions_.size(),
          .expired_sessions = sessions_.expired()};
}

absl::StatusOr<LeasedLayers> SessionStore::Lease(absl::Span<const std::string> ids, int32_t layer) {
  const absl::MutexLock lock(&mutex_);
  Expire();
  ATTND_ASSIGN_OR_RETURN(const std::vector<SessionPtr> found, sessions_.Find(ids));
  LeasedLayers leased{.index = layer};
  for (const SessionPtr& session : found) {
    if (layer < 0 || layer >= std::ssize(session->layers)) {
      return absl::InvalidArgumentError(
          absl::StrFormat("layer is %d, but session %s has layers 0 to %d.", layer, session->id,
                          session->layers.size() - 1));
    }
    const Layer& state = session->layers[layer];
    if (leased.leases.empty()) leased.spec = state.spec();
    if (state.spec() != leased.spec) {
      return absl::InvalidArgumentError(absl::StrFormat(
          "Layer %d differs in operator or shape between sessions %s and %s. Step them apart.",
          layer, found.front()->id, session->id));
    }
    leased.longest = std::max(leased.longest, state.progress().length);
    leased.leases.emplace_back(session, clock_);
  }
  return leased;
}

std::vector<absl::StatusOr<PlacedStep>> SessionStore::Place(
    absl::Span<const CheckedStep* const> batch, AdmitStep admit) {
  std::vector<absl::StatusOr<PlacedStep>> placed;
  placed.reserve(batch.size());
  const absl::MutexLock lock(&mutex_);
  Expire();
  for (const CheckedStep* step : batch) placed.push_back(PlaceStep(*step, admit, pool_));
  return placed;
}

absl::Time SessionStore::Expire() {
  const absl::Time now = clock_();
  for (const SessionPtr& session : sessions_.TakeExpired(now)) ReleasePages(*session);
  return now;
}

void SessionStore::ReleasePages(SessionState& session) {
  for (Layer& layer : session.layers) layer.Clear(pool_);
  session.deleted = true;
}

}  // namespace attnd
