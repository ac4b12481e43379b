// The messages of one gRPC call, in and out, within the server's limits on memory.
//
// Thread safety: none.

#ifndef ATTND_SERVER_RPC_CALL_STREAM_H_
#define ATTND_SERVER_RPC_CALL_STREAM_H_

#include <optional>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/cord.h"
#include "grpc/byte_buffer.h"
#include "grpcpp/support/byte_buffer.h"
#include "grpcpp/support/sync_stream.h"
#include "proto/wire/slices.h"
#include "server/engine/engine.h"

namespace attnd::rpc {

// A request as it came. gRPC's ByteBuffer doesn't show whether it is compressed.
struct RawRequest {
  absl::Cord bytes;
  bool is_compressed = false;
};

class CallStream {
 public:
  using Raw = grpc::ServerReaderWriter<grpc::ByteBuffer, RawRequest>;

  CallStream(Raw& raw, Engine& engine) : raw_(raw), engine_(engine) {}

  // Nothing once the client has ended or gone. A compressed request is unpacked, or is an error if
  // it outgrows a call's limit or the room in flight.
  std::optional<absl::StatusOr<absl::Cord>> Read() const;
  // For a method that takes exactly one request.
  absl::StatusOr<absl::Cord> ReadOne() const;

  // The reply counts as in flight until the client has taken it. Cancelled if the client has gone.
  // The last reply, if it is small, goes out with the call's status. `room` is what was set aside
  // for the reply, if anything was.
  absl::Status Write(const absl::Cord& reply, bool is_last = false,
                     Admission::Transfer room = nullptr) const;

 private:
  Raw& raw_;
  Engine& engine_;
};

}  // namespace attnd::rpc

template <>
class grpc::SerializationTraits<attnd::rpc::RawRequest> {
 public:
  // gRPC's pointer converts to either its C type or its C++ one.
  template <typename Pointer>
  static grpc::Status Deserialize(Pointer buffer, attnd::rpc::RawRequest* request) {
    const grpc_byte_buffer* core = buffer.operator grpc_byte_buffer*();
    request->is_compressed = core->data.raw.compression != GRPC_COMPRESS_NONE;
    request->bytes = attnd::wire::TakeSlices(*buffer.operator grpc::ByteBuffer*());
    return grpc::Status::OK;
  }
};

#endif  // ATTND_SERVER_RPC_CALL_STREAM_H_
