#include "client/cpp/connection.h"

#include <arpa/inet.h>

#include <algorithm>
#include <chrono>
#include <memory>
#include <string>
#include <thread>
#include <utility>

#include "absl/base/call_once.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "absl/time/clock.h"
#include "client/cpp/timeout.h"
#include "grpcpp/channel.h"
#include "grpcpp/client_context.h"
#include "grpcpp/completion_queue.h"
#include "grpcpp/create_channel.h"
#include "grpcpp/impl/client_unary_call.h"
#include "grpcpp/impl/rpc_method.h"
#include "grpcpp/security/credentials.h"
#include "grpcpp/support/async_stream.h"
#include "grpcpp/support/sync_stream.h"
#include "kernels/status_macros.h"
#include "proto/wire/linger.h"
#include "proto/wire/slices.h"
#include "proto/wire/status.h"
#include "proto/wire/transport.h"

namespace attnd {
namespace {

using grpc::ByteBuffer;
using grpc::internal::RpcMethod;

bool IsUnixAddress(const std::string& address) {
  return absl::StartsWith(address, "unix:") || absl::StartsWith(address, "unix-abstract:");
}

// Whoever cancels a call here has no use for its status. A server that is stopping cancels the
// calls that it has yet to take up. A proxy that loses its server ends or resets the call with no
// status, for which gRPC makes one up. The server's own all have details.
absl::Status StatusOf(const grpc::Status& status) {
  const grpc::StatusCode code = status.error_code();
  if (code == grpc::StatusCode::CANCELLED) {
    return absl::UnavailableError("The server cancelled the call. It may be stopping.");
  }
  if (status.error_details().empty() &&
      (code == grpc::StatusCode::UNKNOWN || code == grpc::StatusCode::INTERNAL)) {
    return absl::UnavailableError(
        absl::StrCat("The call was cut off. (", status.error_message(), ")"));
  }
  return wire::FromGrpc(status);
}

// gRPC 1.51 reads its connections only while a call waits, and else every five seconds. An idle
// client would be that late in noticing that its server has gone, and would hold up one that is
// stopping. This thread never blocks inside gRPC, where it would come between calls and their
// replies.
void PollIdleConnections() {
  constexpr absl::Duration kPeriod = absl::Milliseconds(100);
  constexpr int kPollsEachPeriod = 16;  // One poll serves one connection.
  std::thread([kPeriod] {
    grpc::CompletionQueue empty;
    for (void* tag = nullptr;; absl::SleepFor(kPeriod)) {
      bool ok = false;
      for (int i = 0; i < kPollsEachPeriod; ++i) {
        empty.AsyncNext(&tag, &ok, gpr_inf_past(GPR_CLOCK_MONOTONIC));
      }
    }
  }).detach();
}

// A call fails at once on a channel that is waiting to try again. This gives the next try a moment.
grpc::Channel* OnceReconnected(grpc::Channel& channel) {
  if (channel.GetState(/*try_to_connect=*/false) == GRPC_CHANNEL_TRANSIENT_FAILURE) {
    channel.WaitForConnected(std::chrono::system_clock::now() + std::chrono::milliseconds(100));
  }
  return &channel;
}

std::shared_ptr<grpc::Channel> OpenChannel(const std::string& address,
                                           const Credentials& credentials) {
  wire::KeepGrpcRunning();
  static absl::once_flag once;
  absl::call_once(once, PollIdleConnections);
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(wire::kMaxMessageBytes);
  arguments.SetMaxSendMessageSize(wire::kMaxMessageBytes);
  for (const auto& [name, value] : wire::ChannelSettings()) arguments.SetInt(name, value);
  // A connection of its own, so that one client's large message doesn't hold up another's.
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  // By default a channel would leave a restarted server alone for up to two minutes.
  arguments.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 100);
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 1000);
  // gRPC's own retries would keep a copy of each request.
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  if (IsLocalAddress(address)) arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  const auto& [token, uses_tls, ca, cert, key] = credentials;
  return grpc::CreateCustomChannel(address,
                                   uses_tls && !IsUnixAddress(address)
                                       ? grpc::SslCredentials({ca, key, cert})
                                       : grpc::InsecureChannelCredentials(),
                                   arguments);
}

}  // namespace

