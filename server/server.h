// A whole server: an engine, its gRPC listener and its metrics.
//
// Thread safety: any method may be called from any thread.

#ifndef ATTND_SERVER_SERVER_H_
#define ATTND_SERVER_SERVER_H_

#include <memory>
#include <optional>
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

namespace attnd {

struct ServerOptions {
  std::vector<Address> listen;
  std::optional<Address> metrics;
  int max_calls = 2048;
  bool local_socket = true;
  EngineOptions engine;
};

class Server {
 public:
  // If the device fails, health turns NOT_SERVING, and then the engine's `on_fault` is called.
  static absl::StatusOr<std::unique_ptr<Server>> Start(std::unique_ptr<Backend> backend,
                                                       const ServerOptions& options);
  ~Server() { Stop(absl::ZeroDuration()); }

  // With the ports that were picked.
  const std::vector<Address>& addresses() const { return listener_->addresses(); }
  const std::optional<Address>& metrics_address() const { return metrics_address_; }
  Engine& engine() { return *engine_; }

  // Turns NOT_SERVING and takes no new call. Open calls and streams have `patience` to end, and are
  // then cancelled. Work that is on the device is always waited for.
  void Stop(absl::Duration patience);

 private:
  Server() = default;

  void OnFault();

  Metrics metrics_;
  std::unique_ptr<Engine> engine_;
  std::optional<Address> metrics_address_;
  std::unique_ptr<MetricsEndpoint> endpoint_;
  absl::Mutex starting_;  // Held until `listener_` is set, which is after it has begun to serve.
  std::unique_ptr<rpc::Listener> listener_;
};

}  // namespace attnd

#endif  // ATTND_SERVER_SERVER_H_
