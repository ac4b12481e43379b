#include "server/state/buffer_store.h"

#include <algorithm>
#include <memory>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "common/error_info.h"
#include "common/text.h"
#include "kernels/check/refuse.h"
#include "kernels/status_macros.h"
#include "kernels/types/host_device.h"

namespace attnd {
namespace {

constexpr int64_t kHostPageBytes = 4 * kKiB;
// Beyond any memory, and far from overflow.
constexpr int64_t kLargestBuffer = int64_t{1} << 60;
// A withdrawn call would have to be overtaken by this many more of them to get through.
constexpr size_t kRememberedWithdrawals = 1024;

using BufferPointers = std::vector<std::shared_ptr<BufferState>>;

}  // namespace

absl::StatusOr<std::byte*> BufferState::At(std::string_view name, int64_t offset,
                                           int64_t bytes) const {
  if (offset >= 0 && bytes >= 0 && bytes <= size - offset) return shared.memory.get() + offset;
  return Refuse(std::string(name), " takes ", bytes, " bytes at offset ", offset, ", but buffer ",
                id, " has offsets 0 to ", size, ".");
}

BufferStore::BufferStore(Backend& backend, BufferLimits options, Clock clock)
    : backend_(backend),
      options_(std::move(options)),
      clock_(std::move(clock)),
      table_(kBufferIds, options_.replica) {}

absl::StatusOr<BufferLease> BufferStore::Create(int64_t size, MemoryKind kind,
                                                std::optional<absl::Duration> ttl,
                                                const std::string& owner) {
  if (size < 1 || size > kLargestBuffer) {
    return Refuse("size is ", size, ", but must be from 1 to ", kLargestBuffer, " bytes.");
  }
  if (!backend_.info().is_gpu) kind = MemoryKind::kPinnedHost;
  const int64_t bytes =
      RoundUp(size, kind == MemoryKind::kDevice ? backend_.info().page_bytes : kHostPageBytes);
  auto uncharged = std::make_unique<BufferState>();
  ATTND_RETURN_IF_ERROR(uncharged->Name(options_.replica, owner, ttl, options_.default_ttl));
  Expire();
  ATTND_RETURN_IF_ERROR(Charge(kind, bytes));

  const std::shared_ptr<BufferState> buffer(uncharged.release(), [=, this](BufferState* freed) {
    delete freed;
    Refund(kind, bytes);
  });
  buffer->size = size;
  buffer->reserved_bytes = bytes;
  buffer->kind = kind;
  absl::StatusOr<SharedMemory> shared = backend_.AllocateShared(kind, bytes);
  if (absl::IsResourceExhausted(shared.status())) {
    return WithErrorInfo(shared.status(), {.reason = "BUFFERS_FULL"});
  }
  ATTND_ASSIGN_OR_RETURN(buffer->shared, std::move(shared));

  const absl::MutexLock lock(&mutex_);
  table_.Add(buffer, clock_());
  return BufferLease(buffer, clock_);
}

absl::StatusOr<BufferLease> BufferStore::Lease(const std::string& id) {
  Expire();
  const absl::MutexLock lock(&mutex_);
  ATTND_ASSIGN_OR_RETURN(const BufferPointers found, table_.Find({&id, 1}));
  return BufferLease(found.front(), clock_);
}

absl::Status BufferStore::Delete(absl::Span<const std::string> ids) {
  Expire();
  BufferPointers freed_after_unlocking;
  const absl::MutexLock lock(&mutex_);
  ATTND_ASSIGN_OR_RETURN(freed_after_unlocking, table_.Find(ids));
  for (const auto& buffer : freed_after_unlocking) table_.Remove(buffer);
  return absl::OkStatus();
}

BufferUsage BufferStore::Usage() {
  Expire();
  const absl::MutexLock lock(&mutex_);
  return {.buffers = table_.size(),
          .device_bytes = used(MemoryKind::kDevice),
          .host_bytes = used(MemoryKind::kPinnedHost),
          .expired_buffers = table_.expired()};
}

void BufferStore::Expire() {
  BufferPointers freed_after_unlocking;
  const absl::MutexLock lock(&mutex_);
  freed_after_unlocking = table_.TakeExpired(clock_());
}

std::vector<Expiry> BufferStore::TakeExpiries() {
  const absl::MutexLock lock(&mutex_);
  return table_.TakeExpiries();
}

void BufferStore::Renew(absl::Span<const std::string> ids) {
  Expire();
  const absl::MutexLock lock(&mutex_);
  table_.Renew(ids, clock_());
}

absl::Status BufferStore::BeginCall(uint64_t call_id,
                                    absl::Span<const absl::string_view> buffer_ids) {
  if (call_id == 0) return absl::OkStatus();
  const absl::MutexLock lock(&mutex_);
  for (const absl::string_view id : buffer_ids) {
    const auto found = table_.by_id().find(std::string(id));
    if (found != table_.by_id().end() &&
        std::ranges::count(found->second->withdrawn_calls, call_id) > 0) {
      return absl::CancelledError("The call was withdrawn before it arrived.");
    }
  }
  ++running_calls_[call_id];
  return absl::OkStatus();
}

void BufferStore::EndCall(uint64_t call_id) {
  if (call_id == 0) return;
  const absl::MutexLock lock(&mutex_);
  if (--running_calls_[call_id] == 0) running_calls_.erase(call_id);
}

bool BufferStore::WithdrawCall(uint64_t call_id, const std::string& buffer_id,
                               absl::Duration patience) {
  const absl::MutexLock lock(&mutex_);
  if (const auto found = table_.by_id().find(buffer_id); found != table_.by_id().end()) {
    std::deque<uint64_t>& withdrawn = found->second->withdrawn_calls;
    if (std::ranges::count(withdrawn, call_id) == 0) withdrawn.push_back(call_id);
    if (withdrawn.size() > kRememberedWithdrawals) withdrawn.pop_front();
  }
  const auto has_ended = [this, call_id] { return !running_calls_.contains(call_id); };
  return mutex_.AwaitWithTimeout(absl::Condition(&has_ended), patience);
}

absl::Status BufferStore::Charge(MemoryKind kind, int64_t bytes) {
  const absl::MutexLock lock(&mutex_);
  if (count_ >= options_.max_buffers) {
    return WithErrorInfo(
        absl::ResourceExhaustedError(absl::StrFormat(
            "The server has %d buffers, which is its limit. Delete some, or raise --max-buffers.",
            options_.max_buffers)),
        {.reason = "TOO_MANY_BUFFERS"});
  }
  const bool on_device = kind == MemoryKind::kDevice;
  const int64_t limit = on_device ? options_.max_device_bytes : options_.max_host_bytes;
  if (const int64_t free = limit - used(kind); bytes > free) {
    const char* location = on_device ? "device" : "host";
    return WithErrorInfo(
        absl::ResourceExhaustedError(absl::StrFormat(
            "The buffer needs %s, and %s of %s is free for %s buffers. Delete some, or raise "
            "--%s-buffer-bytes.",
            FormatBytes(bytes), FormatBytes(free), FormatBytes(limit), location, location)),
        {"BUFFERS_FULL",
         {{"needed_bytes", absl::StrCat(bytes)}, {"free_bytes", absl::StrCat(free)}}});
  }
  used(kind) += bytes;
  ++count_;
  return absl::OkStatus();
}

void BufferStore::Refund(MemoryKind kind, int64_t bytes) {
  used(kind) -= bytes;
  --count_;
}

}  // namespace attnd