bool IsLocalAddress(const std::string& address) {
  if (IsUnixAddress(address)) return true;
  absl::string_view rest = address;
  for (const char* scheme : {"dns:///", "dns:", "ipv4:", "ipv6:"}) {
    absl::ConsumePrefix(&rest, scheme);
  }
  const char end = absl::ConsumePrefix(&rest, "[") ? ']' : ':';
  const std::string host = absl::AsciiStrToLower(rest.substr(0, rest.find(end)));

  if (in_addr v4{}; inet_pton(AF_INET, host.c_str(), &v4) == 1) {
    return ntohl(v4.s_addr) >> 24 == IN_LOOPBACKNET || v4.s_addr == INADDR_ANY;
  }
  return host == "localhost" || absl::EndsWith(host, ".localhost") || host == "::1" || host == "::";
}

std::string ReplicaOf(const std::string& id) {
  const size_t dot = id.find('.');
  if (dot == std::string::npos) return "";
  const std::string replica = id.substr(0, dot);
  return std::ranges::all_of(replica, absl::ascii_isgraph) ? replica : "";
}

Connection::Connection(std::string address, Credentials credentials, std::string replica,
                       absl::Duration timeout)
    : address_(std::move(address)),
      credentials_(std::move(credentials)),
      replica_(std::move(replica)),
      timeout_(timeout),
      channel_(OpenChannel(address_, credentials_)) {}

void Connection::AddMetadata(grpc::ClientContext& context, const std::string& replica) const {
  const std::string& token = credentials_.token;
  const std::string& named = replica.empty() ? replica_ : replica;
  if (!token.empty()) context.AddMetadata(wire::kAuthorizationMetadata, wire::kBearer + token);
  if (!named.empty()) context.AddMetadata(wire::kReplicaMetadata, named);
}

void Connection::Configure(grpc::ClientContext& context, const CallOptions& options) const {
  AddMetadata(context, options.replica);
  const absl::Duration timeout = std::min({options.timeout, timeout_, ScopedTimeout::TimeLeft()});
  if (timeout != absl::InfiniteDuration()) {
    context.set_deadline(std::chrono::system_clock::now() + absl::ToChronoMicroseconds(timeout));
  }
}

absl::Status Connection::Call(const char* method, const google::protobuf::Message& request,
                              google::protobuf::Message& response,
                              const CallOptions& options) const {
  ATTND_ASSIGN_OR_RETURN(const absl::Cord sent, wire::Encode(request, options.request_payloads));
  grpc::ClientContext context;
  Configure(context, options);
  ByteBuffer received;
  const auto call = [&] {
    return StatusOf(grpc::internal::BlockingUnaryCall<ByteBuffer, ByteBuffer>(
        OnceReconnected(*channel_), RpcMethod(method, RpcMethod::NORMAL_RPC), &context,
        wire::ToSlices(sent), &received));
  };
  ATTND_RETURN_IF_ERROR(
      options.cancellation == nullptr
          ? call()
          : options.cancellation->Interruptibly(call, [&context] { context.TryCancel(); }));
  return wire::Decode(wire::TakeSlices(received), response, options.reply_payloads);
}

struct MessageStream::State {
  grpc::ClientContext context;
  std::unique_ptr<grpc::ClientReaderWriter<ByteBuffer, ByteBuffer>> stream;  // Null once finished.
};

MessageStream::MessageStream(const Connection& connection, const char* method,
                             const std::string& replica)
    : state_(std::make_unique<State>()) {
  connection.Configure(state_->context, {.replica = replica});
  state_->stream.reset(grpc::internal::ClientReaderWriterFactory<ByteBuffer, ByteBuffer>::Create(
      OnceReconnected(*connection.channel_), RpcMethod(method, RpcMethod::BIDI_STREAMING),
      &state_->context));
}

MessageStream::~MessageStream() {
  if (state_->stream == nullptr) return;
  state_->context.TryCancel();
  state_->stream->Finish();
}

absl::StatusOr<absl::Cord> MessageStream::Exchange(const absl::Cord& request) {
  ATTND_RETURN_IF_ERROR(Write(request));
  ATTND_ASSIGN_OR_RETURN(std::optional<absl::Cord> reply, Read());
  if (!reply) return absl::UnavailableError("The server ended the stream.");
  return *std::move(reply);
}

absl::Status MessageStream::Write(const absl::Cord& request) {
  if (state_->stream != nullptr && state_->stream->Write(wire::ToSlices(request)))
    return absl::OkStatus();
  ATTND_RETURN_IF_ERROR(Finish());
  return absl::UnavailableError("The server ended the stream.");
}

void MessageStream::EndWriting() {
  if (state_->stream != nullptr) state_->stream->WritesDone();
}

