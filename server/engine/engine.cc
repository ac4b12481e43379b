#include "server/engine/engine.h"

#include <algorithm>
#include <cstddef>
#include <iterator>
#include <memory>
#include <optional>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/memory/memory.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "common/error_info.h"
#include "common/text.h"
#include "kernels/status_macros.h"
#include "server/engine/check_step.h"
#include "server/state/session_id.h"

namespace attnd {
namespace {

// Beyond either of these a job is long: it takes a GPU several times as long as a decode step does.
constexpr int64_t kShortJobBytes = 4 * kMiB;
constexpr double kShortJobMultiplyAdds = 1e10;

// An upper bound, since it counts the keys that a sparse operator skips.
double MultiplyAdds(const Operator& op, const Geometry& geometry, int64_t queries, int64_t keys) {
  if (std::holds_alternative<Neighborhood>(op.kind)) keys -= FirstKeyInWindow(op, queries, keys);
  if (const Window window = WindowOf(op); window.tokens > 0) {
    keys = std::min(keys, int64_t{window.tokens} + window.sink_tokens);
  }
  return static_cast<double>(queries * keys) * geometry.query_heads *
         (geometry.key_dim + geometry.value_dim);
}

absl::Span<const std::byte> BytesOf(const std::optional<TensorView>& tensor) {
  return tensor ? tensor->bytes : absl::Span<const std::byte>();
}

absl::Span<std::byte> Allocate(HostTensor& tensor, int64_t bytes) {
  tensor.bytes.resize(bytes);
  return {reinterpret_cast<std::byte*>(tensor.bytes.data()), tensor.bytes.size()};
}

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
  const ForwardInputs& inputs = request.inputs;
  ATTND_ASSIGN_OR_RETURN(ForwardCall call, CheckForward(request.op, inputs));
  ATTND_RETURN_IF_ERROR(backend_->Admit(call));

  const Geometry geometry = call.geometry;
  double work = 0;
  for (const auto [queries, keys] : call.sequences) {
    work += MultiplyAdds(call.op, geometry, queries, keys);
  }
  return Run({.work = std::move(call),
              .wants_lse = request.return_lse,
              .is_long = work > kShortJobMultiplyAdds,
              .payload = {.inputs = {BytesOf(inputs.q), BytesOf(inputs.k), BytesOf(inputs.v),
                                     BytesOf(inputs.block_map)}}},
             geometry, Queries{inputs.q->shape[0], inputs.q->shape[1]}, received);
}

absl::StatusOr<AttentionResult> Engine::Step(const StepRequest& request) {
  const absl::Time received = clock_();
  ATTND_ASSIGN_OR_RETURN(CheckedStep step, CheckStep(request, store_));

  const Geometry geometry = step.layers.spec.geometry;
  std::optional<Queries> queries;
  double work = 0;
  if (request.q) {
    queries = Queries{1, request.q->shape[1]};
    for (const LayerStep& part : step.parts) {
      work += MultiplyAdds(step.op, geometry, part.tokens, step.layers.longest + part.tokens);
    }
  }
  return Run({.work = std::move(step),
              .wants_lse = request.return_lse,
              .is_long = work > kShortJobMultiplyAdds,
              .payload = {.inputs = {BytesOf(request.q), BytesOf(request.k), BytesOf(request.v),
                                     BytesOf(request.sink_k)}}},
             geometry, queries, received);
}

void Engine::Close() {
  dispatcher_.Close(WithErrorInfo(absl::UnavailableError("The server is shutting down."),
                                  {.reason = "SHUTTING_DOWN"}));
}

absl::StatusOr<AttentionResult> Engine::Run(Job job, const Geometry& geometry,
                                            std::optional<Queries> queries, absl::Time received) {
  const auto [batch, tokens] = queries.value_or(Queries{});
  const int64_t out_bytes = batch * tokens * geometry.out_bytes();
  const int64_t lse_bytes = job.wants_lse ? batch * tokens * geometry.lse_bytes() : 0;
  job.bytes = out_bytes + lse_bytes;
  for (const absl::Span<const std::byte> input : job.payload.inputs) job.bytes += std::ssize(input);
  job.is_long |= job.bytes > kShortJobBytes;
  ATTND_RETURN_IF_ERROR(CheckSize(job.bytes, out_bytes + lse_bytes));
  ATTND_RETURN_IF_ERROR(admission_.Enter(job.bytes, job.is_long));
  const absl::Cleanup leave = [this, bytes = job.bytes] { admission_.Leave(bytes); };

  AttentionResult result;
  if (queries) {
    result.out = {geometry.dtype, {batch, tokens, geometry.query_heads, geometry.value_dim}};
    job.payload.outputs[Payload::kOut] = Allocate(*result.out, out_bytes);
  }
  if (job.wants_lse) {
    result.lse = {DType::kFloat32, {batch, tokens, geometry.query_heads}};
    job.payload.outputs[Payload::kLse] = Allocate(*result.lse, lse_bytes);
  }
  const absl::Time checked = clock_();
  if (job.step() != nullptr || out_bytes > 0) {
    ATTND_ASSIGN_OR_RETURN(result.times, dispatcher_.Run(std::move(job)));
  }
  result.times.receive = absl::ToDoubleSeconds(checked - received);
  result.times.total = absl::ToDoubleSeconds(clock_() - received);
  return result;
}

absl::Status Engine::CheckSize(int64_t call_bytes, int64_t result_bytes) const {
  const auto too_large = [](const char* what, int64_t bytes, int64_t limit, const char* or_else) {
    return WithErrorInfo(
        absl::ResourceExhaustedError(absl::StrFormat(
            "The call's %s take %s, over the limit of %s. Split it by batch, heads or steps%s.",
            what, FormatBytes(bytes), FormatBytes(limit), or_else)),
        {"CALL_TOO_LARGE", {{"bytes", absl::StrCat(bytes)}, {"limit", absl::StrCat(limit)}}});
  };
  if (call_bytes > plan_.max_call_bytes) {
    return too_large("inputs and outputs", call_bytes, plan_.max_call_bytes,
                     ", or raise --max-call-bytes");
  }
  if (result_bytes > max_result_bytes_) {
    return too_large("outputs", result_bytes, max_result_bytes_, "");
  }
  return absl::OkStatus();
}

}  // namespace attnd
