// A step that is parsed once and taken many times, each after the last. c.h says what it does.

#ifndef ATTND_EMBEDDED_APPENDER_H_
#define ATTND_EMBEDDED_APPENDER_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "embedded/binder.h"
#include "server/engine/engine.h"

namespace attnd::embedded {

// Thread-safe.
class Appender {
 public:
  static absl::StatusOr<std::unique_ptr<Appender>> Create(StepRequest step, const Tensors& tensors,
                                                          const DeviceInfo& device);

  absl::Status Append(Engine& engine, void* const* data, void* stream);
  uint64_t Appended(size_t entry, uint64_t& version);

 private:
  Appender(StepRequest step, Loan loan);

  std::mutex mutex_;
  StepRequest next_;
  Loan loan_;
  uint64_t steps_ = 0;
};

}  // namespace attnd::embedded

#endif  // ATTND_EMBEDDED_APPENDER_H_
