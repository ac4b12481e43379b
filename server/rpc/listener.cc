#include "server/rpc/listener.h"

#include <unistd.h>

#include <algorithm>
#include <memory>
#include <utility>
#include <vector>

#include "absl/memory/memory.h"
#include "common/text.h"
#include "kernels/status_macros.h"
#include "server/peer_user.h"
#include "server/rpc/grpc_server.h"
#include "server/rpc/local_listener.h"
#include "server/rpc/service.h"
#include "server/rpc/unread_replies.h"

namespace attnd::rpc {
namespace {

// A refusal holds its thread for a moment, and its request only as far as gRPC reads ahead.
constexpr GrpcServer::Limits kLimitsForOtherUsers = {.calls = 64, .request_bytes = 64 * kMiB};

}  // namespace

Listener::Listener() = default;
Listener::~Listener() = default;

absl::StatusOr<std::unique_ptr<Listener>> Listener::Start(std::vector<Address> addresses,
                                                          int max_calls, int max_local,
                                                          const ServerSecurity& security,
                                                          Engine& engine, Metrics& metrics,
                                                          const Log* log) {
  auto listener = absl::WrapUnique(new Listener());
  Listener& self = *listener;
  self.addresses_ = std::move(addresses);
  ATTND_ASSIGN_OR_RETURN(Keyring keyring, Keyring::Load(security.token_file));
  if (!security.token_file.empty()) engine.sessions().OpenAccounts(keyring.Owners());
  self.host_ = std::make_unique<Host>(Host{engine, metrics, std::move(keyring), log});
  self.unread_ = std::make_unique<UnreadReplies>(engine);
  ATTND_ASSIGN_OR_RETURN(
      self.server_, GrpcServer::Start(MakeService(*self.host_, *self.unread_, max_calls), security,
                                      {max_calls, engine.memory().request_bytes}));
  if (security.admits_by_user() && !std::ranges::all_of(self.addresses_, &Address::is_unix)) {
    ATTND_ASSIGN_OR_RETURN(
        self.for_other_users_,
        GrpcServer::Start(MakeService(*self.host_, *self.unread_, kLimitsForOtherUsers.calls,
                                      RefusalOfOtherUsers()),
                          security, kLimitsForOtherUsers));
  }
  for (Address& address : self.addresses_) ATTND_RETURN_IF_ERROR(self.Bind(address));
  if (max_local > 0) {
    ATTND_ASSIGN_OR_RETURN(
        self.local_, LocalListener::Start(self.addresses_, max_local, *self.host_, *self.unread_));
  }
  ATTND_RETURN_IF_ERROR(self.tcp_.Start(
      Acceptor::kFilesLeftByClients,
      [&self](FileDescriptor connection) { self.ServeTcp(std::move(connection)); }));
  ATTND_RETURN_IF_ERROR(self.unix_.Start(
      Acceptor::kFilesLeftByClients,
      [&self](FileDescriptor connection) { self.server_->ServeUnix(std::move(connection)); }));
  return listener;
}

absl::Status Listener::Bind(Address& address) {
  // As in any gRPC server, this stands for IPv6's addresses too, where the machine has those.
  if (Address both{"[::]", address.port}; address.host == "0.0.0.0" && tcp_.Listen(both).ok()) {
    address.port = both.port;
    return absl::OkStatus();
  }
  return (address.is_unix() ? unix_ : tcp_).Listen(address);
}

void Listener::ServeTcp(FileDescriptor connection) {
  if (for_other_users_ == nullptr) return server_->ServeTcp(std::move(connection));
  const absl::StatusOr<uid_t> user = PeerUserOf(connection.get());
  if (absl::IsResourceExhausted(user.status())) return;  // Its client will connect again.
  const bool is_admitted = user.ok() && (*user == geteuid() || *user == 0);
  (is_admitted ? server_ : for_other_users_)->ServeTcp(std::move(connection));
}

void Listener::ReportNotServing() {
  server_->ReportNotServing();
  if (for_other_users_ != nullptr) for_other_users_->ReportNotServing();
}

void Listener::StopAccepting() {
  if (local_ != nullptr) local_->StopAccepting();
  tcp_.Stop();
  unix_.Stop();
}

void Listener::Shutdown(absl::Duration patience) {
  const absl::Time deadline = SteadyNow() + patience;
  StopAccepting();
  server_->Shutdown(patience);
  if (for_other_users_ != nullptr) for_other_users_->Shutdown(absl::ZeroDuration());
  if (local_ != nullptr) local_->Drain(deadline - SteadyNow());
}

}  // namespace attnd::rpc
