#include "server/rpc/handlers.h"

#include <algorithm>
#include <iterator>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "common/version.h"
#include "kernels/check/refuse.h"
#include "kernels/status_macros.h"
#include "proto/wire/tensor.h"
#include "proto/wire/transport.h"
#include "server/rpc/check_request.h"
#include "server/rpc/convert.h"
#include "server/rpc/snapshot.h"
#include "server/state/clock.h"

namespace attnd::rpc {
namespace {

constexpr int32_t kLargestPage = 1000;

// Runs one of the engine's calls, and adds the time that decoding took to its own.
template <typename Response, typename Proto, typename Method>
absl::StatusOr<Response> Attend(const Proto& proto, Method method, Call& call) {
  ATTND_ASSIGN_OR_RETURN(auto request, FromProto(proto, call.request_payloads));
  request.is_abandoned = call.is_abandoned;
  const double decoding = absl::ToDoubleSeconds(SteadyNow() - call.received);
  ATTND_ASSIGN_OR_RETURN(AttentionResult result, (call.host.engine.*method)(std::move(request)));
  result.times.receive += decoding;
  result.times.total += decoding;
  call.host.metrics.ObserveStages(result.times);
  return ResponseOf<Response>(result, call.reply_payloads);
}

}  // namespace

absl::StatusOr<DetachedSession> FreezeForExport(const absl::Cord& bytes, const Host& host,
                                                const Caller& caller) {
  v1::ExportSessionRequest request;
  ATTND_RETURN_IF_ERROR(wire::Decode(bytes, request));
  ATTND_RETURN_IF_ERROR(CheckRequest(request, caller, host.replica()));
  ATTND_RETURN_IF_ERROR(CheckClientStateSize(request.client_state().size()));
  const Versions versions = FromProto(request.versions());
  const bool is_strict = !request.only_if_recovered();
  ATTND_ASSIGN_OR_RETURN(
      DetachedSession frozen,
      host.engine.Freeze(request.session_id(), is_strict ? versions : Versions()));
  for (size_t i = 0; i < std::min(versions.size(), frozen->layers.size()); ++i) {
    const Layer& layer = frozen->layers[i];
    if (!layer.last_change().is_recovered) continue;
    const absl::Status same = layer.CheckVersion(versions[i]);
    if (!same.ok()) return InSession(same, *frozen, static_cast<int32_t>(i));
  }
  if (request.has_client_state()) frozen->client_state = request.client_state();
  return frozen;
}

absl::StatusOr<v1::ImportSessionResponse> Import(ByteSource source, const Host& host,
                                                 const Caller& caller) {
  ATTND_ASSIGN_OR_RETURN(const std::string id, NewId(host.replica(), caller.owner));
  ATTND_ASSIGN_OR_RETURN(const DetachedSession read, ImportSnapshot(host.engine, source));
  ATTND_ASSIGN_OR_RETURN(const SessionInfo session, host.engine.sessions().Adopt(*read, id));
  ATTND_RETURN_IF_ERROR(host.engine.CheckOpen());  // Or else a save may have missed it.
  v1::ImportSessionResponse response;
  *response.mutable_session() = ToProto(session);
  return response;
}

absl::StatusOr<v1::ForwardResponse> Handle(const v1::ForwardRequest& request, Call& call) {
  return Attend<v1::ForwardResponse>(request, &Engine::Forward, call);
}

absl::StatusOr<v1::BackwardResponse> Handle(const v1::BackwardRequest& request, Call& call) {
  return Attend<v1::BackwardResponse>(request, &Engine::Backward, call);
}

absl::StatusOr<v1::StepResponse> Handle(const v1::StepRequest& request, Call& call) {
  return Attend<v1::StepResponse>(request, &Engine::Step, call);
}

absl::StatusOr<v1::StreamStepsResponse> Handle(const v1::StreamStepsRequest& request, Call& call) {
  v1::StreamStepsResponse response;
  ATTND_ASSIGN_OR_RETURN(*response.mutable_step(), Handle(request.step(), call));
  return response;
}

absl::StatusOr<v1::CreateSessionResponse> Handle(const v1::CreateSessionRequest& request,
                                                 Call& call) {
  std::vector<LayerSpec> layers;
  for (const v1::LayerSpec& proto : request.layers()) {
    const absl::StatusOr<LayerSpec> spec = FromProto(proto);
    if (!spec.ok()) return Refuse("Layer ", layers.size(), ": ", spec.status().message());
    layers.push_back(*spec);
  }
  ATTND_ASSIGN_OR_RETURN(const std::optional<absl::Duration> ttl,
                         TtlOf(request.has_ttl(), request.ttl()));
  ATTND_ASSIGN_OR_RETURN(
      const SessionInfo session,
      call.host.engine.sessions().Create(
          layers, ttl, call.request_payloads.Of(request.client_state()), call.caller.owner));
  ATTND_RETURN_IF_ERROR(UndoIfAbandoned(call, call.host.engine.sessions(), {session.id}));
  v1::CreateSessionResponse response;
  *response.mutable_session() = ToProto(session);
  return response;
}

absl::StatusOr<v1::GetSessionResponse> Handle(const v1::GetSessionRequest& request, Call& call) {
  ATTND_ASSIGN_OR_RETURN(const SessionInfo session,
                         call.host.engine.sessions().Get(request.session_id()));
  v1::GetSessionResponse response;
  *response.mutable_session() = ToProtoWithState(session, call.reply_payloads);
  return response;
}

absl::StatusOr<v1::ListSessionsResponse> Handle(const v1::ListSessionsRequest& request,
                                                Call& call) {
  if (request.page_size() < 0) {
    return Refuse("page_size is ", request.page_size(), ", but must not be negative.");
  }
  const int32_t size =
      request.page_size() == 0 ? kLargestPage : std::min(request.page_size(), kLargestPage);
  // One more than a page says whether there is another. Its token is the last id of this one.
  std::vector<SessionInfo> sessions =
      call.host.engine.sessions().List(request.page_token(), size + 1, call.caller.owner);
  v1::ListSessionsResponse response;
  if (std::ssize(sessions) > size) {
    sessions.pop_back();
    response.set_next_page_token(sessions.back().id);
  }
  for (const SessionInfo& session : sessions) *response.add_sessions() = ToProto(session);
  return response;
}

absl::StatusOr<v1::DeleteSessionResponse> Handle(const v1::DeleteSessionRequest& request,
                                                 Call& call) {
  const std::vector<std::string> ids(request.session_ids().begin(), request.session_ids().end());
  ATTND_RETURN_IF_ERROR(call.host.engine.sessions().Delete(ids));
  return v1::DeleteSessionResponse();
}

absl::StatusOr<v1::UpdateSessionResponse> Handle(const v1::UpdateSessionRequest& request,
                                                 Call& call) {
  ATTND_RETURN_IF_ERROR(call.host.engine.sessions().SetClientState(
      request.session_id(), call.request_payloads.Of(request.client_state()),
      FromProto(request.versions())));
  return v1::UpdateSessionResponse();
}

absl::StatusOr<v1::SyncSessionResponse> Handle(const v1::SyncSessionRequest& request, Call& call) {
  ATTND_RETURN_IF_ERROR(
      call.host.engine.sessions().Sync(request.session_id(), FromProto(request.versions())));
  return v1::SyncSessionResponse();
}

absl::StatusOr<v1::ForkSessionResponse> Handle(const v1::ForkSessionRequest& request, Call& call) {
  ATTND_ASSIGN_OR_RETURN(const std::optional<absl::Duration> ttl,
                         TtlOf(request.has_ttl(), request.ttl()));
  const std::vector<std::string> ids(request.session_ids().begin(), request.session_ids().end());
  std::vector<Versions> versions;
  for (const v1::Versions& one : request.versions()) versions.push_back(FromProto(one));
  SessionStore& store = call.host.engine.sessions();
  ATTND_ASSIGN_OR_RETURN(const std::vector<SessionInfo> forks, store.Fork(ids, ttl, versions));
  v1::ForkSessionResponse response;
  std::vector<std::string> made;
  for (const SessionInfo& fork : forks) {
    *response.add_sessions() = ToProto(fork);
    made.push_back(fork.id);
  }
  ATTND_RETURN_IF_ERROR(UndoIfAbandoned(call, store, made));
  return response;
}

absl::StatusOr<v1::TruncateSessionResponse> Handle(const v1::TruncateSessionRequest& request,
                                                   Call& call) {
  std::vector<Truncation> truncations;
  for (const v1::Truncation& one : request.truncations()) {
    truncations.push_back({one.session_id(),
                           {one.layers().begin(), one.layers().end()},
                           one.length(),
                           one.serial(),
                           FromProto(one.versions()),
                           one.writer()});
  }
  ATTND_ASSIGN_OR_RETURN(const uint64_t version, call.host.engine.sessions().Truncate(truncations));
  v1::TruncateSessionResponse response;
  response.set_version(version);
  return response;
}

absl::StatusOr<v1::CreateBufferResponse> Handle(const v1::CreateBufferRequest& request,
                                                Call& call) {
  ATTND_ASSIGN_OR_RETURN(const MemoryKind kind, FromProto(request.location()));
  ATTND_ASSIGN_OR_RETURN(const std::optional<absl::Duration> ttl,
                         TtlOf(request.has_ttl(), request.ttl()));
  ATTND_ASSIGN_OR_RETURN(
      const BufferLease buffer,
      call.host.engine.CreateBuffer(request.size(), kind, ttl, call.caller.owner));
  ATTND_RETURN_IF_ERROR(UndoIfAbandoned(call, call.host.engine.buffers(), {buffer.get().id}));
  v1::CreateBufferResponse response;
  *response.mutable_buffer() = ToProto(buffer.get());
  return response;
}

absl::StatusOr<v1::WriteBufferResponse> Handle(const v1::WriteBufferRequest& request, Call& call) {
  ATTND_RETURN_IF_ERROR(call.host.engine.WriteBuffer({request.buffer_id(), request.offset()},
                                                     call.request_payloads.Of(request.data()),
                                                     request.call_id()));
  return v1::WriteBufferResponse();
}

absl::StatusOr<v1::ReadBufferResponse> Handle(const v1::ReadBufferRequest& request, Call& call) {
  ATTND_ASSIGN_OR_RETURN(absl::Cord bytes, call.host.engine.ReadBuffer(
                                               {request.buffer_id(), request.offset()},
                                               request.size(), call.is_abandoned, call.reply_room));
  v1::ReadBufferResponse response;
  response.set_data(call.reply_payloads.Add(std::move(bytes)));
  return response;
}

absl::StatusOr<v1::DeleteBufferResponse> Handle(const v1::DeleteBufferRequest& request,
                                                Call& call) {
  const std::vector<std::string> ids(request.buffer_ids().begin(), request.buffer_ids().end());
  ATTND_RETURN_IF_ERROR(call.host.engine.buffers().Delete(ids));
  return v1::DeleteBufferResponse();
}

absl::StatusOr<v1::WithdrawCallResponse> Handle(const v1::WithdrawCallRequest& request,
                                                Call& call) {
  ATTND_RETURN_IF_ERROR(
      call.host.engine.WithdrawCall(request.call_id(), request.buffer_id(), call.is_abandoned));
  return v1::WithdrawCallResponse();
}

absl::StatusOr<v1::RenewResponse> Handle(const v1::RenewRequest& request, Call& call) {
  call.host.engine.sessions().Renew(
      std::vector<std::string>(request.session_ids().begin(), request.session_ids().end()));
  call.host.engine.buffers().Renew(
      std::vector<std::string>(request.buffer_ids().begin(), request.buffer_ids().end()));
  return v1::RenewResponse();
}

absl::StatusOr<v1::GetServerInfoResponse> Handle(const v1::GetServerInfoRequest& /*request*/,
                                                 Call& call) {
  Engine& engine = call.host.engine;
  SessionStore& sessions = engine.sessions();
  const StoreUsage usage = sessions.Usage();
  v1::GetServerInfoResponse info;
  info.set_version(Version());
  info.set_replica(sessions.options().replica);
  info.set_device(engine.device().device);
  info.set_device_name(engine.device().name);
  info.set_code_path(engine.device().code_path);
  info.set_pool_bytes(usage.pool_bytes);
  info.set_pool_free_bytes(usage.pool_free_bytes);
  info.set_host_cache_bytes(usage.host_cache_bytes);
  info.set_host_cache_used_bytes(usage.host_cache_used_bytes);
  info.set_state_bytes(usage.state_bytes);
  info.set_state_used_bytes(usage.state_used_bytes);
  info.set_sessions(usage.sessions);
  info.set_prefixes(usage.prefixes);
  info.set_prefix_used_bytes(usage.prefix_used_bytes);
  const BufferUsage buffers = engine.buffers().Usage();
  info.set_buffers(buffers.buffers);
  info.set_device_buffer_bytes(buffers.device_bytes);
  info.set_host_buffer_bytes(buffers.host_bytes);
  info.set_gpu_uuid(engine.device().uuid);
  if (call.host.local_socket) {
    *info.mutable_local_socket() = *call.host.local_socket;
    info.mutable_local_socket()->set_key(call.caller.local_key);
  }

  v1::Limits& limits = *info.mutable_limits();
  limits.set_max_message_bytes(wire::kMaxMessageBytes);
  limits.set_max_call_bytes(engine.memory().max_call_bytes);
  limits.set_max_bytes_in_flight(engine.memory().max_bytes_in_flight);
  limits.set_max_tokens(kMaxTokens);
  limits.set_max_heads(kMaxHeads);
  limits.set_max_dim(kMaxDim);
  limits.set_max_recurrent_dim(kMaxScanDim);
  limits.set_max_layers(kMaxLayers);
  limits.set_max_sessions(sessions.options().max_sessions);
  limits.set_max_session_host_bytes(sessions.options().max_host_bytes);
  limits.set_max_client_state_bytes(kMaxClientStateBytes);
  limits.set_max_forks(kMaxForks);
  limits.set_max_call_work(engine.max_call_work());
  limits.set_max_buffers(engine.buffers().options().max_buffers);
  limits.set_max_device_buffer_bytes(engine.memory().device_buffer_bytes);
  limits.set_max_host_buffer_bytes(engine.memory().host_buffer_bytes);
  return info;
}

}  // namespace attnd::rpc
