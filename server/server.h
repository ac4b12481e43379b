// A whole server: an engine, its gRPC listener and its metrics.
//
// Thread safety: any method may be called from any thread.

#ifndef ATTND_SERVER_SERVER_H_
#define ATTND_SERVER_SERVER_H_

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "kernels/backend.h"
#include "server/address.h"
#include "server/engine/engine.h"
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
  StateDir::ReportLoss report_loss = [](const absl::Status&) {};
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

  // Turns NOT_SERVING and takes no new call. Open calls and streams have `patience` to end, and are
  // then cancelled. Work that is on the device is always waited for. Then it saves the sessions, if
  // it has a folder for them, and fails if any is lost.
  absl::Status Stop(absl::Duration patience);

 private:
  Server() = default;

  absl::Status Listen(const ServerOptions& options);
  void Drain(absl::Duration patience);
  void OnFault();

  Metrics metrics_;
  std::unique_ptr<Engine> engine_;
  absl::Mutex saving_;
  std::optional<StateDir> state_dir_;  // From when its sessions are restored until they are saved.
  std::optional<Address> metrics_address_;
  std::unique_ptr<MetricsEndpoint> endpoint_;
  absl::Mutex starting_;  // Held until `listener_` is set, which is after it has begun to serve.
  std::unique_ptr<rpc::Listener> listener_;
};

}  // namespace attnd

#endif  // ATTND_SERVER_SERVER_H_
