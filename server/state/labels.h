// The names and values by which clients tell their sessions apart.

#ifndef ATTND_SERVER_STATE_LABELS_H_
#define ATTND_SERVER_STATE_LABELS_H_

#include <cstdint>
#include <map>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace attnd {

using Labels = std::map<std::string, std::string>;

// With these limits a full page of a listing fits in the 4 MiB that any stub takes.
inline constexpr size_t kMaxLabels = 16;
inline constexpr size_t kLongestName = 63;
inline constexpr size_t kLongestLabelValue = 128;

// Whether it may name a label or a token: 1 to kLongestName letters, digits or any of "._-/".
bool IsPlainName(absl::string_view name);
absl::Status CheckLabels(const Labels& labels);
// The labels with `changes` set over them, where an empty value removes one. The result is checked.
absl::StatusOr<Labels> WithChanges(Labels labels, const Labels& changes);
// About what they take of the host's memory.
int64_t BytesOfLabels(const Labels& labels);

}  // namespace attnd

#endif  // ATTND_SERVER_STATE_LABELS_H_
