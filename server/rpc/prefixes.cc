// The handlers of the methods that keep, find and forget prefixes.

#include <optional>

#include "kernels/status_macros.h"
#include "server/rpc/convert.h"
#include "server/rpc/handlers.h"

namespace attnd::rpc {

absl::StatusOr<v1::KeepPrefixResponse> Handle(const v1::KeepPrefixRequest& request, Call& call) {
  absl::Cord hashes = call.request_payloads.Of(request.hashes());
  ATTND_ASSIGN_OR_RETURN(const bool is_kept,
                         call.host.engine.sessions().KeepPrefix(
                             {.session_id = request.session_id(),
                              .versions = FromProto(request.versions()),
                              .hashes = hashes.Flatten(),
                              .client_state = call.request_payloads.Of(request.client_state()),
                              .only_whole = request.only_whole()}));
  v1::KeepPrefixResponse response;
  response.set_kept(is_kept);
  return response;
}

absl::StatusOr<v1::FindPrefixResponse> Handle(const v1::FindPrefixRequest& request, Call& call) {
  ATTND_ASSIGN_OR_RETURN(const std::optional<absl::Duration> ttl,
                         TtlOf(request.has_ttl(), request.ttl()));
  ATTND_RETURN_IF_ERROR(call.caller.token.quota.CheckTtl(ttl));
  absl::Cord hashes = call.request_payloads.Of(request.hashes());
  SessionStore& store = call.host.engine.sessions();
  ATTND_ASSIGN_OR_RETURN(const std::optional<SessionInfo> found,
                         store.FindPrefix(hashes.Flatten(), ttl, call.caller.owner));
  v1::FindPrefixResponse response;
  if (!found) return response;
  ATTND_RETURN_IF_ERROR(UndoIfAbandoned(call, store, {found->id}));
  *response.mutable_session() = ToProtoWithState(*found, call.reply_payloads);
  return response;
}

absl::StatusOr<v1::ForgetPrefixesResponse> Handle(const v1::ForgetPrefixesRequest& /*request*/,
                                                  Call& call) {
  call.host.engine.sessions().ForgetPrefixes(call.caller.owner);
  return v1::ForgetPrefixesResponse();
}

}  // namespace attnd::rpc
