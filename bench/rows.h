// The work that is benchmarked. The scripts in this folder use the same names.

#ifndef ATTND_BENCH_ROWS_H_
#define ATTND_BENCH_ROWS_H_

#include <functional>
#include <optional>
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

// Dense attention of any shape, from a name such as forward:causal:bfloat16:2:8192:8192:32:8:64:64.
// That is forward, backward or attend, which reads sessions' pages; causal or full; the type; and
// the batch, queries, keys, query heads, key heads, key dim and value dim.
std::optional<Row> RowOfShape(const std::string& name);

}  // namespace attnd::bench

#endif  // ATTND_BENCH_ROWS_H_
