// Reads a state folder of format 1, which has a snapshot for each session, so that it can be
// migrated. docs/state-folder.md describes its files.

#ifndef ATTND_SERVER_STORAGE_FORMAT1_H_
#define ATTND_SERVER_STORAGE_FORMAT1_H_

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "server/engine/engine.h"
#include "server/state/page_marks.h"

namespace attnd::format1 {

using Files = absl::Span<const std::filesystem::path>;
using Report = absl::FunctionRef<void(const absl::Status&)>;

bool IsSnapshotName(const std::filesystem::path& file);
// What those of a folder's files take that a migration would remove.
int64_t BytesOf(Files files);

// The snapshots, newest first. It reports and removes the drafts of those that were never saved.
std::vector<std::filesystem::path> ListSnapshots(Files files, Report report);
// InvalidArgument if it is damaged.
absl::StatusOr<DetachedSession> ReadSession(const std::filesystem::path& file, Engine& engine,
                                            LoadedPages& pages);
// Renames a damaged snapshot, and reports that. False if it can't.
bool SetAside(const std::filesystem::path& file, const absl::Status& why, Report report);

// Removes for good the snapshots of those that are this replica's, and gives the other ids.
absl::StatusOr<std::vector<std::string>> RemoveSnapshots(const std::filesystem::path& folder,
                                                         const std::string& replica,
                                                         absl::Span<const std::string> ids);
// Removes those of a folder's page files and pieces that none of its snapshots needs.
void RemoveUnneeded(Files files);

}  // namespace attnd::format1

#endif  // ATTND_SERVER_STORAGE_FORMAT1_H_
