#include "server/engine/options.h"

#include <algorithm>
#include <cstdint>

#include "common/text.h"
#include "kernels/geometry.h"
#include "kernels/refuse.h"

namespace attnd {
namespace {

// It holds a step of a Wan video model.
constexpr int64_t kDefaultBatchBytes = 64 * kMiB;
// The workspace of a backward call whose tensors are too big for a message.
constexpr int64_t kDefaultCallBytes = 8 * kGiB;

}  // namespace

absl::StatusOr<MemoryPlan> PlanMemory(const EngineOptions& options, int64_t free_bytes, bool is_gpu,
                                      int64_t free_host_bytes) {
  const auto share = [free_bytes](int64_t divisor) {
    return std::max(kMiB, free_bytes / divisor / kMiB * kMiB);
  };
  MemoryPlan plan;
  // The rest of a GPU is left for a model to share it. Without one, the requests and everything
  // else on the machine need the same memory.
  plan.pool_bytes = options.pool_bytes.value_or(share(is_gpu ? 2 : 4));
  plan.max_call_bytes = options.max_call_bytes.value_or(
      std::min({kDefaultCallBytes, share(is_gpu ? 6 : 8),
                options.max_bytes_in_flight.value_or(kDefaultCallBytes)}));
  plan.batch_bytes = std::min(options.batch_bytes.value_or(std::min(kDefaultBatchBytes, share(32))),
                              plan.max_call_bytes);
  plan.max_bytes_in_flight = options.max_bytes_in_flight.value_or(2 * plan.max_call_bytes);
  plan.device_buffer_bytes = is_gpu ? options.device_buffer_bytes.value_or(share(4)) : 0;
  plan.host_buffer_bytes = options.host_buffer_bytes.value_or(free_host_bytes / 4 / kMiB * kMiB);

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
