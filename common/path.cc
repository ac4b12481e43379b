#include "common/path.h"

#include <algorithm>
#include <array>

#include "absl/strings/str_join.h"
#include "common/text.h"
#include "kernels/check/refuse.h"

namespace attnd {
namespace {

constexpr std::array kPathNames = {"inline", "striped", "local_socket", "shared_memory",
                                   "cuda_ipc"};

}  // namespace

const char* PathName(Path path) { return kPathNames[static_cast<size_t>(path)]; }

absl::StatusOr<Path> ParsePath(absl::string_view name) {
  const auto* found = std::find(kPathNames.begin(), kPathNames.end(), name);
  if (found != kPathNames.end()) return static_cast<Path>(found - kPathNames.begin());
  return Refuse(Quoted(name), " is not a path. The paths are ", absl::StrJoin(kPathNames, ", "),
                ".");
}

}  // namespace attnd
