#include "client/cpp/session.h"

#include <unistd.h>

#include <algorithm>
#include <cstddef>
#include <iterator>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_cat.h"
#include "attnd/v1/attention_service.pb.h"
#include "client/cpp/link.h"
#include "client/cpp/router.h"
#include "client/cpp/timeout.h"
#include "common/error_info.h"
#include "kernels/check/refuse.h"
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

absl::StatusOr<AttentionResult> ResultOf(const v1::StepResponse& response,
                                         const wire::Payloads& received, Path path) {
  AttentionResult result{.versions = {response.versions().begin(), response.versions().end()},
                         .times = wire::FromProto(response.times()),
                         .path = path};
  ATTND_RETURN_IF_ERROR(wire::TakeTensors(kOutputFields, response.outputs(), received, result));
  return result;
}

}  // namespace

class Session::Claims {
 public:
  explicit Claims(bool changes) : changes_(changes) {}
  Claims(const Claims&) = delete;
  ~Claims() {
    for (const Session* session : claimed_) session->users_ += changes_ ? 1 : -1;
  }

  absl::Status Add(const Session* session) {
    ATTND_RETURN_IF_ERROR(CheckOpen(session));
    if (claimed_.contains(session)) return absl::OkStatus();
    for (int users = session->users_; changes_ ? users == 0 : users >= 0;) {
      if (!session->users_.compare_exchange_weak(users, changes_ ? -1 : users + 1)) continue;
      claimed_.insert(session);
      return absl::OkStatus();
    }
    return WithErrorInfo(
        absl::FailedPreconditionError(absl::StrCat("Another thread is using session ", session->id_,
                                                   ". Wait for its call, or give each a fork.")),
        {.reason = "LAYER_BUSY"});
  }

 private:
  const bool changes_;
  absl::flat_hash_set<const Session*> claimed_;
};

absl::Status Session::Progress::CheckSinks(std::optional<int64_t> kept) const {
  if (!sinks_in_doubt || kept == 0) return absl::OkStatus();
  return WithErrorInfo(
      absl::FailedPreconditionError(
          "A step with sink_k got no answer, so the server may have the old sinks or the new. Send "
          "a step with sink_k."),
      {.reason = "IN_DOUBT"});
}

absl::Status Session::Progress::CheckTokens(std::optional<int64_t> kept) const {
  if (!doubt || (kept && *kept <= *doubt)) return absl::OkStatus();
  return WithErrorInfo(
      absl::FailedPreconditionError(absl::StrCat(
          "A step or truncation at position ", *doubt,
          " got no answer, so the server may or may not have taken it. Send it again, truncate to "
          "there, or assign ResumeSession's result to it, to go on from what the server has.")),
      {.reason = "IN_DOUBT"});
}

StepStream::StepStream(std::shared_ptr<Router> router) : router_(std::move(router)) {}

