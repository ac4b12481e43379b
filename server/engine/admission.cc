#include "server/engine/admission.h"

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
  const auto fits_beside = [&](int64_t others) {
    return bytes == 0 || others + bytes <= LimitBeside(others, is_long);
  };
  const auto is_decided = [&] {
    return fits_beside(call_bytes_ + transfer_bytes_) || !fits_beside(call_bytes_);
  };
  const absl::MutexLock lock(&mutex_);
  if (!is_decided()) mutex_.AwaitWithTimeout(absl::Condition(&is_decided), kTransferEndTime);
  const int64_t others = call_bytes_ + transfer_bytes_;
  if (fits_beside(others)) {
    call_bytes_ += bytes;
    return absl::OkStatus();
  }
  return WithErrorInfo(
      absl::ResourceExhaustedError(absl::StrFormat(
          "The server is overloaded: this call takes %s, and other calls and unread replies hold "
          "%s of the %s allowed. Nothing changed. Send fewer calls at once, or raise "
          "--max-bytes-in-flight.",
          FormatBytes(bytes), FormatBytes(others), FormatBytes(LimitBeside(others, is_long)))),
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

absl::StatusOr<Admission::Transfer> Admission::AwaitTransfer(int64_t bytes,
                                                             const IsAbandoned& is_abandoned) {
  const auto fits = [&] {
    return call_bytes_ + transfer_bytes_ + bytes - kTransferHeadroomBytes <= max_bytes_;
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

int64_t Admission::LimitBeside(int64_t others, bool is_long) const {
  return is_long && others > 0 ? max_bytes_ - max_bytes_ / 8 : max_bytes_;
}

}  // namespace attnd
