#include "server/rpc/handlers.h"

#include <algorithm>
#include <iterator>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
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

bool IsOwn(const std::string& id, const Caller& caller) {
  return caller.owner.empty() || OwnerOf(id) == caller.owner;
}

// The ttl that a request asks for, if it does and its token's quota allows that.
template <typename Request>
absl::StatusOr<std::optional<absl::Duration>> TtlIn(const Request& request, const Call& call) {
  ATTND_ASSIGN_OR_RETURN(const std::optional<absl::Duration> ttl,
                         TtlOf(request.has_ttl(), request.ttl()));
  ATTND_RETURN_IF_ERROR(call.caller.token.quota.CheckTtl(ttl));
  return ttl;
}

template <typename Request>
Labels LabelsIn(const Request& request) {
  return {request.labels().begin(), request.labels().end()};
}

// What a call expects of a session's layers. It is refused if a crash has lost the client_state
// that it has seen.
absl::StatusOr<Versions> VersionsOf(const std::string& id, const v1::Versions& proto,
                                    const Host& host) {
  ATTND_RETURN_IF_ERROR(host.engine.sessions().CheckClientState(id, proto.client_state_serial()));
  return FromProto(proto);
}

}  // namespace

absl::StatusOr<DetachedSession> FreezeForExport(const absl::Cord& bytes, const Host& host,
                                                const Caller& caller) {
  v1::ExportSessionRequest request;
  ATTND_RETURN_IF_ERROR(wire::Decode(bytes, request));
  ATTND_RETURN_IF_ERROR(CheckRequest(request, caller, host.replica()));
  ATTND_RETURN_IF_ERROR(CheckClientStateSize(request.client_state().size()));
  ATTND_ASSIGN_OR_RETURN(const Versions versions,
                         VersionsOf(request.session_id(), request.versions(), host));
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
  ATTND_ASSIGN_OR_RETURN(const DetachedSession read,
                         ImportSnapshot(host.engine, source, caller.owner));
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
  ATTND_ASSIGN_OR_RETURN(const std::optional<absl::Duration> ttl, TtlIn(request, call));
  ATTND_ASSIGN_OR_RETURN(const SessionInfo session,
                         call.host.engine.sessions().Create(
                             layers, ttl, call.request_payloads.Of(request.client_state()),
                             call.caller.owner, LabelsIn(request)));
  ATTND_RETURN_IF_ERROR(UndoIfAbandoned(call, call.host.engine.sessions(), {session.id}));
  v1::CreateSessionResponse response;
  *response.mutable_session() = ToProto(session);
  return response;
}

absl::StatusOr<v1::GetSessionResponse> Handle(const v1::GetSessionRequest& request, Call& call) {
  ATTND_ASSIGN_OR_RETURN(const SessionInfo session,
                         call.host.engine.sessions().Get(request.session_id()));
  v1::GetSessionResponse response;
  // An admin sees what another's session is, but not what it holds.
  const bool is_own = IsOwn(session.id, call.caller);
  *response.mutable_session() =
      is_own ? ToProtoWithState(session, call.reply_payloads) : ToProto(session);
  return response;
}

absl::StatusOr<v1::ListSessionsResponse> Handle(const v1::ListSessionsRequest& request,
                                                Call& call) {
  if (request.page_size() < 0) {
    return Refuse("page_size is ", request.page_size(), ", but must not be negative.");
  }
  const Labels labels = LabelsIn(request);
  ATTND_RETURN_IF_ERROR(CheckLabels(labels));
  const int32_t size =
      request.page_size() == 0 ? kLargestPage : std::min(request.page_size(), kLargestPage);
  // One more than a page says whether there is another. Its token is the last id of this one.
  std::vector<SessionInfo> sessions = call.host.engine.sessions().List(
      request.page_token(), size + 1, call.caller.visible_owner(), labels);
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
  ATTND_ASSIGN_OR_RETURN(
      const uint64_t serial,
      call.host.engine.sessions().SetClientState(
          request.session_id(), call.request_payloads.Of(request.client_state()),
          FromProto(request.versions()), request.versions().client_state_serial()));
  v1::UpdateSessionResponse response;
  response.set_client_state_serial(serial);
  return response;
}

absl::StatusOr<v1::SyncSessionResponse> Handle(const v1::SyncSessionRequest& request, Call& call) {
  ATTND_ASSIGN_OR_RETURN(const Versions versions,
                         VersionsOf(request.session_id(), request.versions(), call.host));
  ATTND_RETURN_IF_ERROR(call.host.engine.sessions().Sync(request.session_id(), versions));
  return v1::SyncSessionResponse();
}

absl::StatusOr<v1::ForkSessionResponse> Handle(const v1::ForkSessionRequest& request, Call& call) {
  ATTND_ASSIGN_OR_RETURN(const std::optional<absl::Duration> ttl, TtlIn(request, call));
  const std::vector<std::string> ids(request.session_ids().begin(), request.session_ids().end());
  std::vector<Versions> versions(request.versions_size());
  for (int i = 0; i < std::min(request.versions_size(), request.session_ids_size()); ++i) {
    ATTND_ASSIGN_OR_RETURN(versions[i], VersionsOf(ids[i], request.versions(i), call.host));
  }
  SessionStore& store = call.host.engine.sessions();
  ATTND_ASSIGN_OR_RETURN(const std::vector<SessionInfo> forks,
                         store.Fork(ids, ttl, versions, LabelsIn(request)));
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
    ATTND_ASSIGN_OR_RETURN(Versions versions,
                           VersionsOf(one.session_id(), one.versions(), call.host));
    truncations.push_back({one.session_id(),
                           {one.layers().begin(), one.layers().end()},
                           one.length(),
                           one.serial(),
                           std::move(versions),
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
  ATTND_ASSIGN_OR_RETURN(const std::optional<absl::Duration> ttl, TtlIn(request, call));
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
  // An admin's client may hold another's session, which must not cost it the renewal of its own.
  const auto own = [&call](const auto& ids) {
    std::vector<std::string> kept(ids.begin(), ids.end());
    std::erase_if(kept, [&call](const std::string& id) { return !IsOwn(id, call.caller); });
    return kept;
  };
  call.host.engine.sessions().Renew(own(request.session_ids()));
  call.host.engine.buffers().Renew(own(request.buffer_ids()));
  return v1::RenewResponse();
}

}  // namespace attnd::rpc
