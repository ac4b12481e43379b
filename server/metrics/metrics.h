// The server's Prometheus metrics. docs/server.md lists them.
//
// Thread safety: any method may be called from any thread.

#ifndef ATTND_SERVER_METRICS_METRICS_H_
#define ATTND_SERVER_METRICS_METRICS_H_

#include <cstdint>
#include <functional>
#include <memory>
#include <string>

#include "absl/status/status.h"
#include "common/host_tensor.h"
#include "server/engine/engine.h"

namespace attnd {

class Metrics {
 public:
  // Since the start.
  struct Totals {
    absl::Duration time;
    int64_t calls = 0;
    StageTimes times;
    int64_t launches = 0;
    int64_t refusals = 0;
  };

  Metrics();
  ~Metrics();

  void ObserveStages(const StageTimes& times);
  void ObserveBatch(int64_t requests);
  void CountError(absl::StatusCode code);
  // A function that counts one request to the method, with no look-up.
  std::function<void()> RequestCounter(const std::string& method);

  Totals Sum() const;
  // In Prometheus's text format: the counts, and the engine's state now.
  std::string Render(Engine& engine) const;

 private:
  struct Families;

  const std::unique_ptr<Families> families_;
};

}  // namespace attnd

#endif  // ATTND_SERVER_METRICS_METRICS_H_
