#include "server/state/labels.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "common/text.h"
#include "kernels/check/refuse.h"
#include "kernels/status_macros.h"

namespace attnd {

bool IsPlainName(absl::string_view name) {
  const auto allowed = [](char c) {
    return absl::ascii_isalnum(c) || absl::StrContains("._-/", c);
  };
  return !name.empty() && name.size() <= kLongestName && std::ranges::all_of(name, allowed);
}

absl::Status CheckLabels(const Labels& labels) {
  if (labels.size() > kMaxLabels) {
    return Refuse("There are ", labels.size(), " labels, over the limit of ", kMaxLabels, ".");
  }
  for (const auto& [name, value] : labels) {
    if (!IsPlainName(name)) {
      return Refuse("The label name ", Quoted(name), " must be 1 to ", kLongestName,
                    " ASCII letters, digits, '.', '_', '-' or '/'.");
    }
    if (value.empty() || value.size() > kLongestLabelValue) {
      return Refuse("The value of the label ", Quoted(name), " has ", value.size(),
                    " bytes, but must have 1 to ", kLongestLabelValue, ".");
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<Labels> WithChanges(Labels labels, const Labels& changes) {
  for (const auto& [name, value] : changes) {
    labels[name] = value;
    if (value.empty()) labels.erase(name);
  }
  ATTND_RETURN_IF_ERROR(CheckLabels(labels));
  return labels;
}

int64_t BytesOfLabels(const Labels& labels) {
  size_t bytes = labels.size() * sizeof(Labels::value_type);
  for (const auto& [name, value] : labels) bytes += name.size() + value.size();
  return static_cast<int64_t>(bytes);
}

}  // namespace attnd
