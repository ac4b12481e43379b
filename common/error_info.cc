#include "common/error_info.h"

#include <string>

#include "absl/strings/cord.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "absl/strings/strip.h"

namespace attnd {
namespace {

constexpr absl::string_view kReasonKey = "attnd/reason";
constexpr absl::string_view kMetadataPrefix = "attnd/metadata/";

}  // namespace

absl::Status WithErrorInfo(absl::Status status, const ErrorInfo& info) {
  status.SetPayload(kReasonKey, absl::Cord(info.reason));
  for (const auto& [key, value] : info.metadata) {
    status.SetPayload(absl::StrCat(kMetadataPrefix, key), absl::Cord(value));
  }
  return status;
}

ErrorInfo GetErrorInfo(const absl::Status& status) {
  ErrorInfo info{.reason = absl::StatusCodeToString(status.code())};
  status.ForEachPayload([&info](absl::string_view key, const absl::Cord& value) {
    if (key == kReasonKey) {
      info.reason = std::string(value);
    } else if (absl::ConsumePrefix(&key, kMetadataPrefix)) {
      info.metadata[std::string(key)] = std::string(value);
    }
  });
  return info;
}

}  // namespace attnd
