// The work that is benchmarked. The scripts in this folder use the same names.

#ifndef ATTND_BENCH_ROWS_H_
#define ATTND_BENCH_ROWS_H_

#include <functional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "bench/device.h"

namespace attnd::bench {

using Run = std::function<absl::Status()>;

struct Row {
  std::string name;
  // Makes the inputs, and returns what queues one call.
  std::function<absl::StatusOr<Run>(Device&)> prepare;
};

std::vector<Row> Rows();

}  // namespace attnd::bench

#endif  // ATTND_BENCH_ROWS_H_
