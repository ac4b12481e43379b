// Lists and syncs a state folder.

#ifndef ATTND_SERVER_STORAGE_FOLDER_H_
#define ATTND_SERVER_STORAGE_FOLDER_H_

#include <filesystem>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

namespace attnd {

// For an errno.
absl::Status CannotUse(const std::filesystem::path& folder, int error);
absl::StatusOr<std::vector<std::filesystem::path>> FilesIn(const std::filesystem::path& folder);
// Makes the folder's changes last.
absl::Status SyncFolder(const std::filesystem::path& folder);

}  // namespace attnd

#endif  // ATTND_SERVER_STORAGE_FOLDER_H_
