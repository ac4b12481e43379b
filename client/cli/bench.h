// `attnctl bench`: some clients step a session each, as fast as they can, and are timed.
//
// Each step replaces the one before it. That is the same work as an append, and keeps the session
// at one length.

#ifndef ATTND_CLIENT_CLI_BENCH_H_
#define ATTND_CLIENT_CLI_BENCH_H_

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/host_tensor.h"
#include "common/path.h"

namespace attnd::cli {

// Where the clients keep their tensors.
enum class Residence : uint8_t { kOrdinary, kMappedHost, kMappedGpu };

struct BenchOptions {
  std::string address;
  std::string load;  // "decode", "prefill" or "video".
  // These default to the load's.
  std::optional<std::string> op;
  std::optional<int32_t> cached;
  std::optional<int32_t> tokens;
  std::optional<int32_t> heads;
  std::optional<int32_t> kv_heads;
  std::optional<int32_t> dim;

  int32_t concurrency = 1;
  double warmup_seconds = 0.5;
  double seconds = 5;
  std::optional<Path> fastest;
  Residence residence = Residence::kOrdinary;

  // Called a few times a second with a line of text.
  std::function<void(const std::string&)> show_progress = [](const std::string&) {};
  std::function<bool()> interrupted = [] { return false; };
};

struct BenchStep {
  double round_trip = 0;  // In seconds.
  StageTimes server;
};

struct BenchResult {
  BenchOptions options;  // With the defaults filled in.
  std::string device;
  Path path = Path::kInline;  // The slowest that a step took.
  int64_t step_bytes = 0;     // Of q, k, v and out.
  double seconds = 0;
  std::vector<BenchStep> steps;  // At least one for each client.
};

// Leaves no session or buffer behind.
absl::StatusOr<BenchResult> Bench(BenchOptions options);

}  // namespace attnd::cli

#endif  // ATTND_CLIENT_CLI_BENCH_H_
