// Reads a state folder of format 1, which has a snapshot for each session, so that it can be
// migrated. docs/state-folder.md describes its files.

#ifndef ATTND_SERVER_STORAGE_FORMAT1_H_
#define ATTND_SERVER_STORAGE_FORMAT1_H_

#include <filesystem>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "server/engine/engine.h"

namespace attnd::format1 {

using Files = absl::Span<const std::filesystem::path>;
using Report = absl::FunctionRef<void(const absl::Status&)>;

// Adds the sessions that are among a folder's files to the engine, newest first, and gives the
// snapshots of those that it now has. It sets damaged files aside. One that the engine can't hold
// is an error, unless it `may_leave` that for a later start.
absl::StatusOr<std::vector<std::filesystem::path>> Load(Files files, Engine& engine, bool may_leave,
                                                        Report report);
// Removes those of a folder's page files and pieces that none of its snapshots needs.
void RemoveUnneeded(Files files);

}  // namespace attnd::format1

#endif  // ATTND_SERVER_STORAGE_FORMAT1_H_
