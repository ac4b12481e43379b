#include "server/engine/page_files.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <mutex>
#include <string>
#include <system_error>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "common/error_info.h"
#include "kernels/status_macros.h"
#include "kernels/types/file_descriptor.h"
#include "server/state/page_table.h"

namespace attnd {
namespace {

constexpr int kOpenFlags = O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC;
constexpr char kDiskFullPayload[] = "attnd/disk_full";

std::string NameOfChunk(int64_t number) { return absl::StrFormat("%08d.chunk", number); }

absl::Status CannotDo(const char* what, const std::filesystem::path& file, int error) {
  return DiskFailed(absl::StrCat(what, " ", file.string()), std::generic_category().message(error));
}

}  // namespace

absl::Status DiskFailed(absl::string_view what, absl::string_view cause) {
  return WithErrorInfo(
      absl::ResourceExhaustedError(absl::StrCat("Cannot ", what, ": ", cause, ".")),
      {.reason = "DISK_FAILED"});
}

bool IsDiskFull(const absl::Status& status) {
  return status.GetPayload(kDiskFullPayload).has_value();
}

absl::Status AllocateFile(const std::filesystem::path& file, int64_t bytes) {
  const FileDescriptor opened(open(file.c_str(), O_RDWR | O_CREAT | kOpenFlags, S_IRUSR | S_IWUSR));
  const int error = opened.is_open() ? posix_fallocate(opened.get(), 0, bytes) : errno;
  if (error == 0) return absl::OkStatus();
  absl::Status failure = CannotDo("make room in", file, error);
  if (error == ENOSPC || error == EDQUOT) failure.SetPayload(kDiskFullPayload, absl::Cord());
  return failure;
}

std::optional<int64_t> PageFiles::ChunkOf(const std::filesystem::path& file) {
  uint32_t number = 0;
  if (!absl::SimpleAtoi(file.stem().string(), &number) || file.filename() != NameOfChunk(number)) {
    return std::nullopt;
  }
  return number * kTierChunkBytes;
}

std::filesystem::path PageFiles::FileOf(int64_t offset) const {
  return folder_ / NameOfChunk(offset / kTierChunkBytes);
}

absl::Status PageFiles::AddChunk(int64_t offset) {
  const std::shared_lock lock(closing_);
  ATTND_RETURN_IF_ERROR(closed_);
  absl::Status added = AllocateFile(FileOf(offset), kTierChunkBytes);
  has_new_files_ = true;
  return added;
}

void PageFiles::RemoveChunk(int64_t offset) {
  const std::shared_lock lock(closing_);
  if (closed_.ok()) unlink(FileOf(offset).c_str());
}

void PageFiles::Close() {
  const std::unique_lock lock(closing_);
  closed_ = absl::UnavailableError("The state folder has been closed.");
}

absl::Status PageFiles::ForEachPiece(absl::Span<const Range> ranges,
                                     absl::FunctionRef<absl::Status(const Range&)> visit) {
  for (const Range* next = ranges.begin(); next != ranges.end();) {
    auto [offset, bytes] = *next++;
    for (; next != ranges.end() && next->offset == offset + std::ssize(bytes) &&
           next->bytes.begin() == bytes.end();
         ++next) {
      bytes = {bytes.data(), bytes.size() + next->bytes.size()};
    }
    while (!bytes.empty()) {
      const auto piece = bytes.subspan(0, kTierChunkBytes - offset % kTierChunkBytes);
      ATTND_RETURN_IF_ERROR(visit({offset, piece}));
      offset += std::ssize(piece);
      bytes.remove_prefix(piece.size());
    }
  }
  return absl::OkStatus();
}

absl::Status PageFiles::Read(absl::Span<const Range> ranges) const {
  return ForEachPiece(ranges, [this](const Range& piece) {
    const std::filesystem::path path = FileOf(piece.offset);
    const FileDescriptor file(open(path.c_str(), O_RDONLY | kOpenFlags));
    if (!file.is_open() && errno != ENOENT) return CannotDo("read", path, errno);
    absl::Span<std::byte> rest = piece.bytes;
    for (int64_t at = piece.offset % kTierChunkBytes; file.is_open() && !rest.empty();) {
      const int64_t got = pread(file.get(), rest.data(), rest.size(), at);
      if (got < 0 && errno != EINTR) return CannotDo("read", path, errno);
      if (got == 0) break;
      rest.remove_prefix(std::max<int64_t>(got, 0));
      at += std::max<int64_t>(got, 0);
    }
    std::ranges::fill(rest, std::byte{0});
    return absl::OkStatus();
  });
}

absl::Status PageFiles::Write(absl::Span<const Range> ranges) {
  const std::shared_lock lock(closing_);
  ATTND_RETURN_IF_ERROR(closed_);
  // Only the descriptor that wrote is sure to hear of a failure, so each is synced before it
  // closes.
  FileDescriptor file;
  std::filesystem::path path;
  const auto finish = [&] {
    return !file.is_open() || fdatasync(file.get()) == 0 ? absl::OkStatus()
                                                         : CannotDo("write", path, errno);
  };
  ATTND_RETURN_IF_ERROR(ForEachPiece(ranges, [&](const Range& piece) {
    if (path != FileOf(piece.offset)) {
      ATTND_RETURN_IF_ERROR(finish());
      path = FileOf(piece.offset);
      const int opened = open(path.c_str(), O_WRONLY | kOpenFlags);
      if (opened < 0) return CannotDo("write", path, errno);
      file = FileDescriptor(opened);
    }
    absl::Span<std::byte> rest = piece.bytes;
    for (int64_t at = piece.offset % kTierChunkBytes; !rest.empty();) {
      const int64_t put = pwrite(file.get(), rest.data(), rest.size(), at);
      if (put < 0 && errno != EINTR) return CannotDo("write", path, errno);
      rest.remove_prefix(std::max<int64_t>(put, 0));
      at += std::max<int64_t>(put, 0);
    }
    return absl::OkStatus();
  }));
  ATTND_RETURN_IF_ERROR(finish());
  if (!has_new_files_.exchange(false)) return absl::OkStatus();
  const FileDescriptor folder(open(folder_.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (folder.is_open() && fsync(folder.get()) == 0) return absl::OkStatus();
  has_new_files_ = true;
  return CannotDo("write", folder_, errno);
}

}  // namespace attnd
