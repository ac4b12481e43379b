#include "server/rpc/grpc_server.h"

#include <fcntl.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <chrono>
#include <string>
#include <utility>

#include "absl/base/call_once.h"
#include "absl/memory/memory.h"
#include "grpcpp/health_check_service_interface.h"
#include "grpcpp/resource_quota.h"
#include "grpcpp/security/server_credentials.h"
#include "kernels/check/refuse.h"
#include "kernels/status_macros.h"
#include "proto/wire/transport.h"
#include "server/state/ids.h"

namespace attnd::rpc {
namespace {

using Credentials = std::shared_ptr<grpc::ServerCredentials>;

// The threads that wait for new calls. With gRPC's default of two, calls that come and go together
// would each start a thread.
constexpr int kMostIdleThreads = 16;
// Beyond those of the calls that the service counts: for renewals, health, and refusing the others.
constexpr int kSpareThreads = 64;

void SetTransport(grpc::ServerBuilder& builder) {
  builder.SetMaxReceiveMessageSize(wire::kMaxMessageBytes);
  builder.SetMaxSendMessageSize(wire::kMaxMessageBytes);
  for (const auto& [name, value] : wire::ChannelSettings()) builder.AddChannelArgument(name, value);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_PERMIT_WITHOUT_CALLS, 1);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS,
                             wire::kMinPingIntervalMs);
  // A connection that says nothing gives its file back as soon as one that stops answering does.
  builder.AddChannelArgument(GRPC_ARG_SERVER_HANDSHAKE_TIMEOUT_MS, wire::kKeepaliveTimeoutMs);
  // gRPC would unpack a request of any size, for anyone. CallStream does it within limits.
  builder.AddChannelArgument(GRPC_ARG_ENABLE_PER_MESSAGE_DECOMPRESSION, 0);
}

void SetQuota(grpc::ServerBuilder& builder, const GrpcServer::Limits& limits) {
  grpc::ResourceQuota quota;
  quota.SetMaxThreads(limits.calls + kSpareThreads);
  quota.Resize(limits.request_bytes);
  builder.SetResourceQuota(quota);
  builder.SetSyncServerOption(grpc::ServerBuilder::MAX_POLLERS, kMostIdleThreads);
}

// gRPC reports credentials that it can't use only for a socket of its own. This gives it one for a
// moment, with no service of ours behind it.
absl::Status CheckUsable(const Credentials& credentials) {
  ATTND_ASSIGN_OR_RETURN(const std::string name, RandomToken());
  grpc::ServerBuilder builder;
  builder.AddListeningPort("unix-abstract:attnd-tls-" + name, credentials);
  if (builder.BuildAndStart() != nullptr) return absl::OkStatus();
  return Refuse(
      "Cannot use --tls-cert, --tls-key or --tls-client-ca. Is the key the certificate's? gRPC's "
      "message above has more.");
}

absl::StatusOr<Credentials> TcpCredentials(const ServerSecurity& security) {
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
  Credentials credentials = grpc::SslServerCredentials(tls);
  ATTND_RETURN_IF_ERROR(CheckUsable(credentials));
  return credentials;
}

void HandOver(FileDescriptor connection, grpc::experimental::ExternalConnectionAcceptor& to) {
  fcntl(connection.get(), F_SETFL, O_NONBLOCK);
  grpc::experimental::ExternalConnectionAcceptor::NewConnectionParameters parameters;
  parameters.fd = connection.release();
  to.HandleNewConnection(&parameters);
}

}  // namespace

absl::StatusOr<std::unique_ptr<GrpcServer>> GrpcServer::Start(
    std::unique_ptr<grpc::Service> service, const ServerSecurity& security, const Limits& limits) {
  wire::KeepGrpcRunning();
  static absl::once_flag once;
  absl::call_once(once, grpc::EnableDefaultHealthCheckService, true);
  ATTND_ASSIGN_OR_RETURN(const Credentials tcp_credentials, TcpCredentials(security));
  auto self = absl::WrapUnique(new GrpcServer());
  self->service_ = std::move(service);

  grpc::ServerBuilder builder;
  SetTransport(builder);
  SetQuota(builder, limits);
  builder.RegisterService(self->service_.get());
  builder.RegisterService(&self->reflection_);
  constexpr auto kFromFile =
      grpc::ServerBuilder::experimental_type::ExternalConnectionType::FROM_FD;
  self->tcp_ = builder.experimental().AddExternalConnectionAcceptor(kFromFile, tcp_credentials);
  self->unix_ = builder.experimental().AddExternalConnectionAcceptor(
      kFromFile, grpc::InsecureServerCredentials());
  self->server_ = builder.BuildAndStart();
  if (self->server_ == nullptr) {
    return absl::FailedPreconditionError("Cannot start gRPC. Its message above says why.");
  }
  self->reflection_.RelayTo(*self->server_);
  self->server_->GetHealthCheckService()->SetServingStatus(wire::kServiceName, true);
  return self;
}

// With the options that gRPC gives the connections that it accepts itself.
void GrpcServer::ServeTcp(FileDescriptor connection) {
  for (const auto& [option, value] :
       {std::pair(TCP_NODELAY, 1), std::pair(TCP_USER_TIMEOUT, wire::kKeepaliveTimeoutMs)}) {
    setsockopt(connection.get(), IPPROTO_TCP, option, &value, sizeof(value));
  }
  HandOver(std::move(connection), *tcp_);
}

void GrpcServer::ServeUnix(FileDescriptor connection) { HandOver(std::move(connection), *unix_); }

void GrpcServer::ReportNotServing() { server_->GetHealthCheckService()->Shutdown(); }

void GrpcServer::Shutdown(absl::Duration patience) {
  server_->Shutdown(std::chrono::system_clock::now() + absl::ToChronoMicroseconds(patience));
}

}  // namespace attnd::rpc
