#include "server/engine/admission.h"

#include <algorithm>
#include <cstdint>

#include "absl/strings/str_format.h"
#include "common/error_info.h"
#include "common/text.h"

namespace attnd {
namespace {

// A client can have its reply, and send its next call, before the thread that wrote the reply has
// run again. So a call that only transfers keep out gives them this long to end.
constexpr absl::Duration kTransferEndTime = absl::Milliseconds(250);
constexpr absl::Duration kTransferAbandonmentCheck = absl::Milliseconds(50);

}  // namespace

absl::Status Admission::Enter(int64_t bytes, bool is_long) {
  const auto is_decided = [&] {
    return CallFits(bytes, is_long, transfer_bytes_) || !CallFits(bytes, is_long, 0);
  };
  const absl::MutexLock lock(&mutex_);
  if (!is_decided()) mutex_.AwaitWithTimeout(absl::Condition(&is_decided), kTransferEndTime);
  if (CallFits(bytes, is_long, transfer_bytes_)) {
    call_bytes_ += bytes;
    return absl::OkStatus();
  }
  return WithErrorInfo(
      absl::ResourceExhaustedError(absl::StrFormat(
          "The server is overloaded: this call takes %s, and other calls and unread replies hold "
          "%s of the %s allowed. Nothing changed. Send fewer calls at once, or raise "
          "--max-bytes-in-flight.",
          FormatBytes(bytes), FormatBytes(call_bytes_ + transfer_bytes_),
          FormatBytes(Limit(is_long)))),
      {.reason = "OVERLOADED"});
}

void Admission::Leave(int64_t bytes) {
  const absl::MutexLock lock(&mutex_);
  call_bytes_ -= bytes;
}

Admission::Transfer Admission::CountTransfer(int64_t bytes) {
  const absl::MutexLock lock(&mutex_);
  transfer_bytes_ += bytes;
  return {this, {bytes}};
}

absl::StatusOr<Admission::Transfer> Admission::AwaitTransfer(int64_t bytes, bool is_long,
                                                             const IsAbandoned& is_abandoned) {
  const int64_t limit = Limit(is_long);
  const auto fits = [&] {
    return std::min(call_bytes_, limit) + transfer_bytes_ + bytes - kTransferHeadroomBytes <= limit;
  };
  do {
    const absl::MutexLock lock(&mutex_);
    if (mutex_.AwaitWithTimeout(absl::Condition(&fits), kTransferAbandonmentCheck)) {
      transfer_bytes_ += bytes;
      return Transfer(this, {bytes});
    }
  } while (!is_abandoned || !is_abandoned());
  return absl::CancelledError("The call ended while it waited for unread replies to be read.");
}

void Admission::EndTransfer::operator()(Admission* admission) const {
  const absl::MutexLock lock(&admission->mutex_);
  admission->transfer_bytes_ -= bytes;
}

int64_t Admission::bytes_in_flight() const {
  const absl::MutexLock lock(&mutex_);
  return call_bytes_ + transfer_bytes_;
}

int64_t Admission::Limit(bool is_long) const {
  return is_long ? max_bytes_ - max_bytes_ / 8 : max_bytes_;
}

bool Admission::CallFits(int64_t bytes, bool is_long, int64_t transfer_bytes) const {
  if (bytes == 0) return true;
  if (call_bytes_ + bytes > max_bytes_) return false;
  const int64_t others = call_bytes_ + transfer_bytes;
  if (is_long) return others == 0 || others + bytes <= Limit(is_long);
  return bytes < kLeastCountedBytes || others + bytes - kTransferHeadroomBytes <= max_bytes_;
}

}  // namespace attnd
