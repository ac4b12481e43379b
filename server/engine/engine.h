// attnd without the network: a device, its sessions and buffers, and the checking of calls.
//
// An Executor takes each checked call through the device, and a result has the same bits by either
// kind, and whatever shared its batch. A call that fails changes nothing, unless it is the device
// that failed.
//
// Thread safety: any method may be called from any thread. Every call must have returned before the
// engine is destroyed.

#ifndef ATTND_SERVER_ENGINE_ENGINE_H_
#define ATTND_SERVER_ENGINE_ENGINE_H_

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <thread>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/cord.h"
#include "absl/synchronization/notification.h"
#include "absl/time/time.h"
#include "common/host_tensor.h"
#include "kernels/backend.h"
#include "server/engine/admission.h"
#include "server/engine/executor.h"
#include "server/engine/mover.h"
#include "server/engine/options.h"
#include "server/engine/pager.h"
#include "server/engine/prepare.h"
#include "server/engine/requests.h"
#include "server/engine/session_tensors.h"
#include "server/state/buffer_store.h"
#include "server/state/session_store.h"

namespace attnd {

class Engine {
 public:
  // For a server. It reserves all the device memory that it will use, buffers aside, but doesn't
  // touch it. Its calls are batched, and block until their results are ready.
  static absl::StatusOr<std::unique_ptr<Engine>> Create(std::unique_ptr<Backend> backend,
                                                        const EngineOptions& options = {});
  // For a caller in the same process. It takes memory as it needs it, and its calls are queued on
  // the stream of their Loan.
  static absl::StatusOr<std::unique_ptr<Engine>> CreateEmbedded(std::unique_ptr<Backend> backend,
                                                                EngineOptions options = {});
  ~Engine();

  absl::StatusOr<AttentionResult> Forward(ForwardRequest request);
  absl::StatusOr<AttentionResult> Backward(BackwardRequest request);
  absl::StatusOr<AttentionResult> Step(const StepRequest& request);
  SessionStore& sessions() { return store_; }

  // The store's methods of these names, which here return once no kernel is using the pages.
  absl::StatusOr<DetachedSession> Freeze(const std::string& id, const Versions& versions = {});
  absl::StatusOr<DetachedSession> Reserve(absl::Span<const LayerInfo> layers,
                                          SharedPages shared = {}, const std::string& owner = "",
                                          Displacing displacing = Displacing::kYes);
  // The tensors of such a session. An Internal error of the callback's is taken for the device's.
  absl::Status Read(const SessionTensor& tensor, const SessionState& session, ByteSink sink);
  absl::Status Write(const SessionTensor& tensor, const SessionState& session,
                     const PageSet& filled, TakeBytes take);

  absl::StatusOr<BufferLease> CreateBuffer(int64_t size, MemoryKind kind,
                                           std::optional<absl::Duration> ttl = std::nullopt,
                                           const std::string& owner = "");
  // These two don't queue behind the calls that compute. `room` takes over the count of the bytes
  // that are read, so that no other reader is let in on it before they have been sent.
  absl::Status WriteBuffer(const BufferRange& to, const absl::Cord& bytes, uint64_t call_id = 0);
  absl::StatusOr<absl::Cord> ReadBuffer(const BufferRange& from, int64_t bytes,
                                        const IsAbandoned& is_abandoned = {},
                                        Admission::Transfer* room = nullptr);
  // Returns once that call, which writes to this buffer, has ended or can no longer begin.
  absl::Status WithdrawCall(uint64_t call_id, const std::string& buffer_id,
                            const IsAbandoned& is_abandoned);
  BufferStore& buffers() { return buffers_; }

  // Frees and reports what has expired, and gives back spare memory. A server's engine does this by
  // itself, at least every second.
  void Sweep();

