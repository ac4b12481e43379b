#include "client/cpp/stripes.h"

#include <algorithm>
#include <atomic>
#include <thread>
#include <utility>

#include "attnd/v1/attention_service.pb.h"
#include "client/cpp/timeout.h"
#include "common/bytes.h"
#include "common/text.h"
#include "kernels/status_macros.h"
#include "kernels/types/host_device.h"
#include "proto/wire/transport.h"

namespace attnd {
namespace {

// On 16 cores, four are half as slow again, and twelve are no faster.
constexpr int kStripes = 8;
// Small enough that a video step's result is shared by every stripe, and large enough to hide a
// call.
constexpr int64_t kChunkBytes = 2 * kMiB;

int64_t TotalBytes(absl::Span<const Move> moves) {
  int64_t total = 0;
  for (const Move& move : moves) total += move.size;
  return total;
}

std::vector<Move> ChunksOf(absl::Span<const Move> moves) {
  std::vector<Move> chunks;
  for (const auto& [offset, size, from, to, gpu] : moves) {
    for (int64_t done = 0; done < size; done += kChunkBytes) {
      chunks.push_back({offset + done, std::min(kChunkBytes, size - done),
                        from != nullptr ? from + done : nullptr,
                        from != nullptr ? nullptr : to + done, gpu});
    }
  }
  return chunks;
}

// The calls that move one buffer's chunks over one connection.
struct ChunkCalls {
  absl::Status Write(int64_t offset, absl::Span<const std::byte> from) const {
    const BorrowingScope borrowing;
    wire::Payloads payloads;
    v1::WriteBufferRequest request;
    request.set_buffer_id(buffer_id);
    request.set_offset(offset);
    request.set_call_id(call_id);
    request.set_data(payloads.Add(Borrow(from, borrowing.owner())));
    v1::WriteBufferResponse response;
    return connection.Call(wire::kWriteBuffer, request, response,
                           {.replica = ReplicaOf(buffer_id),
                            .request_payloads = &payloads,
                            .cancellation = &cancellation});
  }

  absl::StatusOr<absl::Cord> Read(int64_t offset, int64_t size) const {
    v1::ReadBufferRequest request;
    request.set_buffer_id(buffer_id);
    request.set_offset(offset);
    request.set_size(size);
    v1::ReadBufferResponse response;
    wire::Payloads payloads;
    ATTND_RETURN_IF_ERROR(connection.Call(wire::kReadBuffer, request, response,
                                          {.replica = ReplicaOf(buffer_id),
                                           .reply_payloads = &payloads,
                                           .cancellation = &cancellation}));
    absl::Cord bytes = payloads.Of(response.data());
    if (std::ssize(bytes) != size) return absl::InternalError("The server read another size.");
    return bytes;
  }

  absl::Status MoveOnHost(const Move& chunk) const {
    if (chunk.from != nullptr) return Write(chunk.offset, absl::MakeSpan(chunk.from, chunk.size));
    ATTND_ASSIGN_OR_RETURN(const absl::Cord bytes, Read(chunk.offset, chunk.size));
    return cancellation.Uninterruptibly([&] {
      CopyBytes(bytes, chunk.to);
      return absl::OkStatus();
    });
  }

  absl::Status MoveThrough(BounceBuffer& bounce, const Move& chunk) const {
    if (chunk.from != nullptr) {
      ATTND_RETURN_IF_ERROR(bounce.CopyFromGpu(chunk.from, chunk.size));
      return Write(chunk.offset, absl::MakeSpan(bounce.data(), chunk.size));
    }
    ATTND_ASSIGN_OR_RETURN(const absl::Cord bytes, Read(chunk.offset, chunk.size));
    CopyBytes(bytes, bounce.data());
    return cancellation.Uninterruptibly([&] { return bounce.CopyToGpu(chunk.to, chunk.size); });
  }

  const Connection& connection;
  const std::string& buffer_id;
  uint64_t call_id;
  Cancellation& cancellation;
};

}  // namespace

absl::Status ForEachChunk(absl::Span<const Move> moves, size_t most_threads,
                          absl::FunctionRef<absl::Status(size_t, const Move&)> move_chunk,
                          const std::function<void()>& meanwhile) {
  const std::vector<Move> chunks = ChunksOf(moves);
  const int64_t total = TotalBytes(moves);
  std::vector<absl::Status> ends(std::clamp<size_t>(CeilDiv(total, kChunkBytes), 1, most_threads));
  std::atomic<size_t> next = 0;
  const auto run = [&, time_left = ScopedTimeout::TimeLeft()](size_t thread) {
    const ScopedTimeout timeout(time_left);
    for (size_t index = next++; index < chunks.size(); index = next++) {
      ends[thread] = move_chunk(thread, chunks[index]);
      if (!ends[thread].ok()) next = chunks.size();
    }
  };
  {
    std::vector<std::jthread> threads;
    for (size_t thread = 1; thread < ends.size(); ++thread) threads.emplace_back(run, thread);
    if (meanwhile) meanwhile();
    run(0);
  }
  for (const absl::Status& end : ends) ATTND_RETURN_IF_ERROR(end);
  return absl::OkStatus();
}

absl::Status Stripes::MoveAll(const std::string& buffer_id, absl::Span<const Move> moves,
                              const Options& options) {
  const bool is_striped = is_parallel_ && TotalBytes(moves) > kChunkBytes;
  if (is_striped) {
    absl::call_once(connecting_, [this] {
      for (int i = 0; i < kStripes; ++i) {
        connections_.emplace_back(main_.address(), main_.credentials());
      }
    });
  }
  Cancellation never;
  const auto move_chunk = [&](size_t thread, const Move& chunk) {
    const ChunkCalls calls{is_striped ? connections_[thread] : main_, buffer_id, options.call_id,
                           options.cancellation != nullptr ? *options.cancellation : never};
    if (chunk.gpu < 0) return calls.MoveOnHost(chunk);
    return WithBounceBuffer(chunk.gpu,
                            [&](BounceBuffer& bounce) { return calls.MoveThrough(bounce, chunk); });
  };
  return ForEachChunk(moves, is_striped ? kStripes : 1, move_chunk, options.meanwhile);
}

absl::Status Stripes::WithBounceBuffer(int gpu,
                                       absl::FunctionRef<absl::Status(BounceBuffer&)> use) {
  std::unique_ptr<BounceBuffer> bounce;
  {
    const absl::MutexLock lock(&mutex_);
    if (auto idle = idle_by_gpu_.extract(gpu)) bounce = std::move(idle.mapped());
  }
  if (bounce == nullptr) {
    ATTND_ASSIGN_OR_RETURN(bounce, BounceBuffer::Create(gpu, kChunkBytes));
  }
  absl::Status status = use(*bounce);
  const absl::MutexLock lock(&mutex_);
  idle_by_gpu_.emplace(gpu, std::move(bounce));
  return status;
}

}  // namespace attnd
