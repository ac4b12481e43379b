#include "server/storage/format1.h"

#include <fcntl.h>
#include <unistd.h>
#include <xxhash.h>

#include <algorithm>
#include <cerrno>
#include <optional>
#include <set>
#include <string>
#include <system_error>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "common/bytes.h"
#include "common/file.h"
#include "kernels/check/refuse.h"
#include "kernels/status_macros.h"
#include "server/rpc/snapshot.h"
#include "server/state/ids.h"
#include "server/storage/folder.h"

namespace attnd::format1 {
namespace {

namespace fs = std::filesystem;

constexpr char kSavedSuffix[] = ".session";
constexpr char kDamagedSuffix[] = ".damaged";
constexpr char kPagesSuffix[] = ".pages";
constexpr char kPieceSuffix[] = ".piece-";

std::string PieceOf(const std::string& path, int64_t piece) {
  return piece == 0 ? path : absl::StrCat(path, kPieceSuffix, piece);
}

fs::path FileOfPiece(const fs::path& piece) {
  if (!piece.extension().string().starts_with(kPieceSuffix)) return piece;
  return piece.parent_path() / piece.stem();
}

// A file that may lie in pieces, of which all but the first and the last are of one size.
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

absl::Status ReadPieces(const std::string& path, absl::FunctionRef<absl::Status(ByteSource)> read) {
  ATTND_ASSIGN_OR_RETURN(PieceReader reader, PieceReader::Open(path));
  int64_t offset = 0;
  return read([&] { return reader.Read(std::exchange(offset, offset + kMiB), kMiB); });
}

// The save that wrote this, if it has the name of a page file.
std::optional<std::string> SaveOfPageFile(const std::filesystem::path& file) {
  constexpr size_t kSaveDigits = 32;
  const std::pair<std::string, std::string> name =
      absl::StrSplit(file.stem().string(), absl::MaxSplits('-', 1));
  const auto& [save, number] = name;
  if (file.extension() != kPagesSuffix || save.size() != kSaveDigits || number.empty() ||
      !std::ranges::all_of(save + number, absl::ascii_isxdigit)) {
    return std::nullopt;
  }
  return save;
}

void MakePrivate(const fs::path& file) {
  std::error_code ignored;  // It may be another user's, or on a disk that has no permissions.
  if (fs::is_symlink(file, ignored)) return;
  fs::permissions(file, fs::perms::group_all | fs::perms::others_all, fs::perm_options::remove,
                  ignored);
}

bool IsSnapshotOrDamaged(const fs::path& file) {
  return IsSnapshotName(file.extension() == kDamagedSuffix ? file.stem() : file);
}

}  // namespace

bool IsSnapshotName(const fs::path& file) {
  return file.extension() == kSavedSuffix && IsId(file.stem().string());
}

int64_t BytesOf(Files files) {
  int64_t bytes = 0;
  for (const fs::path& file : files) {
    const fs::path whole = FileOfPiece(file);
    if (!IsSnapshotName(whole) && !SaveOfPageFile(whole)) continue;
    std::error_code error;
    const uintmax_t size = fs::file_size(file, error);
    if (!error) bytes += static_cast<int64_t>(size);
  }
  return bytes;
}

absl::StatusOr<DetachedSession> ReadSession(const fs::path& file, Engine& engine,
                                            LoadedPages& pages) {
  ATTND_RETURN_IF_ERROR(ReadPieces(file, rpc::VerifySnapshot));
  std::optional<PieceReader> page_file;
  const auto read_shared = [&](const std::string& save, const rpc::PartPlace& place,
                               int64_t bytes) -> absl::StatusOr<absl::Cord> {
    const std::string name = absl::StrCat(save, "-", place.file, kPagesSuffix);
    if (SaveOfPageFile(name) != save) return rpc::BadSnapshot("it names no page file.");
    const std::string path = file.parent_path() / name;
    if (!page_file || page_file->path() != path) {
      ATTND_ASSIGN_OR_RETURN(page_file, PieceReader::Open(path));
    }
    ATTND_ASSIGN_OR_RETURN(absl::Cord part, page_file->Read(place.offset, bytes));
    const absl::string_view flat = part.Flatten();
    const auto checksum = static_cast<int64_t>(XXH3_64bits(flat.data(), flat.size()));
    if (std::ssize(part) == bytes && checksum == place.checksum) return part;
    return rpc::BadSnapshot("a page that it shares is damaged, at byte ", place.offset, " of ",
                            path, ".");
  };
  DetachedSession session;
  ATTND_RETURN_IF_ERROR(ReadPieces(file, [&](ByteSource source) {
    ATTND_ASSIGN_OR_RETURN(session, rpc::RestoreSnapshot(engine, source, pages, read_shared));
    return absl::OkStatus();
  }));
  return session;
}

std::vector<fs::path> ListSnapshots(Files files, Report report) {
  std::vector<fs::path> snapshots;
  for (const fs::path& file : files) {
    if (IsSnapshotOrDamaged(file)) MakePrivate(file);
    if (IsSnapshotName(file)) snapshots.push_back(file);
    const fs::path unfinished = FileOfDraft(file).value_or("");
    if (!IsSnapshotName(unfinished) || unlink(file.c_str()) != 0) continue;
    report(SessionLost(unfinished.stem(), "The last server ended before it had saved it."));
  }
  std::error_code error;
  std::ranges::sort(snapshots, std::greater(),
                    [&error](const fs::path& file) { return fs::last_write_time(file, error); });
  return snapshots;
}

bool SetAside(const fs::path& file, const absl::Status& why, Report report) {
  const std::string aside = file.string() + kDamagedSuffix;
  if (rename(file.c_str(), aside.c_str()) != 0) return false;
  report(absl::DataLossError(absl::StrCat(why.message(), " The file is now ", aside, ".")));
  return true;
}

absl::StatusOr<std::vector<std::string>> RemoveSnapshots(const fs::path& folder,
                                                         const std::string& replica,
                                                         absl::Span<const std::string> ids) {
  std::vector<std::string> rest;
  for (const std::string& id : ids) {
    if (IsId(id) && absl::StartsWith(id, replica + ".")) {
      if (unlink((folder / (id + kSavedSuffix)).c_str()) == 0) continue;
      if (errno != ENOENT) return CannotUse(folder, errno);
    }
    rest.push_back(id);
  }
  if (rest.size() < ids.size()) ATTND_RETURN_IF_ERROR(SyncFolder(folder));
  return rest;
}

void RemoveUnneeded(Files files) {
  std::set<fs::path> snapshots;
  std::set<std::string> saves;
  for (const fs::path& file : files) {
    if (!IsSnapshotOrDamaged(file)) continue;
    snapshots.insert(IsSnapshotName(file) ? file : file.parent_path() / file.stem());
    const absl::Status read = ReadPieces(file, [&saves](ByteSource source) {
      ATTND_ASSIGN_OR_RETURN(std::string save, rpc::SaveNeededBy(source));
      saves.insert(std::move(save));
      return absl::OkStatus();
    });
    if (!read.ok() && !absl::IsInvalidArgument(read)) return;  // It could need any page file.
  }
  for (const fs::path& file : files) {
    const fs::path whole = FileOfPiece(FileOfDraft(file).value_or(file));
    const std::optional<std::string> save = SaveOfPageFile(whole);
    if (save ? !saves.contains(*save) : IsSnapshotName(whole) && !snapshots.contains(whole)) {
      unlink(file.c_str());
    }
  }
}

}  // namespace attnd::format1
