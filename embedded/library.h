// What stands behind an attnd_engine: an engine, and the API's methods on serialized messages.
// c.h says what each does.

#ifndef ATTND_EMBEDDED_LIBRARY_H_
#define ATTND_EMBEDDED_LIBRARY_H_

#include <atomic>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/base/call_once.h"
#include "absl/status/statusor.h"
#include "absl/strings/cord.h"
#include "absl/strings/string_view.h"
#include "common/file.h"
#include "embedded/appender.h"
#include "embedded/binder.h"
#include "server/engine/engine.h"
#include "server/metrics/metrics.h"
#include "server/rpc/handlers.h"
#include "server/state_dir.h"

namespace attnd::embedded {

class Library {
 public:
  static absl::StatusOr<std::unique_ptr<Library>> Open(const std::vector<std::string>& arguments);
  absl::Status Save();
  void OnDeviceFull(void (*callback)()) { *on_device_full_ = callback; }

  bool is_on_gpu() const { return engine_->device().is_gpu; }

  absl::StatusOr<absl::Cord> Call(absl::string_view method, const absl::Cord& request);
  absl::StatusOr<absl::Cord> Compute(absl::string_view method, const absl::Cord& request,
                                     const Tensors& tensors);
  absl::StatusOr<std::unique_ptr<Appender>> NewAppender(const absl::Cord& request,
                                                        const Tensors& tensors);
  absl::Status Append(Appender& appender, void* const* data, void* stream);
  absl::Status Export(const absl::Cord& request, ByteSink sink);
  absl::StatusOr<absl::Cord> Import(ByteSource source);

 private:
  Library(std::unique_ptr<Engine> engine, rpc::Keyring keyring);

  const std::unique_ptr<Engine> engine_;
  Metrics metrics_;
  const rpc::Host host_;
  std::optional<StateDir> state_dir_;
  std::shared_ptr<std::atomic<void (*)()>> on_device_full_;
  absl::once_flag saving_;
};

}  // namespace attnd::embedded

#endif  // ATTND_EMBEDDED_LIBRARY_H_