  // Makes the calls that wait, and all later ones, Unavailable. Those on the device finish.
  void Close();
  // Unavailable once Close has been called.
  absl::Status CheckOpen() const;
  // Closes, and hands `take` every session: the idle ones at once, and each other when the launches
  // up to its last have ended. An error if the device fails before that.
  absl::Status SettleAll(absl::FunctionRef<void(std::vector<SessionPtr>)> take);

  // These three are for the sessions' Storage, and the first must come before any page.
  void AttachDisk(std::shared_ptr<PageFiles> files);
  // Writes those of the pages that the disk lacks, once these launches have ended.
  absl::Status WriteToDisk(PageIds pages, absl::Span<const int64_t> launches);
  // As PageCopier's.
  absl::Status MoveOnDisk(PageIds pages, absl::Span<int64_t> slots);
  const TierTraffic& traffic() const { return pager_->copier().traffic(); }

  const DeviceInfo& device() const { return backend_->info(); }
  const MemoryPlan& memory() const { return plan_; }
  double max_call_work() const { return context_.most_multiply_adds; }
  absl::Time Now() const { return clock_(); }
  Admission& admission() { return admission_; }
  int64_t bytes_in_flight() const { return admission_.bytes_in_flight(); }
  // What the steps that succeeded have waited for a parked layer or for room, since the start.
  double paging_seconds() const { return paging_seconds_; }
  // Calls that are yet to go to the device.
  int64_t waiting_calls() const { return executor_->waiting(); }

 private:
  // The pool is one of the first two.
  struct DeviceMemory {
    std::byte* pool() const { return growing_pool ? growing_pool->data() : fixed_pool.get(); }

    Memory fixed_pool;
    std::unique_ptr<GrowingMemory> growing_pool;
    std::unique_ptr<Mover> mover;
  };

  static absl::StatusOr<std::unique_ptr<Engine>> WithoutExecutor(std::unique_ptr<Backend> backend,
                                                                 const EngineOptions& options,
                                                                 bool is_embedded);
  Engine(std::unique_ptr<Backend> backend, const EngineOptions& options, const MemoryPlan& plan,
         DeviceMemory memory);

  void Start(std::unique_ptr<Executor> executor, const EngineHooks& hooks);
  absl::Span<std::byte> pool() const { return absl::MakeSpan(memory_.pool(), plan_.pool_bytes); }

  absl::StatusOr<absl::Cord> ReadRange(const char* name, const BufferRange& from, int64_t bytes);
  // Copies a request's indices into host memory, and then prepares it.
  template <typename Request>
  absl::StatusOr<PreparedJob> PrepareStateless(Request& request);
  // Returns once the step could be placed. The claim must last until it has been.
  absl::StatusOr<std::unique_ptr<Pager::Claim>> MakeReady(Job& job,
                                                          const IsAbandoned& is_abandoned);
  // Admits a job, makes its results, and runs it.
  absl::StatusOr<AttentionResult> Run(absl::StatusOr<PreparedJob> prepared, absl::Time received,
                                      const IsAbandoned& is_abandoned, uint64_t call_id);
  absl::Status CheckSize(const Job& job) const;
  // Passes on a status. If it is the device's failure, it first closes the engine. Damage is
  // reported.
  absl::Status Watch(const absl::Status& status);

  const std::unique_ptr<Backend> backend_;
  const MemoryPlan plan_;
  const DeviceMemory memory_;
  const int64_t max_result_bytes_;
  const Clock clock_;
  const Clock idle_clock_;
  const std::function<void(const Expiry&)> on_expiry_;
  const std::function<void(const absl::Status&)> on_damage_;
  Admission admission_;
  SessionStore store_;
  BufferStore buffers_;
  const JobContext context_;
  std::unique_ptr<Executor> executor_;
  std::unique_ptr<Pager> pager_;
  std::atomic<double> paging_seconds_ = 0;
  std::atomic<bool> closed_ = false;
  absl::Notification destroyed_;
  std::thread sweeper_;
};

}  // namespace attnd

#endif  // ATTND_SERVER_ENGINE_ENGINE_H_
