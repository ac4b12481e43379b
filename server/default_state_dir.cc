#include "server/default_state_dir.h"

#include <pwd.h>
#include <unistd.h>
#include <xxhash.h>

#include <array>
#include <climits>
#include <cstdlib>
#include <filesystem>
#include <system_error>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "kernels/status_macros.h"

namespace attnd {
namespace {

// Encrypted home folders take names of up to 143 bytes.
constexpr size_t kLongestFolderName = 120;

bool IsAbsolute(const char* path) { return path != nullptr && path[0] == '/'; }

// As the XDG Base Directory Specification has it.
absl::StatusOr<std::filesystem::path> StateHome() {
  if (const char* given = std::getenv("XDG_STATE_HOME"); IsAbsolute(given)) return given;
  const char* home = std::getenv("HOME");
  if (!IsAbsolute(home)) {
    const passwd* user = getpwuid(geteuid());
    home = user != nullptr ? user->pw_dir : nullptr;
  }
  if (IsAbsolute(home)) return std::filesystem::path(home) / ".local/state";
  return absl::FailedPreconditionError(
      "There is no home folder in which to keep sessions through a restart. Give --state-dir a "
      "folder, or off to lose them at each stop.");
}

std::string PercentEncoded(absl::string_view text) {
  std::string encoded;
  for (const unsigned char c : text) {
    const bool is_plain = absl::ascii_isalnum(c) || absl::StrContains("._-", static_cast<char>(c));
    encoded += is_plain ? absl::StrFormat("%c", c) : absl::StrFormat("%%%02X", c);
  }
  return encoded;
}

}  // namespace

absl::StatusOr<std::string> DefaultStateDir(const std::string& replica, Address first_listen) {
  if (first_listen.is_unix()) {
    std::error_code unknown;
    first_listen.path =
        (std::filesystem::current_path(unknown) / first_listen.path).lexically_normal();
  } else if (first_listen.port == 0) {
    return "";
  }
  std::array<char, HOST_NAME_MAX + 1> host{};
  gethostname(host.data(), HOST_NAME_MAX);
  std::string name = absl::StrCat(PercentEncoded(host.data()), "+", PercentEncoded(replica), "+",
                                  PercentEncoded(first_listen.ToString()));
  if (name.size() > kLongestFolderName) {
    name = absl::StrFormat("%s+%016x", name.substr(0, kLongestFolderName),
                           XXH3_64bits(name.data(), name.size()));
  }
  ATTND_ASSIGN_OR_RETURN(const std::filesystem::path home, StateHome());
  return (home / "attnd" / name).string();
}

}  // namespace attnd
