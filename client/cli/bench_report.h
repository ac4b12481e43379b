#ifndef ATTND_CLIENT_CLI_BENCH_REPORT_H_
#define ATTND_CLIENT_CLI_BENCH_REPORT_H_

#include <string>

#include "client/cli/bench.h"
#include "client/cli/inspect.h"

namespace attnd::cli {

// A benchmark's throughput, and the mean, p50 and p99 of its round trips and of each stage.
std::string ReportBench(const BenchResult& result, Format format);

}  // namespace attnd::cli

#endif  // ATTND_CLIENT_CLI_BENCH_REPORT_H_
