#include "server/server.h"

#include <sys/resource.h>

#include <algorithm>
#include <memory>
#include <set>
#include <string>
#include <thread>
#include <utility>

#include "absl/memory/memory.h"
#include "absl/synchronization/notification.h"
#include "kernels/refuse.h"
#include "kernels/status_macros.h"
#include "proto/wire/transport.h"

namespace attnd {
namespace {

absl::Status CheckAddresses(const ServerOptions& options) {
  std::vector<Address> addresses = options.listen;
  if (options.metrics) addresses.push_back(*options.metrics);
  std::set<std::string> seen;
  for (const Address& address : addresses) {
    if ((address.is_unix() || address.port != 0) && !seen.insert(address.ToString()).second) {
      return Refuse("The address ", address.ToString(), " is given twice.");
    }
    ATTND_RETURN_IF_ERROR(CheckAddressIsFree(address));
  }
  return absl::OkStatus();
}

// Each buffer and each connection holds a file open. If they ran out, gRPC would never accept
// again.
int64_t ShareOfFiles(int64_t wanted, int divisor) {
  rlimit files{};
  if (getrlimit(RLIMIT_NOFILE, &files) != 0) return wanted;
  return static_cast<int64_t>(std::min<rlim_t>(wanted, files.rlim_cur / divisor));
}

}  // namespace

absl::StatusOr<std::unique_ptr<Server>> Server::Start(std::unique_ptr<Backend> backend,
                                                      const ServerOptions& options) {
  ATTND_RETURN_IF_ERROR(CheckAddresses(options));
  ATTND_RETURN_IF_ERROR(CheckExposure(options.listen, options.security));
  std::optional<StateDir> state_dir;
  if (!options.state_dir.empty()) {
    ATTND_ASSIGN_OR_RETURN(state_dir, StateDir::Open(options.state_dir, options.report_loss));
  }
  auto server = absl::WrapUnique(new Server());

  EngineOptions engine = options.engine;
  engine.max_result_bytes = std::min(engine.max_result_bytes, wire::kMaxPayloadBytes);
  engine.max_buffers = ShareOfFiles(engine.max_buffers, 2);
  engine.hooks.on_batch = [self = server.get(), next = engine.hooks.on_batch](int64_t requests) {
    self->metrics_.ObserveBatch(requests);
    if (next) next(requests);
  };
  engine.hooks.on_fault = [self = server.get(),
                           next = engine.hooks.on_fault](const absl::Status& fault) {
    self->OnFault();
    if (next) next(fault);
  };
  ATTND_ASSIGN_OR_RETURN(server->engine_, Engine::Create(std::move(backend), engine));
  if (options.metrics) {
    ATTND_ASSIGN_OR_RETURN(
        server->endpoint_,
        MetricsEndpoint::Start(options.metrics->ToString(), server->metrics_, *server->engine_));
    server->metrics_address_ = {.host = options.metrics->host, .port = server->endpoint_->port()};
  }
  const auto listen = [&] { return server->Listen(options); };
  ATTND_RETURN_IF_ERROR(state_dir ? state_dir->Restore(*server->engine_, listen) : listen());
  server->state_dir_ = std::move(state_dir);
  return server;
}

absl::Status Server::Listen(const ServerOptions& options) {
  const int max_local = options.local_socket ? ShareOfFiles(options.max_calls, 4) : 0;
  const absl::MutexLock lock(&starting_);
  ATTND_ASSIGN_OR_RETURN(listener_,
                         rpc::Listener::Start(options.listen, options.max_calls, max_local,
                                              options.security, *engine_, metrics_));
  return absl::OkStatus();
}

absl::Status Server::Stop(absl::Duration patience) {
  if (listener_ != nullptr) Drain(patience);
  const absl::MutexLock lock(&saving_);
  const std::optional<StateDir> state_dir = std::exchange(state_dir_, std::nullopt);
  return state_dir ? state_dir->Save(*engine_) : absl::OkStatus();
}

void Server::Drain(absl::Duration patience) {
  engine_->sessions().StopExpiry();
  listener_->ReportNotServing();
  // gRPC can cancel a call, but only the engine can release a handler that waits in its queue.
  absl::Notification drained;
  std::thread closer([&] {
    drained.WaitForNotificationWithTimeout(patience);
    engine_->Close();
  });
  listener_->Shutdown(patience);
  drained.Notify();
  closer.join();
}

void Server::OnFault() {
  const absl::MutexLock lock(&starting_);
  if (listener_ != nullptr) listener_->ReportNotServing();
}

}  // namespace attnd
