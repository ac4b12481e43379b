#include "client/cpp/session.h"

#include <algorithm>
#include <cstddef>
#include <iterator>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "attnd/v1/attention_service.pb.h"
#include "client/cpp/link.h"
#include "client/cpp/shipper.h"
#include "common/error_info.h"
#include "kernels/refuse.h"
#include "kernels/status_macros.h"
#include "proto/wire/status.h"
#include "proto/wire/tensor.h"
#include "proto/wire/transport.h"

namespace attnd {
namespace {

// If the shapes are wrong, the server says how.
int64_t TokensOf(const StepInputs& inputs) {
  const std::optional<TensorView>& tensor = inputs.q ? inputs.q : inputs.k;
  return tensor && tensor->shape.size() > 1 ? tensor->shape[1] : 0;
}

}  // namespace

absl::Status Session::Progress::CheckKnown(std::optional<int64_t> kept) const {
  if (!doubt || (kept && *kept <= *doubt)) return absl::OkStatus();
  return WithErrorInfo(
      absl::FailedPreconditionError(absl::StrCat(
          "A step or truncation at position ", *doubt,
          " got no answer, so the server may or may not have taken it. Send it again, truncate to "
          "there, or assign ResumeSession's result to it, to go on from what the server has.")),
      {.reason = "IN_DOUBT"});
}

StepStream::StepStream(std::shared_ptr<Shipper> shipper) : shipper_(std::move(shipper)) {}

absl::StatusOr<AttentionResult> StepStream::Step(int32_t layer, absl::Span<const SessionStep> parts,
                                                 const StepInputs& inputs) {
  if (parts.empty()) return Refuse("A step needs at least one session.");
  v1::StreamStepsRequest request;
  v1::StepRequest& step = *request.mutable_step();
  step.set_layer(layer);
  for (const auto& [session, tokens, placement] : parts) {
    ATTND_RETURN_IF_ERROR(Session::CheckOpen(session));
    if (layer < 0 || layer >= std::ssize(session->layers_)) {
      return Refuse("layer is ", layer, ", but session ", session->id_, " has layers 0 to ",
                    session->layers_.size() - 1, ".");
    }
    const Session::Progress& progress = session->layers_[layer];
    v1::StepEntry& entry = *step.add_entries();
    entry.set_session_id(session->id_);
    entry.set_position(placement == Placement::kAppend ? progress.length : progress.previous_start);
    ATTND_RETURN_IF_ERROR(inputs.k ? progress.CheckKnown(entry.position()) : progress.CheckKnown());
    entry.set_tokens(tokens);
    entry.set_serial(++session->serial_);
  }
  if (inputs.op) *step.mutable_op() = *inputs.op;
  step.set_return_lse(inputs.return_lse);
  step.set_return_state(inputs.return_state);

  const Session& first = *parts.front().session;
  Manifest manifest(ReplicaOf(first.id_), inputs.into, *step.mutable_into());
  manifest.Send(kStepFields<StepInputs>, inputs, step);
  const bool attends = inputs.q.has_value();
  manifest.ExpectOutputs(first.layers_[layer].spec, TokensOf(inputs), std::ssize(parts),
                         {attends, attends && inputs.return_lse, inputs.return_state});
  absl::StatusOr<AttentionResult> result =
      shipper_->Ship(manifest, [&](const std::string& replica, const wire::Payloads& payloads) {
        return Send(replica, request, payloads);
      });

  for (int i = 0; inputs.k && i < step.entries_size(); ++i) {
    const v1::StepEntry& entry = step.entries(i);
    Session::Progress& progress = parts[i].session->layers_[layer];
    if (MayHaveBeenTaken(result.status())) progress.doubt = entry.position();
    if (!result.ok()) continue;
    progress.doubt.reset();
    if (entry.tokens() == 0 && entry.position() == progress.length) continue;
    progress.previous_start = entry.position();
    progress.length = entry.position() + entry.tokens();
  }
  return result;
}

absl::StatusOr<AttentionResult> StepStream::Send(const std::string& replica,
                                                 const v1::StreamStepsRequest& request,
                                                 const wire::Payloads& payloads) {
  ATTND_ASSIGN_OR_RETURN(const absl::Cord sent, wire::Encode(request, &payloads));
  if (replica_ != replica) {
    Disconnect();
    replica_ = replica;
    // Whatever is wrong with the local socket, gRPC either works or says why not.
    Link& link = *shipper_->link();
    if (absl::StatusOr<wire::LocalChannel> local = link.OpenLocal(replica); local.ok()) {
      ATTND_ASSIGN_OR_RETURN(peer_, link.Meet(replica));
      local_ = *std::move(local);
    }
  }
  AttentionResult result;
  const absl::StatusOr<absl::Cord> reply = Exchange(sent, result.path);
  if (!reply.ok()) {
    Disconnect();
    return reply.status();
  }
  v1::StreamStepsResponse response;
  wire::Payloads received;
  ATTND_RETURN_IF_ERROR(wire::Decode(*reply, response, &received));
  if (!response.has_step()) return wire::FromRefusal(response.refusal());
  result.times = wire::FromProto(response.step().times());
  ATTND_RETURN_IF_ERROR(
      wire::TakeTensors(kOutputFields, response.step().outputs(), received, result));
  return result;
}

absl::StatusOr<absl::Cord> StepStream::Exchange(const absl::Cord& request, Path& path) {
  if (local_ && std::ssize(request) <= peer_->info.local_socket().max_message_bytes()) {
    path = Path::kLocalSocket;
    ATTND_RETURN_IF_ERROR(local_->Send(request));
    // A server with no GPU needs the cores.
    if (!peer_->info.gpu_uuid().empty()) local_->Linger();
    return local_->Receive(wire::kMaxMessageBytes);
  }
  if (stream_ == nullptr) {
    stream_ =
        std::make_unique<MessageStream>(shipper_->link()->main(), wire::kStreamSteps, *replica_);
  }
  return stream_->Exchange(request);
}

void StepStream::Disconnect() {
  replica_.reset();
  local_.reset();
  stream_ = nullptr;
}

Session::Session(std::shared_ptr<Shipper> shipper, const v1::Session& session)
    : id_(session.id()), stream_(std::move(shipper)) {
  for (const v1::Layer& layer : session.layers()) {
    layers_.push_back({layer.spec(), layer.length(), layer.previous_start()});
    serial_ = std::max<uint64_t>(serial_, layer.serial());
  }
}

Session::Session(Session&& other) noexcept
    : id_(std::exchange(other.id_, {})),
      layers_(std::move(other.layers_)),
      serial_(other.serial_),
      stream_(std::move(other.stream_)) {}

Session& Session::operator=(Session&& other) noexcept {
  if (this == &other) return *this;
  if (id_ == other.id_) {
    // It was resumed in place. A step of ours that is still on its way must stay stale.
    serial_ = std::max(serial_, other.serial_);
  } else {
    Abandon();
    serial_ = other.serial_;
  }
  id_ = std::exchange(other.id_, {});
  layers_ = std::move(other.layers_);
  stream_ = std::move(other.stream_);
  return *this;
}

Session::~Session() { Abandon(); }

absl::StatusOr<AttentionResult> Session::Append(int32_t layer, const StepInputs& inputs) {
  return stream_.Step(layer, {{this, TokensOf(inputs), Placement::kAppend}}, inputs);
}

absl::StatusOr<AttentionResult> Session::Replace(int32_t layer, const StepInputs& inputs) {
  return stream_.Step(layer, {{this, TokensOf(inputs), Placement::kReplace}}, inputs);
}

absl::StatusOr<Session> Session::Fork() const {
  ATTND_ASSIGN_OR_RETURN(std::vector<Session> forks, Fork({this}));
  return std::move(forks.front());
}

absl::Status Session::Truncate(int64_t length, std::vector<int32_t> layers) {
  return Truncate({{this, length, std::move(layers)}});
}

absl::StatusOr<std::vector<Session>> Session::Fork(absl::Span<const Session* const> sessions) {
  std::vector<Session> forks;
  if (sessions.empty()) return forks;
  v1::ForkSessionRequest request;
  for (const Session* session : sessions) {
    ATTND_RETURN_IF_ERROR(CheckOpen(session));
    for (const Progress& layer : session->layers_) ATTND_RETURN_IF_ERROR(layer.CheckKnown());
    request.add_session_ids(session->id_);
  }
  v1::ForkSessionResponse response;
  ATTND_RETURN_IF_ERROR(sessions.front()->Call(wire::kForkSession, request, response));
  for (const v1::Session& fork : response.sessions())
    forks.push_back({sessions.front()->stream_.shipper_, fork});
  if (forks.size() != sessions.size())
    return absl::InternalError("The server's reply lacks a fork.");
  return forks;
}

absl::Status Session::Truncate(absl::Span<const SessionTruncation> truncations) {
  if (truncations.empty()) return absl::OkStatus();
  v1::TruncateSessionRequest request;
  for (const auto& [session, length, layers] : truncations) {
    ATTND_RETURN_IF_ERROR(CheckOpen(session));
    for (const Progress* layer : session->Named(layers)) {
      ATTND_RETURN_IF_ERROR(layer->CheckKnown(length));
    }
    v1::Truncation& one = *request.add_truncations();
    one.set_session_id(session->id_);
    one.mutable_layers()->Add(layers.begin(), layers.end());
    one.set_length(length);
    one.set_serial(++session->serial_);
  }
  v1::TruncateSessionResponse response;
  absl::Status status =
      truncations.front().session->Call(wire::kTruncateSession, request, response);
  for (const auto& [session, length, layers] : truncations) {
    for (Progress* layer : session->Named(layers)) {
      if (MayHaveBeenTaken(status)) layer->doubt = length;
      if (!status.ok()) continue;
      layer->doubt.reset();
      layer->length = length;
      layer->previous_start = std::min(layer->previous_start, length);
    }
  }
  return status;
}

std::vector<Session::Progress*> Session::Named(absl::Span<const int32_t> layers) {
  std::vector<Progress*> named;
  for (int32_t index = 0; index < std::ssize(layers_); ++index) {
    if (layers.empty() || std::ranges::count(layers, index) > 0) named.push_back(&layers_[index]);
  }
  return named;
}

absl::Status Session::SetClientState(std::string bytes) const {
  ATTND_RETURN_IF_ERROR(CheckOpen(this));
  v1::UpdateSessionRequest request;
  request.set_session_id(id_);
  request.set_client_state(std::move(bytes));
  v1::UpdateSessionResponse response;
  return Call(wire::kUpdateSession, request, response);
}

absl::Status Session::CheckOpen(const Session* session) {
  if (session != nullptr && !session->id_.empty()) return absl::OkStatus();
  return absl::FailedPreconditionError("The session is closed.");
}

absl::Status Session::Call(const char* method, const google::protobuf::Message& request,
                           google::protobuf::Message& response) const {
  return stream_.shipper_->link()->Call(method, request, response, {.replica = ReplicaOf(id_)});
}

absl::Status Session::Close() {
  if (id_.empty()) return absl::OkStatus();
  v1::DeleteSessionRequest request;
  request.add_session_ids(id_);
  v1::DeleteSessionResponse response;
  absl::Status deleted = Call(wire::kDeleteSession, request, response);
  Release();
  return deleted;
}

void Session::Abandon() {
  if (id_.empty()) return;
  const CallOptions options{.replica = ReplicaOf(id_), .timeout = kCloseTimeout};
  v1::DeleteSessionRequest request;
  request.add_session_ids(Release());
  v1::DeleteSessionResponse response;
  const Connection& connection = stream_.shipper_->link()->main();
  connection.Call(wire::kDeleteSession, request, response, options).IgnoreError();
}

std::string Session::Release() {
  stream_.Disconnect();
  return std::exchange(id_, {});
}

}  // namespace attnd
