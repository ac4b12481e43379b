#include "client/cpp/router.h"

#include <algorithm>
#include <array>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "client/cpp/timeout.h"
#include "common/error_info.h"
#include "common/text.h"
#include "kernels/status_macros.h"
#include "kernels/types/host_device.h"
#include "proto/wire/tensor.h"
#include "proto/wire/transport.h"

namespace attnd {
namespace {

// Calls that move more are quicker through an arena.
constexpr int64_t kLargeForSharing = 256 * kKiB;
constexpr int64_t kLargeForStriping = 4 * kMiB;

constexpr int64_t kSmallestArena = 4 * kMiB;
// A larger arena serves one call, which is too few to repay the pinning of host memory.
constexpr int64_t kLargestKeptArena = kGiB;
constexpr absl::Duration kArenaTtl = absl::Minutes(1);

// After any other end of a call, the server may yet write to its arena.
bool IsAnswer(absl::StatusCode code) {
  using enum absl::StatusCode;
  return code == kOk || code == kInvalidArgument || code == kFailedPrecondition ||
         code == kNotFound || code == kResourceExhausted;
}

}  // namespace

Path Router::BestPath(const Peer& peer) const {
  if (peer.local && link_->fastest() >= Path::kSharedMemory) return Path::kSharedMemory;
  return std::min(link_->fastest(), Path::kStriped);
}

absl::StatusOr<AttentionResult> Router::Call(const Manifest& manifest, Send send) {
  ATTND_RETURN_IF_ERROR(manifest.status());
  const ScopedTimeout timeout(link_->main().timeout());
  // The server has let go of these, but a mapping keeps the memory.
  DropIdleArenas(kArenaTtl);
  absl::StatusOr<AttentionResult> result;
  const auto try_once = [&] {
    Attempt attempt;
    result = CallOnce(manifest, send, attempt);
    if (attempt.should_repeat) result = CallOnce(manifest, send, attempt);
    if (absl::IsUnavailable(result.status())) link_->ForgetPeers();
    return result.status();
  };
  if (absl::Status sent = manifest.MayOverwriteInputs() ? try_once() : link_->Retry(try_once);
      !sent.ok()) {
    for (const std::string& id : manifest.written_buffer_ids()) {
      if (link_->MappingOf(id)) link_->unanswered_writes().WithdrawOrBar(id);
    }
    return sent;
  }
  for (const std::string& id : manifest.buffer_ids()) {
    result->path = std::max(result->path, link_->MappingOf(id).value_or(Path::kInline));
  }
  return result;
}

absl::StatusOr<AttentionResult> Router::CallOnce(const Manifest& manifest, Send send,
                                                 Attempt& attempt) {
  UnansweredWrites& unanswered = link_->unanswered_writes();
  for (const std::string& id : manifest.buffer_ids())
    ATTND_RETURN_IF_ERROR(unanswered.Withdraw(id));
  ATTND_ASSIGN_OR_RETURN(std::optional<Buffer> arena, TakeArena(manifest, attempt.may_share));
  const uint64_t call_id = manifest.written_buffer_ids().empty() ? 0 : RandomId();
  manifest.PutDestinations(arena ? arena->id() : "", call_id);
  absl::StatusOr<AttentionResult> result = CallThrough(arena ? &*arena : nullptr, manifest, send);
  if (MayHaveBeenTaken(result.status())) {
    for (const std::string& id : manifest.written_buffer_ids()) unanswered.Add(id, call_id);
  }
  if (!arena) return result;

  ErrorInfo error = GetErrorInfo(result.status());
  if (error.reason == "BUFFER_NOT_FOUND" && error.metadata["buffer_id"] == arena->id()) {
    // It expired, or the server restarted, and the same must have befallen the idle ones.
    attempt.should_repeat = true;
    arena->Release();
    DropIdleArenas(-absl::InfiniteDuration());
  } else if (error.reason == "CALL_TOO_LARGE" && arena->path() == Path::kSharedMemory) {
    attempt = {.may_share = false, .should_repeat = true};
  } else if (IsAnswer(result.status().code())) {
    KeepArena(*std::move(arena));
  }
  return result;
}

absl::StatusOr<std::optional<Buffer>> Router::TakeArena(const Manifest& manifest, bool may_share) {
  const int64_t bytes = manifest.arena_bytes();
  if (link_->fastest() == Path::kInline || bytes <= large_bytes_.value_or(kLargeForSharing)) {
    return std::nullopt;
  }
  ATTND_ASSIGN_OR_RETURN(const std::shared_ptr<const Peer> peer, link_->PeerOf(manifest.replica()));
  // Unless they are in a device buffer, tensors are staged, and count towards this.
  const int64_t most_staged = peer->info.limits().max_call_bytes();
  if (may_share && BestPath(*peer) == Path::kSharedMemory &&
      bytes <= std::min(kLargestKeptArena, most_staged)) {
    absl::StatusOr<Buffer> mapped = ArenaFor(peer->info.replica(), Path::kSharedMemory, bytes);
    if (mapped.ok()) return *std::move(mapped);
  }
  if (may_share && bytes <= std::min(large_bytes_.value_or(kLargeForStriping), most_staged))
    return std::nullopt;
  absl::StatusOr<Buffer> striped = ArenaFor(peer->info.replica(), Path::kStriped, bytes);
  if (striped.ok()) return *std::move(striped);
  if (absl::IsUnavailable(striped.status()) || bytes > most_staged ||
      manifest.input_bytes() > wire::kMaxPayloadBytes) {
    return striped.status();
  }
  return std::nullopt;
}

absl::StatusOr<Buffer> Router::ArenaFor(const std::string& replica, Path path, int64_t bytes) {
  if (std::optional<Buffer> idle = TakeIdleArena(replica, path, bytes)) return *std::move(idle);
  const auto create = [&](int64_t size) {
    const BufferOptions options{.ttl = kArenaTtl, .replica = replica};
    return path == Path::kSharedMemory ? Buffer::CreateMapped(link_, size, /*gpu=*/nullptr, options)
                                       : Buffer::Create(link_, size, v1::LOCATION_DEVICE, options);
  };
  // With room to grow, if the server has that much.
  absl::StatusOr<Buffer> arena =
      create(std::max(bytes, std::clamp(bytes + bytes / 4, kSmallestArena, kLargestKeptArena)));
  if (!absl::IsResourceExhausted(arena.status())) return arena;
  DropIdleArenas(-absl::InfiniteDuration());
  return create(bytes);
}

// An arena that is too small makes way for its successor.
std::optional<Buffer> Router::TakeIdleArena(const std::string& replica, Path path, int64_t bytes) {
  std::list<IdleArena> deleted_after_unlocking;
  const absl::MutexLock lock(&mutex_);
  const auto found = std::ranges::find_if(idle_, [&](const IdleArena& idle) {
    return idle.buffer.path() == path && ReplicaOf(idle.buffer.id()) == replica;
  });
  if (found == idle_.end()) return std::nullopt;
  deleted_after_unlocking.splice(deleted_after_unlocking.end(), idle_, found);
  if (found->buffer.size() < bytes) return std::nullopt;
  return std::move(found->buffer);
}

void Router::KeepArena(Buffer arena) {
  if (arena.size() > kLargestKeptArena) return;
  const absl::MutexLock lock(&mutex_);
  idle_.push_front({std::move(arena), absl::Now()});
}

void Router::DropIdleArenas(absl::Duration idle_for) {
  std::list<IdleArena> deleted_after_unlocking;
  const absl::MutexLock lock(&mutex_);
  while (!idle_.empty() && absl::Now() - idle_.back().since > idle_for) {
    deleted_after_unlocking.splice(deleted_after_unlocking.end(), idle_, std::prev(idle_.end()));
  }
}

absl::StatusOr<AttentionResult> Router::CallThrough(const Buffer* arena, const Manifest& manifest,
                                                    Send send) const {
  const BorrowingScope borrowing;
  wire::Payloads payloads;
  std::vector<Move> moves;
  for (const auto& [tensor, field, offset] : manifest.inputs()) {
    if (arena == nullptr || !offset) {
      field = wire::ToProto(tensor, &payloads, borrowing.owner());
    } else {
      field = wire::ToProto(arena->Tensor(tensor.dtype, tensor.shape, *offset));
      moves.push_back({*offset, std::ssize(tensor.bytes), tensor.bytes.data()});
    }
  }
  if (arena == nullptr) return send(manifest.replica(), payloads);

  // Making the results' memory takes about as long as filling it does.
  std::array<std::string, kResultFields.size()> memory;
  ATTND_RETURN_IF_ERROR(arena->MoveAll(moves, [&] {
    for (const auto& [index, bytes, offset] : manifest.results()) memory[index].resize(bytes);
  }));
  ATTND_ASSIGN_OR_RETURN(AttentionResult result, send(ReplicaOf(arena->id()), payloads));

  moves.clear();
  for (const auto& [index, bytes, offset] : manifest.results()) {
    std::optional<HostTensor>& tensor = result.*kResultFields[index].member;
    if (!tensor) return absl::InternalError("The server's reply lacks a result.");
    *tensor = {tensor->dtype, tensor->shape, std::move(memory[index])};
    ATTND_RETURN_IF_ERROR(CheckBytes(kResultFields[index].name, tensor->view()));
    moves.push_back({.offset = offset, .size = bytes, .to = AsWritableBytes(tensor->bytes).data()});
  }
  if (const absl::Status fetched = arena->MoveAll(moves); !fetched.ok()) {
    // A refusal would tell the caller that nothing had changed.
    return absl::UnavailableError(
        absl::StrCat("The call ran, but its results could not be fetched. Make it again. (",
                     fetched.message(), ")"));
  }
  result.path = arena->path();
  return result;
}

}  // namespace attnd
