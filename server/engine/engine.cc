#include "server/engine/engine.h"

#include <algorithm>
#include <array>
#include <cstddef>
#include <limits>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/memory/memory.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "common/error_info.h"
#include "common/text.h"
#include "kernels/cpu/host.h"
#include "kernels/status_macros.h"
#include "server/engine/direct_executor.h"
#include "server/engine/dispatcher.h"
#include "server/state/ids.h"

namespace attnd {
namespace {

// A job that touches more is long: it takes several times as long as a decode step does.
constexpr int64_t kShortJobBytes = 4 * kMiB;
// One thread copies a batch, and this much takes it under a millisecond.
constexpr int64_t kShortBatchBytes = 8 * kMiB;
// It stays in a core's cache between the two copies.
constexpr int64_t kBouncePieceBytes = kMiB;
// Each is some minutes of dense attention, and more than a million-token prefill of an 8B model on
// a GPU.
constexpr double kGpuCallWork = 1e17;
constexpr double kCpuCallWork = 1e14;
// Beyond any memory, and far from overflow.
constexpr int64_t kNoLimitBytes = int64_t{1} << 60;

absl::Status TooLarge(const char* what, int64_t bytes, int64_t limit, const char* advice) {
  return WithErrorInfo(
      absl::ResourceExhaustedError(
          absl::StrFormat("The call's %s take %s, over the limit of %s. %s", what,
                          FormatBytes(bytes), FormatBytes(limit), advice)),
      {"CALL_TOO_LARGE", {{"bytes", absl::StrCat(bytes)}, {"limit", absl::StrCat(limit)}}});
}

absl::Status CannotReserve(const absl::Status& cause, const char* flag, int64_t bytes) {
  return {cause.code(), absl::StrCat("Cannot reserve ", FormatBytes(bytes), " for ", flag, ": ",
                                     cause.message())};
}

template <typename SomeSlot>
absl::StatusOr<std::vector<std::unique_ptr<SomeSlot>>> MakeSlots(Backend& backend, int count,
                                                                 const char* flag, int64_t bytes) {
  std::vector<std::unique_ptr<SomeSlot>> slots;
  for (int i = 0; i < count; ++i) {
    absl::StatusOr<std::unique_ptr<SomeSlot>> slot = SomeSlot::Create(backend, bytes);
    if (!slot.ok()) return CannotReserve(slot.status(), flag, bytes);
    slots.push_back(*std::move(slot));
  }
  return slots;
}

absl::StatusOr<Reservation> ReserveStaging(Backend& backend, const MemoryPlan& plan) {
  Reservation reserved{.batch_slot_bytes = std::min(plan.batch_bytes, kShortBatchBytes),
                       .solo_slot_bytes = plan.batch_bytes};
  ATTND_ASSIGN_OR_RETURN(
      reserved.batch_slots,
      MakeSlots<BatchSlot>(backend, kBatchSlots, "--batch-bytes", reserved.batch_slot_bytes));
  ATTND_ASSIGN_OR_RETURN(
      reserved.solo_slots,
      MakeSlots<SoloSlot>(backend, kSoloSlots, "--batch-bytes", plan.batch_bytes));
  ATTND_ASSIGN_OR_RETURN(
      reserved.oversize_slots,
      MakeSlots<SoloSlot>(backend, plan.max_call_bytes > plan.batch_bytes ? 1 : 0,
                          "--max-call-bytes", plan.max_call_bytes));
  return reserved;
}

// What a suspension of any length adds to an idle time. An embedded engine is swept every 2 s.
absl::Duration LongestIdleGap(const EngineOptions& options) {
  return std::clamp(options.sessions.default_ttl / 4, absl::Milliseconds(10), absl::Seconds(3));
}

SessionOptions WithHostLimits(SessionOptions options, const MemoryPlan& plan) {
  options.max_host_bytes = plan.session_host_bytes;
  options.host_cache_bytes = plan.host_cache_bytes;
  options.prefix_bytes = plan.prefix_bytes;
  return options;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Engine>> Engine::Create(std::unique_ptr<Backend> backend,
                                                       const EngineOptions& options) {
  ATTND_ASSIGN_OR_RETURN(std::unique_ptr<Engine> engine,
                         WithoutExecutor(std::move(backend), options, /*is_embedded=*/false));
  ATTND_ASSIGN_OR_RETURN(Reservation staging, ReserveStaging(*engine->backend_, engine->plan_));
  engine->Start(std::make_unique<Dispatcher>(*engine->backend_, engine->store_, engine->pool(),
                                             *engine->memory_.mover, std::move(staging),
                                             options.clock, options.hooks),
                options.hooks);
  const absl::Duration period = LongestIdleGap(options) / 3;
  engine->sweeper_ = std::thread([&self = *engine, period] {
    while (!self.destroyed_.WaitForNotificationWithTimeout(period)) self.Sweep();
  });
  return engine;
}

absl::StatusOr<std::unique_ptr<Engine>> Engine::CreateEmbedded(std::unique_ptr<Backend> backend,
                                                               EngineOptions options) {
  // Nothing is reserved, and the caller has no one else to leave room for.
  if (!options.pool_bytes && backend->info().memory_bytes > 0) {
    options.pool_bytes = backend->info().memory_bytes;
  }
  options.max_call_bytes = options.max_call_bytes.value_or(kNoLimitBytes);
  options.max_bytes_in_flight = kNoLimitBytes;
  options.host_cache_bytes =
      options.host_cache_bytes.value_or(cpu::AvailableBytes() / 4 / kMiB * kMiB);
  ATTND_ASSIGN_OR_RETURN(std::unique_ptr<Engine> engine,
                         WithoutExecutor(std::move(backend), options, /*is_embedded=*/true));
  ATTND_ASSIGN_OR_RETURN(std::unique_ptr<Event> last_launch, engine->backend_->NewEvent());
  engine->Start(std::make_unique<DirectExecutor>(*engine->backend_, engine->store_, engine->pool(),
                                                 std::move(last_launch), options.clock),
                options.hooks);
  return engine;
}

absl::StatusOr<std::unique_ptr<Engine>> Engine::WithoutExecutor(std::unique_ptr<Backend> backend,
                                                                const EngineOptions& options,
                                                                bool is_embedded) {
  ATTND_RETURN_IF_ERROR(CheckReplicaName(options.sessions.replica));
  ATTND_ASSIGN_OR_RETURN(const int64_t free_bytes, backend->FreeBytes());
  ATTND_ASSIGN_OR_RETURN(
      const MemoryPlan plan,
      PlanMemory(options, free_bytes, backend->info().is_gpu, cpu::AvailableBytes()));
  DeviceMemory memory;
  ATTND_ASSIGN_OR_RETURN(memory.mover,
                         Mover::Create(*backend, std::min(plan.batch_bytes, kBouncePieceBytes)));
  const absl::Status reserved = [&] {
    if (is_embedded) {
      ATTND_ASSIGN_OR_RETURN(memory.growing_pool, backend->AllocateGrowing(plan.pool_bytes));
    } else {
      ATTND_ASSIGN_OR_RETURN(memory.fixed_pool,
                             backend->Allocate(MemoryKind::kDevice, plan.pool_bytes));
    }
    return absl::OkStatus();
  }();
  if (!reserved.ok()) return CannotReserve(reserved, "--pool-bytes", plan.pool_bytes);
  return absl::WrapUnique(new Engine(std::move(backend), options, plan, std::move(memory)));
}

Engine::Engine(std::unique_ptr<Backend> backend, const EngineOptions& options,
               const MemoryPlan& plan, DeviceMemory memory)
    : backend_(std::move(backend)),
      plan_(plan),
      memory_(std::move(memory)),
      max_result_bytes_(options.max_result_bytes),
      clock_(options.clock),
      idle_clock_(options.idle_clock ? options.idle_clock
                                     : WithoutSuspensions(options.clock, LongestIdleGap(options))),
      on_expiry_(options.hooks.on_expiry),
      on_damage_(options.hooks.on_damage),
      admission_(plan.max_bytes_in_flight),
      store_(plan.pool_bytes, WithHostLimits(options.sessions, plan), idle_clock_,
             memory_.growing_pool.get()),
      buffers_(*backend_,
               {.replica = options.sessions.replica,
                .default_ttl = options.sessions.default_ttl,
                .max_buffers = options.max_buffers,
                .max_device_bytes = plan.device_buffer_bytes,
                .max_host_bytes = plan.host_buffer_bytes},
               idle_clock_),
      // Only long jobs use their tensors in place, and only a Dispatcher has short ones.
      context_{
          *backend_, store_, buffers_,
          memory_.growing_pool ? -1 : std::min(plan.batch_bytes, kShortJobBytes),
          options.max_call_work.value_or(backend_->info().is_gpu ? kGpuCallWork : kCpuCallWork)} {}

void Engine::Start(std::unique_ptr<Executor> executor, const EngineHooks& hooks) {
  executor_ = std::move(executor);
  pager_ = std::make_unique<Pager>(*backend_, store_, *executor_, *memory_.mover, pool(),
                                   hooks.on_device_full);
}

Engine::~Engine() {
  destroyed_.Notify();
  if (sweeper_.joinable()) sweeper_.join();
}

void Engine::Sweep() {
  buffers_.Expire();
  for (const auto& expiries : {store_.TakeExpiries(), buffers_.TakeExpiries()}) {
    if (on_expiry_) std::ranges::for_each(expiries, on_expiry_);
  }
  executor_->Shrink();
  pager_->Tend();
}

template <typename Request>
absl::StatusOr<PreparedJob> Engine::PrepareStateless(Request& request) {
  // A small request can name large indices, which count as the call's until they have been checked.
  int64_t total = 0;
  for (const auto& [id, member, name] : kForwardFields) {
    const std::optional<TensorView>& indices = request.inputs.*member;
    if (!IsIndices(id) || !indices || !indices->buffer) continue;
    ATTND_ASSIGN_OR_RETURN(const int64_t bytes, TensorBytes(name, indices->dtype, indices->shape));
    total += std::min(bytes, std::numeric_limits<int64_t>::max() - total);
  }
  if (total > plan_.max_call_bytes) {
    return TooLarge("indices", total, plan_.max_call_bytes, "Is each the right tensor?");
  }
  ATTND_RETURN_IF_ERROR(admission_.Enter(total, total > kShortJobBytes));
  const absl::Cleanup leave = [this, total] { admission_.Leave(total); };

  std::array<absl::Cord, kForwardFields.size()> copies;
  for (size_t i = 0; i < copies.size(); ++i) {
    const auto& [id, member, name] = kForwardFields[i];
    std::optional<TensorView>& indices = request.inputs.*member;
    if (!IsIndices(id) || !indices) continue;
    copies[i] = CordOf(*indices);
    if (indices->buffer) {
      ATTND_ASSIGN_OR_RETURN(
          copies[i], ReadRange(name, *indices->buffer, BytesOf({indices->dtype, indices->shape})));
    }
    indices = TensorView{indices->dtype, indices->shape, AsBytes(copies[i].Flatten())};
  }
  return Prepare(request, context_);
}

absl::StatusOr<AttentionResult> Engine::Forward(ForwardRequest request) {
  const absl::Time received = clock_();
  return Run(PrepareStateless(request), received, request.is_abandoned, request.call_id);
}

absl::StatusOr<AttentionResult> Engine::Backward(BackwardRequest request) {
  const absl::Time received = clock_();
  return Run(PrepareStateless(request), received, request.is_abandoned, request.call_id);
}

absl::StatusOr<AttentionResult> Engine::Step(const StepRequest& request) {
  const absl::Time received = clock_();
  double paging_seconds = 0;
  // A step that finds no room when its turn comes has changed nothing, and starts again.
  for (bool lacked_room = false;; lacked_room = true) {
    ATTND_ASSIGN_OR_RETURN(PreparedJob prepared, Prepare(request, context_));
    CheckedStep& step = std::get<CheckedStep>(prepared.job.work);
    ATTND_RETURN_IF_ERROR(store_.MakeRoomInQuota(step));
    std::unique_ptr<Pager::Claim> claim;
    // A server's long step asks first, so that its tensors are not copied in twice.
    if (lacked_room || step.layers.has_parked || (prepared.job.is_long && !memory_.growing_pool)) {
      const absl::Time start = clock_();
      ATTND_ASSIGN_OR_RETURN(claim, MakeReady(prepared.job, request.is_abandoned));
      paging_seconds += absl::ToDoubleSeconds(clock_() - start);
    }
    if (step.layers.precedes_parked) pager_->Prefetch(step.layers);
    std::vector<uint64_t> versions;
    versions.reserve(step.parts.size());
    step.versions = &versions;
    absl::StatusOr<AttentionResult> result =
        Run(std::move(prepared), received, request.is_abandoned, request.call_id);
    if (!result.ok()) {
      if (IsPoolFull(result.status())) continue;
      return result;
    }
    result->versions = std::move(versions);
    result->times.receive -= paging_seconds;
    result->times.queue += paging_seconds;
    if (paging_seconds > 0) paging_seconds_ += paging_seconds;
    return result;
  }
}

absl::StatusOr<std::unique_ptr<Pager::Claim>> Engine::MakeReady(Job& job,
                                                                const IsAbandoned& is_abandoned) {
  ATTND_RETURN_IF_ERROR(CheckSize(job));
  CheckedStep& step = std::get<CheckedStep>(job.work);
  absl::StatusOr<std::unique_ptr<Pager::Claim>> claim = pager_->MakeReady(step, [&] {
    if (!is_abandoned || !is_abandoned()) return CheckOpen();
    return absl::CancelledError("The call was cancelled, or ran out of time, while it waited.");
  });
  ATTND_RETURN_IF_ERROR(Watch(claim.status()));
  if (*claim != nullptr) step.reserved_slots = &(*claim)->slots();
  return claim;
}

absl::StatusOr<BufferLease> Engine::CreateBuffer(int64_t size, MemoryKind kind,
                                                 std::optional<absl::Duration> ttl,
                                                 const std::string& owner) {
  absl::StatusOr<BufferLease> buffer = buffers_.Create(size, kind, ttl, owner);
  ATTND_RETURN_IF_ERROR(Watch(buffer.status()));
  return buffer;
}

absl::Status Engine::WriteBuffer(const BufferRange& to, const absl::Cord& bytes, uint64_t call_id) {
  ATTND_RETURN_IF_ERROR(buffers_.BeginCall(call_id, {to.buffer_id}));
  const absl::Cleanup end_call = [this, call_id] { buffers_.EndCall(call_id); };
  ATTND_ASSIGN_OR_RETURN(const BufferLease buffer, buffers_.Lease(to.buffer_id));
  ATTND_ASSIGN_OR_RETURN(std::byte * start, buffer.get().At("data", to.offset, std::ssize(bytes)));
  if (buffer.get().kind == MemoryKind::kDevice)
    return Watch(memory_.mover->Upload({Extent(start, bytes.size())}, bytes));
  CopyBytes(bytes, start);
  return absl::OkStatus();
}

absl::Status Engine::WithdrawCall(uint64_t call_id, const std::string& buffer_id,
                                  const IsAbandoned& is_abandoned) {
  while (!buffers_.WithdrawCall(call_id, buffer_id, absl::Milliseconds(100))) {
    if (is_abandoned && is_abandoned()) return absl::CancelledError("The call still runs.");
  }
  return absl::OkStatus();
}

absl::StatusOr<absl::Cord> Engine::ReadBuffer(const BufferRange& from, int64_t bytes,
                                              const IsAbandoned& is_abandoned,
                                              Admission::Transfer* room) {
  if (bytes < Admission::kLeastCountedBytes) return ReadRange("The range", from, bytes);
  // A chunk of a result is never refused, since its step has already been taken.
  if (bytes <= kShortJobBytes) {
    ATTND_ASSIGN_OR_RETURN(Admission::Transfer chunk,
                           admission_.AwaitTransfer(bytes, /*is_long=*/true, is_abandoned));
    if (room != nullptr) *room = std::move(chunk);
    return ReadRange("The range", from, bytes);
  }
  if (const int64_t limit = std::min(max_result_bytes_, plan_.max_call_bytes); bytes > limit) {
    return TooLarge("bytes to read", bytes, limit, "Read fewer at once.");
  }
  ATTND_RETURN_IF_ERROR(admission_.Enter(bytes, /*is_long=*/true));
  const absl::Cleanup leave = [this, bytes] { admission_.Leave(bytes); };
  return ReadRange("The range", from, bytes);
}

absl::StatusOr<absl::Cord> Engine::ReadRange(const char* name, const BufferRange& from,
                                             int64_t bytes) {
  ATTND_ASSIGN_OR_RETURN(const BufferLease buffer, buffers_.Lease(from.buffer_id));
  ATTND_ASSIGN_OR_RETURN(std::byte * start, buffer.get().At(name, from.offset, bytes));
  const auto [read, to] = UninitializedCord(bytes);
  if (buffer.get().kind == MemoryKind::kDevice) {
    ATTND_RETURN_IF_ERROR(Watch(memory_.mover->Download(to, {Extent(start, bytes)})));
  } else {
    std::copy_n(start, bytes, to);
  }
  return read;
}

absl::StatusOr<DetachedSession> Engine::Freeze(const std::string& id, const Versions& versions) {
  ATTND_ASSIGN_OR_RETURN(DetachedSession frozen, store_.Freeze(id, versions));
  ATTND_RETURN_IF_ERROR(executor_->AwaitLaunches());
  return frozen;
}

absl::StatusOr<DetachedSession> Engine::Reserve(absl::Span<const LayerInfo> layers,
                                                SharedPages shared, const std::string& owner,
                                                Displacing displacing) {
  ATTND_ASSIGN_OR_RETURN(DetachedSession reserved,
                         store_.Reserve(layers, shared, owner, displacing));
  ATTND_RETURN_IF_ERROR(executor_->AwaitLaunches());
  return reserved;
}

absl::Status Engine::Read(const SessionTensor& tensor, const SessionState& session, ByteSink sink) {
  return Watch(ReadTensor(tensor, session, *pager_, sink));
}

absl::Status Engine::Write(const SessionTensor& tensor, const SessionState& session,
                           const PageSet& filled, TakeBytes take) {
  return Watch(WriteTensor(tensor, session, filled, *pager_, take));
}

void Engine::Close() {
  closed_ = true;
  executor_->Close(CheckOpen());
}

absl::Status Engine::CheckOpen() const {
  if (!closed_) return absl::OkStatus();
  return WithErrorInfo(absl::UnavailableError("The server is shutting down."),
                       {.reason = "SHUTTING_DOWN"});
}

absl::Status Engine::SettleAll(absl::FunctionRef<void(std::vector<SessionPtr>)> take) {
  Close();
  std::vector<SessionPtr> left = store_.All();
  for (size_t most = std::numeric_limits<size_t>::max(); !left.empty();) {
    ATTND_ASSIGN_OR_RETURN(const std::set<int64_t> launches, executor_->LaunchesUnderWay(most));
    const auto idle = std::partition(left.begin(), left.end(), [&](const SessionPtr& session) {
      return !launches.empty() && *launches.begin() <= session->last_launch;
    });
    take({idle, left.end()});
    left.erase(idle, left.end());
    most = launches.size() - 1;
  }
  return absl::OkStatus();
}

void Engine::AttachDisk(std::shared_ptr<PageFiles> files) {
  pager_->copier().AttachDisk(std::move(files));
}

absl::Status Engine::WriteToDisk(PageIds pages, absl::Span<const int64_t> launches) {
  for (const int64_t launch : launches) ATTND_RETURN_IF_ERROR(executor_->AwaitLaunch(launch));
  return Watch(pager_->copier().ToDisk(pages));
}

absl::Status Engine::MoveOnDisk(PageIds pages, absl::Span<int64_t> slots) {
  return pager_->copier().MoveOnDisk(pages, slots);
}

absl::StatusOr<AttentionResult> Engine::Run(absl::StatusOr<PreparedJob> prepared,
                                            absl::Time received, const IsAbandoned& is_abandoned,
                                            uint64_t call_id) {
  if (!prepared.ok()) return prepared.status();
  std::vector<absl::string_view> written;
  for (const WantedResult& result : prepared->results) {
    if (result.tensor.buffer) written.emplace_back(result.tensor.buffer->buffer_id);
  }
  ATTND_RETURN_IF_ERROR(buffers_.BeginCall(call_id, written));
  const absl::Cleanup end_call = [this, call_id] { buffers_.EndCall(call_id); };
  Job& job = prepared->job;
  ATTND_RETURN_IF_ERROR(CheckSize(job));
  ATTND_RETURN_IF_ERROR(admission_.Enter(job.bytes, job.is_long));
  const absl::Cleanup leave = [this, bytes = job.bytes] { admission_.Leave(bytes); };

  AttentionResult result;
  for (auto& [id, tensor] : prepared->results) {
    Operand& operand = job.operand(id);
    HostTensor& delivered = (result.*ResultFieldOf(id).member).emplace(std::move(tensor));
    if (!delivered.buffer) {
      delivered.bytes.resize(operand.bytes);
      operand.to = AsWritableBytes(delivered.bytes).data();
    } else if (!prepared->needs_device) {
      ATTND_RETURN_IF_ERROR(Watch(executor_->Zero(job, operand)));
    }
  }
  const absl::Time checked = clock_();
  if (prepared->needs_device) {
    ATTND_ASSIGN_OR_RETURN(result.times, executor_->Run(std::move(job), is_abandoned));
  }
  result.times.receive = absl::ToDoubleSeconds(checked - received);
  result.times.total = absl::ToDoubleSeconds(clock_() - received);
  return result;
}

absl::Status Engine::CheckSize(const Job& job) const {
  if (job.bytes > plan_.max_call_bytes) {
    const auto* work = std::get_if<StatelessWork>(&job.work);
    return TooLarge(
        work != nullptr && work->backward ? "inputs, outputs and workspace" : "inputs and outputs",
        job.bytes, plan_.max_call_bytes,
        "Split it by batch, heads or steps, use device buffers, or raise --max-call-bytes.");
  }
  int64_t result_bytes = 0;
  for (const Operand& operand : job.payload) {
    if (operand.route == Route::kOut && operand.in_buffer == nullptr) result_bytes += operand.bytes;
  }
  if (result_bytes <= max_result_bytes_) return absl::OkStatus();
  return TooLarge("outputs", result_bytes, max_result_bytes_,
                  "Split it by batch, heads or steps, or send them into buffers.");
}

absl::Status Engine::Watch(const absl::Status& status) {
  if (absl::IsDataLoss(status) && on_damage_) on_damage_(status);
  return absl::IsInternal(status) ? executor_->Fault(status) : status;
}

}  // namespace attnd
