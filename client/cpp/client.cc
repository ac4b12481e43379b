#include "client/cpp/client.h"

#include <algorithm>
#include <cstdlib>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "kernels/status_macros.h"
#include "proto/wire/tensor.h"
#include "proto/wire/transport.h"

namespace attnd {
namespace {

std::string DefaultAddress() {
  const char* address = std::getenv("ATTND_ADDRESS");
  return address != nullptr && *address != '\0' ? address : wire::kDefaultAddress;
}

template <typename Fields, typename Inputs>
void PutFields(const Fields& fields, const Inputs& inputs, google::protobuf::Message& message) {
  for (const auto& [name, member] : fields) {
    if (inputs.*member) wire::MutableTensorNamed(message, name) = wire::ToProto(*(inputs.*member));
  }
}

}  // namespace

Client::Client(std::string address)
    : connection_(std::make_shared<Connection>(std::move(address))) {}

absl::StatusOr<Client> Client::Connect(std::string address, absl::Duration timeout) {
  if (address.empty()) address = DefaultAddress();
  const auto greet = [timeout](const Client& client) {
    v1::GetServerInfoResponse info;
    return client.connection_->Call(wire::kGetServerInfo, v1::GetServerInfoRequest(), info,
                                    {.timeout = timeout});
  };
  Client client(address);
  absl::Status status = greet(client);
  // When threads connect at once, gRPC 1.51 can fail one with an errno that is not its socket's.
  // That channel then backs off for a second, so the second try takes a new one.
  if (absl::IsUnavailable(status)) {
    client = Client(std::move(address));
    status = greet(client);
  }
  if (status.ok()) return client;
  if (absl::IsResourceExhausted(status)) return status;
  return absl::UnavailableError(absl::StrCat("No attnd server answers at ", client.address(),
                                             ". Start one, or give another address. (",
                                             status.message(), ")"));
}

absl::StatusOr<v1::GetServerInfoResponse> Client::GetServerInfo() const {
  v1::GetServerInfoResponse info;
  ATTND_RETURN_IF_ERROR(connection_->Call(wire::kGetServerInfo, v1::GetServerInfoRequest(), info));
  return info;
}

absl::StatusOr<AttentionResult> Client::Forward(const v1::Operator& op, const ForwardInputs& inputs,
                                                ForwardOptions options) const {
  v1::ForwardRequest request;
  *request.mutable_op() = op;
  PutFields(kForwardFields, inputs, *request.mutable_inputs());
  request.set_return_lse(options.return_lse);
  request.set_return_state(options.return_state);
  v1::ForwardResponse response;
  ATTND_RETURN_IF_ERROR(connection_->Call(wire::kForward, request, response));
  return wire::TakeResult(*response.mutable_outputs(), response.times());
}

absl::StatusOr<AttentionResult> Client::Backward(const v1::Operator& op,
                                                 const ForwardInputs& inputs,
                                                 const BackwardInputs& backward,
                                                 bool return_outputs) const {
  v1::BackwardRequest request;
  *request.mutable_op() = op;
  PutFields(kForwardFields, inputs, *request.mutable_inputs());
  PutFields(kBackwardFields, backward, request);
  request.set_return_outputs(return_outputs);
  v1::BackwardResponse response;
  ATTND_RETURN_IF_ERROR(connection_->Call(wire::kBackward, request, response));
  ATTND_ASSIGN_OR_RETURN(AttentionResult result,
                         wire::TakeResult(*response.mutable_outputs(), response.times()));
  ATTND_RETURN_IF_ERROR(wire::TakeTensors(kGradientFields, *response.mutable_gradients(), result));
  return result;
}

absl::StatusOr<Session> Client::CreateSession(absl::Span<const v1::LayerSpec> layers,
                                              std::optional<absl::Duration> ttl) const {
  v1::CreateSessionRequest request;
  for (const v1::LayerSpec& layer : layers) *request.add_layers() = layer;
  if (ttl) {
    const timespec parts = absl::ToTimespec(*ttl);
    request.mutable_ttl()->set_seconds(parts.tv_sec);
    request.mutable_ttl()->set_nanos(static_cast<int32_t>(parts.tv_nsec));
  }
  v1::CreateSessionResponse response;
  ATTND_RETURN_IF_ERROR(connection_->Call(wire::kCreateSession, request, response));
  return Adopt(response.session());
}

absl::StatusOr<Session> Client::ResumeSession(const std::string& id) const {
  ATTND_ASSIGN_OR_RETURN(const v1::Session session, GetSession(id));
  return Adopt(session);
}

absl::StatusOr<v1::Session> Client::GetSession(const std::string& id) const {
  v1::GetSessionRequest request;
  request.set_session_id(id);
  v1::GetSessionResponse response;
  ATTND_RETURN_IF_ERROR(
      connection_->Call(wire::kGetSession, request, response, {.replica = ReplicaOf(id)}));
  return std::move(*response.mutable_session());
}

absl::StatusOr<std::vector<v1::Session>> Client::ListSessions() const {
  std::vector<v1::Session> sessions;
  v1::ListSessionsRequest request;
  CallOptions options;
  do {
    v1::ListSessionsResponse page;
    ATTND_RETURN_IF_ERROR(connection_->Call(wire::kListSessions, request, page, options));
    sessions.insert(sessions.end(), page.sessions().begin(), page.sessions().end());
    request.set_page_token(page.next_page_token());
    // Behind a proxy, the next page must come from the same server.
    if (!sessions.empty()) options.replica = ReplicaOf(sessions.front().id());
  } while (!request.page_token().empty());
  return sessions;
}

absl::Status Client::DeleteSessions(absl::Span<const std::string> ids) const {
  if (ids.empty()) return absl::OkStatus();
  v1::DeleteSessionRequest request;
  for (const std::string& id : ids) request.add_session_ids(id);
  v1::DeleteSessionResponse response;
  return connection_->Call(wire::kDeleteSession, request, response,
                           {.replica = ReplicaOf(ids.front())});
}

Session Client::Adopt(const v1::Session& session) const {
  std::vector<Session::Progress> layers;
  uint64_t serial = 0;
  for (const v1::Layer& layer : session.layers()) {
    layers.push_back({.length = layer.length(), .previous_start = layer.previous_start()});
    serial = std::max<uint64_t>(serial, layer.serial());
  }
  return {connection_, session.id(), std::move(layers), serial};
}

}  // namespace attnd
