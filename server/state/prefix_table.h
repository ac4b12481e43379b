// The prefixes that clients have asked to keep, and the search for the longest that a text has.
//
// A text is a list of hashes, one for each token, of which each stands for all the tokens up to its
// own. The table is sorted by owner and then by hashes, so the prefixes that share most with a text
// lie next to where that text would.
//
// Thread safety: none. SessionStore guards its table.

#ifndef ATTND_SERVER_STATE_PREFIX_TABLE_H_
#define ATTND_SERVER_STATE_PREFIX_TABLE_H_

#include <cstdint>
#include <list>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/time/time.h"
#include "server/state/session.h"

namespace attnd {

inline constexpr int64_t kTokenHashBytes = 16;
inline constexpr int64_t kMaxPrefixes = 4096;

// How many tokens the hashes stand for. InvalidArgument unless they are whole, and of a legal text.
absl::StatusOr<int32_t> CountHashedTokens(absl::string_view hashes);

struct Prefix {
  int32_t tokens() const { return static_cast<int32_t>(std::ssize(hashes) / kTokenHashBytes); }

  std::string owner;
  std::string hashes;
  int32_t shortest = 0;  // The fewest tokens to which it can be cut.
  SessionPtr session;    // A parked fork that no client can name, so it never changes.
  absl::Time last_used;
};

class PrefixTable {
 public:
  // It stays valid until its prefix is removed.
  using Entry = std::list<Prefix>::iterator;

  struct Match {
    Entry entry;
    int32_t tokens = 0;
  };

  int64_t size() const { return std::ssize(by_use_); }
  // Of the prefixes' pages, each once.
  int64_t page_bytes() const { return page_bytes_; }

  // The owner's prefix that can be cut to the longest beginning of this text.
  std::optional<Match> Longest(absl::string_view owner, absl::string_view hashes) const;
  // The least recently used of this owner's, or of all.
  std::optional<Entry> Oldest(std::optional<absl::string_view> owner = std::nullopt);
  // The others that offer nothing that this one doesn't.
  std::vector<Entry> CoveredBy(Entry entry) const;
  std::vector<Entry> Holding(PageId page) const;

  Entry Add(Prefix prefix);
  void Touch(Entry entry, absl::Time now);
  Prefix Remove(Entry entry);

 private:
  using Key = std::pair<absl::string_view, absl::string_view>;  // A prefix's owner and hashes.

  void CountPages(const SessionState& session, int32_t change);

  std::list<Prefix> by_use_;
  std::multimap<Key, Entry> by_text_;
  absl::flat_hash_map<PageId, int32_t> holders_;
  int64_t page_bytes_ = 0;
};

}  // namespace attnd

#endif  // ATTND_SERVER_STATE_PREFIX_TABLE_H_
