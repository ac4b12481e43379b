#include "server/engine/engine.h"

#include <cstddef>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/memory/memory.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "common/error_info.h"
#include "common/text.h"
#include "kernels/status_macros.h"
#include "server/state/session_id.h"

namespace attnd {
namespace {

absl::Status CannotReserve(const absl::Status& cause, const char* flag, int64_t bytes) {
  return {cause.code(), absl::StrCat("Cannot reserve ", FormatBytes(bytes), " for ", flag, ": ",
                                     cause.message())};
}

absl::StatusOr<Reservation> Reserve(Backend& backend, const MemoryPlan& plan) {
  Reservation reserved{.pool_bytes = plan.pool_bytes, .slot_bytes = plan.batch_bytes};
  for (int i = 0; i < kSlots; ++i) {
    absl::StatusOr<std::unique_ptr<Slot>> slot = Slot::Create(backend, plan.batch_bytes);
    if (!slot.ok()) return CannotReserve(slot.status(), "--batch-bytes", plan.batch_bytes);
    reserved.slots.push_back(*std::move(slot));
  }
  if (plan.max_call_bytes > plan.batch_bytes) {
    absl::StatusOr<Memory> area =
        backend.Allocate(MemoryKind::kDevice, plan.max_call_bytes + kStagingPadding);
    if (!area.ok()) return CannotReserve(area.status(), "--max-call-bytes", plan.max_call_bytes);
    reserved.oversize_area = *std::move(area);
  }
  absl::StatusOr<Memory> pool = backend.Allocate(MemoryKind::kDevice, plan.pool_bytes);
  if (!pool.ok()) return CannotReserve(pool.status(), "--pool-bytes", plan.pool_bytes);
  reserved.pool = *std::move(pool);
  return reserved;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Engine>> Engine::Create(std::unique_ptr<Backend> backend,
                                                       const EngineOptions& options) {
  ATTND_RETURN_IF_ERROR(CheckReplicaName(options.sessions.replica));
  ATTND_ASSIGN_OR_RETURN(const int64_t free_bytes, backend->FreeBytes());
  ATTND_ASSIGN_OR_RETURN(const MemoryPlan plan,
                         PlanMemory(options, free_bytes, backend->info().is_gpu));
  ATTND_ASSIGN_OR_RETURN(Reservation reservation, Reserve(*backend, plan));
  return absl::WrapUnique(new Engine(std::move(backend), options, plan, std::move(reservation)));
}

Engine::Engine(std::unique_ptr<Backend> backend, const EngineOptions& options,
               const MemoryPlan& plan, Reservation reservation)
    : backend_(std::move(backend)),
      plan_(plan),
      max_result_bytes_(options.max_result_bytes),
      clock_(options.clock),
      admission_(plan.max_bytes_in_flight),
      store_(plan.pool_bytes, options.sessions, options.clock),
      dispatcher_(*backend_, store_, std::move(reservation), options.clock, options.hooks) {}

absl::StatusOr<AttentionResult> Engine::Forward(const ForwardRequest& request) {
  const absl::Time received = clock_();
  return Run(Prepare(request, *backend_), received);
}

absl::StatusOr<AttentionResult> Engine::Backward(const BackwardRequest& request) {
  const absl::Time received = clock_();
  return Run(Prepare(request, *backend_), received);
}

absl::StatusOr<AttentionResult> Engine::Step(const StepRequest& request) {
  const absl::Time received = clock_();
  return Run(Prepare(request, *backend_, store_), received);
}

void Engine::Close() {
  dispatcher_.Close(WithErrorInfo(absl::UnavailableError("The server is shutting down."),
                                  {.reason = "SHUTTING_DOWN"}));
}

absl::StatusOr<AttentionResult> Engine::Run(absl::StatusOr<PreparedJob> prepared,
                                            absl::Time received) {
  if (!prepared.ok()) return prepared.status();
  Job& job = prepared->job;
  ATTND_RETURN_IF_ERROR(CheckSize(job));
  ATTND_RETURN_IF_ERROR(admission_.Enter(job.bytes, job.is_long));
  const absl::Cleanup leave = [this, bytes = job.bytes] { admission_.Leave(bytes); };

  AttentionResult result;
  for (const auto& [part, member, type] : prepared->results) {
    Cargo& cargo = job.cargo(part);
    result.*member = {type.dtype, type.shape, std::string(cargo.bytes, '\0')};
    cargo.to = reinterpret_cast<std::byte*>((result.*member)->bytes.data());
  }
  const absl::Time checked = clock_();
  if (prepared->needs_device) {
    ATTND_ASSIGN_OR_RETURN(result.times, dispatcher_.Run(std::move(job)));
  }
  result.times.receive = absl::ToDoubleSeconds(checked - received);
  result.times.total = absl::ToDoubleSeconds(clock_() - received);
  return result;
}

absl::Status Engine::CheckSize(const Job& job) const {
  const auto too_large = [](const char* what, int64_t bytes, int64_t limit, const char* or_else) {
    return WithErrorInfo(
        absl::ResourceExhaustedError(absl::StrFormat(
            "The call's %s take %s, over the limit of %s. Split it by batch, heads or steps%s.",
            what, FormatBytes(bytes), FormatBytes(limit), or_else)),
        {"CALL_TOO_LARGE", {{"bytes", absl::StrCat(bytes)}, {"limit", absl::StrCat(limit)}}});
  };
  if (job.bytes > plan_.max_call_bytes) {
    const auto* work = std::get_if<StatelessWork>(&job.work);
    return too_large(
        work != nullptr && work->backward ? "inputs, outputs and workspace" : "inputs and outputs",
        job.bytes, plan_.max_call_bytes, ", or raise --max-call-bytes");
  }
  int64_t result_bytes = 0;
  for (const Cargo& cargo : job.payload)
    result_bytes += cargo.route == Route::kOut ? cargo.bytes : 0;
  if (result_bytes > max_result_bytes_) {
    return too_large("outputs", result_bytes, max_result_bytes_, "");
  }
  return absl::OkStatus();
}

}  // namespace attnd
