#include "kernels/cpu/host.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <fstream>
#include <system_error>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "kernels/cpu/cgroup.h"
#include "kernels/status_macros.h"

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

absl::Status CannotAllocate(int64_t bytes) {
  const std::string cause = std::generic_category().message(errno);
  return absl::ResourceExhaustedError(absl::StrCat("Cannot allocate ", bytes,
                                                   " bytes of host memory (", cause, "); ",
                                                   AvailableBytes(), " are free."));
}

absl::StatusOr<Memory> Map(int64_t bytes, int flags, int file) {
  const auto size = static_cast<size_t>(std::max<int64_t>(bytes, 1));
  void* memory = mmap(nullptr, size, PROT_READ | PROT_WRITE, flags, file, 0);
  if (memory == MAP_FAILED) return CannotAllocate(bytes);
  return Memory(static_cast<std::byte*>(memory), [size](std::byte* p) { munmap(p, size); });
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
  return std::min(available, CgroupMemoryLimit());
}

absl::StatusOr<Memory> AllocateHost(int64_t bytes) {
  return Map(bytes, MAP_PRIVATE | MAP_ANONYMOUS, -1);
}

absl::StatusOr<std::unique_ptr<GrowingMemory>> AllocateGrowingHost(int64_t bytes) {
  // The system commits each page when it is first touched.
  class HostRange final : public GrowingMemory {
   public:
    explicit HostRange(Memory memory) : memory_(std::move(memory)) {}

    std::byte* data() const override { return memory_.get(); }
    bool Commit(int64_t /*offset*/) override { return true; }
    void Release(int64_t offset) override { madvise(data() + offset, kChunkBytes, MADV_DONTNEED); }

   private:
    const Memory memory_;
  };
  ATTND_ASSIGN_OR_RETURN(Memory memory, AllocateHost(RoundUp(bytes, GrowingMemory::kChunkBytes)));
  return std::make_unique<HostRange>(std::move(memory));
}

absl::StatusOr<SharedMemory> AllocateSharedHost(int64_t bytes) {
  FileDescriptor file(memfd_create("attnd-buffer", MFD_CLOEXEC | MFD_ALLOW_SEALING));
  if (!file.is_open() || ftruncate(file.get(), bytes) != 0 ||
      fcntl(file.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) != 0) {
    return CannotAllocate(bytes);
  }
  ATTND_ASSIGN_OR_RETURN(Memory memory, Map(bytes, MAP_SHARED | MAP_POPULATE, file.get()));
  return SharedMemory{std::move(memory), std::move(file)};
}

}  // namespace attnd::cpu
