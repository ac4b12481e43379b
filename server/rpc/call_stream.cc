#include "server/rpc/call_stream.h"

#include <zlib.h>

#include <algorithm>
#include <cstdint>
#include <memory>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "common/bytes.h"
#include "common/error_info.h"
#include "common/text.h"
#include "grpc/byte_buffer.h"
#include "grpc/grpc.h"
#include "kernels/check/refuse.h"
#include "kernels/status_macros.h"
#include "proto/wire/linger.h"
#include "proto/wire/slices.h"
#include "proto/wire/transport.h"

namespace attnd::rpc {
namespace {

constexpr int64_t kUnpackedBlockBytes = 64 * kKiB;
// Room for all of a request but its tensors, such as a session's client_state.
constexpr int64_t kBytesBesideTensors = 8 * kMiB;
// For zlib: the largest window, and whichever header the bytes have of gRPC's gzip and deflate.
constexpr int kGzipOrDeflate = MAX_WBITS + 32;

absl::Status UnpacksTooLarge(int64_t bytes, int64_t limit) {
  return WithErrorInfo(
      absl::ResourceExhaustedError(
          absl::StrCat("The compressed request unpacks to over ", FormatBytes(limit),
                       ". Split the call, or put its tensors in buffers.")),
      {"CALL_TOO_LARGE", {{"bytes", absl::StrCat(bytes)}, {"limit", absl::StrCat(limit)}}});
}

// The bytes count as in flight while they grow. After that, the call that they make is admitted.
absl::StatusOr<absl::Cord> Unpack(const absl::Cord& packed, Engine& engine) {
  const int64_t limit = std::min<int64_t>(engine.memory().max_call_bytes + kBytesBesideTensors,
                                          wire::kMaxMessageBytes);
  z_stream zlib{};
  if (inflateInit2(&zlib, kGzipOrDeflate) != Z_OK) {
    return absl::ResourceExhaustedError("There is no memory with which to unpack the request.");
  }
  int64_t counted = 0;
  const absl::Cleanup end = [&] {
    inflateEnd(&zlib);
    engine.admission().Leave(counted);
  };
  absl::Cord unpacked;
  absl::Cord::ChunkIterator next = packed.chunk_begin();
  for (int state = Z_OK; state != Z_STREAM_END;) {
    const auto [block, bytes] = UninitializedCord(kUnpackedBlockBytes);
    zlib.next_out = reinterpret_cast<Bytef*>(bytes);
    zlib.avail_out = kUnpackedBlockBytes;
    while (state == Z_OK && zlib.avail_out > 0) {
      if (zlib.avail_in == 0 && next != packed.chunk_end()) {
        zlib.next_in = reinterpret_cast<Bytef*>(const_cast<char*>(next->data()));
        zlib.avail_in = (next++)->size();
      }
      state = inflate(&zlib, Z_NO_FLUSH);
    }
    if ((state != Z_OK && state != Z_STREAM_END) ||
        (state == Z_STREAM_END && zlib.total_in != packed.size())) {
      return Refuse(
          "The request is marked as compressed, but is not one whole gzip or deflate stream.");
    }
    const int64_t size = kUnpackedBlockBytes - zlib.avail_out;
    unpacked.Append(block.Subcord(0, size));
    if (std::ssize(unpacked) > limit) return UnpacksTooLarge(std::ssize(unpacked), limit);
    // One request alone may fill the room in flight, and outgrow it by what isn't tensors.
    const int64_t more = std::min(size, engine.memory().max_call_bytes - counted);
    ATTND_RETURN_IF_ERROR(engine.admission().Enter(more, /*is_long=*/false));
    counted += more;
  }
  return unpacked;
}

using Received = std::unique_ptr<grpc_byte_buffer, decltype(&grpc_byte_buffer_destroy)>;

// The call's next message, or null. This is through gRPC's C interface, since the C++ one can't
// poll, and doesn't show whether a message is compressed.
Received ReceiveMessage(const grpc::internal::Call& call, bool lingers) {
  grpc_byte_buffer* message = nullptr;
  grpc_op receive{.op = GRPC_OP_RECV_MESSAGE};
  receive.data.recv_message.recv_message = &message;
  const auto has_ended_by = [&](gpr_timespec deadline) {
    return grpc_completion_queue_pluck(call.cq()->cq(), &receive, deadline, nullptr).type !=
           GRPC_QUEUE_TIMEOUT;
  };
  const auto has_ended = [&] { return has_ended_by(gpr_inf_past(GPR_CLOCK_MONOTONIC)); };
  if (grpc_call_start_batch(call.call(), &receive, 1, &receive, nullptr) == GRPC_CALL_OK &&
      !(lingers && wire::Linger(has_ended))) {
    has_ended_by(gpr_inf_future(GPR_CLOCK_MONOTONIC));
  }
  return {message, &grpc_byte_buffer_destroy};
}

}  // namespace

std::optional<absl::StatusOr<absl::Cord>> CallStream::Read(bool lingers) const {
  const Received request = ReceiveMessage(call_, lingers);
  if (request == nullptr) return std::nullopt;
  absl::Cord bytes = wire::ShareSlices(request->data.raw.slice_buffer);
  if (request->data.raw.compression == GRPC_COMPRESS_NONE) return bytes;
  return Unpack(bytes, engine_);
}

absl::StatusOr<absl::Cord> CallStream::ReadOne() const {
  std::optional<absl::StatusOr<absl::Cord>> request = Read();
  return request ? *std::move(request) : absl::CancelledError("The call ended with no request.");
}

absl::Status CallStream::Write(const absl::Cord& reply, bool is_last,
                               Admission::Transfer room) const {
  grpc::WriteOptions options;
  // gRPC's Write then returns at once.
  if (is_last && !UnreadReplies::Counts(std::ssize(reply))) options.set_last_message();
  const auto send = [&] { return raw_.Write(wire::ToSlices(reply), options); };
  const auto cancel = [this] { context_.TryCancel(); };
  if (unread_.Send(std::ssize(reply), send, cancel, std::move(room))) return absl::OkStatus();
  return absl::CancelledError("The client has gone.");
}

}  // namespace attnd::rpc
