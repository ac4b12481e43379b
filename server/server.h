// A whole server: an engine, its gRPC listener and its metrics.
//
// Thread safety: any method may be called from any thread.

#ifndef ATTND_SERVER_SERVER_H_
#define ATTND_SERVER_SERVER_H_

#include <memory>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/base/call_once.h"
#include "absl/base/thread_annotations.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "kernels/backend.h"
#include "server/address.h"
#include "server/engine/engine.h"
#include "server/metrics/http_page.h"
#include "server/metrics/metrics.h"
#include "server/rpc/listener.h"
#include "server/security.h"
#include "server/state_dir.h"

namespace attnd {

struct ServerOptions {
  std::vector<Address> listen;
  std::optional<Address> metrics;
  int max_calls = 2048;
  bool local_socket = true;
  ServerSecurity security;
  EngineOptions engine;
  std::string state_dir;  // Empty for none.
  bool state_dir_is_default = false;
  std::optional<int64_t> state_bytes;  // As in StateDir::Restore.
  StateDir::ReportLoss report_loss = [](const absl::Status&) {};
  const Log* log = nullptr;  // For refusals. It must outlive the server.
};

class Server {
 public:
  // If the device fails, health turns NOT_SERVING, and then the engine's `on_fault` is called.
  static absl::StatusOr<std::unique_ptr<Server>> Start(std::unique_ptr<Backend> backend,
                                                       const ServerOptions& options);
  ~Server() { Stop(absl::ZeroDuration()).IgnoreError(); }

  // With the ports that were picked.
  const std::vector<Address>& addresses() const { return listener_->addresses(); }
  const std::optional<Address>& metrics_address() const { return metrics_address_; }
  Engine& engine() { return *engine_; }

  // Turns NOT_SERVING. With a folder for its sessions, it then refuses all further work and saves
  // them, and fails if any is lost. It waits for nothing but the launched steps of those sessions.
  absl::Status Save();
  // Open calls and streams have `patience` to end, and are then cancelled. Work that is on the
  // device is always waited for.
  void Drain(absl::Duration patience);
  // Save, and then Drain.
  absl::Status Stop(absl::Duration patience);
  // For a process that is about to end: reports each session that Save has not dealt with.
  void ReportUnsaved(absl::string_view why);

 private:
  explicit Server(StateDir::ReportLoss report_loss) : report_loss_(std::move(report_loss)) {}

  absl::Status Listen(const ServerOptions& options);
  void OnFault();

  const StateDir::ReportLoss report_loss_;
  absl::once_flag saving_;
  absl::Mutex mutex_;
  std::set<std::string> settled_ ABSL_GUARDED_BY(mutex_);  // Saved, or reported as lost.
  Metrics metrics_;
  std::unique_ptr<Engine> engine_;
  std::optional<StateDir> state_dir_;
  std::optional<Address> metrics_address_;
  std::unique_ptr<HttpPage> metrics_page_;
  absl::Mutex starting_;  // Held until `listener_` is set, which is after it has begun to serve.
  std::unique_ptr<rpc::Listener> listener_;
};

}  // namespace attnd

#endif  // ATTND_SERVER_SERVER_H_
