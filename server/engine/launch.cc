#include "server/engine/launch.h"

#include <cstdint>
#include <optional>
#include <utility>
#include <variant>
#include <vector>

#include "kernels/status_macros.h"

namespace attnd {
namespace {

PackedTensors SoftmaxTensorsIn(const StagedTensors& tensors) {
  return {.q = tensors.At(TensorId::kQ),
          .k = tensors.At(TensorId::kK),
          .v = tensors.At(TensorId::kV),
          .out = tensors.At(TensorId::kOut),
          .lse = tensors.IfAny<float>(TensorId::kLse),
          .strides = tensors.strides()};
}

void PointToTensors(Modifiers& modifiers, const StagedTensors& tensors) {
  modifiers.bias.data = tensors.IfAny(TensorId::kBias);
  modifiers.alibi.slopes = tensors.IfAny<float>(TensorId::kAlibiSlopes);
}

ScanTensors ScanTensorsIn(const StagedTensors& tensors) {
  return {.q = tensors.IfAny(TensorId::kQ),
          .k = tensors.At(TensorId::kK),
          .v = tensors.At(TensorId::kV),
          .g = tensors.IfAny(TensorId::kG),
          .beta = tensors.IfAny(TensorId::kBeta),
          .out = tensors.IfAny(TensorId::kOut)};
}

// One of the states that a tensor holds back to back. Null if it has none.
float* StateIn(const StagedTensors& tensors, TensorId id, const ScanCall& call, int64_t index) {
  std::byte* first = tensors.IfAny(id);
  if (first == nullptr) return nullptr;
  return reinterpret_cast<float*>(first + index * StateBytes(call.op, call.geometry));
}

absl::Status QueuePasses(Backend& backend, const StatelessWork& work, ForwardCall call,
                         const StagedTensors& tensors) {
  call.tensors = SoftmaxTensorsIn(tensors);
  call.block_map = tensors.IfAny<uint8_t>(TensorId::kBlockMap);
  call.gate = tensors.IfAny(TensorId::kGate);
  PointToTensors(call.modifiers, tensors);
  if (work.forward) ATTND_RETURN_IF_ERROR(backend.Forward(call));
  if (!work.backward) return absl::OkStatus();
  return backend.Backward(BackwardCall{.forward = std::move(call),
                                       .gradients = {.d_out = tensors.At(TensorId::kDOut),
                                                     .d_lse = tensors.IfAny<float>(TensorId::kDLse),
                                                     .d_q = tensors.At(TensorId::kDQ),
                                                     .d_k = tensors.At(TensorId::kDK),
                                                     .d_v = tensors.At(TensorId::kDV),
                                                     .d_gate = tensors.IfAny(TensorId::kDGate),
                                                     .d_bias = tensors.IfAny(TensorId::kDBias)},
                                       .workspace = tensors.At(TensorId::kWorkspace)});
}

absl::Status QueuePasses(Backend& backend, const StatelessWork& work, ScanCall call,
                         const StagedTensors& tensors) {
  call.tensors = ScanTensorsIn(tensors);
  for (int64_t n = 0; n < std::ssize(call.sequences); ++n) {
    call.sequences[n].initial_state = StateIn(tensors, TensorId::kInitialState, call, n);
    call.sequences[n].final_state = StateIn(tensors, TensorId::kState, call, n);
  }
  if (work.forward) ATTND_RETURN_IF_ERROR(backend.Scan(call));
  if (!work.backward) return absl::OkStatus();
  call.tensors.q = tensors.At(TensorId::kQ);
  return backend.Backward(ScanBackwardCall{
      .forward = std::move(call),
      .gradients = {.d_out = tensors.At(TensorId::kDOut),
                    .d_state = tensors.IfAny<float>(TensorId::kDState),
                    .d_q = tensors.At(TensorId::kDQ),
                    .d_k = tensors.At(TensorId::kDK),
                    .d_v = tensors.At(TensorId::kDV),
                    .d_g = tensors.IfAny(TensorId::kDG),
                    .d_beta = tensors.IfAny(TensorId::kDBeta),
                    .d_initial_state = tensors.IfAny<float>(TensorId::kDInitialState)},
      .workspace = tensors.At(TensorId::kWorkspace)});
}

absl::Status QueuePagedSteps(Backend& backend, StepCall call,
                             absl::Span<const PlacedStep* const> steps,
                             const StagedTensors& tensors) {
  for (const PlacedStep* step : steps) {
    call.sequences.insert(call.sequences.end(), step->sequences.begin(), step->sequences.end());
  }
  call.tensors = SoftmaxTensorsIn(tensors);
  call.sink_k = tensors.IfAny(TensorId::kSinkK);
  PointToTensors(call.modifiers, tensors);
  return call.sequences.empty() ? absl::OkStatus() : backend.Step(call);
}

// Copies each layer's state out of the pool, once the scan has written it.
absl::Status QueueStateCopies(Backend& backend, const std::vector<PlacedScan>& scans,
                              const std::byte* pool, int64_t state_bytes, std::byte* to) {
  for (const PlacedScan& scan : scans) {
    ATTND_RETURN_IF_ERROR(scan.to ? backend.Copy(Lane::kCompute, to, pool + *scan.to, state_bytes)
                                  : backend.Fill(Lane::kCompute, to, 0, state_bytes));
    to += state_bytes;
  }
  return absl::OkStatus();
}

absl::Status QueueScanSteps(Backend& backend, ScanCall call,
                            absl::Span<const PlacedStep* const> steps, std::byte* pool,
                            const StagedTensors& tensors) {
  std::vector<PlacedScan> scans;
  for (const PlacedStep* step : steps)
    scans.insert(scans.end(), step->scans.begin(), step->scans.end());
  const auto slot = [pool](int64_t offset) { return reinterpret_cast<float*>(pool + offset); };
  for (int64_t n = 0; n < std::ssize(scans); ++n) {
    const auto [tokens, from, to] = scans[n];
    if (tokens == 0) continue;
    call.sequences.push_back(
        {.tokens = tokens,
         .initial_state = from ? slot(*from) : StateIn(tensors, TensorId::kInitialState, call, n),
         .final_state = slot(*to)});
  }
  call.tensors = ScanTensorsIn(tensors);
  if (!call.sequences.empty()) ATTND_RETURN_IF_ERROR(backend.Scan(call));
  std::byte* states = tensors.IfAny(TensorId::kState);
  if (states == nullptr) return absl::OkStatus();
  return QueueStateCopies(backend, scans, pool, StateBytes(call.op, call.geometry), states);
}

}  // namespace

absl::Status QueueStateless(Backend& backend, StatelessWork work, const StagedTensors& tensors) {
  return std::visit(
      [&](auto& call) { return QueuePasses(backend, work, std::move(call), tensors); }, work.call);
}

absl::Status QueueSteps(Backend& backend, const CheckedStep& first,
                        absl::Span<const PlacedStep* const> steps, absl::Span<std::byte> pool,
                        const StagedTensors& tensors) {
  for (const PlacedStep* step : steps) {
    for (const auto [from, to] : step->copies) {
      ATTND_RETURN_IF_ERROR(
          backend.Copy(Lane::kCompute, &pool[to], &pool[from], first.layers.spec.page_bytes()));
    }
  }
  if (const auto* scan = std::get_if<ScanGeometry>(&first.geometry)) {
    return QueueScanSteps(backend, {.op = first.op, .geometry = *scan}, steps, pool.data(),
                          tensors);
  }
  return QueuePagedSteps(backend,
                         {.op = first.op,
                          .geometry = std::get<Geometry>(first.geometry),
                          .pool = pool,
                          .modifiers = first.modifiers},
                         steps, tensors);
}

}  // namespace attnd
