#include "server/engine/launch.h"

#include <cstdint>
#include <optional>
#include <utility>
#include <variant>
#include <vector>

#include "kernels/status_macros.h"

namespace attnd {
namespace {

PackedTensors SoftmaxTensorsIn(const StagedParts& parts) {
  return {.q = parts.At(Part::kQ),
          .k = parts.At(Part::kK),
          .v = parts.At(Part::kV),
          .out = parts.At(Part::kOut),
          .lse = parts.IfAny<float>(Part::kLse)};
}

ScanTensors ScanTensorsIn(const StagedParts& parts) {
  return {.q = parts.IfAny(Part::kQ),
          .k = parts.At(Part::kK),
          .v = parts.At(Part::kV),
          .g = parts.IfAny(Part::kG),
          .beta = parts.IfAny(Part::kBeta),
          .out = parts.IfAny(Part::kOut)};
}

// One of the states that a part holds back to back. Null if it has none.
float* StateIn(const StagedParts& parts, Part part, const ScanCall& call, int64_t index) {
  std::byte* first = parts.IfAny(part);
  if (first == nullptr) return nullptr;
  return reinterpret_cast<float*>(first + index * StateBytes(call.op, call.geometry));
}

absl::Status QueuePasses(Backend& backend, const StatelessWork& work, ForwardCall call,
                         const StagedParts& parts) {
  call.tensors = SoftmaxTensorsIn(parts);
  call.block_map = parts.IfAny<uint8_t>(Part::kBlockMap);
  call.gate = parts.IfAny(Part::kGate);
  if (work.forward) ATTND_RETURN_IF_ERROR(backend.Forward(call));
  if (!work.backward) return absl::OkStatus();
  return backend.Backward(BackwardCall{.forward = std::move(call),
                                       .gradients = {.d_out = parts.At(Part::kDOut),
                                                     .d_lse = parts.IfAny<float>(Part::kDLse),
                                                     .d_q = parts.At(Part::kDQ),
                                                     .d_k = parts.At(Part::kDK),
                                                     .d_v = parts.At(Part::kDV),
                                                     .d_gate = parts.IfAny(Part::kDGate)},
                                       .workspace = parts.At(Part::kWorkspace)});
}

absl::Status QueuePasses(Backend& backend, const StatelessWork& work, ScanCall call,
                         const StagedParts& parts) {
  call.tensors = ScanTensorsIn(parts);
  for (int64_t n = 0; n < std::ssize(call.sequences); ++n) {
    call.sequences[n].initial_state = StateIn(parts, Part::kInitialState, call, n);
    call.sequences[n].final_state = StateIn(parts, Part::kState, call, n);
  }
  if (work.forward) ATTND_RETURN_IF_ERROR(backend.Scan(call));
  if (!work.backward) return absl::OkStatus();
  call.tensors.q = parts.At(Part::kQ);
  return backend.Backward(
      ScanBackwardCall{.forward = std::move(call),
                       .gradients = {.d_out = parts.At(Part::kDOut),
                                     .d_state = parts.IfAny<float>(Part::kDState),
                                     .d_q = parts.At(Part::kDQ),
                                     .d_k = parts.At(Part::kDK),
                                     .d_v = parts.At(Part::kDV),
                                     .d_g = parts.IfAny(Part::kDG),
                                     .d_beta = parts.IfAny(Part::kDBeta),
                                     .d_initial_state = parts.IfAny<float>(Part::kDInitialState)},
                       .workspace = parts.At(Part::kWorkspace)});
}

absl::Status QueuePagedSteps(Backend& backend, StepCall call,
                             absl::Span<const PlacedStep* const> steps, const StagedParts& parts) {
  for (const PlacedStep* step : steps) {
    call.sequences.insert(call.sequences.end(), step->sequences.begin(), step->sequences.end());
  }
  call.tensors = SoftmaxTensorsIn(parts);
  call.sink_k = parts.IfAny(Part::kSinkK);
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
                            const StagedParts& parts) {
  std::vector<PlacedScan> scans;
  for (const PlacedStep* step : steps)
    scans.insert(scans.end(), step->scans.begin(), step->scans.end());
  const auto slot = [pool](int64_t offset) { return reinterpret_cast<float*>(pool + offset); };
  for (int64_t n = 0; n < std::ssize(scans); ++n) {
    const auto [tokens, from, to] = scans[n];
    if (tokens == 0) continue;
    call.sequences.push_back(
        {.tokens = tokens,
         .initial_state = from ? slot(*from) : StateIn(parts, Part::kInitialState, call, n),
         .final_state = slot(*to)});
  }
  call.tensors = ScanTensorsIn(parts);
  if (!call.sequences.empty()) ATTND_RETURN_IF_ERROR(backend.Scan(call));
  std::byte* states = parts.IfAny(Part::kState);
  if (states == nullptr) return absl::OkStatus();
  return QueueStateCopies(backend, scans, pool, StateBytes(call.op, call.geometry), states);
}

}  // namespace

absl::Status QueueStateless(Backend& backend, StatelessWork work, const StagedParts& parts) {
  return std::visit([&](auto& call) { return QueuePasses(backend, work, std::move(call), parts); },
                    work.call);
}

absl::Status QueueSteps(Backend& backend, const CheckedStep& first,
                        absl::Span<const PlacedStep* const> steps, absl::Span<std::byte> pool,
                        const StagedParts& parts) {
  for (const PlacedStep* step : steps) {
    for (const auto [from, to] : step->copies) {
      ATTND_RETURN_IF_ERROR(
          backend.Copy(Lane::kCompute, &pool[to], &pool[from], first.layers.spec.page_bytes()));
    }
  }
  if (const auto* scan = std::get_if<ScanGeometry>(&first.geometry)) {
    return QueueScanSteps(backend, {.op = first.op, .geometry = *scan}, steps, pool.data(), parts);
  }
  return QueuePagedSteps(
      backend, {.op = first.op, .geometry = std::get<Geometry>(first.geometry), .pool = pool},
      steps, parts);
}

}  // namespace attnd
