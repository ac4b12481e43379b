#include "client/cpp/unanswered_writes.h"

#include <random>

#include "absl/strings/str_cat.h"
#include "attnd/v1/attention_service.pb.h"
#include "client/cpp/timeout.h"
#include "common/error_info.h"
#include "kernels/status_macros.h"
#include "proto/wire/transport.h"

namespace attnd {
namespace {

constexpr absl::Duration kWithdrawalTime = absl::Seconds(1);

}  // namespace

uint64_t RandomId() {
  thread_local std::random_device source;
  return std::uniform_int_distribution<uint64_t>(1)(source);
}

void UnansweredWrites::Add(const std::string& buffer_id, uint64_t call_id) {
  const absl::MutexLock lock(&mutex_);
  by_buffer_[buffer_id].ids.insert(call_id);
}

absl::Status UnansweredWrites::Withdraw(const std::string& buffer_id) {
  Calls calls;
  {
    const absl::MutexLock lock(&mutex_);
    if (const auto found = by_buffer_.find(buffer_id); found != by_buffer_.end()) {
      calls = found->second;
    }
  }
  if (calls.is_barred) {
    return WithErrorInfo(absl::FailedPreconditionError(absl::StrCat(
                             "A call that got no answer may have written to the mapped buffer ",
                             buffer_id, " at any time since. Map another.")),
                         {"IN_DOUBT", {{"buffer_id", buffer_id}}});
  }
  for (const uint64_t call_id : calls.ids) {
    v1::WithdrawCallRequest request;
    request.set_buffer_id(buffer_id);
    request.set_call_id(call_id);
    v1::WithdrawCallResponse response;
    ATTND_RETURN_IF_ERROR(connection_.Call(wire::kWithdrawCall, request, response,
                                           {.replica = ReplicaOf(buffer_id)}));
    const absl::MutexLock lock(&mutex_);
    by_buffer_[buffer_id].ids.erase(call_id);
  }
  return absl::OkStatus();
}

void UnansweredWrites::WithdrawOrBar(const std::string& buffer_id) {
  const auto timeout = ScopedTimeout::Afresh(kWithdrawalTime);
  if (Withdraw(buffer_id).ok()) return;
  const absl::MutexLock lock(&mutex_);
  by_buffer_[buffer_id].is_barred = true;
}

void UnansweredWrites::Forget(const std::string& buffer_id) {
  const absl::MutexLock lock(&mutex_);
  by_buffer_.erase(buffer_id);
}

}  // namespace attnd
