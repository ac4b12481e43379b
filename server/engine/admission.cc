#include "server/engine/admission.h"

#include <cstdint>

#include "absl/strings/str_format.h"
#include "common/error_info.h"
#include "common/text.h"

namespace attnd {

absl::Status Admission::Enter(int64_t bytes, bool is_long) {
  const absl::MutexLock lock(&mutex_);
  const int64_t limit = is_long && bytes_ > 0 ? max_bytes_ - max_bytes_ / 8 : max_bytes_;
  if (bytes_ + bytes <= limit) {
    bytes_ += bytes;
    return absl::OkStatus();
  }
  return WithErrorInfo(
      absl::ResourceExhaustedError(absl::StrFormat(
          "The server is overloaded: this call takes %s, and others hold %s of the %s allowed. "
          "Nothing changed. Send fewer calls at once, or raise --max-bytes-in-flight.",
          FormatBytes(bytes), FormatBytes(bytes_), FormatBytes(limit))),
      {.reason = "OVERLOADED"});
}

void Admission::Leave(int64_t bytes) {
  const absl::MutexLock lock(&mutex_);
  bytes_ -= bytes;
}

int64_t Admission::bytes_in_flight() const {
  const absl::MutexLock lock(&mutex_);
  return bytes_;
}

}  // namespace attnd
