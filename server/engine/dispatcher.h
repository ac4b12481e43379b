// Takes jobs through the device, on their callers' threads as far as it can.
//
// Short jobs go in batches. Whenever a batch slot is free, the scheduler's next batch is placed in
// the pool and queued on the device. Its first caller waits for that, delivers all the results, and
// wakes the others.
//
// A long job's caller takes a slot, copies its tensors in, waits for its turn to compute, and
// copies the results out. Several can be copying, but only one is ever on the compute lane, which
// is all that a short job can find ahead of it there.
//
// One thread at a time launches. On a GPU that is a caller who finds the way clear, so a lone step
// never leaves its thread. The driver thread launches the rest, and everything on a CPU, where each
// launching thread would get a team of workers to itself.
//
// Thread safety: any method may be called from any thread. Every Run must have returned before the
// dispatcher is destroyed.

#ifndef ATTND_SERVER_ENGINE_DISPATCHER_H_
#define ATTND_SERVER_ENGINE_DISPATCHER_H_

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <set>
#include <thread>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "absl/types/span.h"
#include "common/host_tensor.h"
#include "kernels/backend.h"
#include "server/engine/executor.h"
#include "server/engine/job.h"
#include "server/engine/lender.h"
#include "server/engine/mover.h"
#include "server/engine/requests.h"
#include "server/engine/scheduler.h"
#include "server/engine/slot.h"
#include "server/state/clock.h"
#include "server/state/session_store.h"

namespace attnd {

// The staging memory that a server reserves at start.
struct Reservation {
  std::vector<std::unique_ptr<BatchSlot>> batch_slots;
  int64_t batch_slot_bytes = 0;
  std::vector<std::unique_ptr<SoloSlot>> solo_slots;
  int64_t solo_slot_bytes = 0;
  std::vector<std::unique_ptr<SoloSlot>> oversize_slots;  // For the jobs that those can't hold.
};

// Each may be empty. They are called from the engine's and its callers' threads, and must be quick.
struct EngineHooks {
  // With the number of requests that share each launch.
  std::function<void(int64_t)> on_batch;
  // Once, if the device fails.
  std::function<void(const absl::Status&)> on_fault;
  // For each session or buffer that expires, within a second.
  std::function<void(const Expiry&)> on_expiry;
  // For each call that finds a damaged page.
  std::function<void(const absl::Status&)> on_damage;
  // When an embedded engine's pool can't grow, before it parks anything or refuses a step.
  // The process may have memory to give back.
  std::function<void()> on_device_full;
};

class Dispatcher final : public Executor {
 public:
  Dispatcher(Backend& backend, SessionStore& store, absl::Span<std::byte> pool, Mover& mover,
             Reservation reservation, Clock clock, EngineHooks hooks);
  ~Dispatcher() override;

  absl::StatusOr<StageTimes> Run(Job job, const IsAbandoned& is_abandoned) override;
  absl::Status Zero(const Job& /*job*/, const Operand& result) override {
    return mover_.Zero(result.in_buffer, result.bytes);
  }
  absl::Status AwaitLaunches() override;
  absl::Status AwaitLaunch(int64_t number) override;
  absl::StatusOr<std::set<int64_t>> LaunchesUnderWay(size_t most) override;
  void Close(const absl::Status& why) override;
  absl::Status Fault(const absl::Status& cause) override;
  bool MayHaveShortJob() const override;
  int64_t waiting() const override;

 private:
  struct Ticket;

  // A batch, from when it is chosen until it has finished.
  struct Batch {
    std::vector<Job*> jobs;
    Slot* slot = nullptr;
    bool is_long = false;
    absl::Time started;
    int64_t number = 0;
  };

  absl::StatusOr<StageTimes> RunShort(Ticket& ticket);
  absl::StatusOr<StageTimes> RunLong(Ticket& ticket);
  // Lets a queued job compute, and waits until it has.
  absl::StatusOr<StageTimes> Compute(Ticket& ticket);
  void DropIfAbandoned(Ticket& ticket);

  void Drive();
  // Launches the next batch on this thread, or has the driver do it.
  void Nudge();
  // Whoever gets a batch must Launch it.
  std::optional<Batch> NextBatch() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Launch(Batch batch);
  absl::Status LaunchStateless(Batch& batch);
  absl::Status LaunchSteps(Batch& batch);
  void Finish(const Batch& batch);
  void Vacate(const Batch& batch) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void WakeDriverIfNeeded() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  Backend& backend_;
  SessionStore& store_;
  const absl::Span<std::byte> pool_;
  Mover& mover_;
  Reservation reservation_;
  Lender<SoloSlot> solo_slots_;
  Lender<SoloSlot> oversize_slots_;
  const Clock clock_;
  const EngineHooks hooks_;

  mutable absl::Mutex mutex_;
  absl::CondVar changed_;
  Scheduler scheduler_ ABSL_GUARDED_BY(mutex_);
  std::vector<Slot*> free_batch_slots_ ABSL_GUARDED_BY(mutex_);
  bool long_job_computes_ ABSL_GUARDED_BY(mutex_) = false;
  int64_t batches_ ABSL_GUARDED_BY(mutex_) = 0;
  std::set<int64_t> running_ ABSL_GUARDED_BY(mutex_);  // By number.
  bool launching_ ABSL_GUARDED_BY(mutex_) = false;
  absl::Status closed_ ABSL_GUARDED_BY(mutex_);
  absl::Status fault_ ABSL_GUARDED_BY(mutex_);

  std::thread driver_;
};

}  // namespace attnd

#endif  // ATTND_SERVER_ENGINE_DISPATCHER_H_
