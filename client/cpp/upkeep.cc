#include "client/cpp/upkeep.h"

#include <algorithm>
#include <utility>

#include "absl/time/clock.h"
#include "proto/wire/transport.h"

namespace attnd {
namespace {

// So several renewals in a row can fail, and nothing is lost.
constexpr int kRenewalsPerTtl = 4;
constexpr absl::Duration kUpkeepCallTime = absl::Seconds(5);

absl::Duration DurationOf(const google::protobuf::Duration& proto) {
  return absl::Seconds(proto.seconds()) + absl::Nanoseconds(proto.nanos());
}

}  // namespace

Upkeep::~Upkeep() {
  {
    const absl::MutexLock lock(&mutex_);
    stopping_ = true;
    changed_.Signal();
  }
  if (thread_.joinable()) thread_.join();
}

std::shared_ptr<const void> Upkeep::Hold(const v1::Session& session) {
  if (!session.renewable()) return nullptr;
  return Hold({session.id(), /*is_session=*/true, DurationOf(session.ttl()) / kRenewalsPerTtl},
              DurationOf(session.idle()));
}

std::shared_ptr<const void> Upkeep::Hold(const v1::Buffer& buffer) {
  return Hold({buffer.id(), /*is_session=*/false, DurationOf(buffer.ttl()) / kRenewalsPerTtl},
              absl::ZeroDuration());
}

std::shared_ptr<const void> Upkeep::Hold(Held held, absl::Duration idle) {
  const absl::Time due = absl::Now() + held.period - idle;
  auto hold = std::make_shared<const Held>(std::move(held));
  const absl::MutexLock lock(&mutex_);
  if (held_.size() == held_.capacity()) {
    std::erase_if(held_, [](const auto& weak) { return weak.expired(); });
    held_.reserve(2 * held_.size());
  }
  held_.push_back(hold);
  if (due < next_renewal_) {
    next_renewal_ = due;
    WakeThread();
  }
  return hold;
}

void Upkeep::DeleteLater(std::string buffer_id) {
  const absl::MutexLock lock(&mutex_);
  to_delete_.push_back(std::move(buffer_id));
  WakeThread();
}

void Upkeep::WakeThread() {
  if (!thread_.joinable()) thread_ = std::thread(&Upkeep::Run, this);
  changed_.Signal();
}

void Upkeep::Run() {
  const auto call = [this](const char* method, const auto& request, auto response,
                           const std::string& replica) {
    connection_.Call(method, request, response, {.replica = replica, .timeout = kUpkeepCallTime})
        .IgnoreError();
  };
  for (;;) {
    std::map<std::string, v1::RenewRequest> renewals;
    std::vector<std::string> deletions;
    {
      const absl::MutexLock lock(&mutex_);
      while (!stopping_ && to_delete_.empty() && absl::Now() < next_renewal_) {
        changed_.WaitWithDeadline(&mutex_, next_renewal_);
      }
      if (stopping_ && to_delete_.empty()) return;
      deletions.swap(to_delete_);
      if (absl::Now() >= next_renewal_) renewals = PlanRenewal();
    }
    for (const auto& [replica, request] : renewals) {
      call(wire::kRenew, request, v1::RenewResponse(), replica);
    }
    for (const std::string& id : deletions) {
      v1::DeleteBufferRequest request;
      request.add_buffer_ids(id);
      call(wire::kDeleteBuffer, request, v1::DeleteBufferResponse(), ReplicaOf(id));
    }
  }
}

std::map<std::string, v1::RenewRequest> Upkeep::PlanRenewal() {
  std::map<std::string, v1::RenewRequest> requests;
  absl::Duration period = absl::InfiniteDuration();
  for (const std::weak_ptr<const Held>& weak : held_) {
    const std::shared_ptr<const Held> held = weak.lock();
    if (held == nullptr) continue;
    v1::RenewRequest& request = requests[ReplicaOf(held->id)];
    *(held->is_session ? request.add_session_ids() : request.add_buffer_ids()) = held->id;
    period = std::min(period, held->period);
  }
  next_renewal_ = absl::Now() + period;
  return requests;
}

}  // namespace attnd
