#include "server/rpc/reflection.h"

#include <string>

#include "absl/strings/str_replace.h"
#include "google/protobuf/descriptor.h"
#include "google/protobuf/descriptor.pb.h"
#include "google/protobuf/text_format.h"
#include "grpcpp/client_context.h"
#include "grpcpp/ext/proto_server_reflection_plugin.h"
#include "grpcpp/support/byte_buffer.h"
#include "grpcpp/support/method_handler.h"
#include "grpcpp/support/sync_stream.h"

namespace attnd::rpc {
namespace {

using grpc::ByteBuffer;
using grpc::internal::RpcMethod;

constexpr char kV1Method[] = "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo";
constexpr char kV1AlphaMethod[] = "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo";

// Tools ask for the description of each service that is listed, so v1 gets a renamed copy of
// v1alpha's. False if gRPC is new enough to have its own.
bool DescribeV1() {
  using google::protobuf::DescriptorPool;
  using google::protobuf::TextFormat;
  const DescriptorPool& pool = *DescriptorPool::generated_pool();
  if (pool.FindServiceByName("grpc.reflection.v1.ServerReflection") != nullptr) return false;
  google::protobuf::FileDescriptorProto file;
  pool.FindServiceByName("grpc.reflection.v1alpha.ServerReflection")->file()->CopyTo(&file);
  std::string text;
  TextFormat::PrintToString(file, &text);
  TextFormat::ParseFromString(absl::StrReplaceAll(text, {{"v1alpha", "v1"}}), &file);
  static const std::string& encoded = *new std::string(file.SerializeAsString());
  DescriptorPool::InternalAddGeneratedFile(encoded.data(), static_cast<int>(encoded.size()));
  return true;
}

}  // namespace

ReflectionV1::ReflectionV1() {
  grpc::reflection::InitProtoReflectionServerBuilderPlugin();
  static const bool is_needed = DescribeV1();
  if (!is_needed) return;
  const auto relay = [](ReflectionV1* self, grpc::ServerContext* context,
                        grpc::ServerReaderWriter<ByteBuffer, ByteBuffer>* client) {
    const std::unique_ptr<grpc::ClientContext> inner =
        grpc::ClientContext::FromServerContext(*context);
    const std::unique_ptr<grpc::ClientReaderWriter<ByteBuffer, ByteBuffer>> v1alpha(
        grpc::internal::ClientReaderWriterFactory<ByteBuffer, ByteBuffer>::Create(
            self->channel_.get(), RpcMethod(kV1AlphaMethod, RpcMethod::BIDI_STREAMING),
            inner.get()));
    for (ByteBuffer request, reply; client->Read(&request);) {
      if (!v1alpha->Write(request) || !v1alpha->Read(&reply) || !client->Write(reply)) break;
    }
    v1alpha->WritesDone();
    return v1alpha->Finish();
  };
  AddMethod(new grpc::internal::RpcServiceMethod(
      kV1Method, RpcMethod::BIDI_STREAMING,
      new grpc::internal::BidiStreamingHandler<ReflectionV1, ByteBuffer, ByteBuffer>(relay, this)));
}

}  // namespace attnd::rpc
