// A device that holds memory and computes attention.
//
// Work is queued on one of three lanes. Each lane runs its work in order, and beside the others, so
// that copies can overlap kernels. The CPU backend does each piece of work before
// the call that queues it returns.
//
// A forward result depends on its own sequence alone: it has the same bits in any batch. Gradients
// may be summed in any order.
//
// Thread safety: work for Lane::kCompute must be queued by one thread at a time. Everything else
// may be called from any thread.
//
// Errors: work that was admitted fails only if the device does. Such an error is kInternal, and the
// backend is of no further use.

#ifndef ATTND_KERNELS_BACKEND_H_
#define ATTND_KERNELS_BACKEND_H_

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "kernels/calls.h"
#include "kernels/types/file_descriptor.h"

namespace attnd {

struct DeviceInfo {
  std::string device;     // "cpu" or "cuda:N".
  std::string name;       // The model of the processor or GPU.
  std::string code_path;  // "cpu", "hopper", "portable" or "plain".
  bool is_gpu = false;  // If not, both kinds of memory are the same, and need no copy between them.
  std::string uuid;     // A GPU's, as 32 hex digits.
  int64_t page_bytes = 1;    // Shared memory of kDevice is a multiple of this.
  int index = 0;             // A GPU's, as for cudaSetDevice.
  int64_t memory_bytes = 0;  // All of a GPU's.
};

enum class MemoryKind : uint8_t { kDevice, kPinnedHost };

// Uninitialised, aligned to kPageAlignment, and freed on destruction.
using Memory = std::unique_ptr<std::byte, std::function<void(std::byte*)>>;

// Memory that another process can map: a sealed memfd, or a CUDA handle of GPU memory.
struct SharedMemory {
  Memory memory;
  FileDescriptor file;
};

// A range of addresses that has memory behind it only in the chunks that are committed. Not
// thread-safe.
class GrowingMemory {
 public:
  static constexpr int64_t kChunkBytes = int64_t{64} << 20;

  virtual ~GrowingMemory() = default;

  virtual std::byte* data() const = 0;
  // These take the offset of a chunk. Commit is false if there is no memory for it. Release needs
  // that no queued work uses the chunk.
  virtual bool Commit(int64_t offset) = 0;
  virtual void Release(int64_t offset) = 0;
};

enum class Lane : uint8_t { kCopyIn, kCompute, kCopyOut };

// A point in a lane's work. It can be recorded again once nothing waits on it.
class Event {
 public:
  virtual ~Event() = default;

  // Blocks until the lane has come this far.
  virtual absl::Status Wait() const = 0;
  // The time between two events that were both reached.
  virtual absl::StatusOr<double> SecondsSince(const Event& earlier) const = 0;
};

class Backend {
 public:
  virtual ~Backend() = default;

  virtual const DeviceInfo& info() const = 0;
  // Device memory that Allocate could still hand out.
  virtual absl::StatusOr<int64_t> FreeBytes() const = 0;

  // These three are slow, and may hold up the lanes. Too large a size is ResourceExhausted. Shared
  // memory starts as zeros.
  virtual absl::StatusOr<Memory> Allocate(MemoryKind kind, int64_t bytes) = 0;
  virtual absl::StatusOr<SharedMemory> AllocateShared(MemoryKind kind, int64_t bytes) = 0;
  virtual absl::StatusOr<std::unique_ptr<Event>> NewEvent() = 0;
  // Device memory, with no chunk committed.
  virtual absl::StatusOr<std::unique_ptr<GrowingMemory>> AllocateGrowing(int64_t bytes) = 0;

  // From now on Lane::kCompute is this cudaStream_t of the caller's, and follows `after`, which
  // must mark the end of the lane's work so far. FailedPrecondition if the stream is being
  // captured.
  virtual absl::Status UseStream(void* /*stream*/, const Event& /*after*/) {
    return absl::OkStatus();
  }
  virtual absl::Status Record(Lane lane, Event& event) = 0;
  // Between any two kinds of memory. With host memory that isn't pinned it may block.
  virtual absl::Status Copy(Lane lane, std::byte* to, const std::byte* from, int64_t bytes) = 0;
  virtual absl::Status Fill(Lane lane, std::byte* to, uint8_t value, int64_t bytes) = 0;

  // ResourceExhausted if one of the call's sequences is too big for the backend's scratch memory.
  // This reads no pointer and no page, so it can come before anything is allocated or changed.
  // Sequences that were admitted apart can be run together.
  virtual absl::Status Admit(const ForwardCall& call) const = 0;
  virtual absl::Status Admit(const StepCall& call) const = 0;
  virtual absl::Status Admit(const ScanCall& call) const = 0;

  // Admits a backward call in the same way, and says how much device memory it must bring. That
  // grows with its tokens, so it is the caller's, like its tensors.
  virtual absl::StatusOr<int64_t> WorkspaceBytes(const BackwardCall& call) const = 0;
  virtual absl::StatusOr<int64_t> WorkspaceBytes(const ScanBackwardCall& call) const = 0;

  // Queue admitted work on Lane::kCompute.
  virtual absl::Status Forward(const ForwardCall& call) = 0;
  virtual absl::Status Step(const StepCall& call) = 0;
  virtual absl::Status Scan(const ScanCall& call) = 0;
  virtual absl::Status Backward(const BackwardCall& call) = 0;
  virtual absl::Status Backward(const ScanBackwardCall& call) = 0;
};

// Which of a GPU's kernels to use.
enum class CodePath : uint8_t {
  kBest,      // The fastest that the GPU can run.
  kPortable,  // Those for any GPU from Ampere on, even on Hopper.
  kPlain,     // The fp32 ones, even where there are tuned ones.
};

struct BackendOptions {
  // The most that one launch may take for block maps, block lists and partial results. A GPU
  // reserves it at start.
  int64_t scratch_bytes = int64_t{1} << 30;
  CodePath code_path = CodePath::kBest;
};

// A backend makes its GPU the calling thread's current one. This puts back the one before. Until
// then the thread's calls can't spoil a CUDA graph that the process is capturing on another stream.
class KeepCurrentGpu {
 public:
  explicit KeepCurrentGpu(bool is_needed);
  KeepCurrentGpu(const KeepCurrentGpu&) = delete;
  ~KeepCurrentGpu();

 private:
  struct ThreadState {
    void* context;
    int capture_mode;
  };
  std::optional<ThreadState> before_;
};

// `device` is "cpu", "cuda", "cuda:N", or "auto" for the first GPU if there is one and else the
// CPU. A GPU that is not there or is hidden, or a build without CUDA, is FailedPrecondition. One
// that is there must pass a test of its kernels, and any failure is an error, also for "auto".
absl::StatusOr<std::unique_ptr<Backend>> OpenBackend(std::string_view device,
                                                     const BackendOptions& options = {});

}  // namespace attnd

#endif  // ATTND_KERNELS_BACKEND_H_
