// Files in and out, whole or a piece at a time.

#ifndef ATTND_COMMON_FILE_H_
#define ATTND_COMMON_FILE_H_

#include <cstdint>
#include <optional>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/cord.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"

namespace attnd {

// Takes the next of some bytes.
using ByteSink = absl::FunctionRef<absl::Status(const absl::Cord&)>;
// Gives the next of some bytes, and nothing at their end.
using ByteSource = absl::FunctionRef<absl::StatusOr<absl::Cord>()>;

// What WriteFile calls a file until it has finished it.
std::string DraftOf(const std::string& path);
// The file of which this is a draft, by any process.
std::optional<std::string> FileOfDraft(const std::string& draft);

absl::Status ReadFile(const std::string& path, absl::FunctionRef<absl::Status(ByteSource)> read);
absl::StatusOr<std::string> ReadFile(const std::string& path);

// Who may read a file that is written.
enum class Readers : uint8_t {
  kUsual,  // Those who could read the file that it replaces, or else whom the umask allows.
  kOwner,
};

// A regular file appears whole and on the disk, or stays as it was.
absl::Status WriteFile(const std::string& path, absl::FunctionRef<absl::Status(ByteSink)> write,
                       Readers readers = Readers::kUsual);
absl::Status WriteFile(const std::string& path, absl::Span<const absl::string_view> pieces);

// Writes a file that loses its name at once, and reads it back if all of it was written.
absl::Status PassThroughFile(const std::string& path,
                             absl::FunctionRef<absl::Status(ByteSink)> write,
                             absl::FunctionRef<absl::Status(ByteSource)> read);

}  // namespace attnd

#endif  // ATTND_COMMON_FILE_H_
