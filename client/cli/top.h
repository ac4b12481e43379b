// `attnctl top`: a server's load, as it changes.

#ifndef ATTND_CLIENT_CLI_TOP_H_
#define ATTND_CLIENT_CLI_TOP_H_

#include <optional>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "client/cli/inspect.h"
#include "client/cpp/client.h"

namespace attnd::cli {

struct TopOptions {
  double interval_seconds = 2;
  std::optional<int> count;  // Of reports. Without one it goes on until it is stopped.
  Format format = Format::kText;
};

// Gives `show` a report after each interval, until that returns false. It waits out a restart.
absl::Status Top(const Client& client, const TopOptions& options,
                 absl::FunctionRef<bool(const std::string&)> show);

}  // namespace attnd::cli

#endif  // ATTND_CLIENT_CLI_TOP_H_
