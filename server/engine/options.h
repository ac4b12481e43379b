// The engine's settings, and how it divides a device's memory when they don't say.

#ifndef ATTND_SERVER_ENGINE_OPTIONS_H_
#define ATTND_SERVER_ENGINE_OPTIONS_H_

#include <cstdint>
#include <limits>
#include <optional>

#include "absl/status/statusor.h"
#include "server/engine/dispatcher.h"
#include "server/state/clock.h"
#include "server/state/session_store.h"

namespace attnd {

// One batch of short jobs computes, and the next is queued behind it. More would only be smaller.
inline constexpr int kBatchSlots = 2;
// A long job can be in each stage: copy in, kernel and copy out.
inline constexpr int kSoloSlots = 3;

struct EngineOptions {
  SessionOptions sessions;  // Buffers have the same replica and default ttl.
  int64_t max_buffers = 4096;

  // Unset sizes follow the free memory of the device and the host. MemoryPlan says what each is
  // for.
  std::optional<int64_t> pool_bytes;
  std::optional<int64_t> host_cache_bytes;
  std::optional<int64_t> batch_bytes;
  std::optional<int64_t> max_call_bytes;
  std::optional<int64_t> max_bytes_in_flight;
  std::optional<int64_t> device_buffer_bytes;
  std::optional<int64_t> host_buffer_bytes;
  std::optional<int64_t> session_host_bytes;  // Unset, it is at most `sessions.max_host_bytes`.
  std::optional<int64_t> prefix_bytes;
  // In multiply-adds. The default depends on the device.
  std::optional<double> max_call_work;
  // The most that a call's outputs may take, where the way back to the client has a limit.
  int64_t max_result_bytes = std::numeric_limits<int64_t>::max();

  Clock clock = SteadyNow;
  // For sessions' and buffers' idle times. Unset, it is `clock` less the time for which the process
  // was suspended, since no client could renew anything then.
  Clock idle_clock;
  EngineHooks hooks;
};

struct MemoryPlan {
  int64_t pool_bytes = 0;           // Sessions' pages and states.
  int64_t host_cache_bytes = 0;     // Those that are parked in the host. It grows as it fills.
  int64_t batch_bytes = 0;          // Each slot's staging.
  int64_t max_call_bytes = 0;       // One call's tensors and workspace, and so the oversize slot.
  int64_t max_bytes_in_flight = 0;  // The same for all the calls that wait or run, in host memory.
  // Limits on buffers, which take their memory only when they are made.
  int64_t device_buffer_bytes = 0;
  int64_t host_buffer_bytes = 0;
  int64_t session_host_bytes = 0;  // What sessions keep outside the pool.
  int64_t prefix_bytes = 0;        // The pages of kept prefixes, in any tier.
  int64_t request_bytes = 0;       // gRPC's buffers: the requests in flight, and those that arrive.
};

// A CPU's kernels work in the host's memory, and so get a share of it, up to `most`.
int64_t CpuScratchBytes(int64_t most, int64_t free_host_bytes);

// The defaults fit the host's free memory even when every limit is reached at once.
absl::StatusOr<MemoryPlan> PlanMemory(const EngineOptions& options, int64_t free_bytes, bool is_gpu,
                                      int64_t free_host_bytes);

}  // namespace attnd

#endif  // ATTND_SERVER_ENGINE_OPTIONS_H_
