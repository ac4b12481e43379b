#include "server/state/session.h"

#include <algorithm>

namespace attnd {

int64_t OwnBytes(const SessionState& session) {
  return static_cast<int64_t>(session.layers.size() * sizeof(Layer) + session.client_state.size()) +
         session.hash_bytes;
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
                   .is_unclaimed = session.unclaimed_since.has_value()};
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
