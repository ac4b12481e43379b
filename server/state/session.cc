#include "server/state/session.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "common/error_info.h"

namespace attnd {

absl::Status CheckClientStateKept(const SessionState& session, uint64_t seen_serial) {
  if (seen_serial <= session.client_state_serial) return absl::OkStatus();
  return WithErrorInfo(absl::FailedPreconditionError(absl::StrCat(
                           "The server crashed, and took the client_state of session ", session.id,
                           " back to its last checkpoint. Set it again, or resume the session to "
                           "go on from there.")),
                       {"CLIENT_STATE_LOST", {{"session_id", session.id}}});
}

int64_t OwnBytes(const SessionState& session) {
  return static_cast<int64_t>(session.layers.size() * sizeof(Layer) + session.client_state.size()) +
         session.hash_bytes + BytesOfLabels(session.labels);
}

int64_t PagesOf(const SessionState& session) {
  int64_t pages = 0;
  for (const Layer& layer : session.layers) pages += std::ssize(layer.pages());
  return pages;
}

int64_t BytesOfCopy(const SessionState& session) {
  return OwnBytes(session) + PagesOf(session) * kReferenceBytes;
}

int64_t PageBytesOf(const SessionState& session) {
  int64_t bytes = 0;
  for (const Layer& layer : session.layers) {
    bytes += std::ssize(layer.pages()) * layer.spec().page_bytes();
  }
  return bytes;
}

void AddTiers(const SessionState& session, const PageTable& table, SessionInfo& info) {
  for (const Layer& layer : session.layers) {
    for (const PageId id : layer.pages()) {
      const Page& page = table[id];
      if (page.layers == 1) info.unshared_bytes += page.bytes;
      if (table.IsInPool(id)) continue;
      (page.host_slot != kNoSlot ? info.host_bytes : info.disk_bytes) += page.bytes;
    }
  }
}

SessionInfo Summarize(const SessionState& session, absl::Time now) {
  SessionInfo info{.id = session.id,
                   .layer_count = static_cast<int32_t>(session.layers.size()),
                   .pool_bytes = PageBytesOf(session),
                   .ttl = session.ttl,
                   .renewable = session.renewable,
                   .is_unclaimed = session.unclaimed_since.has_value(),
                   .labels = session.labels,
                   .owner = session.account != nullptr ? session.account->owner.name
                                                       : std::string(OwnerOf(session.id)),
                   .is_revoked = session.ttl_if_revoked.has_value(),
                   .client_state_serial = session.client_state_serial};
  if (session.leases == 0) {
    info.idle = std::max(now - session.last_used(), absl::ZeroDuration());
  }
  for (const Layer& layer : session.layers) {
    info.tokens = std::max<int64_t>(info.tokens, layer.progress().length);
  }
  return info;
}

SessionInfo Describe(const SessionState& session, absl::Time now) {
  SessionInfo info = Summarize(session, now);
  info.layers = LayersOf(session);
  return info;
}

}  // namespace attnd
