#include "client/cli/file.h"

#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdio>
#include <filesystem>
#include <string>
#include <system_error>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"

namespace attnd::cli {
namespace {

// Zero, or errno.
int WritePieces(const std::string& path, absl::Span<const absl::string_view> pieces) {
  std::FILE* file = std::fopen(path.c_str(), "wb");
  if (file == nullptr) return errno;
  int error = 0;
  for (const absl::string_view piece : pieces) {
    if (error == 0 && std::fwrite(piece.data(), 1, piece.size(), file) != piece.size()) {
      error = errno;
    }
  }
  return std::fclose(file) != 0 && error == 0 ? errno : error;
}

int ReplaceFile(const std::string& path, absl::Span<const absl::string_view> pieces) {
  const std::string draft = absl::StrCat(path, ".partial-", getpid());
  int error = WritePieces(draft, pieces);
  if (error == 0 && std::rename(draft.c_str(), path.c_str()) != 0) error = errno;
  if (error != 0) std::remove(draft.c_str());
  return error;
}

}  // namespace

absl::StatusOr<std::string> ReadFile(const std::string& path) {
  const std::string failure = absl::StrCat("Cannot read ", path);
  std::FILE* file = std::fopen(path.c_str(), "rb");
  if (file == nullptr) return absl::ErrnoToStatus(errno, failure);
  const absl::Cleanup close_file = [file] { std::fclose(file); };

  std::string bytes;
  std::error_code unknown;  // As a pipe's size is.
  if (const auto size = std::filesystem::file_size(path, unknown); !unknown) bytes.reserve(size);
  std::array<char, 1 << 16> block{};
  while (const size_t read = std::fread(block.data(), 1, block.size(), file)) {
    bytes.append(block.data(), read);
  }
  if (std::ferror(file) != 0) return absl::ErrnoToStatus(errno, failure);
  return bytes;
}

absl::Status WriteFile(const std::string& path, absl::Span<const absl::string_view> pieces) {
  namespace fs = std::filesystem;
  std::error_code missing;
  int error = 0;
  if (!fs::exists(path, missing)) {
    error = ReplaceFile(path, pieces);
  } else if (const fs::path real = fs::canonical(path, missing);
             fs::is_regular_file(real, missing)) {
    error = ReplaceFile(real, pieces);  // A link to it stays a link.
  } else {
    error = WritePieces(path, pieces);  // A pipe or a device.
  }
  return error == 0 ? absl::OkStatus()
                    : absl::ErrnoToStatus(error, absl::StrCat("Cannot write ", path));
}

}  // namespace attnd::cli
