// Whole files in and out.

#ifndef ATTND_CLIENT_CLI_FILE_H_
#define ATTND_CLIENT_CLI_FILE_H_

#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"

namespace attnd::cli {

absl::StatusOr<std::string> ReadFile(const std::string& path);

// Writes the pieces one after another. A regular file appears whole, or stays as it was.
absl::Status WriteFile(const std::string& path, absl::Span<const absl::string_view> pieces);

}  // namespace attnd::cli

#endif  // ATTND_CLIENT_CLI_FILE_H_
