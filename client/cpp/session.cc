#include "client/cpp/session.h"

#include <algorithm>
#include <cstddef>
#include <iterator>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "attnd/v1/attention_service.pb.h"
#include "kernels/refuse.h"
#include "kernels/status_macros.h"
#include "proto/wire/status.h"
#include "proto/wire/tensor.h"
#include "proto/wire/transport.h"

namespace attnd {
namespace {

// A destructor must not hang on a server that has gone. The session will expire in any case.
constexpr absl::Duration kCloseTimeout = absl::Seconds(10);

void PutInputs(const StepInputs& inputs, v1::StepRequest& step) {
  if (inputs.q) *step.mutable_q() = wire::ToProto(*inputs.q);
  if (inputs.k) *step.mutable_k() = wire::ToProto(*inputs.k);
  if (inputs.v) *step.mutable_v() = wire::ToProto(*inputs.v);
  if (inputs.g) *step.mutable_g() = wire::ToProto(*inputs.g);
  if (inputs.beta) *step.mutable_beta() = wire::ToProto(*inputs.beta);
  if (inputs.initial_state) *step.mutable_initial_state() = wire::ToProto(*inputs.initial_state);
  if (inputs.sink_k) *step.mutable_sink_k() = wire::ToProto(*inputs.sink_k);
  if (inputs.op) *step.mutable_op() = *inputs.op;
  step.set_return_lse(inputs.return_lse);
  step.set_return_state(inputs.return_state);
}

// If the shapes are wrong, the server says how.
int64_t TokensOf(const StepInputs& inputs) {
  const std::optional<TensorView>& tensor = inputs.q ? inputs.q : inputs.k;
  return tensor && tensor->shape.size() > 1 ? tensor->shape[1] : 0;
}

}  // namespace

std::string ReplicaOf(const std::string& session_id) {
  const size_t dot = session_id.find('.');
  if (dot == std::string::npos) return "";
  const std::string replica = session_id.substr(0, dot);
  return std::ranges::all_of(replica, absl::ascii_isgraph) ? replica : "";
}

StepStream::StepStream(std::shared_ptr<const Connection> connection)
    : connection_(std::move(connection)) {}

absl::StatusOr<AttentionResult> StepStream::Step(int32_t layer, absl::Span<const SessionStep> parts,
                                                 const StepInputs& inputs) {
  if (parts.empty()) return Refuse("A step needs at least one session.");
  v1::StreamStepsRequest request;
  v1::StepRequest& step = *request.mutable_step();
  step.set_layer(layer);
  for (const auto& [session, tokens, placement] : parts) {
    if (session == nullptr || session->id_.empty()) {
      return absl::FailedPreconditionError("The session is closed.");
    }
    if (layer < 0 || layer >= std::ssize(session->layers_)) {
      return Refuse("layer is ", layer, ", but session ", session->id_, " has layers 0 to ",
                    session->layers_.size() - 1, ".");
    }
    const Session::Progress& progress = session->layers_[layer];
    v1::StepEntry& entry = *step.add_entries();
    entry.set_session_id(session->id_);
    entry.set_position(placement == Placement::kAppend ? progress.length : progress.previous_start);
    entry.set_tokens(tokens);
    entry.set_serial(++session->serial_);
  }
  PutInputs(inputs, step);

  if (std::string replica = ReplicaOf(parts.front().session->id_);
      stream_ == nullptr || replica != replica_) {
    replica_ = std::move(replica);
    stream_ = std::make_unique<MessageStream>(*connection_, wire::kStreamSteps,
                                              CallOptions{.replica = replica_});
  }
  v1::StreamStepsResponse response;
  if (absl::Status broken = stream_->Exchange(request, response); !broken.ok()) {
    stream_ = nullptr;
    return broken;
  }
  if (!response.has_step()) return wire::FromRefusal(response.refusal());

  for (int i = 0; inputs.k && i < step.entries_size(); ++i) {
    const v1::StepEntry& entry = step.entries(i);
    Session::Progress& progress = parts[i].session->layers_[layer];
    if (entry.tokens() == 0 && entry.position() == progress.length) continue;
    progress = {.length = entry.position() + entry.tokens(), .previous_start = entry.position()};
  }
  return wire::TakeResult(*response.mutable_step()->mutable_outputs(), response.step().times());
}

Session::Session(std::shared_ptr<const Connection> connection, std::string id,
                 std::vector<Progress> layers, uint64_t serial)
    : id_(std::move(id)),
      layers_(std::move(layers)),
      serial_(serial),
      stream_(std::move(connection)) {}

Session::Session(Session&& other) noexcept
    : id_(std::exchange(other.id_, {})),
      layers_(std::move(other.layers_)),
      serial_(other.serial_),
      stream_(std::move(other.stream_)) {}

Session& Session::operator=(Session&& other) noexcept {
  if (this == &other) return *this;
  Close().IgnoreError();
  id_ = std::exchange(other.id_, {});
  layers_ = std::move(other.layers_);
  serial_ = other.serial_;
  stream_ = std::move(other.stream_);
  return *this;
}

Session::~Session() { Close().IgnoreError(); }

absl::StatusOr<AttentionResult> Session::Append(int32_t layer, const StepInputs& inputs) {
  return stream_.Step(layer, {{this, TokensOf(inputs), Placement::kAppend}}, inputs);
}

absl::StatusOr<AttentionResult> Session::Replace(int32_t layer, const StepInputs& inputs) {
  return stream_.Step(layer, {{this, TokensOf(inputs), Placement::kReplace}}, inputs);
}

absl::Status Session::Close() {
  if (id_.empty()) return absl::OkStatus();
  const CallOptions options{.replica = ReplicaOf(id_), .timeout = kCloseTimeout};
  v1::DeleteSessionRequest request;
  request.add_session_ids(Release());
  v1::DeleteSessionResponse response;
  return stream_.connection_->Call(wire::kDeleteSession, request, response, options);
}

std::string Session::Release() {
  stream_.stream_ = nullptr;
  return std::exchange(id_, {});
}

}  // namespace attnd
