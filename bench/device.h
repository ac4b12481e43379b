// Memory and timing for benchmarks, through the same Backend that the server drives.

#ifndef ATTND_BENCH_DEVICE_H_
#define ATTND_BENCH_DEVICE_H_

#include <cstdint>
#include <functional>
#include <map>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "kernels/backend.h"

namespace attnd::bench {

// Whether the host's planning is inside a time.
enum class Timing : uint8_t {
  kQueued,  // No: it runs ahead of a busy GPU.
  kWaited,  // Yes: each call finds the GPU idle.
};

// Owns all the memory that it hands out.
class Device {
 public:
  explicit Device(Backend& backend) : backend_(backend) {}

  Backend& backend() const { return backend_; }

  absl::StatusOr<std::byte*> Allocate(int64_t bytes);
  absl::StatusOr<std::byte*> Upload(absl::Span<const std::byte> bytes);
  // Normal random values, different from call to call.
  absl::StatusOr<std::byte*> Normal(int64_t bytes, DType dtype = DType::kBFloat16);

  // Times `run` as triton.testing.do_bench does: 25 ms of warm-up, then 100 ms of runs, each after
  // 256 MB have been zeroed to flush L2, and each between two events. Returns the median.
  absl::StatusOr<double> MedianSeconds(const std::function<absl::Status()>& run, Timing timing);

 private:
  absl::Status Drain();
  absl::StatusOr<std::vector<double>> Time(const std::function<absl::Status()>& run, int count,
                                           std::byte* flushed, Timing timing);

  Backend& backend_;
  std::vector<Memory> held_;
  std::map<DType, std::byte*> normal_values_;
  int64_t drawn_ = 0;
};

}  // namespace attnd::bench

#endif  // ATTND_BENCH_DEVICE_H_
