#include "kernels/cpu/cgroup.h"

#include <algorithm>
#include <fstream>
#include <limits>
#include <string>
#include <system_error>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"

namespace attnd::cpu {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kUnlimited = std::numeric_limits<int64_t>::max();

// A file that is missing, or says "max", sets none.
int64_t LimitInFile(const fs::path& file) {
  int64_t limit = 0;
  return std::ifstream(file) >> limit && limit > 0 ? limit : kUnlimited;
}

int64_t LimitOfFolder(const fs::path& folder) {
  // Above memory.high the kernel all but stops a process that has no swap.
  int64_t limit = std::min({LimitInFile(folder / "memory.max"), LimitInFile(folder / "memory.high"),
                            LimitInFile(folder / "memory.limit_in_bytes")});
  // Version 1 also tells of the groups above, which a container can't see.
  std::ifstream stat(folder / "memory.stat");
  std::string name;
  for (int64_t value = 0; stat >> name >> value;) {
    if (name == "hierarchical_memory_limit") limit = std::min(limit, value);
  }
  return limit;
}

int64_t LimitOfGroup(const fs::path& mount, const std::string& group) {
  const std::vector<std::string> names = absl::StrSplit(group, '/', absl::SkipEmpty());
  // A container's mount may start part of the way down the group's path.
  std::error_code missing;
  auto name = std::ranges::find_if(names, [&](const std::string& first) {
    return first != ".." && fs::is_directory(mount / first, missing);
  });
  int64_t limit = LimitOfFolder(mount);
  for (fs::path folder = mount; name != names.end(); ++name) {
    limit = std::min(limit, LimitOfFolder(folder /= *name));
  }
  return limit;
}

}  // namespace

int64_t CgroupMemoryLimit(const fs::path& root) {
  const fs::path mounts = root / "sys/fs/cgroup";
  int64_t limit = kUnlimited;
  std::ifstream groups(root / "proc/self/cgroup");
  // Each line is NUMBER:CONTROLLERS:PATH, and that of version 2 names no controllers.
  for (std::string line; std::getline(groups, line);) {
    const std::vector<std::string> fields = absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (fields.size() != 3) continue;
    if (fields[1].empty() || absl::StrContains(absl::StrCat(",", fields[1], ","), ",memory,")) {
      limit = std::min(limit, LimitOfGroup(mounts / fields[1], fields[2]));
    }
  }
  return limit;
}

}  // namespace attnd::cpu
