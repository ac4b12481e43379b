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
#include "absl/time/clock.h"
#include "kernels/check/refuse.h"
#include "kernels/status_macros.h"
#include "proto/wire/transport.h"
#include "server/state/ids.h"

namespace attnd {
namespace {

constexpr absl::Duration kLongestWaitForFolder = absl::Minutes(1);

absl::Status CheckAddresses(const std::vector<Address>& addresses) {
  std::set<std::string> seen;
  for (const Address& address : addresses) {
    if ((address.is_unix() || address.port != 0) && !seen.insert(address.ToString()).second) {
      return Refuse("The address ", address.ToString(), " is given twice.");
    }
    ATTND_RETURN_IF_ERROR(CheckAddressIsFree(address));
  }
  return absl::OkStatus();
}

// The default folder is named for an address that is free, so a server that has the folder is
// saving its sessions, or is about to take that address.
absl::StatusOr<StateDir> OpenStateDir(const ServerOptions& options) {
  for (const absl::Time end = SteadyNow() + kLongestWaitForFolder;;) {
    absl::StatusOr<StateDir> opened =
        StateDir::Open(options.state_dir, options.state_dir_is_default, options.report_loss);
    if (!absl::IsAborted(opened.status()) || !options.state_dir_is_default || SteadyNow() > end) {
      return opened;
    }
    absl::SleepFor(absl::Milliseconds(50));
    ATTND_RETURN_IF_ERROR(CheckAddressIsFree(options.listen.front()));
  }
}

// Each buffer and each connection holds a file open, and none of their kinds may take all.
int64_t ShareOfFiles(int64_t wanted, int divisor) {
  rlimit files{};
  if (getrlimit(RLIMIT_NOFILE, &files) != 0) return wanted;
  return static_cast<int64_t>(std::min<rlim_t>(wanted, files.rlim_cur / divisor));
}

}  // namespace

absl::StatusOr<std::unique_ptr<Server>> Server::Start(std::unique_ptr<Backend> backend,
                                                      const ServerOptions& options) {
  ATTND_RETURN_IF_ERROR(CheckAddresses(options.listen));
  ATTND_RETURN_IF_ERROR(CheckExposure(options.listen, options.security));
  std::optional<StateDir> state_dir;
  if (!options.state_dir.empty()) {
    ATTND_ASSIGN_OR_RETURN(state_dir, OpenStateDir(options));
  }
  if (options.metrics) {  // The last server keeps this address for as long as it keeps the folder.
    std::vector<Address> all = options.listen;
    all.push_back(*options.metrics);
    ATTND_RETURN_IF_ERROR(CheckAddresses(all));
  }
  auto server = absl::WrapUnique(new Server(options.report_loss));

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
  engine.hooks.on_damage = options.report_loss;
  ATTND_ASSIGN_OR_RETURN(server->engine_, Engine::Create(std::move(backend), engine));
  server->state_dir_ = std::move(state_dir);
  const auto listen = [&] { return server->Listen(options); };
  ATTND_RETURN_IF_ERROR(server->state_dir_ ? server->state_dir_->Restore(
                                                 *server->engine_, options.state_bytes, listen)
                                           : listen());
  return server;
}

absl::Status Server::Listen(const ServerOptions& options) {
  if (options.metrics) {
    ATTND_ASSIGN_OR_RETURN(metrics_page_,
                           HttpPage::Start(metrics_address_.emplace(*options.metrics), "/metrics",
                                           [this] { return metrics_.Render(*engine_); }));
  }
  const int max_local = options.local_socket ? ShareOfFiles(options.max_calls, 4) : 0;
  const absl::MutexLock lock(&starting_);
  ATTND_ASSIGN_OR_RETURN(listener_,
                         rpc::Listener::Start(options.listen, options.max_calls, max_local,
                                              options.security, *engine_, metrics_, options.log));
  return absl::OkStatus();
}

absl::Status Server::Save() {
  absl::Status saved;
  absl::call_once(saving_, [&] {
    engine_->sessions().StopExpiry();
    listener_->ReportNotServing();
    if (!state_dir_) return;
    listener_->StopAccepting();
    saved = state_dir_->Save(*engine_, [this](const std::string& id) {
      const absl::MutexLock lock(&mutex_);
      settled_.insert(id);
    });
  });
  return saved;
}

absl::Status Server::Stop(absl::Duration patience) {
  if (listener_ == nullptr) return absl::OkStatus();
  absl::Status saved = Save();
  Drain(patience);
  return saved;
}

void Server::ReportUnsaved(absl::string_view why) {
  const absl::MutexLock lock(&mutex_);
  for (const SessionPtr& session : engine_->sessions().All()) {
    if (!settled_.insert(session->id).second) continue;
    report_loss_((state_dir_ ? SessionUnsaved : SessionLost)(session->id, why));
  }
}

void Server::Drain(absl::Duration patience) {
  if (!engine_->CheckOpen().ok()) return listener_->Shutdown(patience);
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
