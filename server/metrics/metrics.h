// The server's Prometheus metrics, and the HTTP endpoint that serves them. docs/server.md lists
// them.
//
// Thread safety: any method may be called from any thread.

#ifndef ATTND_SERVER_METRICS_METRICS_H_
#define ATTND_SERVER_METRICS_METRICS_H_

#include <cstdint>
#include <functional>
#include <memory>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "common/host_tensor.h"
#include "server/engine/engine.h"

namespace prometheus {
class Collectable;
class Exposer;
}  // namespace prometheus

namespace attnd {

// What is counted as it happens.
class Metrics {
 public:
  Metrics();
  ~Metrics();

  void ObserveStages(const StageTimes& times);
  void ObserveBatch(int64_t requests);
  void CountError(absl::StatusCode code);
  // A function that counts one request to the method, with no look-up.
  std::function<void()> RequestCounter(const std::string& method);

 private:
  friend class MetricsEndpoint;
  struct Families;

  const std::unique_ptr<Families> families_;
};

// Serves /metrics until it is destroyed: the counts, and the engine's state at each scrape.
class MetricsEndpoint {
 public:
  // `address` is HOST:PORT, and port 0 picks a free one. The other two must outlive the endpoint.
  static absl::StatusOr<std::unique_ptr<MetricsEndpoint>> Start(const std::string& address,
                                                                Metrics& metrics, Engine& engine);
  ~MetricsEndpoint();

  int port() const;

 private:
  MetricsEndpoint();

  std::shared_ptr<prometheus::Collectable> engine_state_;
  std::unique_ptr<prometheus::Exposer> exposer_;
};

}  // namespace attnd

#endif  // ATTND_SERVER_METRICS_METRICS_H_
