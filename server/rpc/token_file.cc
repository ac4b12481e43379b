#include "server/rpc/token_file.h"

#include <algorithm>
#include <array>
#include <set>
#include <utility>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "common/file.h"
#include "common/text.h"
#include "kernels/check/refuse.h"
#include "kernels/status_macros.h"
#include "proto/wire/transport.h"
#include "server/state/labels.h"

namespace attnd::rpc {
namespace {

struct TokenSetting {
  const char* start;
  const char* expected;
  bool (*read)(absl::string_view value, Owner& owner);
};

constexpr std::array<TokenSetting, 5> kTokenSettings = {{
    {"name=", "name= takes 1 to 63 ASCII letters, digits, '.', '_', '-' or '/'",
     [](absl::string_view value, Owner& owner) {
       owner.name = std::string(value);
       return IsPlainName(value);
     }},
    {"bytes=", "bytes= takes a size, such as 512MiB or 8GiB",
     [](absl::string_view value, Owner& owner) {
       return (owner.quota.bytes = ParseBytes(value).value_or(-1)) >= 0;
     }},
    {"sessions=", "sessions= takes a whole number, from 0",
     [](absl::string_view value, Owner& owner) {
       return absl::SimpleAtoi(value, &owner.quota.sessions.emplace()) && owner.quota.sessions >= 0;
     }},
    {"ttl=", "ttl= takes a duration above zero, such as 30m or 24h",
     [](absl::string_view value, Owner& owner) {
       return absl::ParseDuration(std::string(value), &owner.quota.ttl) &&
              owner.quota.ttl > absl::ZeroDuration();
     }},
    {"role=", "role= takes admin",
     [](absl::string_view value, Owner& owner) { return owner.is_admin = value == "admin"; }},
}};

// Null if the word is no setting.
const TokenSetting* SettingOf(absl::string_view word) {
  const auto* found = std::ranges::find_if(kTokenSettings, [word](const TokenSetting& one) {
    return absl::StartsWith(word, one.start);
  });
  return found != kTokenSettings.end() ? found : nullptr;
}

// An error is the end of a sentence about the line.
absl::StatusOr<Owner> ReadTokenLine(const std::vector<absl::string_view>& words) {
  // An unset shell variable leaves a setting in first place, where anyone could guess it.
  if (words[0].size() < kShortestToken || !wire::IsToken(words[0]) ||
      SettingOf(words[0]) != nullptr) {
    return Refuse("is not a token: at least ", kShortestToken,
                  " ASCII characters, with no space. `openssl rand -hex 32` makes one.");
  }
  Owner owner;
  std::set<const TokenSetting*> seen;
  for (size_t i = 1; i < words.size() && words[i].front() != '#'; ++i) {
    const TokenSetting* setting = SettingOf(words[i]);
    if (setting == nullptr) {
      return Refuse("has an unknown word, number ", i + 1,
                    ". A token has no space, and after it may come name=, bytes=, sessions=, ttl= "
                    "and role=, each with no space either.");
    }
    if (!seen.insert(setting).second) return Refuse("has ", setting->start, " twice.");
    if (!setting->read(absl::StripPrefix(words[i], setting->start), owner)) {
      return Refuse("has a bad value: ", setting->expected, ".");
    }
  }
  return owner;
}

}  // namespace

absl::StatusOr<std::map<std::string, Owner>> ReadTokenFile(const std::string& path) {
  ATTND_ASSIGN_OR_RETURN(const std::string text, ReadFile(path));
  if (absl::StartsWith(text, "\xFF\xFE") || absl::StartsWith(text, "\xFE\xFF")) {
    return Refuse(path, " is in UTF-16, as Windows PowerShell writes. Save it as UTF-8.");
  }
  constexpr absl::string_view kByteOrderMark = "\xEF\xBB\xBF";
  std::map<std::string, Owner> tokens;
  std::set<std::string> names;
  int number = 0;
  for (const absl::string_view line :
       absl::StrSplit(absl::StripPrefix(text, kByteOrderMark), '\n')) {
    ++number;
    const std::vector<absl::string_view> words =
        absl::StrSplit(absl::StripAsciiWhitespace(line), absl::ByAnyChar(" \t"), absl::SkipEmpty());
    if (words.empty() || words[0].front() == '#') continue;
    const auto refuse = [&](absl::string_view why) {
      return Refuse("Line ", number, " of ", path, " ", why);
    };
    const absl::StatusOr<Owner> owner = ReadTokenLine(words);
    if (!owner.ok()) return refuse(owner.status().message());
    const auto [known, is_new] = tokens.emplace(words[0], *owner);
    if (known->second != *owner) return refuse("repeats a token, with other settings.");
    if (is_new && !owner->name.empty() && !names.insert(owner->name).second) {
      return refuse("repeats a name, but each token needs its own.");
    }
  }
  if (tokens.empty()) return Refuse(path, " has no token, so no one could connect.");
  for (const std::string& name : names) {
    if (tokens.contains(name)) return Refuse(path, " has a token as a name, but names are shown.");
  }
  return tokens;
}

}  // namespace attnd::rpc
