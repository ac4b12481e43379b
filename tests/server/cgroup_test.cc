// The limit from which the server's defaults follow, in each layout of control groups.

#include "kernels/cpu/cgroup.h"

#include <filesystem>
#include <fstream>
#include <limits>
#include <map>
#include <string>

#include "gtest/gtest.h"
#include "tests/support/process.h"

namespace attnd::test {
namespace {

// `files` are under /sys/fs/cgroup.
int64_t LimitWith(const std::string& groups, const std::map<std::string, std::string>& files) {
  const TempFolder root;
  const auto put = [&root](const std::string& name, const std::string& text) {
    std::filesystem::create_directories((root.path() / name).parent_path());
    std::ofstream(root / name) << text << "\n";
  };
  put("proc/self/cgroup", groups);
  for (const auto& [name, text] : files) put("sys/fs/cgroup/" + name, text);
  return cpu::CgroupMemoryLimit(root.path());
}

TEST(CgroupTest, Version2HasTheLowestLimitOnThePath) {
  EXPECT_EQ(LimitWith("0::/", {{"memory.max", "100"}}), 100);
  EXPECT_EQ(LimitWith("0::/", {{"memory.max", "max"}}), std::numeric_limits<int64_t>::max());
  EXPECT_EQ(LimitWith("0::/a/b:c/d", {{"a/memory.max", "300"},
                                      {"a/b:c/memory.max", "200"},
                                      {"a/b:c/d/memory.max", "max"},
                                      {"a/other/memory.max", "1"}}),
            200);
  EXPECT_EQ(LimitWith("0::/a", {{"a/memory.max", "300"}, {"a/memory.high", "250"}}), 250);
}

TEST(CgroupTest, Version1IsFoundOnAHostAndInAContainer) {
  const std::string groups = "5:cpu,cpuacct:/x\n4:memory:/docker/abc/job\n0::/";
  const std::string none = "9223372036854771712";
  EXPECT_EQ(LimitWith(groups, {{"memory/memory.limit_in_bytes", none},
                               {"memory/docker/abc/memory.limit_in_bytes", "100"},
                               {"memory/docker/abc/job/memory.limit_in_bytes", none},
                               {"memory/x/memory.limit_in_bytes", "1"}}),
            100);
  EXPECT_EQ(LimitWith(groups, {{"memory/memory.limit_in_bytes", "100"}}), 100);
  EXPECT_EQ(LimitWith(groups, {{"memory/memory.limit_in_bytes", "100"},
                               {"memory/job/memory.limit_in_bytes", "50"}}),
            50);
  EXPECT_EQ(LimitWith(groups, {{"memory/memory.limit_in_bytes", none},
                               {"memory/memory.stat", "rss 5\nhierarchical_memory_limit 70"}}),
            70);
}

}  // namespace
}  // namespace attnd::test
