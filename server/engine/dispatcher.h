// The thread that drives the device, and the hand-off between it and the callers.
//
// Whenever a slot is free, the driver takes the scheduler's next batch, places its steps in the
// pool, queues its work on the device, and goes on to the next without waiting. It wakes only the
// batch's first caller, which waits for the device and then wakes the others. Each caller copies
// out its own results, and the last frees the slot. So a lone step crosses threads twice, and the
// second crossing overlaps its kernel.
//
// Once the device has failed, the calls that it had begun are Internal and all others Unavailable.
//
// Thread safety: any method may be called from any thread. Every Run must have returned before the
// dispatcher is destroyed.

#ifndef ATTND_SERVER_ENGINE_DISPATCHER_H_
#define ATTND_SERVER_ENGINE_DISPATCHER_H_

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <thread>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "absl/types/span.h"
#include "common/host_tensor.h"
#include "kernels/backend.h"
#include "server/engine/job.h"
#include "server/engine/scheduler.h"
#include "server/engine/slot.h"
#include "server/state/clock.h"
#include "server/state/session_store.h"

namespace attnd {

// All the device memory that the engine uses. It is reserved at start.
struct Reservation {
  Memory pool;
  int64_t pool_bytes = 0;
  std::vector<std::unique_ptr<Slot>> slots;
  int64_t slot_bytes = 0;
  Memory oversize_area;  // For one job at a time that no slot can hold.
};

// Each may be empty. They are called from the engine's and its callers' threads, and must be quick.
struct EngineHooks {
  // With the number of requests that share each launch.
  std::function<void(int64_t)> on_batch;
  // Once, if the device fails.
  std::function<void(const absl::Status&)> on_fault;
};

class Dispatcher {
 public:
  Dispatcher(Backend& backend, SessionStore& store, Reservation reservation, Clock clock,
             EngineHooks hooks);
  ~Dispatcher();

  // Blocks until the job's outputs are written. The times are those of the queue and the device.
  absl::StatusOr<StageTimes> Run(Job job);

  // Refuses the jobs that wait and all later ones with `why`. Those on the device finish.
  void Close(const absl::Status& why);

  // Jobs that are yet to go to the device.
  int64_t waiting() const;

 private:
  struct Ticket;
  class Flight;

  void Drive();
  // Null once closed.
  std::shared_ptr<Flight> NextFlight();
  void Launch(const std::shared_ptr<Flight>& flight);
  absl::Status LaunchStateless(Flight& flight);
  absl::Status LaunchSteps(Flight& flight);
  // Waits for the device, and wakes the flight's other callers.
  void Land(Flight& flight);
  void FreeSlot(Slot* slot, bool oversize);
  // Closes for good, and returns the error for the calls that were lost.
  absl::Status Fault(const absl::Status& cause);

  Backend& backend_;
  SessionStore& store_;
  const Reservation reservation_;
  const Clock clock_;
  const EngineHooks hooks_;

  mutable absl::Mutex mutex_;
  absl::CondVar changed_;
  Scheduler scheduler_ ABSL_GUARDED_BY(mutex_);
  std::vector<Slot*> free_slots_ ABSL_GUARDED_BY(mutex_);
  bool oversize_area_free_ ABSL_GUARDED_BY(mutex_) = true;
  absl::Status closed_ ABSL_GUARDED_BY(mutex_);
  bool faulted_ ABSL_GUARDED_BY(mutex_) = false;

  std::thread driver_;
};

}  // namespace attnd

#endif  // ATTND_SERVER_ENGINE_DISPATCHER_H_
