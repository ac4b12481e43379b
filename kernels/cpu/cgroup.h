// The limit that Linux's control groups put on this process's memory.

#ifndef ATTND_KERNELS_CPU_CGROUP_H_
#define ATTND_KERNELS_CPU_CGROUP_H_

#include <cstdint>
#include <filesystem>

namespace attnd::cpu {

// The lowest limit of the process's group and of those above it, in cgroup v1 or v2, or else the
// largest int64_t. It looks in the `proc` and `sys` under `root`.
int64_t CgroupMemoryLimit(const std::filesystem::path& root = "/");

}  // namespace attnd::cpu

#endif  // ATTND_KERNELS_CPU_CGROUP_H_