absl::StatusOr<AttentionResult> StepStream::Step(int32_t layer, absl::Span<const SessionStep> parts,
                                                 const StepInputs& inputs) {
  if (parts.empty()) return Refuse("A step needs at least one session.");
  v1::StreamStepsRequest request;
  v1::StepRequest& step = *request.mutable_step();
  step.set_layer(layer);
  Session::Claims claims(/*changes=*/true);
  for (const auto& [session, tokens, placement] : parts) {
    ATTND_RETURN_IF_ERROR(claims.Add(session));
    ATTND_RETURN_IF_ERROR(session->CheckLayer(layer));
    const Session::Progress& progress = session->layers_[layer];
    v1::StepEntry& entry = *step.add_entries();
    entry.set_session_id(session->id_);
    entry.set_position(placement == Placement::kAppend ? progress.length : progress.previous_start);
    const auto kept = inputs.k ? std::optional(entry.position()) : std::nullopt;
    ATTND_RETURN_IF_ERROR(progress.CheckTokens(kept));
    if (!inputs.sink_k) ATTND_RETURN_IF_ERROR(progress.CheckSinks(kept));
    entry.set_version(progress.version);
    entry.set_writer(session->Writer());
    entry.set_client_state_serial(session->client_state_serial_);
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
      router_->Call(manifest, [&](const std::string& replica, const wire::Payloads& payloads) {
        return Send(replica, request, payloads);
      });

  if (result.ok() && result->versions.size() != parts.size()) {
    result = absl::InternalError("The server's reply lacks a version.");
  }
  for (int i = 0; inputs.k && i < step.entries_size(); ++i) {
    const v1::StepEntry& entry = step.entries(i);
    Session::Progress& progress = parts[i].session->layers_[layer];
    if (MayHaveBeenTaken(result.status())) {
      progress.doubt = entry.position();
      progress.sinks_in_doubt |= inputs.sink_k.has_value();
    }
    if (!result.ok()) continue;
    progress.version = result->versions[i];
    progress.doubt.reset();
    progress.sinks_in_doubt = false;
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
    // Whatever is wrong with the local socket, gRPC either works or says why not.
    Link& link = *router_->link();
    absl::StatusOr<wire::LocalChannel> local = link.OpenLocal(replica);
    ATTND_ASSIGN_OR_RETURN(peer_, link.PeerOf(replica));
    if (local.ok()) local_ = *std::move(local);
    replica_ = replica;
  }
  Path path = Path::kInline;
  const absl::StatusOr<absl::Cord> reply = Exchange(sent, path);
  if (!reply.ok()) {
    Disconnect();
    return reply.status();
  }
  v1::StreamStepsResponse response;
  wire::Payloads received;
  ATTND_RETURN_IF_ERROR(wire::Decode(*reply, response, &received));
  if (!response.has_step()) return wire::FromRefusal(response.refusal());
  return ResultOf(response.step(), received, path);
}

bool StepStream::TakesLocalSocket(const absl::Cord& request) const {
  return local_ && std::ssize(request) <= peer_->info.local_socket().max_message_bytes();
}

absl::StatusOr<absl::Cord> StepStream::Exchange(const absl::Cord& request, Path& path) {
  const bool lingers = !peer_->info.gpu_uuid().empty();  // A server with no GPU needs the cores.
  if (TakesLocalSocket(request)) {
    path = Path::kLocalSocket;
    local_->SetTimeout(ScopedTimeout::TimeLeft());
    ATTND_RETURN_IF_ERROR(local_->Send(request));
    if (lingers) local_->Linger();
    return local_->Receive(wire::kMaxMessageBytes);
  }
  if (stream_ == nullptr || stream_->HasEnded()) {
    stream_ =
        std::make_unique<ExchangeStream>(router_->link()->main(), wire::kStreamSteps, *replica_);
  }
  stream_->Send(request);
  return stream_->Receive(ScopedTimeout::TimeLeft(), lingers)
      .value_or(absl::DeadlineExceededError("The step ran out of time."));
}

void StepStream::Disconnect() {
  replica_.reset();
  local_.reset();
  stream_ = nullptr;
}

Session::Session(std::shared_ptr<Router> router, const v1::Session& session)
    : id_(session.id()),
      writer_(RandomId()),
      client_state_serial_(session.client_state_serial()),
      hold_(router->link()->upkeep().Hold(session)),
      stream_(std::move(router)) {
  for (const v1::Layer& layer : session.layers()) {
    layers_.push_back({layer.spec(), layer.length(), layer.previous_start(), layer.version()});
    serial_ = std::max<uint64_t>(serial_, layer.serial());
  }
}

Session::Session(Session&& other) noexcept
    : id_(std::exchange(other.id_, {})),
      layers_(std::move(other.layers_)),
      serial_(other.serial_),
      writer_(other.writer_),
      client_state_serial_(other.client_state_serial_.load()),
      hold_(std::move(other.hold_)),
      stream_(std::move(other.stream_)) {}

Session& Session::operator=(Session&& other) noexcept {
  if (this == &other) return *this;
  if (id_ == other.id_) {
    // It was resumed in place. A step of ours that is still on its way must stay this writer's, so
    // that the next one replaces it or shuts it out.
    serial_ = std::max(serial_, other.serial_);
  } else {
    Abandon();
    serial_ = other.serial_;
    writer_ = other.writer_;
  }
  client_state_serial_ = other.client_state_serial_.load();
  hold_ = std::move(other.hold_);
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

absl::StatusOr<std::vector<Session>> Session::Fork(absl::Span<const Session* const> sessions,
                                                   const Labels& labels) {
  std::vector<Session> forks;
  if (sessions.empty()) return forks;
  v1::ForkSessionRequest request;
  request.mutable_labels()->insert(labels.begin(), labels.end());
  Claims claims(/*changes=*/false);
  for (const Session* session : sessions) {
    ATTND_RETURN_IF_ERROR(claims.Add(session));
    for (const Progress& layer : session->layers_) {
      ATTND_RETURN_IF_ERROR(layer.CheckTokens());
      ATTND_RETURN_IF_ERROR(layer.CheckSinks());
    }
    v1::Versions& versions = *request.add_versions();
    if (std::ranges::count(request.session_ids(), session->id_) == 0)
      session->PutVersions(versions);
    request.add_session_ids(session->id_);
  }
  v1::ForkSessionResponse response;
  ATTND_RETURN_IF_ERROR(sessions.front()->Call(wire::kForkSession, request, response));
  for (const v1::Session& fork : response.sessions())
    forks.push_back({sessions.front()->stream_.router_, fork});
  if (forks.size() != sessions.size())
    return absl::InternalError("The server's reply lacks a fork.");
  return forks;
}

absl::Status Session::Truncate(absl::Span<const SessionTruncation> truncations) {
  if (truncations.empty()) return absl::OkStatus();
  v1::TruncateSessionRequest request;
  Claims claims(/*changes=*/true);
  for (const auto& [session, length, layers] : truncations) {
    ATTND_RETURN_IF_ERROR(claims.Add(session));
    for (const int32_t layer : layers) ATTND_RETURN_IF_ERROR(session->CheckLayer(layer));
    v1::Truncation& one = *request.add_truncations();
    for (const Progress* layer : session->Named(layers)) {
      ATTND_RETURN_IF_ERROR(layer->CheckTokens(length));
      one.mutable_versions()->add_layers(layer->version);
    }
    one.mutable_versions()->set_client_state_serial(session->client_state_serial_);
    one.set_writer(session->Writer());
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
      layer->version = response.version();
      layer->doubt.reset();
      layer->sinks_in_doubt &= length > 0;
      layer->length = length;
      layer->previous_start = std::min(layer->previous_start, length);
    }
  }
  return status;
}

std::vector<Session::Progress*> Session::Named(absl::Span<const int32_t> layers) {
  std::vector<Progress*> named;
  for (const int32_t index : layers) named.push_back(&layers_[index]);
  if (!layers.empty()) return named;
  for (Progress& layer : layers_) named.push_back(&layer);
  return named;
}

absl::Status Session::CheckLayer(int32_t layer) const {
  if (layer >= 0 && layer < std::ssize(layers_)) return absl::OkStatus();
  return Refuse("layer is ", layer, ", but session ", id_, " has layers 0 to ", layers_.size() - 1,
                ".");
}

uint64_t Session::Writer() const { return writer_ ^ static_cast<uint64_t>(getpid()); }

void Session::PutVersions(v1::Versions& versions) const {
  for (const Progress& layer : layers_) versions.add_layers(layer.doubt ? 0 : layer.version);
  versions.set_client_state_serial(client_state_serial_);
}

absl::Status Session::SetClientState(std::string bytes) const {
  Claims claims(/*changes=*/false);
  ATTND_RETURN_IF_ERROR(claims.Add(this));
  v1::UpdateSessionRequest request;
  PutVersions(*request.mutable_versions());
  request.set_session_id(id_);
  request.set_client_state(std::move(bytes));
  v1::UpdateSessionResponse response;
  absl::Status updated = Call(wire::kUpdateSession, request, response);
  if (GetErrorInfo(updated).reason == "RECOVERED") {  // After a crash no layer can opt out.
    for (int i = 0; i < std::ssize(layers_); ++i) {
      request.mutable_versions()->set_layers(i, layers_[i].version);
    }
    updated = Call(wire::kUpdateSession, request, response);
  }
  ATTND_RETURN_IF_ERROR(updated);
  const uint64_t serial = response.client_state_serial();
  for (uint64_t seen = client_state_serial_; seen < serial;) {  // Threads may set it at once.
    if (client_state_serial_.compare_exchange_weak(seen, serial)) break;
  }
  return absl::OkStatus();
}

absl::Status Session::Sync() const {
  Claims claims(/*changes=*/false);
  ATTND_RETURN_IF_ERROR(claims.Add(this));
  v1::SyncSessionRequest request;
  PutVersions(*request.mutable_versions());
  request.set_session_id(id_);
  v1::SyncSessionResponse response;
  return Call(wire::kSyncSession, request, response);
}

absl::Status Session::CheckOpen(const Session* session) {
  if (session != nullptr && !session->id_.empty()) return absl::OkStatus();
  return absl::FailedPreconditionError("The session is closed.");
}

absl::Status Session::Call(const char* method, const google::protobuf::Message& request,
                           google::protobuf::Message& response) const {
  return stream_.router_->link()->Call(method, request, response, {.replica = ReplicaOf(id_)});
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
  const CallOptions options{.replica = ReplicaOf(id_)};
  const auto timeout = ScopedTimeout::Afresh(kCloseTimeout);
  v1::DeleteSessionRequest request;
  request.add_session_ids(Release());
  v1::DeleteSessionResponse response;
  const Connection& connection = stream_.router_->link()->main();
  connection.Call(wire::kDeleteSession, request, response, options).IgnoreError();
}

std::string Session::Release() {
  stream_.Disconnect();
  hold_ = nullptr;
  return std::exchange(id_, {});
}

}  // namespace attnd
