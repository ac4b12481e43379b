// A gRPC call of bytes, for tests that send or read otherwise than our clients do.

#ifndef ATTND_TESTS_SUPPORT_RAW_CALL_H_
#define ATTND_TESTS_SUPPORT_RAW_CALL_H_

#include <memory>
#include <string>
#include <utility>

#include "absl/status/statusor.h"
#include "grpcpp/channel.h"
#include "grpcpp/client_context.h"
#include "grpcpp/create_channel.h"
#include "grpcpp/support/sync_stream.h"
#include "proto/wire/slices.h"
#include "proto/wire/status.h"

namespace attnd::test {

// One that takes in little of a reply until it is read.
inline std::shared_ptr<grpc::Channel> RawChannel(const std::string& address) {
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(-1);
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  arguments.SetInt(GRPC_ARG_HTTP2_BDP_PROBE, 0);
  return grpc::CreateCustomChannel(address, grpc::InsecureChannelCredentials(), arguments);
}

// Cancelled on destruction, if it is still open.
class RawCall {
 public:
  RawCall(std::shared_ptr<grpc::Channel> channel, std::string method,
          grpc_compression_algorithm compression = GRPC_COMPRESS_NONE)
      : channel_(std::move(channel)), method_(std::move(method)) {
    using grpc::internal::RpcMethod;
    context_.set_compression_algorithm(compression);
    stream_.reset(
        grpc::internal::ClientReaderWriterFactory<grpc::ByteBuffer, grpc::ByteBuffer>::Create(
            channel_.get(), RpcMethod(method_.c_str(), RpcMethod::BIDI_STREAMING), &context_));
  }
  ~RawCall() {
    context_.TryCancel();
    if (stream_ != nullptr) stream_->Finish();
  }

  RawCall& Send(const std::string& request) {
    stream_->Write(wire::ToSlices(absl::Cord(request)));
    return *this;
  }

  // The next reply, or else the status that ended the call.
  absl::StatusOr<std::string> Read() {
    if (grpc::ByteBuffer reply; stream_->Read(&reply)) return std::string(wire::TakeSlices(reply));
    const absl::Status status = wire::FromGrpc(std::exchange(stream_, nullptr)->Finish());
    return status.ok() ? absl::OutOfRangeError("There are no more replies.") : status;
  }

 private:
  const std::shared_ptr<grpc::Channel> channel_;
  const std::string method_;
  grpc::ClientContext context_;
  std::unique_ptr<grpc::ClientReaderWriter<grpc::ByteBuffer, grpc::ByteBuffer>> stream_;
};

}  // namespace attnd::test

#endif  // ATTND_TESTS_SUPPORT_RAW_CALL_H_
