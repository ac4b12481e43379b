// A private file that is kept in pieces if it is larger than the process may write, as under
// `ulimit -f`. The first piece has the file's name, and the others end in .piece-1, .piece-2 and so
// on. Those others are all of one size, but for the last.
//
// Thread safety: none.

#ifndef ATTND_SERVER_PIECED_FILE_H_
#define ATTND_SERVER_PIECED_FILE_H_

#include <cstdint>
#include <filesystem>
#include <string>
#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/cord.h"
#include "common/file.h"
#include "kernels/types/file_descriptor.h"

namespace attnd {

// The most bytes that this process may write to one file.
int64_t FileSizeLimit();

// The first piece appears last, once all are on the disk.
absl::Status WritePieces(const std::string& path, absl::FunctionRef<absl::Status(ByteSink)> write);
absl::Status ReadPieces(const std::string& path, absl::FunctionRef<absl::Status(ByteSource)> read);
// The file of which this is a piece.
std::filesystem::path FileOfPiece(const std::filesystem::path& piece);

class PieceReader {
 public:
  // InvalidArgument if there is no such regular file.
  static absl::StatusOr<PieceReader> Open(const std::string& path);

  const std::string& path() const { return path_; }
  // Fewer bytes than `size` only at the file's end.
  absl::StatusOr<absl::Cord> Read(int64_t offset, int64_t size);

 private:
  explicit PieceReader(std::string path) : path_(std::move(path)) {}

  std::string path_;
  int64_t first_bytes_ = 0;
  int64_t later_bytes_ = 0;  // Zero if the first piece is the only one.
  int64_t open_piece_ = -1;
  FileDescriptor open_;
};

}  // namespace attnd

#endif  // ATTND_SERVER_PIECED_FILE_H_
