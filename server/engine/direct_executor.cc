#include "server/engine/direct_executor.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "common/bytes.h"
#include "kernels/status_macros.h"
#include "server/engine/launch.h"

namespace attnd {
namespace {

// Longer than a training step takes to come back to its backward pass.
constexpr absl::Duration kStagingLifetime = absl::Seconds(10);

bool MustWaitFor(const Job& job) {
  return !job.buffers.empty() || std::ranges::any_of(job.payload, [](const Operand& operand) {
    return operand.to != nullptr || !operand.from.empty();
  });
}

}  // namespace

DirectExecutor::DirectExecutor(Backend& backend, SessionStore& store, absl::Span<std::byte> pool,
                               std::unique_ptr<Event> last_launch, Clock clock)
    : backend_(backend),
      store_(store),
      pool_(pool),
      clock_(std::move(clock)),
      last_launch_(std::move(last_launch)) {}

DirectExecutor::~DirectExecutor() { last_launch_->Wait().IgnoreError(); }

absl::StatusOr<StageTimes> DirectExecutor::Run(Job job, const IsAbandoned& /*is_abandoned*/) {
  const absl::Time queued = clock_();
  const absl::MutexLock lock(&mutex_);
  ATTND_RETURN_IF_ERROR(closed_);
  const absl::Time started = clock_();
  ATTND_RETURN_IF_ERROR(Watch(Launch(job)));
  StageTimes times{.queue = absl::ToDoubleSeconds(started - queued)};
  if (backend_.info().is_gpu && !MustWaitFor(job)) return times;
  ATTND_RETURN_IF_ERROR(Watch(last_launch_->Wait()));
  times.kernel = absl::ToDoubleSeconds(clock_() - started);
  return times;
}

absl::Status DirectExecutor::Zero(const Job& job, const Operand& result) {
  const absl::MutexLock lock(&mutex_);
  ATTND_RETURN_IF_ERROR(backend_.UseStream(job.stream, *last_launch_));
  ATTND_RETURN_IF_ERROR(backend_.Fill(Lane::kCompute, result.in_buffer, 0, result.bytes));
  ATTND_RETURN_IF_ERROR(backend_.Record(Lane::kCompute, *last_launch_));
  return job.buffers.empty() ? absl::OkStatus() : last_launch_->Wait();
}

absl::Status DirectExecutor::Launch(Job& job) {
  ATTND_RETURN_IF_ERROR(backend_.UseStream(job.stream, *last_launch_));
  ATTND_ASSIGN_OR_RETURN(std::byte * staging, StagingFor(job));
  std::optional<PlacedStep> placed;
  if (const CheckedStep* step = job.step()) {
    const auto admit = [this](const StepCall& call) { return backend_.Admit(call); };
    ATTND_ASSIGN_OR_RETURN(placed, std::move(store_.Place({step}, admit).front()));
  }
  const Layout layout({&job}, staging);
  ATTND_RETURN_IF_ERROR(CopyIn(layout, staging));
  ATTND_RETURN_IF_ERROR(
      placed
          ? QueueSteps(backend_, *job.step(), {&*placed}, pool_, layout.tensors)
          : QueueStateless(backend_, std::get<StatelessWork>(std::move(job.work)), layout.tensors));
  ATTND_RETURN_IF_ERROR(CopyOut(layout, staging));
  return backend_.Record(Lane::kCompute, *last_launch_);
}

absl::StatusOr<std::byte*> DirectExecutor::StagingFor(const Job& job) {
  if (job.bytes == 0) return pool_.data();  // Even an empty tensor needs an address.
  staging_used_ = clock_();
  if (const int64_t bytes = job.bytes + kStagingPadding; bytes > staging_bytes_) {
    ATTND_RETURN_IF_ERROR(last_launch_->Wait());
    staging_ = nullptr;
    staging_bytes_ = 0;
    ATTND_ASSIGN_OR_RETURN(staging_, backend_.Allocate(MemoryKind::kDevice, bytes));
    staging_bytes_ = bytes;
  }
  return staging_.get();
}

absl::Status DirectExecutor::CopyIn(const Layout& layout, std::byte* staging) {
  for (const auto& [operand, offset] : layout.inputs) {
    std::byte* to = staging + offset;
    if (operand.in_buffer != nullptr) {
      ATTND_RETURN_IF_ERROR(backend_.Copy(Lane::kCompute, to, operand.in_buffer, operand.bytes));
    }
    for (const absl::string_view piece : operand.from.Chunks()) {
      ATTND_RETURN_IF_ERROR(backend_.Copy(Lane::kCompute, std::exchange(to, to + piece.size()),
                                          AsBytes(piece).data(), std::ssize(piece)));
    }
  }
  return absl::OkStatus();
}

absl::Status DirectExecutor::CopyOut(const Layout& layout, const std::byte* staging) {
  for (const auto& [operand, offset] : layout.outputs) {
    std::byte* to = operand.in_buffer != nullptr ? operand.in_buffer : operand.to;
    ATTND_RETURN_IF_ERROR(backend_.Copy(Lane::kCompute, to, staging + offset, operand.bytes));
  }
  return absl::OkStatus();
}

absl::Status DirectExecutor::AwaitLaunches() {
  {
    const absl::MutexLock lock(&mutex_);
    ATTND_RETURN_IF_ERROR(fault_);
  }
  // Others may launch meanwhile. The event then marks a later point, which does as well.
  const absl::Status waited = last_launch_->Wait();
  return waited.ok() ? waited : Fault(waited);
}

absl::StatusOr<std::set<int64_t>> DirectExecutor::LaunchesUnderWay(size_t /*most*/) {
  ATTND_RETURN_IF_ERROR(AwaitLaunches());
  return std::set<int64_t>();
}

void DirectExecutor::Shrink() {
  if (!mutex_.TryLock()) return;  // A CPU's job holds it while it computes. A later call will do.
  const absl::Cleanup unlock = [this] { mutex_.Unlock(); };
  const bool drops_staging = staging_ != nullptr && clock_() - staging_used_ > kStagingLifetime;
  if (!drops_staging && !store_.PoolCanShrink()) return;
  if (!Watch(last_launch_->Wait()).ok()) return;
  store_.ShrinkPool();
  if (!drops_staging) return;
  staging_ = nullptr;
  staging_bytes_ = 0;
}

void DirectExecutor::Close(const absl::Status& why) {
  const absl::MutexLock lock(&mutex_);
  closed_.Update(why);
}

absl::Status DirectExecutor::Fault(const absl::Status& cause) {
  const absl::MutexLock lock(&mutex_);
  return Watch(absl::InternalError(cause.message()));
}

absl::Status DirectExecutor::Watch(const absl::Status& status) {
  if (!absl::IsInternal(status)) return status;
  closed_.Update(DeviceFailed(absl::StatusCode::kUnavailable, status));
  fault_.Update(DeviceFailed(absl::StatusCode::kInternal, status));
  return fault_;
}

}  // namespace attnd
