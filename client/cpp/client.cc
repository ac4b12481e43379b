#include "client/cpp/client.h"

#include <algorithm>
#include <limits>
#include <memory>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "client/cpp/environment.h"
#include "client/cpp/gpu.h"
#include "client/cpp/router.h"
#include "common/error_info.h"
#include "common/text.h"
#include "kernels/check/refuse.h"
#include "kernels/status_macros.h"
#include "proto/wire/tensor.h"
#include "proto/wire/transport.h"

namespace attnd {
namespace {

absl::StatusOr<Path> DefaultPath() {
  const absl::StatusOr<Path> path = ParsePath(VariableOr("ATTND_PATH", PathName(Path::kCudaIpc)));
  return path.ok() ? path : Refuse("ATTND_PATH: ", path.status().message());
}

absl::StatusOr<std::string> DefaultReplica() {
  std::string name = VariableOr("ATTND_REPLICA");
  const auto allowed = [](char c) { return absl::ascii_isalnum(c) || c == '-' || c == '_'; };
  if (std::ranges::all_of(name, allowed)) return name;
  return Refuse("ATTND_REPLICA is ", Quoted(name),
                ", but a name has only letters, digits, - and _.");
}

template <typename Response>
absl::StatusOr<AttentionResult> CallStateless(Router& router, const char* method,
                                              const google::protobuf::Message& request,
                                              const Manifest& manifest) {
  const auto send = [&](const std::string& replica,
                        const wire::Payloads& sent) -> absl::StatusOr<AttentionResult> {
    Response response;
    wire::Payloads received;
    ATTND_RETURN_IF_ERROR(router.link()->main().Call(
        method, request, response,
        {.replica = replica, .request_payloads = &sent, .reply_payloads = &received}));
    AttentionResult result{.times = wire::FromProto(response.times())};
    ATTND_RETURN_IF_ERROR(wire::TakeTensors(kOutputFields, response.outputs(), received, result));
    if constexpr (std::is_same_v<Response, v1::BackwardResponse>) {
      ATTND_RETURN_IF_ERROR(
          wire::TakeTensors(kGradientFields, response.gradients(), received, result));
    }
    return result;
  };
  return router.Call(manifest, send);
}

}  // namespace

Client::Client(std::shared_ptr<Router> router, Path path)
    : router_(std::move(router)), path_(path) {}

const Connection& Client::connection() const { return router_->link()->main(); }

absl::StatusOr<Client> Client::Connect(std::string address, ClientOptions options) {
  if (address.empty()) address = VariableOr("ATTND_ADDRESS", wire::kDefaultAddress);
  if (!options.fastest) {
    ATTND_ASSIGN_OR_RETURN(options.fastest, DefaultPath());
  }
  ATTND_ASSIGN_OR_RETURN(const Credentials credentials, Credentials::Load(options.security));
  ATTND_ASSIGN_OR_RETURN(const std::string replica, DefaultReplica());
  const auto greet = [&]() -> absl::StatusOr<Client> {
    const auto link = std::make_shared<Link>(address, credentials, replica, *options.fastest,
                                             options.retry, options.call_timeout);
    ATTND_ASSIGN_OR_RETURN(const std::shared_ptr<const Peer> peer,
                           link->PeerOf("", options.timeout));
    const auto router = std::make_shared<Router>(link, options.large_bytes);
    return Client(router, router->BestPath(*peer));
  };
  absl::StatusOr<Client> client = greet();
  // When threads connect at once, gRPC 1.51 can fail one with an errno that is not its socket's.
  // That channel then backs off for a second, so the second try takes a new one.
  if (absl::IsUnavailable(client.status())) client = greet();
  const absl::Status status = client.status();
  if (status.ok()) return client;
  if (absl::IsResourceExhausted(status) || absl::IsUnauthenticated(status) ||
      GetErrorInfo(status).reason == "WRONG_REPLICA") {
    return status;
  }
  return absl::UnavailableError(absl::StrCat(
      "No attnd server answers at ", address, credentials.uses_tls ? " with TLS" : "",
      ". Start one, or check the address and the TLS settings. (", status.message(), ")"));
}

absl::StatusOr<v1::GetServerInfoResponse> Client::GetServerInfo() const {
  v1::GetServerInfoResponse info;
  ATTND_RETURN_IF_ERROR(router_->link()->CallHome(wire::kGetServerInfo, v1::GetServerInfoRequest(),
                                                  info, /*retry=*/false));
  return info;
}

absl::StatusOr<AttentionResult> Client::Forward(const v1::Operator& op, const ForwardInputs& inputs,
                                                const ForwardOptions& options) const {
  v1::ForwardRequest request;
  *request.mutable_op() = op;
  request.set_return_lse(options.return_lse);
  request.set_return_state(options.return_state);
  Manifest manifest("", options.into, *request.mutable_into());
  manifest.Send(kForwardFields, inputs, *request.mutable_inputs());
  manifest.ExpectOutputs(op, inputs, {true, options.return_lse, options.return_state});
  return CallStateless<v1::ForwardResponse>(*router_, wire::kForward, request, manifest);
}

absl::StatusOr<AttentionResult> Client::Backward(const v1::Operator& op,
                                                 const ForwardInputs& inputs,
                                                 const BackwardInputs& backward,
                                                 const BackwardOptions& options) const {
  v1::BackwardRequest request;
  *request.mutable_op() = op;
  request.set_return_outputs(options.return_outputs);
  request.set_return_d_bias(options.return_d_bias);
  Manifest manifest("", options.into, *request.mutable_into());
  manifest.Send(kForwardFields, inputs, *request.mutable_inputs());
  manifest.Send(kBackwardFields, backward, request);
  manifest.ExpectGradients(inputs, options.return_d_bias);
  if (options.return_outputs) manifest.ExpectOutputs(op, inputs, {true, true, true});
  return CallStateless<v1::BackwardResponse>(*router_, wire::kBackward, request, manifest);
}

absl::StatusOr<Buffer> Client::CreateBuffer(int64_t size, const BufferOptions& options) const {
  return Buffer::Create(router_->link(), size, v1::LOCATION_DEVICE, options);
}

absl::StatusOr<Buffer> Client::MapBuffer(int64_t size, std::optional<int> gpu,
                                         const BufferOptions& options) const {
  const std::shared_ptr<Link>& link = router_->link();
  std::string replica = options.replica;
  if (replica.empty()) {
    ATTND_ASSIGN_OR_RETURN(const v1::GetServerInfoResponse home, GetServerInfo());
    replica = home.replica();
  }
  ATTND_ASSIGN_OR_RETURN(const std::shared_ptr<const Peer> peer, link->PeerOf(replica));
  if (router_->BestPath(*peer) != Path::kSharedMemory) {
    return absl::FailedPreconditionError(
        "No buffer can be mapped: the server is on another host or has no local socket, or this "
        "client's fastest path rules it out. Use CreateBuffer.");
  }
  const BufferOptions there{.ttl = options.ttl, .replica = peer->info.replica()};
  if (gpu && link->fastest() >= Path::kCudaIpc && !peer->info.gpu_uuid().empty()) {
    const absl::StatusOr<std::shared_ptr<Gpu>> own = Gpu::Open(*gpu);
    if (own.ok() && (*own)->uuid() == peer->info.gpu_uuid()) {
      absl::StatusOr<Buffer> mapped = Buffer::CreateMapped(link, size, own->get(), there);
      if (!absl::IsFailedPrecondition(mapped.status())) return mapped;
    }
  }
  return Buffer::CreateMapped(link, size, /*gpu=*/nullptr, there);
}

absl::StatusOr<Session> Client::CreateSession(absl::Span<const v1::LayerSpec> layers,
                                              std::optional<absl::Duration> ttl,
                                              const Labels& labels) const {
  v1::CreateSessionRequest request;
  request.mutable_labels()->insert(labels.begin(), labels.end());
  for (const v1::LayerSpec& layer : layers) *request.add_layers() = layer;
  if (ttl) wire::PutDuration(*ttl, *request.mutable_ttl());
  v1::CreateSessionResponse response;
  ATTND_RETURN_IF_ERROR(router_->link()->CallHome(wire::kCreateSession, request, response));
  return Session(router_, response.session());
}

absl::StatusOr<Session> Client::ResumeSession(const std::string& id) const {
  ATTND_ASSIGN_OR_RETURN(const v1::Session session, GetSession(id));
  return Session(router_, session);
}

absl::Status Client::ExportSession(const std::string& id, ByteSink sink) const {
  v1::ExportSessionRequest request;
  request.set_session_id(id);
  MessageStream stream(connection(), wire::kExportSession, ReplicaOf(id));
  ATTND_RETURN_IF_ERROR(stream.Write(absl::Cord(request.SerializeAsString())));
  stream.EndWriting();
  for (;;) {
    ATTND_ASSIGN_OR_RETURN(const std::optional<absl::Cord> reply, stream.Read());
    if (!reply) return absl::OkStatus();
    v1::ExportSessionResponse response;
    wire::Payloads payloads;
    ATTND_RETURN_IF_ERROR(wire::Decode(*reply, response, &payloads));
    ATTND_RETURN_IF_ERROR(sink(payloads.Of(response.data())));
  }
}

absl::StatusOr<Session> Client::ImportSession(ByteSource source) const {
  ATTND_ASSIGN_OR_RETURN(const v1::GetServerInfoResponse home, GetServerInfo());
  MessageStream stream(connection(), wire::kImportSession, home.replica());
  for (absl::Cord unsent;;
       unsent.RemovePrefix(std::min<size_t>(unsent.size(), wire::kSnapshotChunkBytes))) {
    if (unsent.empty()) {
      ATTND_ASSIGN_OR_RETURN(unsent, source());
    }
    if (unsent.empty()) break;
    wire::Payloads payloads;
    v1::ImportSessionRequest request;
    request.set_data(payloads.Add(unsent.Subcord(0, wire::kSnapshotChunkBytes)));
    ATTND_ASSIGN_OR_RETURN(const absl::Cord bytes, wire::Encode(request, &payloads));
    ATTND_RETURN_IF_ERROR(stream.Write(bytes));
  }
  stream.EndWriting();
  ATTND_ASSIGN_OR_RETURN(const std::optional<absl::Cord> reply, stream.Read());
  if (!reply) return absl::InternalError("The server's reply is missing.");
  v1::ImportSessionResponse response;
  ATTND_RETURN_IF_ERROR(wire::Decode(*reply, response));
  Session session(router_, response.session());
  ATTND_RETURN_IF_ERROR(stream.Read().status());
  return session;
}

absl::StatusOr<v1::Session> Client::GetSession(const std::string& id) const {
  v1::GetSessionRequest request;
  request.set_session_id(id);
  v1::GetSessionResponse response;
  ATTND_RETURN_IF_ERROR(
      router_->link()->Call(wire::kGetSession, request, response, {.replica = ReplicaOf(id)}));
  return std::move(*response.mutable_session());
}

absl::StatusOr<std::vector<v1::Session>> Client::ListSessions(const ListOptions& options) const {
  const int64_t limit = options.limit.value_or(std::numeric_limits<int64_t>::max());
  if (limit < 1) return Refuse("limit is ", limit, ", but must be at least 1.");
  std::vector<v1::Session> sessions;
  v1::ListSessionsRequest request;
  request.mutable_labels()->insert(options.labels.begin(), options.labels.end());
  request.set_page_token(options.after);
  Link& link = *router_->link();
  do {
    request.set_page_size(static_cast<int32_t>(
        std::min<int64_t>(limit - std::ssize(sessions), std::numeric_limits<int32_t>::max())));
    v1::ListSessionsResponse page;
    // Behind a proxy, every page must come from the same server.
    ATTND_RETURN_IF_ERROR(request.page_token().empty()
                              ? link.CallHome(wire::kListSessions, request, page)
                              : link.Call(wire::kListSessions, request, page,
                                          {.replica = ReplicaOf(request.page_token())}));
    sessions.insert(sessions.end(), page.sessions().begin(), page.sessions().end());
    request.set_page_token(page.next_page_token());
  } while (!request.page_token().empty() && std::ssize(sessions) < limit);
  return sessions;
}

absl::Status Client::DeleteSessions(absl::Span<const std::string> ids) const {
  if (ids.empty()) return absl::OkStatus();
  v1::DeleteSessionRequest request;
  for (const std::string& id : ids) request.add_session_ids(id);
  v1::DeleteSessionResponse response;
  return router_->link()->Call(wire::kDeleteSession, request, response,
                               {.replica = ReplicaOf(ids.front())});
}

}  // namespace attnd
