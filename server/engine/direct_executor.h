// Queues each job from its caller's thread, on its caller's stream, and doesn't wait for it.
//
// Tensors that the caller lends are used where they lie. Any others go through staging memory,
// which grows to fit. A job waits for its kernels only if it has tensors in host memory or in a
// buffer, whose owners know nothing of the stream.

#ifndef ATTND_SERVER_ENGINE_DIRECT_EXECUTOR_H_
#define ATTND_SERVER_ENGINE_DIRECT_EXECUTOR_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <set>

#include "absl/base/thread_annotations.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "absl/types/span.h"
#include "kernels/backend.h"
#include "server/engine/executor.h"
#include "server/engine/layout.h"
#include "server/state/clock.h"
#include "server/state/session_store.h"

namespace attnd {

class DirectExecutor final : public Executor {
 public:
  DirectExecutor(Backend& backend, SessionStore& store, absl::Span<std::byte> pool,
                 std::unique_ptr<Event> last_launch, Clock clock);
  ~DirectExecutor() override;

  absl::StatusOr<StageTimes> Run(Job job, const IsAbandoned& is_abandoned) override;
  absl::Status Zero(const Job& job, const Operand& result) override;
  absl::Status AwaitLaunches() override;
  absl::StatusOr<std::set<int64_t>> LaunchesUnderWay(size_t most) override;
  void Shrink() override;
  void Close(const absl::Status& why) override;
  absl::Status Fault(const absl::Status& cause) override;

 private:
  absl::Status Launch(Job& job) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::StatusOr<std::byte*> StagingFor(const Job& job) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status CopyIn(const Layout& layout, std::byte* staging);
  absl::Status CopyOut(const Layout& layout, const std::byte* staging);
  // Passes on a status. If it is the device's failure, it first closes for good.
  absl::Status Watch(const absl::Status& status) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  Backend& backend_;
  SessionStore& store_;
  const absl::Span<std::byte> pool_;
  const Clock clock_;

  // Held from a job's placing to the end of its queueing, so that no page is unmapped in between.
  absl::Mutex mutex_;
  const std::unique_ptr<Event> last_launch_;
  Memory staging_ ABSL_GUARDED_BY(mutex_);
  int64_t staging_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  absl::Time staging_used_ ABSL_GUARDED_BY(mutex_);
  absl::Status closed_ ABSL_GUARDED_BY(mutex_);
  absl::Status fault_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace attnd

#endif  // ATTND_SERVER_ENGINE_DIRECT_EXECUTOR_H_
