// The part of SessionStore that keeps prefixes, makes sessions of them, and drops them.

#include <algorithm>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "kernels/check/refuse.h"
#include "kernels/status_macros.h"
#include "server/state/ids.h"
#include "server/state/session_store.h"

namespace attnd {
namespace {

// The fewest tokens to which a session whose layers all have `tokens` can be cut, with every length
// in between.
int32_t ShortestCut(const SessionState& session, int32_t tokens) {
  int32_t shortest = 1;
  for (const Layer& layer : session.layers) {
    if (IsRecurrent(layer.spec().op) || StepGranule(layer.spec().op) > 1) return tokens;
    shortest = std::max(shortest, layer.progress().earliest);
  }
  return shortest;
}

}  // namespace

absl::StatusOr<bool> SessionStore::KeepPrefix(const PrefixToKeep& wanted) {
  ATTND_ASSIGN_OR_RETURN(const int32_t tokens, CountHashedTokens(wanted.hashes));
  ATTND_RETURN_IF_ERROR(CheckClientStateSize(wanted.client_state.size()));
  Prefix prefix{.owner = std::string(OwnerOf(wanted.session_id)),
                .hashes = std::string(wanted.hashes),
                .session = std::make_shared<SessionState>()};
  SessionState& kept = *prefix.session;
  ATTND_ASSIGN_OR_RETURN(kept.id, NewId(options_.replica, prefix.owner));
  absl::Cord client_state(std::string(wanted.client_state));

  const absl::MutexLock lock(&mutex_);
  prefix.last_used = Expire();
  ATTND_ASSIGN_OR_RETURN(const SessionPtr original,
                         Use(wanted.session_id, wanted.versions, prefix.last_used));
  for (size_t i = 0; i < original->layers.size(); ++i) {
    if (const int32_t length = original->layers[i].progress().length; length != tokens) {
      return Refuse("hashes has ", tokens, " tokens, but layer ", i, " of session ", original->id,
                    " has ", length, ". Give a hash for each token, between two passes.");
    }
  }
  prefix.shortest = wanted.only_whole ? tokens : ShortestCut(*original, tokens);
  const std::optional<PrefixTable::Match> held = prefixes_.Longest(prefix.owner, prefix.hashes);
  if (held && held->tokens == tokens && held->entry->shortest <= prefix.shortest) {
    prefixes_.Touch(held->entry, prefix.last_used);
    return true;
  }
  if (PageBytesOf(*original) > options_.prefix_bytes) return false;

  CopyInto(kept, *original, /*may_be_resident=*/false);
  kept.client_state = std::move(client_state);
  kept.hash_bytes = std::ssize(prefix.hashes);
  Recount(kept);
  const SessionPtr session = prefix.session;
  for (const auto covered : prefixes_.CoveredBy(prefixes_.Add(std::move(prefix)))) {
    DropPrefix(covered);
  }
  // Only other prefixes give way to it. It is the newest, and so the last to go. Its token's quota
  // comes first, so that no other token's makes room for one that can't stay.
  while (session->account != nullptr && session->account->IsOverBytes() &&
         DropOldestPrefix(session->account->digits)) {
  }
  while ((prefixes_.size() > kMaxPrefixes || prefixes_.page_bytes() > options_.prefix_bytes ||
          HostBytes() > options_.max_host_bytes) &&
         DropOldestPrefix()) {
  }
  return !session->deleted;
}

absl::StatusOr<std::optional<SessionInfo>> SessionStore::FindPrefix(
    absl::string_view hashes, std::optional<absl::Duration> ttl, const std::string& owner) {
  ATTND_RETURN_IF_ERROR(CountHashedTokens(hashes).status());
  const auto session = std::make_shared<SessionState>();
  ATTND_RETURN_IF_ERROR(session->Name(options_.replica, owner, ttl, options_.default_ttl));

  const absl::MutexLock lock(&mutex_);
  const absl::Time now = Expire();
  while (ExpirePrefix(now)) {
  }
  const std::optional<PrefixTable::Match> match = prefixes_.Longest(owner, hashes);
  if (!match) return std::nullopt;
  prefixes_.Touch(match->entry, now);
  const SessionPtr kept = match->entry->session;
  ATTND_RETURN_IF_ERROR(CheckQuota(kept->account, 1, OwnBytes(*kept) - kept->hash_bytes));
  ATTND_RETURN_IF_ERROR(CheckRoomToAdd(1, BytesOfCopy(*kept) - kept->hash_bytes));
  if (kept->deleted) return std::nullopt;  // It gave way to its own copy.

  CopyInto(*session, *kept, /*may_be_resident=*/false);
  const uint64_t version = ++last_version_;
  for (Layer& layer : session->layers) {
    // The match is no shorter than any layer can be cut.
    layer.Record(
        *layer.PlanTruncation(match->tokens, {.base_version = layer.last_change().version}),
        version);
    layer.ReleaseSurplus(pages_);
    layer.TryResident(pages_);
  }
  session->pace.last_step = residency_.now();
  residency_.Add(*session);
  Add(session, now);
  found_prefix_tokens_ += match->tokens;
  SessionInfo info = Describe(*session, now);
  info.client_state = session->client_state;
  return info;
}

void SessionStore::ForgetPrefixes(const std::string& owner) {
  const absl::MutexLock lock(&mutex_);
  // Others' steps run in between, and more may be kept meanwhile.
  for (int64_t left = prefixes_.size(); left > 0; --left) {
    const std::optional<PrefixTable::Entry> oldest = prefixes_.Oldest(owner);
    if (!oldest) return;
    CountWork(DropPrefix(*oldest));
  }
}

bool SessionStore::DisplacePrefix() {
  const absl::MutexLock lock(&mutex_);
  return DropOldestPrefix();
}

void SessionStore::DropPrefixesHolding(PageId page) {
  const absl::MutexLock lock(&mutex_);
  for (const auto entry : prefixes_.Holding(page)) DropPrefix(entry);
}

bool SessionStore::DropOldestPrefix(std::optional<absl::string_view> owner) {
  const std::optional<PrefixTable::Entry> oldest = prefixes_.Oldest(owner);
  if (oldest) DropPrefix(*oldest);
  return oldest.has_value();
}

int64_t SessionStore::DropPrefix(PrefixTable::Entry entry) {
  int64_t work = 0;
  DiscardExpired(prefixes_.Remove(entry).session, work);
  return work;
}

bool SessionStore::ExpirePrefix(absl::Time now) {
  const std::optional<PrefixTable::Entry> oldest = prefixes_.Oldest();
  return oldest && now - (*oldest)->last_used >= options_.prefix_ttl && DropOldestPrefix();
}

}  // namespace attnd
