// The engine that a fuzzer's inputs share.

#ifndef ATTND_TESTS_FUZZ_SMALL_ENGINE_H_
#define ATTND_TESTS_FUZZ_SMALL_ENGINE_H_

#include "absl/time/clock.h"
#include "common/text.h"
#include "server/engine/engine.h"
#include "tests/fuzz/fuzzer.h"

namespace attnd::test {

// Its limits are low, so that inputs reach them, and so that no call takes long.
inline Engine* NewSmallEngine() {
  return Engine::Create(OpenBackend("cpu", {.scratch_bytes = 4 * kMiB}).value(),
                        {.sessions = {.max_sessions = 8},
                         .max_buffers = 4,
                         .pool_bytes = 256 * kKiB,
                         .host_cache_bytes = 512 * kKiB,
                         .batch_bytes = 64 * kKiB,
                         .max_call_bytes = kMiB,
                         .device_buffer_bytes = 4 * kMiB,
                         .host_buffer_bytes = 4 * kMiB,
                         .max_call_work = 1e7,
                         .clock = [] { return absl::UnixEpoch(); }})
      .value()
      .release();
}

inline Engine& SmallEngine() {
  static Engine* const engine = NewSmallEngine();
  return *engine;
}

inline void RequireAllFree(Engine& engine = SmallEngine()) {
  const auto is_empty = [&engine] {
    const StoreUsage usage = engine.sessions().Usage();
    return usage.pool_free_bytes == usage.pool_bytes && usage.host_cache_used_bytes == 0 &&
           usage.state_used_bytes == 0;
  };
  // The pager's thread may still be fetching a layer.
  for (int tries = 0; tries < 5000 && !is_empty(); ++tries) absl::SleepFor(absl::Milliseconds(1));
  Require(is_empty(), "Every page comes back.");
  Require(engine.bytes_in_flight() == 0, "Nothing stays in flight.");
}

}  // namespace attnd::test

#endif  // ATTND_TESTS_FUZZ_SMALL_ENGINE_H_
