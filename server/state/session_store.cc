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
#include "server/state/session_id.h"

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
    : options_(std::move(options)), clock_(std::move(clock)), pool_(pool_bytes) {}

absl::StatusOr<SessionInfo> SessionStore::Create(absl::Span<const LayerSpec> layers,
                                                 std::optional<absl::Duration> ttl) {
  ATTND_RETURN_IF_ERROR(CheckLayers(layers));
  const auto session = std::make_shared<SessionState>();
  session->ttl = ttl.value_or(options_.default_ttl);
  if (session->ttl <= absl::ZeroDuration()) {
    return absl::InvalidArgumentError(
        absl::StrCat("ttl is ", absl::FormatDuration(session->ttl),
                     ", and must be positive. Leave it out for the server's default."));
  }
  ATTND_ASSIGN_OR_RETURN(session->id, NewSessionId(options_.replica));
  session->layers = std::vector<Layer>(layers.begin(), layers.end());

  const absl::MutexLock lock(&mutex_);
  const absl::Time now = Expire();
  if (std::ssize(sessions_) >= options_.max_sessions) {
    return WithErrorInfo(absl::ResourceExhaustedError(absl::StrFormat(
                             "The server has %d sessions, which is its limit. Delete some, or "
                             "raise --max-sessions.",
                             sessions_.size())),
                         {.reason = "TOO_MANY_SESSIONS"});
  }
  session->set_last_used(now);
  sessions_.emplace(session->id, session);
  ScheduleExpiryCheck(session, now + session->ttl);
  return Describe(*session, now);
}

absl::StatusOr<SessionInfo> SessionStore::Get(const std::string& id) {
  const absl::MutexLock lock(&mutex_);
  const absl::Time now = Expire();
  ATTND_ASSIGN_OR_RETURN(const std::vector<SessionPtr> found, Find({&id, 1}));
  return Describe(*found.front(), now);
}

std::vector<SessionInfo> SessionStore::List(const std::string& after, int64_t limit) {
  const absl::MutexLock lock(&mutex_);
  const absl::Time now = Expire();
  std::vector<SessionInfo> page;
  for (auto next = sessions_.upper_bound(after);
       next != sessions_.end() && std::ssize(page) < limit; ++next) {
    page.push_back(Summarize(*next->second, now));
  }
  return page;
}

absl::Status SessionStore::Delete(absl::Span<const std::string> ids) {
  const absl::MutexLock lock(&mutex_);
  Expire();
  ATTND_ASSIGN_OR_RETURN(const std::vector<SessionPtr> found, Find(ids));
  for (const SessionPtr& session : found) Remove(session);
  return absl::OkStatus();
}

StoreUsage SessionStore::Usage() {
  const absl::MutexLock lock(&mutex_);
  Expire();
  return {.pool_bytes = pool_.bytes(),
          .pool_free_bytes = pool_.free_bytes(),
          .sessions = std::ssize(sessions_),
          .expired_sessions = expired_sessions_};
}

absl::StatusOr<LeasedLayers> SessionStore::Lease(absl::Span<const std::string> ids, int32_t layer) {
  const absl::MutexLock lock(&mutex_);
  Expire();
  ATTND_ASSIGN_OR_RETURN(const std::vector<SessionPtr> found, Find(ids));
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

absl::StatusOr<std::vector<SessionStore::SessionPtr>> SessionStore::Find(
    absl::Span<const std::string> ids) {
  std::vector<SessionPtr> found;
  std::set<const SessionState*> seen;
  for (const std::string& id : ids) {
    const auto entry = sessions_.find(id);
    if (entry == sessions_.end()) return NoSuchSession(id, options_.replica);
    if (!seen.insert(entry->second.get()).second) {
      return absl::InvalidArgumentError(
          absl::StrCat("Session ", id, " is named twice. A request names each session once."));
    }
    found.push_back(entry->second);
  }
  return found;
}

absl::Time SessionStore::Expire() {
  const absl::Time now = clock_();
  while (!expiry_checks_.empty() && expiry_checks_.begin()->first <= now) {
    const SessionPtr session = expiry_checks_.begin()->second;
    const absl::Time expiry = (session->leases > 0 ? now : session->last_used()) + session->ttl;
    if (expiry > now) {
      ScheduleExpiryCheck(session, expiry);
    } else {
      Remove(session);
      ++expired_sessions_;
    }
  }
  return now;
}

void SessionStore::ScheduleExpiryCheck(const SessionPtr& session, absl::Time when) {
  expiry_checks_.erase({session->next_expiry_check, session});
  session->next_expiry_check = when;
  expiry_checks_.emplace(when, session);
}

void SessionStore::Remove(const SessionPtr& session) {
  for (Layer& layer : session->layers) layer.Clear(pool_);
  session->deleted = true;
  expiry_checks_.erase({session->next_expiry_check, session});
  sessions_.erase(session->id);
}

}  // namespace attnd
