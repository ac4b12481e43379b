#include "client/cpp/shipper.h"

#include <algorithm>
#include <array>
#include <utility>

#include "absl/time/clock.h"
#include "common/error_info.h"
#include "common/text.h"
#include "kernels/host_device.h"
#include "kernels/status_macros.h"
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

Path Shipper::BestPath(const Peer& peer) const {
  if (peer.local && link_->fastest() >= Path::kSharedMemory) return Path::kSharedMemory;
  return std::min(link_->fastest(), Path::kStriped);
}

absl::StatusOr<AttentionResult> Shipper::Ship(const Manifest& manifest, Send send) {
  ATTND_RETURN_IF_ERROR(manifest.status());
  bool arena_was_gone = false;
  absl::StatusOr<AttentionResult> result = ShipOnce(manifest, send, arena_was_gone);
  if (arena_was_gone) result = ShipOnce(manifest, send, arena_was_gone);
  if (absl::IsUnavailable(result.status())) link_->ForgetPeers();
  if (!result.ok()) return result;
  for (const std::string& id : manifest.buffer_ids()) {
    result->path = std::max(result->path, link_->MappingOf(id).value_or(Path::kInline));
  }
  return result;
}

absl::StatusOr<AttentionResult> Shipper::ShipOnce(const Manifest& manifest, Send send,
                                                  bool& arena_was_gone) {
  ATTND_ASSIGN_OR_RETURN(std::optional<Buffer> arena, TakeArena(manifest));
  absl::StatusOr<AttentionResult> result = ShipThrough(arena ? &*arena : nullptr, manifest, send);
  if (!arena) return result;

  const absl::StatusCode code = result.status().code();
  if (code == absl::StatusCode::kNotFound &&
      GetErrorInfo(result.status()).metadata["buffer_id"] == arena->id()) {
    // It expired, or the server restarted, and the same must have befallen the idle ones.
    arena_was_gone = true;
    arena->Release();
    std::list<IdleArena> deleted_after_unlocking;
    const absl::MutexLock lock(&mutex_);
    deleted_after_unlocking.swap(idle_);
  } else if (IsAnswer(code)) {
    KeepArena(*std::move(arena));
  }
  return result;
}

absl::StatusOr<std::optional<Buffer>> Shipper::TakeArena(const Manifest& manifest) {
  const int64_t bytes = manifest.arena_bytes();
  if (link_->fastest() == Path::kInline || bytes <= large_bytes_.value_or(kLargeForSharing)) {
    return std::nullopt;
  }
  ATTND_ASSIGN_OR_RETURN(const std::shared_ptr<const Peer> peer, link_->Meet(manifest.replica()));
  const BufferOptions options{.ttl = kArenaTtl, .replica = peer->info.replica()};
  const int64_t size = bytes > kLargestKeptArena
                           ? bytes
                           : std::clamp(bytes + bytes / 4, kSmallestArena, kLargestKeptArena);

  // Host memory is staged, and so counts towards the server's limit on a call, as a workspace does.
  if (BestPath(*peer) == Path::kSharedMemory &&
      bytes <= std::min(kLargestKeptArena, peer->info.limits().max_call_bytes() / 2)) {
    if (auto idle = TakeIdleArena(options.replica, Path::kSharedMemory, bytes)) return idle;
    absl::StatusOr<Buffer> mapped = Buffer::CreateMapped(link_, size, /*gpu=*/nullptr, options);
    if (mapped.ok()) return *std::move(mapped);
  }
  if (bytes <= large_bytes_.value_or(kLargeForStriping)) return std::nullopt;
  if (auto idle = TakeIdleArena(options.replica, Path::kStriped, bytes)) return idle;
  absl::StatusOr<Buffer> striped = Buffer::Create(link_, size, v1::LOCATION_DEVICE, options);
  if (striped.ok()) return *std::move(striped);
  if (absl::IsUnavailable(striped.status()) || manifest.input_bytes() > wire::kMaxPayloadBytes) {
    return striped.status();
  }
  return std::nullopt;
}

// An arena that is too small makes way for its successor.
std::optional<Buffer> Shipper::TakeIdleArena(const std::string& replica, Path path, int64_t bytes) {
  std::list<IdleArena> deleted_after_unlocking;
  const absl::MutexLock lock(&mutex_);
  while (!idle_.empty() && absl::Now() - idle_.back().since > kArenaTtl) {
    deleted_after_unlocking.splice(deleted_after_unlocking.end(), idle_, std::prev(idle_.end()));
  }
  const auto found = std::ranges::find_if(idle_, [&](const IdleArena& idle) {
    return idle.buffer.path() == path && ReplicaOf(idle.buffer.id()) == replica;
  });
  if (found == idle_.end()) return std::nullopt;
  deleted_after_unlocking.splice(deleted_after_unlocking.end(), idle_, found);
  if (found->buffer.size() < bytes) return std::nullopt;
  return std::move(found->buffer);
}

void Shipper::KeepArena(Buffer arena) {
  if (arena.size() > kLargestKeptArena) return;
  const absl::MutexLock lock(&mutex_);
  idle_.push_front({std::move(arena), absl::Now()});
}

absl::StatusOr<AttentionResult> Shipper::ShipThrough(const Buffer* arena, const Manifest& manifest,
                                                     Send send) const {
  const BorrowingScope borrowing;
  wire::Payloads payloads;
  std::vector<Buffer::Move> moves;
  for (const auto& [tensor, field, offset] : manifest.inputs()) {
    if (arena == nullptr || !offset) {
      field = wire::ToProto(tensor, &payloads, borrowing.owner());
    } else {
      field = wire::ToProto(arena->Tensor(tensor.dtype, tensor.shape, *offset));
      moves.push_back({*offset, std::ssize(tensor.bytes), tensor.bytes.data()});
    }
  }
  manifest.PutDestinations(arena != nullptr ? arena->id() : "");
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
  ATTND_RETURN_IF_ERROR(arena->MoveAll(moves));
  result.path = arena->path();
  return result;
}

}  // namespace attnd
