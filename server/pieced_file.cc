#include "server/pieced_file.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <limits>
#include <system_error>

#include "absl/strings/str_cat.h"
#include "common/bytes.h"
#include "common/text.h"
#include "kernels/check/refuse.h"
#include "kernels/status_macros.h"

namespace attnd {
namespace {

constexpr char kPieceSuffix[] = ".piece-";
// Each piece after the first is gathered in memory.
constexpr int64_t kLargestLaterPiece = 16 * kMiB;

std::string PieceOf(const std::string& path, int64_t piece) {
  return piece == 0 ? path : absl::StrCat(path, kPieceSuffix, piece);
}

void RemovePiecesFrom(const std::string& path, int64_t piece) {
  while (unlink(PieceOf(path, piece).c_str()) == 0) ++piece;
}

absl::Cord TakePrefix(absl::Cord& bytes, int64_t most) {
  absl::Cord prefix = bytes.Subcord(0, most);
  bytes.RemovePrefix(prefix.size());
  return prefix;
}

}  // namespace

int64_t FileSizeLimit() {
  rlimit limit{.rlim_cur = RLIM_INFINITY};
  getrlimit(RLIMIT_FSIZE, &limit);
  return static_cast<int64_t>(
      std::min<rlim_t>(limit.rlim_cur, std::numeric_limits<int64_t>::max()));
}

absl::Status WritePieces(const std::string& path, absl::FunctionRef<absl::Status(ByteSink)> write) {
  int64_t room_in_first = FileSizeLimit();
  const int64_t later_bytes = std::clamp<int64_t>(room_in_first, 1, kLargestLaterPiece);
  int64_t pieces = 1;
  absl::Cord unwritten;
  const auto write_later_pieces = [&](int64_t least_bytes) {
    while (std::ssize(unwritten) >= least_bytes) {
      ATTND_RETURN_IF_ERROR(WriteFile(
          PieceOf(path, pieces++),
          [&](ByteSink sink) { return sink(TakePrefix(unwritten, later_bytes)); },
          Readers::kOwner));
    }
    return absl::OkStatus();
  };
  const auto write_all = [&](ByteSink first) {
    ATTND_RETURN_IF_ERROR(write([&](const absl::Cord& bytes) {
      unwritten.Append(bytes);
      const absl::Cord head = TakePrefix(unwritten, room_in_first);
      room_in_first -= std::ssize(head);
      ATTND_RETURN_IF_ERROR(first(head));
      return write_later_pieces(later_bytes);
    }));
    return write_later_pieces(1);
  };
  absl::Status written = WriteFile(path, write_all, Readers::kOwner);
  RemovePiecesFrom(path, written.ok() ? pieces : 1);
  return written;
}

absl::Status ReadPieces(const std::string& path, absl::FunctionRef<absl::Status(ByteSource)> read) {
  ATTND_ASSIGN_OR_RETURN(PieceReader reader, PieceReader::Open(path));
  int64_t offset = 0;
  return read([&] { return reader.Read(std::exchange(offset, offset + kMiB), kMiB); });
}

std::filesystem::path FileOfPiece(const std::filesystem::path& piece) {
  if (!piece.extension().string().starts_with(kPieceSuffix)) return piece;
  return piece.parent_path() / piece.stem();
}

absl::StatusOr<PieceReader> PieceReader::Open(const std::string& path) {
  // Only a regular file has a size. To open a pipe would wait for ever.
  const auto size_of = [](const std::string& file) {
    std::error_code error;
    const uintmax_t size = std::filesystem::file_size(file, error);
    return error ? -1 : static_cast<int64_t>(size);
  };
  PieceReader reader(path);
  reader.first_bytes_ = size_of(path);
  if (reader.first_bytes_ < 0) return Refuse(path, " is missing, or is not a regular file.");
  reader.later_bytes_ = std::max<int64_t>(size_of(PieceOf(path, 1)), 0);
  return reader;
}

absl::StatusOr<absl::Cord> PieceReader::Read(int64_t offset, int64_t size) {
  const auto [block, bytes] = UninitializedCord(size);
  int64_t done = 0;
  while (offset >= 0 && done < size) {
    const int64_t beyond_first = offset - first_bytes_ + done;
    if (beyond_first >= 0 && later_bytes_ == 0) break;
    const int64_t piece = beyond_first < 0 ? 0 : 1 + beyond_first / later_bytes_;
    if (piece != open_piece_) {
      open_ =
          FileDescriptor(open(PieceOf(path_, piece).c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC));
      open_piece_ = open_.is_open() ? piece : -1;
      if (!open_.is_open() && errno == ENOENT) break;
    }
    const int64_t at = piece == 0 ? offset + done : beyond_first % later_bytes_;
    const int64_t got = open_.is_open() ? pread(open_.get(), bytes + done, size - done, at) : -1;
    if (got < 0) {
      const int error = errno;
      return absl::ErrnoToStatus(error, "Cannot read " + PieceOf(path_, piece));
    }
    if (got == 0) break;
    done += got;
  }
  return block.Subcord(0, done);
}

}  // namespace attnd
