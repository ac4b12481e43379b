#include "bench/device.h"

#include <algorithm>
#include <memory>
#include <numeric>
#include <random>

#include "kernels/convert.h"
#include "kernels/status_macros.h"

namespace attnd::bench {
namespace {

constexpr int64_t kFlushBytes = 256'000'000;
constexpr double kFlushSeconds = 1e-4;  // Roughly.

// Tensors repeat these values. Their number is prime, so no two rows of a tensor are alike.
constexpr int64_t kNormalValues = 8'388'593;

const std::vector<std::byte>& NormalValues(DType dtype) {
  static std::map<DType, std::vector<std::byte>> drawn;
  std::vector<std::byte>& bytes = drawn[dtype];
  if (!bytes.empty()) return bytes;
  std::vector<float> values(kNormalValues);
  std::mt19937 random(0);
  std::normal_distribution<float> normal;
  for (float& value : values) value = normal(random);
  bytes.resize(kNormalValues * SizeOf(dtype));
  FromFloats(values.data(), kNormalValues, dtype, bytes.data());
  return bytes;
}

}  // namespace

absl::StatusOr<std::byte*> Device::Allocate(int64_t bytes) {
  ATTND_ASSIGN_OR_RETURN(Memory memory, backend_.Allocate(MemoryKind::kDevice, bytes));
  return held_.emplace_back(std::move(memory)).get();
}

absl::StatusOr<std::byte*> Device::Upload(absl::Span<const std::byte> bytes) {
  ATTND_ASSIGN_OR_RETURN(std::byte * memory, Allocate(std::ssize(bytes)));
  ATTND_RETURN_IF_ERROR(backend_.Copy(Lane::kCompute, memory, bytes.data(), std::ssize(bytes)));
  ATTND_RETURN_IF_ERROR(Drain());
  return memory;
}

absl::StatusOr<std::byte*> Device::Normal(int64_t bytes, DType dtype) {
  std::byte*& values = normal_values_[dtype];
  if (values == nullptr) {
    ATTND_ASSIGN_OR_RETURN(values, Upload(NormalValues(dtype)));
  }
  const int64_t period = kNormalValues * SizeOf(dtype);
  drawn_ = RoundUp(drawn_, SizeOf(dtype));
  ATTND_ASSIGN_OR_RETURN(std::byte * memory, Allocate(bytes));
  for (int64_t done = 0; done < bytes;) {
    const int64_t from = drawn_ % period;
    const int64_t count = std::min(bytes - done, period - from);
    ATTND_RETURN_IF_ERROR(backend_.Copy(Lane::kCompute, memory + done, values + from, count));
    done += count;
    drawn_ += count;
  }
  return memory;
}

absl::StatusOr<double> Device::MedianSeconds(const std::function<absl::Status()>& run,
                                             Timing timing) {
  ATTND_ASSIGN_OR_RETURN(std::byte * flushed, Allocate(kFlushBytes));
  ATTND_RETURN_IF_ERROR(run());
  ATTND_ASSIGN_OR_RETURN(std::vector<double> times, Time(run, 5, flushed, timing));
  const double estimate = kFlushSeconds + std::accumulate(times.begin(), times.end(), 0.0) / 5;
  const auto runs_in = [&](double seconds) {
    return std::max(1, static_cast<int>(seconds / estimate));
  };
  for (int i = 0; i < runs_in(0.025); ++i) ATTND_RETURN_IF_ERROR(run());
  ATTND_ASSIGN_OR_RETURN(times, Time(run, runs_in(0.1), flushed, timing));
  std::sort(times.begin(), times.end());
  return times[times.size() / 2];
}

absl::Status Device::Drain() {
  ATTND_ASSIGN_OR_RETURN(const std::unique_ptr<Event> done, backend_.NewEvent());
  ATTND_RETURN_IF_ERROR(backend_.Record(Lane::kCompute, *done));
  return done->Wait();
}

absl::StatusOr<std::vector<double>> Device::Time(const std::function<absl::Status()>& run,
                                                 int count, std::byte* flushed, Timing timing) {
  std::vector<std::unique_ptr<Event>> starts(count);
  std::vector<std::unique_ptr<Event>> ends(count);
  for (int i = 0; i < count; ++i) {
    ATTND_ASSIGN_OR_RETURN(starts[i], backend_.NewEvent());
    ATTND_ASSIGN_OR_RETURN(ends[i], backend_.NewEvent());
    ATTND_RETURN_IF_ERROR(backend_.Fill(Lane::kCompute, flushed, 0, kFlushBytes));
    if (timing == Timing::kWaited) ATTND_RETURN_IF_ERROR(Drain());
    ATTND_RETURN_IF_ERROR(backend_.Record(Lane::kCompute, *starts[i]));
    ATTND_RETURN_IF_ERROR(run());
    ATTND_RETURN_IF_ERROR(backend_.Record(Lane::kCompute, *ends[i]));
  }
  ATTND_RETURN_IF_ERROR(Drain());
  std::vector<double> times(count);
  for (int i = 0; i < count; ++i) {
    ATTND_ASSIGN_OR_RETURN(times[i], ends[i]->SecondsSince(*starts[i]));
  }
  return times;
}

}  // namespace attnd::bench
