#include "server/rpc/refusals.h"

#include <optional>

#include "absl/strings/str_cat.h"
#include "common/error_info.h"
#include "server/log.h"

namespace attnd::rpc {
namespace {

// An operator can mend the first two groups, and only the client the others.
LogLevel LevelOf(absl::StatusCode code) {
  switch (code) {
    case absl::StatusCode::kInternal:
    case absl::StatusCode::kDataLoss:
      return LogLevel::kError;
    case absl::StatusCode::kResourceExhausted:
    case absl::StatusCode::kUnauthenticated:
      return LogLevel::kWarning;
    case absl::StatusCode::kCancelled:
      return LogLevel::kDebug;
    default:
      return LogLevel::kInfo;
  }
}

}  // namespace

void NoteRefusal(const absl::Status& error, const Origin& origin, const Host& host) {
  host.metrics.CountError(error.code());
  if (host.log == nullptr) return;
  const LogLevel level = LevelOf(error.code());
  const std::string reason = GetErrorInfo(error).reason;
  const std::string caller = origin.caller != nullptr ? origin.caller->token.name : "";
  std::optional<Log::Fields> fields = host.log->Admit(level, absl::StrCat(reason, " ", caller));
  if (!fields) return;
  constexpr size_t kLongestMessage = 1000;
  fields->insert(
      fields->begin(),
      {{"reason", reason},
       {"code", absl::StatusCodeToString(error.code())},
       {"method", origin.method},
       {"caller", caller},
       {"peer", origin.peer},
       {"detail", host.keyring.WithoutSecrets(error.message()).substr(0, kLongestMessage)}});
  host.log->Write(level, "Refused a call", *fields);
}

}  // namespace attnd::rpc
