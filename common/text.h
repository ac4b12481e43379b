// Sizes and names, as people read and type them.

#ifndef ATTND_COMMON_TEXT_H_
#define ATTND_COMMON_TEXT_H_

#include <cstdint>
#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace attnd {

inline constexpr int64_t kKiB = 1024;
inline constexpr int64_t kMiB = 1024 * kKiB;
inline constexpr int64_t kGiB = 1024 * kMiB;

// "512 B", "1.5 GiB".
std::string FormatBytes(int64_t bytes);

// Reads "4096", "512MiB", "1.5 GiB" or "8GB". A GB is 10^9 bytes.
absl::StatusOr<int64_t> ParseBytes(absl::string_view text);

// Someone else's text, made fit for a message: in quotes, escaped, and cut short if it is long.
std::string Quoted(absl::string_view text);

}  // namespace attnd

#endif  // ATTND_COMMON_TEXT_H_
