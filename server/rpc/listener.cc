#include "server/rpc/listener.h"

#include <chrono>
#include <memory>
#include <utility>
#include <vector>

#include "absl/base/call_once.h"
#include "absl/memory/memory.h"
#include "grpcpp/ext/proto_server_reflection_plugin.h"
#include "grpcpp/health_check_service_interface.h"
#include "grpcpp/resource_quota.h"
#include "grpcpp/security/server_credentials.h"
#include "grpcpp/server.h"
#include "grpcpp/server_builder.h"
#include "kernels/refuse.h"
#include "kernels/status_macros.h"
#include "proto/wire/transport.h"
#include "server/rpc/local_listener.h"
#include "server/rpc/service.h"

namespace attnd::rpc {
namespace {

// The threads that wait for new calls. With gRPC's default of two, calls that come and go together
// would each start a thread.
constexpr int kMostIdleThreads = 16;

void EnableHealthAndReflection() {
  static absl::once_flag once;
  absl::call_once(once, [] {
    grpc::EnableDefaultHealthCheckService(true);
    grpc::reflection::InitProtoReflectionServerBuilderPlugin();
  });
}

void SetTransport(grpc::ServerBuilder& builder) {
  builder.SetMaxReceiveMessageSize(wire::kMaxMessageBytes);
  builder.SetMaxSendMessageSize(wire::kMaxMessageBytes);
  // Two servers on one port would each get some of a client's connections, and lack its sessions.
  builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
  for (const auto& [name, value] : wire::ChannelSettings()) builder.AddChannelArgument(name, value);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_PERMIT_WITHOUT_CALLS, 1);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS,
                             wire::kMinPingIntervalMs);
}

// The engine counts a request only once it has arrived whole. The quota bounds those on their way.
void SetQuota(grpc::ServerBuilder& builder, int max_calls, const MemoryPlan& memory) {
  grpc::ResourceQuota quota("attnd");
  quota.SetMaxThreads(max_calls + 1);  // One more waits for the next call.
  quota.Resize(memory.request_bytes);
  builder.SetResourceQuota(quota);
  builder.SetSyncServerOption(grpc::ServerBuilder::MAX_POLLERS, kMostIdleThreads);
}

absl::StatusOr<std::shared_ptr<grpc::ServerCredentials>> TcpCredentials(
    const ServerSecurity& security) {
  const auto& [token_file, cert, key, client_ca, allow_unauthenticated] = security;
  if (cert.empty() && key.empty() && client_ca.empty()) return grpc::InsecureServerCredentials();
  if (cert.empty() || key.empty()) return Refuse("TLS needs both --tls-cert and --tls-key.");
  grpc::SslServerCredentialsOptions tls(
      client_ca.empty() ? GRPC_SSL_DONT_REQUEST_CLIENT_CERTIFICATE
                        : GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY);
  auto& own = tls.pem_key_cert_pairs.emplace_back();
  ATTND_ASSIGN_OR_RETURN(own.cert_chain, wire::ReadPem(cert));
  ATTND_ASSIGN_OR_RETURN(own.private_key, wire::ReadPem(key));
  ATTND_ASSIGN_OR_RETURN(tls.pem_root_certs, wire::ReadPem(client_ca));
  return grpc::SslServerCredentials(tls);
}

}  // namespace

Listener::Listener() = default;
Listener::~Listener() = default;

absl::StatusOr<std::unique_ptr<Listener>> Listener::Start(std::vector<Address> addresses,
                                                          int max_calls, int max_local,
                                                          const ServerSecurity& security,
                                                          Engine& engine, Metrics& metrics) {
  wire::KeepGrpcRunning();
  EnableHealthAndReflection();
  auto listener = absl::WrapUnique(new Listener());
  listener->addresses_ = std::move(addresses);
  ATTND_ASSIGN_OR_RETURN(const auto tcp_credentials, TcpCredentials(security));
  ATTND_ASSIGN_OR_RETURN(Keyring keyring, Keyring::Load(security.token_file));
  listener->host_ = std::make_unique<Host>(Host{engine, metrics, std::move(keyring)});
  if (max_local > 0) {
    ATTND_ASSIGN_OR_RETURN(listener->local_,
                           LocalListener::Start(listener->addresses_, max_local, *listener->host_));
  }
  listener->service_ = MakeService(*listener->host_);

  grpc::ServerBuilder builder;
  SetTransport(builder);
  SetQuota(builder, max_calls, engine.memory());
  builder.RegisterService(listener->service_.get());
  for (Address& address : listener->addresses_) {
    builder.AddListeningPort(
        address.ToString(), address.is_unix() ? grpc::InsecureServerCredentials() : tcp_credentials,
        &address.port);
  }
  listener->server_ = builder.BuildAndStart();
  if (listener->server_ == nullptr) {
    return absl::FailedPreconditionError(
        "Cannot listen on every --listen address. gRPC's message above says why.");
  }
  listener->server_->GetHealthCheckService()->SetServingStatus(wire::kServiceName, true);
  return listener;
}

void Listener::ReportNotServing() { server_->GetHealthCheckService()->Shutdown(); }

void Listener::Shutdown(absl::Duration patience) {
  const absl::Time deadline = SteadyNow() + patience;
  if (local_ != nullptr) local_->StopAccepting();
  server_->Shutdown(std::chrono::system_clock::now() + absl::ToChronoMicroseconds(patience));
  if (local_ != nullptr) local_->Drain(deadline - SteadyNow());
}

}  // namespace attnd::rpc
