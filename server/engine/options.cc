#include "server/engine/options.h"

#include <algorithm>
#include <cstdint>

#include "common/text.h"
#include "kernels/check/refuse.h"
#include "kernels/types/geometry.h"

namespace attnd {
namespace {

// It holds a step of a Wan video model.
constexpr int64_t kDefaultBatchBytes = 64 * kMiB;
// The workspace of a backward call whose tensors are too big for a message.
constexpr int64_t kDefaultCallBytes = 8 * kGiB;

// gRPC's buffers have room for arriving requests beside those in flight, within these bounds.
constexpr int64_t kLeastArrivingBytes = 64 * kMiB;
constexpr int64_t kMostArrivingBytes = 2 * kGiB;

// The divisor of the host's free memory for each default. The bytes in flight count twice, since
// gRPC's buffers can be full of requests while as many bytes of replies are unread.
struct HostShares {
  int64_t call;
  int64_t in_flight;
  int64_t buffers;
  int64_t sessions = 8;
  int64_t arriving = 32;
};
// 81% in all.
constexpr HostShares kSharesBesideGpu = {.call = 6, .in_flight = 5, .buffers = 4};
// 90% in all, with the pool's quarter, the scratch's sixteenth, and staging.
constexpr HostShares kSharesOnCpu = {.call = 12, .in_flight = 10, .buffers = 8};
// The host cache gets what the others leave of this much, and a quarter at most. The rest is for
// CUDA's own memory and for pinned staging.
constexpr int64_t kPlannedHostPercent = 92;

int64_t ShareOf(int64_t bytes, int64_t divisor) {
  return std::max(kMiB, bytes / divisor / kMiB * kMiB);
}

}  // namespace

int64_t CpuScratchBytes(int64_t most, int64_t free_host_bytes) {
  return std::min(most, ShareOf(free_host_bytes, 16));
}

absl::StatusOr<MemoryPlan> PlanMemory(const EngineOptions& options, int64_t free_bytes, bool is_gpu,
                                      int64_t free_host_bytes) {
  const auto of_device = [&](int64_t divisor) { return ShareOf(free_bytes, divisor); };
  const auto of_host = [&](int64_t divisor) { return ShareOf(free_host_bytes, divisor); };
  const HostShares& shares = is_gpu ? kSharesBesideGpu : kSharesOnCpu;
  MemoryPlan plan;
  // The rest of a GPU is left for a model to share it.
  plan.pool_bytes = options.pool_bytes.value_or(of_device(is_gpu ? 2 : 4));
  plan.max_call_bytes = options.max_call_bytes.value_or(
      std::min({kDefaultCallBytes, of_device(6), of_host(shares.call),
                options.max_bytes_in_flight.value_or(kDefaultCallBytes)}));
  plan.batch_bytes = std::min(
      options.batch_bytes.value_or(std::min(kDefaultBatchBytes, of_device(is_gpu ? 32 : 128))),
      plan.max_call_bytes);
  plan.max_bytes_in_flight = options.max_bytes_in_flight.value_or(
      std::clamp(of_host(shares.in_flight), plan.max_call_bytes, 2 * plan.max_call_bytes));
  plan.device_buffer_bytes = is_gpu ? options.device_buffer_bytes.value_or(of_device(4)) : 0;
  plan.host_buffer_bytes = options.host_buffer_bytes.value_or(of_host(shares.buffers));
  plan.session_host_bytes = options.session_host_bytes.value_or(
      std::min(options.sessions.max_host_bytes, of_host(shares.sessions)));
  plan.prefix_bytes = options.prefix_bytes.value_or(plan.pool_bytes / 4);
  plan.request_bytes =
      plan.max_bytes_in_flight +
      std::clamp(of_host(shares.arriving), kLeastArrivingBytes, kMostArrivingBytes);

  const int64_t on_cpu = plan.pool_bytes + plan.max_call_bytes +
                         (kSoloSlots + kBatchSlots) * plan.batch_bytes +
                         CpuScratchBytes(BackendOptions().scratch_bytes, free_host_bytes);
  const int64_t left = free_host_bytes / 100 * kPlannedHostPercent - (is_gpu ? 0 : on_cpu) -
                       plan.request_bytes - plan.max_bytes_in_flight - plan.host_buffer_bytes -
                       plan.session_host_bytes;
  plan.host_cache_bytes =
      options.host_cache_bytes.value_or(std::clamp<int64_t>(left / kMiB * kMiB, 0, of_host(4)));

  if (std::min({plan.pool_bytes, plan.batch_bytes}) < kPageAlignment) {
    return Refuse("--pool-bytes, --batch-bytes, --max-call-bytes and --max-bytes-in-flight must ",
                  "each be at least ", kPageAlignment, " bytes. Is a unit, such as GiB, missing?");
  }
  if (plan.max_bytes_in_flight < plan.max_call_bytes) {
    return Refuse("--max-bytes-in-flight is ", FormatBytes(plan.max_bytes_in_flight),
                  ", but must be at least --max-call-bytes, ", FormatBytes(plan.max_call_bytes),
                  ".");
  }
  plan.pool_bytes -= plan.pool_bytes % kPageAlignment;
  return plan;
}

}  // namespace attnd
