// The part of an error that is meant for programs. It rides on an absl::Status, and crosses the
// wire as a google.rpc.ErrorInfo. docs/server.md lists the reasons.

#ifndef ATTND_COMMON_ERROR_INFO_H_
#define ATTND_COMMON_ERROR_INFO_H_

#include <map>
#include <string>

#include "absl/status/status.h"

namespace attnd {

struct ErrorInfo {
  std::string reason;  // "POOL_FULL", for example.
  std::map<std::string, std::string> metadata;
};

absl::Status WithErrorInfo(absl::Status status, const ErrorInfo& info);

// An error that was given no reason has the name of its code, such as "INVALID_ARGUMENT".
ErrorInfo GetErrorInfo(const absl::Status& status);

}  // namespace attnd

#endif  // ATTND_COMMON_ERROR_INFO_H_
