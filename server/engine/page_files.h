// The disk tier: a range of bytes that lies in a folder's files, one for each chunk.
//
// A chunk's file takes its room when it is added, so a disk that fills up later can't refuse a
// page.
//
// Thread safety: any method may be called from any thread.

#ifndef ATTND_SERVER_ENGINE_PAGE_FILES_H_
#define ATTND_SERVER_ENGINE_PAGE_FILES_H_

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <shared_mutex>
#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"

namespace attnd {

// The refusal of a call that the disk failed.
absl::Status DiskFailed(absl::string_view what, absl::string_view cause);
// Whether AllocateFile failed for lack of room, and not for a fault.
bool IsDiskFull(const absl::Status& status);
// Makes a private file if there is none, and has the disk set aside its first `bytes`.
absl::Status AllocateFile(const std::filesystem::path& file, int64_t bytes);

class PageFiles {
 public:
  struct Range {
    int64_t offset = 0;
    absl::Span<std::byte> bytes;
  };

  explicit PageFiles(std::filesystem::path folder) : folder_(std::move(folder)) {}

  // The offset of the chunk whose file has this name.
  static std::optional<int64_t> ChunkOf(const std::filesystem::path& file);
  std::filesystem::path FileOf(int64_t offset) const;

  // It leaves the bytes of a file that is there.
  absl::Status AddChunk(int64_t offset);
  void RemoveChunk(int64_t offset);
  // What a file lacks comes as zeros.
  absl::Status Read(absl::Span<const Range> ranges) const;
  // Returns once the bytes would survive a loss of power. One thread at a time may call it.
  absl::Status Write(absl::Span<const Range> ranges);
  // Nothing is changed after this, so another process may have the folder.
  void Close();

 private:
  // Calls `visit` for each piece that lies in one file, with neighbours joined.
  static absl::Status ForEachPiece(absl::Span<const Range> ranges,
                                   absl::FunctionRef<absl::Status(const Range&)> visit);

  const std::filesystem::path folder_;
  std::atomic<bool> has_new_files_ = false;
  std::shared_mutex closing_;  // Guards `closed_`.
  absl::Status closed_;
};

}  // namespace attnd

#endif  // ATTND_SERVER_ENGINE_PAGE_FILES_H_
