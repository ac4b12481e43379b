#include "client/cli/bench_report.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "client/cli/table.h"
#include "nlohmann/json.hpp"

namespace attnd::cli {
namespace {

// In milliseconds.
struct Spread {
  const char* name;
  double mean;
  double p50;
  double p99;
};

template <typename SecondsOf>
Spread SpreadOf(const char* name, const std::vector<BenchStep>& steps, SecondsOf seconds_of) {
  std::vector<double> times;
  times.reserve(steps.size());
  for (const BenchStep& step : steps) times.push_back(1e3 * seconds_of(step));
  std::ranges::sort(times);
  const auto count = static_cast<double>(times.size());
  const auto rank = [&](double share) {
    return times[static_cast<size_t>(std::ceil(share * count)) - 1];
  };
  return {name, std::accumulate(times.begin(), times.end(), 0.0) / count, rank(0.5), rank(0.99)};
}

std::vector<Spread> SpreadsOf(const std::vector<BenchStep>& steps) {
  std::vector<Spread> spreads = {
      SpreadOf("round_trip", steps, [](const BenchStep& step) { return step.round_trip; })};
  for (const auto& stage : kStages) {
    spreads.push_back(SpreadOf(stage.first, steps,
                               [&](const BenchStep& step) { return step.server.*stage.second; }));
  }
  return spreads;
}

}  // namespace

std::string ReportBench(const BenchResult& result, Format format) {
  const BenchOptions& options = result.options;
  const double rate = static_cast<double>(result.steps.size()) / result.seconds;
  const double byte_rate = rate * static_cast<double>(result.step_bytes);
  const std::vector<Spread> spreads = SpreadsOf(result.steps);

  if (format == Format::kJson) {
    nlohmann::json report = {
        {"load", options.load},         {"op", *options.op},
        {"cached", *options.cached},    {"tokens", *options.tokens},
        {"heads", *options.heads},      {"kv_heads", *options.kv_heads},
        {"dim", *options.dim},          {"concurrency", options.concurrency},
        {"device", result.device},      {"path", PathName(result.path)},
        {"steps", result.steps.size()}, {"seconds", result.seconds},
        {"steps_per_second", rate},     {"tokens_per_second", rate * *options.tokens},
        {"bytes_per_second", byte_rate}};
    for (const auto& [name, mean, p50, p99] : spreads) {
      report["milliseconds"][name] = {{"mean", mean}, {"p50", p50}, {"p99", p99}};
    }
    return report.dump() + "\n";
  }

  const auto number = [](double value) { return absl::StrFormat("%.3f", value); };
  Rows times = {{"MILLISECONDS", "MEAN", "P50", "P99"}};
  for (const auto& [name, mean, p50, p99] : spreads) {
    const std::string label = times.size() == 1 ? "round trip" : absl::StrCat("server: ", name);
    times.push_back({label, number(mean), number(p50), number(p99)});
  }
  const Rows summary = {
      {"load", absl::StrFormat("%s: %d new and %d cached tokens, %d/%d x %d, bfloat16",
                               options.load, *options.tokens, *options.cached, *options.heads,
                               *options.kv_heads, *options.dim)},
      {"device", result.device},
      {"clients", absl::StrCat(options.concurrency)},
      {"path", PathName(result.path)},
      {"steps", absl::StrFormat("%d in %.2f s", result.steps.size(), result.seconds)},
      {"throughput", absl::StrFormat("%.1f steps/s, %.0f tokens/s, %.2f GB/s", rate,
                                     rate * *options.tokens, byte_rate / 1e9)}};
  return absl::StrCat(Table(summary), "\n", Table(times));
}

}  // namespace attnd::cli
