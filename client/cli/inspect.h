// `attnctl info` and `attnctl sessions`: each returns the text to print.

#ifndef ATTND_CLIENT_CLI_INSPECT_H_
#define ATTND_CLIENT_CLI_INSPECT_H_

#include <cstdint>
#include <string>

#include "absl/status/statusor.h"
#include "client/cpp/client.h"

namespace attnd::cli {

// kJson is the proto3 JSON of the server's message.
enum class Format : uint8_t { kText, kJson };

absl::StatusOr<std::string> DescribeServer(const Client& client, Format format);
absl::StatusOr<std::string> DescribeSessions(const Client& client, Format format);
absl::StatusOr<std::string> DescribeSession(const Client& client, const std::string& id,
                                            Format format);

}  // namespace attnd::cli

#endif  // ATTND_CLIENT_CLI_INSPECT_H_
