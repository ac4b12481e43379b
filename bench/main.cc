// Times the kernels on a GPU, and prints "ROW MILLISECONDS" for each row. bench/run.py calls this.
//
//   attnd_bench [--once] [--cpu] [ROW ... | -]
//
// With - it reads the rows from its input, one at a time.
// --once runs each row a single time and prints nothing, for a profiler. --cpu runs on the CPU.
// With "-portable" in its name, as in dense-portable-backward, any row takes the portable path.
// With "-waited", its time includes the host's planning. rows.h says how to name any dense shape.

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <iostream>
#include <map>
#include <string>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "bench/device.h"
#include "bench/rows.h"
#include "bench/scan_rows.h"
#include "kernels/check/refuse.h"
#include "kernels/status_macros.h"

namespace attnd::bench {
namespace {

constexpr const char* kPortable = "-portable";
constexpr const char* kWaited = "-waited";

// The median of a few runs, after one that touches the memory.
absl::StatusOr<double> CpuSeconds(const Run& run) {
  ATTND_RETURN_IF_ERROR(run());
  std::vector<double> times(5);
  for (double& time : times) {
    const auto start = std::chrono::steady_clock::now();
    ATTND_RETURN_IF_ERROR(run());
    time = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  }
  std::sort(times.begin(), times.end());
  return times[times.size() / 2];
}

absl::Status Measure(Backend& backend, const Row& row, bool once) {
  Device device(backend);
  ATTND_ASSIGN_OR_RETURN(const Run run, row.prepare(device));
  if (once) return run();
  const Timing timing = absl::StrContains(row.name, kWaited) ? Timing::kWaited : Timing::kQueued;
  ATTND_ASSIGN_OR_RETURN(const double seconds, backend.info().is_gpu
                                                   ? device.MedianSeconds(run, timing)
                                                   : CpuSeconds(run));
  std::printf("%s %.4f\n", row.name.c_str(), seconds * 1e3);
  std::fflush(stdout);
  return absl::OkStatus();
}

absl::Status Main(std::vector<std::string> names) {
  const bool once = std::erase(names, "--once") > 0;
  const bool cpu = std::erase(names, "--cpu") > 0;
  std::vector<Row> all = Rows();
  for (Row& row : ScanRows()) all.push_back(std::move(row));

  std::map<CodePath, std::unique_ptr<Backend>> backends;
  const auto measure = [&](const std::string& name) -> absl::Status {
    const std::string work = absl::StrReplaceAll(name, {{kPortable, ""}, {kWaited, ""}});
    const auto named =
        std::find_if(all.begin(), all.end(), [&](const Row& each) { return each.name == work; });
    const std::optional<Row> row = named == all.end() ? RowOfShape(work) : *named;
    if (!row) return Refuse("There is no row \"", name, "\"; see bench/rows.cc.");
    const CodePath path =
        absl::StrContains(name, kPortable) ? CodePath::kPortable : CodePath::kBest;
    if (backends[path] == nullptr) {
      ATTND_ASSIGN_OR_RETURN(backends[path],
                             OpenBackend(cpu ? "cpu" : "cuda", {.code_path = path}));
    }
    return Measure(*backends[path], {name, row->prepare}, once);
  };

  if (names.empty()) {
    for (const Row& row : all) ATTND_RETURN_IF_ERROR(measure(row.name));
  } else if (names == std::vector<std::string>{"-"}) {
    for (std::string name; std::cin >> name;) ATTND_RETURN_IF_ERROR(measure(name));
  } else {
    for (const std::string& name : names) ATTND_RETURN_IF_ERROR(measure(name));
  }
  return absl::OkStatus();
}

}  // namespace
}  // namespace attnd::bench

int main(int argc, char** argv) {
  const absl::Status status = attnd::bench::Main({argv + 1, argv + argc});
  if (!status.ok()) std::fprintf(stderr, "attnd_bench: %s\n", status.ToString().c_str());
  return status.ok() ? 0 : 1;
}
