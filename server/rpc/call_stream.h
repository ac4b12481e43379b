// The messages of one gRPC call, in and out, within the server's limits on memory.
//
// Thread safety: none.

#ifndef ATTND_SERVER_RPC_CALL_STREAM_H_
#define ATTND_SERVER_RPC_CALL_STREAM_H_

#include <optional>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/cord.h"
#include "grpcpp/impl/call.h"
#include "grpcpp/server_context.h"
#include "grpcpp/support/byte_buffer.h"
#include "grpcpp/support/sync_stream.h"
#include "server/engine/engine.h"
#include "server/rpc/unread_replies.h"

namespace attnd::rpc {

class CallStream {
 public:
  using Raw = grpc::ServerReaderWriter<grpc::ByteBuffer, grpc::ByteBuffer>;

  // The first three are views of one call.
  CallStream(const grpc::ServerContext& context, Raw& raw, const grpc::internal::Call& call,
             Engine& engine, UnreadReplies& unread)
      : context_(context), raw_(raw), call_(call), engine_(engine), unread_(unread) {}

  // Nothing once the client has ended or gone. A compressed request is unpacked, or is an error if
  // it outgrows a call's limit or the room in flight. With `lingers`, the wait begins with
  // wire::Linger.
  std::optional<absl::StatusOr<absl::Cord>> Read(bool lingers = false) const;
  // For a method that takes exactly one request.
  absl::StatusOr<absl::Cord> ReadOne() const;

  // The reply counts as in flight until the client has taken it. Cancelled if the client has gone.
  // The last reply, if it is small, goes out with the call's status. `room` is what was set aside
  // for the reply, if anything was.
  absl::Status Write(const absl::Cord& reply, bool is_last = false,
                     Admission::Transfer room = nullptr) const;

 private:
  const grpc::ServerContext& context_;
  Raw& raw_;
  const grpc::internal::Call& call_;
  Engine& engine_;
  UnreadReplies& unread_;
};

}  // namespace attnd::rpc

#endif  // ATTND_SERVER_RPC_CALL_STREAM_H_
