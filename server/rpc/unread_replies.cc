#include "server/rpc/unread_replies.h"

#include <algorithm>
#include <vector>

namespace attnd::rpc {
namespace {

constexpr absl::Duration kLeastReadingTime = absl::Seconds(10);
constexpr double kSlowestBytesPerSecond = 1e7;
constexpr absl::Duration kOverdueCheck = absl::Milliseconds(500);

}  // namespace

UnreadReplies::UnreadReplies(Engine& engine)
    : engine_(engine), watcher_([this] {
        while (!ended_.WaitForNotificationWithTimeout(kOverdueCheck)) CancelExcess();
      }) {}

UnreadReplies::~UnreadReplies() {
  ended_.Notify();
  watcher_.join();
}

bool UnreadReplies::Send(int64_t bytes, absl::FunctionRef<bool()> send,
                         absl::FunctionRef<void()> cancel, Admission::Transfer room) {
  if (!Counts(bytes)) return send();
  const absl::Time due = engine_.Now() + kLeastReadingTime +
                         absl::Seconds(static_cast<double>(bytes) / kSlowestBytesPerSecond);
  if (room == nullptr) room = engine_.admission().CountTransfer(bytes);
  std::list<Reply>::iterator reply;
  {
    const absl::MutexLock lock(&mutex_);
    reply = replies_.insert(replies_.end(), {bytes, due, cancel});
  }
  const bool is_sent = send();
  const absl::MutexLock lock(&mutex_);
  replies_.erase(reply);
  return is_sent;
}

void UnreadReplies::CancelExcess() {
  const absl::Time now = engine_.Now();
  const absl::MutexLock lock(&mutex_);
  std::vector<const Reply*> overdue;
  for (const Reply& reply : replies_) {
    if (reply.due <= now) overdue.push_back(&reply);
  }
  std::ranges::stable_sort(overdue, {}, &Reply::bytes);
  int64_t room = engine_.memory().max_bytes_in_flight / 8;
  for (const Reply* reply : overdue) {
    room -= reply->bytes;
    if (room < 0) reply->cancel();
  }
}

}  // namespace attnd::rpc
