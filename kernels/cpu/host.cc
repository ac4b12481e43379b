#include "kernels/cpu/host.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"

namespace attnd::cpu {
namespace {

// The value of a "name: value" line, or an empty string.
std::string ReadField(const char* path, const char* name) {
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    if (absl::StartsWith(line, name)) {
      return std::string(absl::StripAsciiWhitespace(line.substr(line.find(':') + 1)));
    }
  }
  return "";
}

}  // namespace

std::string ProcessorName() {
  const std::string name = ReadField("/proc/cpuinfo", "model name");
  return name.empty() ? "CPU" : name;
}

int64_t AvailableBytes() {
  int64_t available = sysconf(_SC_AVPHYS_PAGES) * sysconf(_SC_PAGESIZE);
  const std::string field = ReadField("/proc/meminfo", "MemAvailable");
  if (int64_t kib = 0; absl::SimpleAtoi(absl::StripSuffix(field, " kB"), &kib)) {
    available = kib * 1024;
  }
  if (int64_t limit = 0; std::ifstream("/sys/fs/cgroup/memory.max") >> limit) {
    available = std::min(available, limit);
  }
  return available;
}

absl::StatusOr<Memory> AllocateHost(int64_t bytes) {
  const auto size = static_cast<size_t>(std::max<int64_t>(bytes, 1));
  void* memory = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) {
    return absl::ResourceExhaustedError(absl::StrCat(
        "Cannot allocate ", bytes, " bytes of host memory; ", AvailableBytes(), " are free."));
  }
  return Memory(static_cast<std::byte*>(memory), [size](std::byte* p) { munmap(p, size); });
}

}  // namespace attnd::cpu
