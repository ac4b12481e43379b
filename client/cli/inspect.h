// `attnctl info` and `attnctl sessions`: each returns the text to print.

#ifndef ATTND_CLIENT_CLI_INSPECT_H_
#define ATTND_CLIENT_CLI_INSPECT_H_

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/cli/table.h"
#include "client/cpp/client.h"

namespace attnd::cli {

// kJson is the proto3 JSON of the server's message.
enum class Format : uint8_t { kText, kJson };

absl::StatusOr<std::string> DescribeServer(const Client& client, Format format);
absl::StatusOr<std::string> DescribeSessions(const Client& client, const ListOptions& options,
                                             Format format);
absl::StatusOr<std::string> DescribeSession(const Client& client, const std::string& id,
                                            Format format);

// Reads some of NAME=VALUE.
absl::StatusOr<Labels> ParseLabels(const std::vector<std::string>& pairs);
// The rows of a table for the pool and the two tiers below it.
Rows TierRows(const v1::GetServerInfoResponse& info);
// A table of tokens and their quotas, after a blank line. Empty if the server has none.
std::string DescribeOwners(const v1::GetServerInfoResponse& info);

}  // namespace attnd::cli

#endif  // ATTND_CLIENT_CLI_INSPECT_H_
