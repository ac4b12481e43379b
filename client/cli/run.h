// `attnctl run`: one operator over the tensors of some files.

#ifndef ATTND_CLIENT_CLI_RUN_H_
#define ATTND_CLIENT_CLI_RUN_H_

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "attnd/v1/operator.pb.h"

namespace attnd::cli {

struct RunOptions {
  std::string address;
  std::string op;                   // An `Operator` as proto3 JSON.
  std::vector<std::string> inputs;  // Each FILE or NAME=FILE.
  std::string output;
  bool head_major = false;
  std::optional<std::string> chunks;  // "N,N,...".
  // Asked before each step, so that an interrupted run can delete its session.
  std::function<bool()> interrupted = [] { return false; };
  std::function<void(const std::string&)> warn = [](const std::string& /*warning*/) {};
};

// Reads the text of --op.
absl::StatusOr<v1::Operator> ParseOperator(const std::string& json);

// Writes the output only if all went well, and leaves no session behind.
absl::Status Run(const RunOptions& options);

}  // namespace attnd::cli

#endif  // ATTND_CLIENT_CLI_RUN_H_