absl::StatusOr<std::optional<absl::Cord>> MessageStream::Read() {
  if (ByteBuffer received; state_->stream != nullptr && state_->stream->Read(&received)) {
    return wire::TakeSlices(received);
  }
  ATTND_RETURN_IF_ERROR(Finish());
  return std::nullopt;
}

absl::Status MessageStream::Finish() {
  if (state_->stream == nullptr) return absl::FailedPreconditionError("The stream has ended.");
  return StatusOf(std::exchange(state_->stream, nullptr)->Finish());
}

// Each of gRPC's operations has one of the flags as its tag, which is set while it is under way.
struct ExchangeStream::State {
  ~State() {
    while (writing || reading || finishing) TakeEvent(gpr_inf_future(GPR_CLOCK_MONOTONIC));
    queue.Shutdown();
  }

  static void* Begin(bool& operation) { return &(operation = true); }

  // Notes the end of one operation. False if none has ended by the deadline.
  bool TakeEvent(gpr_timespec deadline) {
    void* tag = nullptr;
    bool ok = false;
    if (queue.AsyncNext(&tag, &ok, deadline) != grpc::CompletionQueue::GOT_EVENT) return false;
    *static_cast<bool*>(tag) = false;
    if (tag == &reading && !ok) {
      has_ended = true;
      stream->Finish(&status, Begin(finishing));
    }
    return true;
  }

  // A stream that has ended may have a write that waits for a server that reads nothing.
  bool HasOutcome() const { return has_ended ? !finishing : !reading && !writing; }

  bool AwaitOutcome(gpr_timespec deadline) {
    while (!HasOutcome() && TakeEvent(deadline)) {
    }
    return HasOutcome();
  }

  grpc::CompletionQueue queue;
  grpc::ClientContext context;
  std::unique_ptr<grpc::ClientAsyncReaderWriter<ByteBuffer, ByteBuffer>> stream;
  bool writing = false;
  bool reading = false;  // Also between exchanges, so that the stream's end is noticed.
  bool finishing = false;
  bool has_sent = false;
  bool has_ended = false;
  ByteBuffer reply;
  grpc::Status status;
};

ExchangeStream::ExchangeStream(const Connection& connection, const char* method,
                               const std::string& replica)
    : state_(std::make_unique<State>()) {
  State& state = *state_;
  connection.AddMetadata(state.context, replica);
  // The metadata goes with the first request, so starting the call is no operation of its own.
  state.context.set_initial_metadata_corked(true);
  state.stream.reset(grpc::internal::ClientAsyncReaderWriterFactory<ByteBuffer, ByteBuffer>::Create(
      OnceReconnected(*connection.channel_), &state.queue,
      RpcMethod(method, RpcMethod::BIDI_STREAMING), &state.context, /*start=*/true,
      /*tag=*/nullptr));
}

ExchangeStream::~ExchangeStream() {
  Cancel();
  // gRPC ends a write only when the socket has taken it, or has failed.
  if (state_->writing) std::thread([state = std::move(state_)] {}).detach();
}

bool ExchangeStream::HasEnded() {
  if (state_->reading) state_->TakeEvent(gpr_inf_past(GPR_CLOCK_MONOTONIC));
  return state_->has_sent && !state_->reading;
}

void ExchangeStream::Send(const absl::Cord& request) {
  State& state = *state_;
  state.stream->Write(wire::ToSlices(request), State::Begin(state.writing));
  if (!std::exchange(state.has_sent, true)) {
    state.stream->Read(&state.reply, State::Begin(state.reading));
  }
}

std::optional<absl::StatusOr<absl::Cord>> ExchangeStream::Receive(absl::Duration patience,
                                                                  bool lingers) {
  State& state = *state_;
  const gpr_timespec deadline =
      patience == absl::InfiniteDuration()
          ? gpr_inf_future(GPR_CLOCK_MONOTONIC)
          : gpr_time_add(gpr_now(GPR_CLOCK_MONOTONIC),
                         gpr_time_from_micros(absl::ToInt64Microseconds(patience), GPR_TIMESPAN));
  if (lingers) {
    wire::Linger([&state] { return state.AwaitOutcome(gpr_inf_past(GPR_CLOCK_MONOTONIC)); });
  }
  if (!state.AwaitOutcome(deadline)) return std::nullopt;
  if (state.has_ended) {
    return state.status.ok() ? absl::UnavailableError("The server ended the stream.")
                             : StatusOf(state.status);
  }
  absl::Cord reply = wire::TakeSlices(state.reply);
  state.stream->Read(&state.reply, State::Begin(state.reading));
  return reply;
}

void ExchangeStream::Cancel() { state_->context.TryCancel(); }

}  // namespace attnd
