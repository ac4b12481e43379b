// The one engine that all of a fuzzer's inputs use.

#ifndef ATTND_TESTS_FUZZ_SMALL_ENGINE_H_
#define ATTND_TESTS_FUZZ_SMALL_ENGINE_H_

#include "common/text.h"
#include "server/engine/engine.h"
#include "tests/fuzz/fuzzer.h"

namespace attnd::test {

// Its limits are low, so that inputs reach them, and so that no call takes long.
inline Engine& SmallEngine() {
  static Engine* const engine =
      Engine::Create(OpenBackend("cpu", {.scratch_bytes = 4 * kMiB}).value(),
                     {.sessions = {.max_sessions = 8},
                      .max_buffers = 4,
                      .pool_bytes = 256 * kKiB,
                      .batch_bytes = 64 * kKiB,
                      .max_call_bytes = kMiB,
                      .device_buffer_bytes = 4 * kMiB,
                      .host_buffer_bytes = 4 * kMiB,
                      .max_call_work = 1e7,
                      .clock = [] { return absl::UnixEpoch(); }})
          .value()
          .release();
  return *engine;
}

inline void RequireAllFree() {
  const StoreUsage usage = SmallEngine().sessions().Usage();
  Require(usage.pool_free_bytes == usage.pool_bytes, "Every page comes back.");
  Require(SmallEngine().bytes_in_flight() == 0, "Nothing stays in flight.");
}

}  // namespace attnd::test

#endif  // ATTND_TESTS_FUZZ_SMALL_ENGINE_H_
