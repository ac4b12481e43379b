#include "server/storage/folder.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

#include "absl/strings/str_cat.h"
#include "kernels/types/file_descriptor.h"

namespace attnd {

namespace fs = std::filesystem;

absl::Status CannotUse(const fs::path& folder, int error) {
  return absl::FailedPreconditionError(absl::StrCat(
      "Cannot keep sessions in ", folder.string(), ": ", std::generic_category().message(error),
      ". Give --state-dir another folder, or off to lose them at each stop."));
}

absl::StatusOr<std::vector<fs::path>> FilesIn(const fs::path& folder) {
  std::vector<fs::path> files;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error), end; !error && entry != end;
       entry.increment(error)) {
    files.push_back(entry->path());
  }
  if (error) return CannotUse(folder, error.value());
  return files;
}

absl::Status SyncFolder(const fs::path& folder) {
  const FileDescriptor opened(open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  return opened.is_open() && fsync(opened.get()) == 0 ? absl::OkStatus() : CannotUse(folder, errno);
}

}  // namespace attnd
