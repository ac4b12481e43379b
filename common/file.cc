#include "common/file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <filesystem>
#include <memory>
#include <string>
#include <system_error>

#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "common/bytes.h"
#include "common/text.h"
#include "kernels/status_macros.h"

namespace attnd {
namespace {

using OpenFile = std::unique_ptr<std::FILE, int (*)(std::FILE*)>;
using Writer = absl::FunctionRef<absl::Status(ByteSink)>;
using Reader = absl::FunctionRef<absl::Status(ByteSource)>;

constexpr absl::string_view kDraftSuffix = ".partial-";

absl::Status CannotWrite(const std::string& name) {
  const int error = errno;
  return absl::ErrnoToStatus(error, absl::StrCat("Cannot write ", name));
}

// `name` is what errors call the file.
absl::Status WriteTo(const OpenFile& file, const std::string& name, Writer write, bool syncs) {
  if (file == nullptr) return CannotWrite(name);
  ATTND_RETURN_IF_ERROR(write([&](const absl::Cord& bytes) {
    for (const absl::string_view piece : bytes.Chunks()) {
      if (std::fwrite(piece.data(), 1, piece.size(), file.get()) != piece.size())
        return CannotWrite(name);
    }
    return absl::OkStatus();
  }));
  if (std::fflush(file.get()) != 0 || (syncs && fsync(fileno(file.get())) != 0))
    return CannotWrite(name);
  return absl::OkStatus();
}

absl::Status ReadFrom(const OpenFile& file, const std::string& name, Reader read) {
  const auto cannot_read = [&name] {
    const int error = errno;
    return absl::ErrnoToStatus(error, absl::StrCat("Cannot read ", name));
  };
  if (file == nullptr) return cannot_read();
  return read([&]() -> absl::StatusOr<absl::Cord> {
    const auto [block, bytes] = UninitializedCord(kMiB);
    const size_t size = std::fread(bytes, 1, block.size(), file.get());
    if (std::ferror(file.get()) != 0) return cannot_read();
    return block.Subcord(0, size);
  });
}

// The file is always a new one: whoever had made or opened an old one could still read it.
OpenFile CreateAnew(const std::string& path, mode_t mode) {
  unlink(path.c_str());
  const int file = open(path.c_str(), O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, mode);
  return {file < 0 ? nullptr : fdopen(file, "w+b"), std::fclose};
}

absl::Status ReplaceFile(const std::string& path, const std::string& name, Writer write,
                         Readers readers) {
  struct stat old {};
  const mode_t usual = stat(path.c_str(), &old) == 0 ? old.st_mode & DEFFILEMODE : DEFFILEMODE;
  const std::string draft = DraftOf(path);
  absl::Status status = WriteTo(
      CreateAnew(draft, readers == Readers::kOwner ? S_IRUSR | S_IWUSR : usual), name, write,
      /*syncs=*/true);
  if (status.ok() && std::rename(draft.c_str(), path.c_str()) != 0) status = CannotWrite(name);
  if (!status.ok()) std::remove(draft.c_str());
  return status;
}

}  // namespace

std::string DraftOf(const std::string& path) { return absl::StrCat(path, kDraftSuffix, getpid()); }

std::optional<std::string> FileOfDraft(const std::string& draft) {
  absl::string_view file = draft;
  file = file.substr(0, file.find_last_not_of("0123456789") + 1);
  if (file.size() == draft.size() || !absl::ConsumeSuffix(&file, kDraftSuffix)) return std::nullopt;
  return std::string(file);
}

absl::Status ReadFile(const std::string& path, Reader read) {
  return ReadFrom({std::fopen(path.c_str(), "rbe"), std::fclose}, path, read);
}

absl::StatusOr<std::string> ReadFile(const std::string& path) {
  std::string bytes;
  std::error_code unknown;  // As a pipe's size is.
  if (const auto size = std::filesystem::file_size(path, unknown); !unknown) bytes.reserve(size);
  ATTND_RETURN_IF_ERROR(ReadFile(path, [&bytes](ByteSource source) {
    for (;;) {
      ATTND_ASSIGN_OR_RETURN(const absl::Cord block, source());
      if (block.empty()) return absl::OkStatus();
      for (const absl::string_view piece : block.Chunks()) bytes.append(piece.data(), piece.size());
    }
  }));
  return bytes;
}

absl::Status WriteFile(const std::string& path, Writer write, Readers readers) {
  namespace fs = std::filesystem;
  std::error_code missing;
  if (!fs::exists(path, missing)) return ReplaceFile(path, path, write, readers);
  // A link to a file stays a link.
  if (const fs::path real = fs::canonical(path, missing); fs::is_regular_file(real, missing)) {
    return ReplaceFile(real, path, write, readers);
  }
  // A pipe or a device.
  return WriteTo({std::fopen(path.c_str(), "wbe"), std::fclose}, path, write, /*syncs=*/false);
}

absl::Status WriteFile(const std::string& path, absl::Span<const absl::string_view> pieces) {
  return WriteFile(path, [pieces](ByteSink sink) {
    for (const absl::string_view piece : pieces)
      ATTND_RETURN_IF_ERROR(sink(Borrow(AsBytes(piece))));
    return absl::OkStatus();
  });
}

absl::Status PassThroughFile(const std::string& path, Writer write, Reader read) {
  const OpenFile file = CreateAnew(path, S_IRUSR | S_IWUSR);
  if (file != nullptr) unlink(path.c_str());
  ATTND_RETURN_IF_ERROR(WriteTo(file, path, write, /*syncs=*/false));
  std::rewind(file.get());
  return ReadFrom(file, path, read);
}

}  // namespace attnd
