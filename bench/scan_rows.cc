#include "bench/scan_rows.h"

#include <algorithm>
#include <cmath>
#include <random>

#include "kernels/convert.h"
#include "kernels/status_macros.h"

namespace attnd::bench {
namespace {

struct Load {
  Operator op;
  ScanGeometry geometry;
  int32_t batch = 1;
  int32_t tokens = 0;
};

float Same(float x) { return x; }
float Sigmoid(float x) { return 1 / (1 + std::exp(-x)); }
float LogSigmoid(float x) { return std::log(Sigmoid(x)); }

// `shape` of normal random values. They repeat, with a prime period.
absl::StatusOr<std::byte*> Random(Device& device, int64_t bytes, DType dtype, float shape(float)) {
  static std::mt19937 random(1);
  std::vector<float> values(std::min<int64_t>(bytes / SizeOf(dtype), 262'139));
  std::normal_distribution<float> normal;
  for (float& value : values) value = shape(normal(random));
  std::vector<std::byte> period(values.size() * SizeOf(dtype));
  FromFloats(values.data(), std::ssize(values), dtype, period.data());

  ATTND_ASSIGN_OR_RETURN(const std::byte* first, device.Upload(period));
  ATTND_ASSIGN_OR_RETURN(std::byte * memory, device.Allocate(bytes));
  for (int64_t done = 0; done < bytes; done += std::ssize(period)) {
    ATTND_RETURN_IF_ERROR(device.backend().Copy(Lane::kCompute, memory + done, first,
                                                std::min(bytes - done, std::ssize(period))));
  }
  return memory;
}

absl::StatusOr<ScanCall> RandomCall(const Load& load, Device& device) {
  const ScanGeometry& g = load.geometry;
  const int64_t tokens = int64_t{load.batch} * load.tokens;
  ScanCall call{load.op, g, std::vector(load.batch, ScanSequence{.tokens = load.tokens})};
  ScanTensors& t = call.tensors;
  ATTND_ASSIGN_OR_RETURN(t.q, Random(device, tokens * g.q_bytes(), g.dtype, Same));
  ATTND_ASSIGN_OR_RETURN(t.k, Random(device, tokens * g.k_bytes(), g.dtype, Same));
  ATTND_ASSIGN_OR_RETURN(t.v, Random(device, tokens * g.v_bytes(), g.dtype, Same));
  ATTND_ASSIGN_OR_RETURN(t.out, device.Allocate(tokens * g.v_bytes()));
  if (g.gate != Gate::kNone) {
    ATTND_ASSIGN_OR_RETURN(t.g, Random(device, tokens * g.g_bytes(), g.g_dtype, LogSigmoid));
  }
  if (std::holds_alternative<DeltaRule>(load.op.kind)) {
    ATTND_ASSIGN_OR_RETURN(t.beta, Random(device, tokens * g.beta_bytes(), g.beta_dtype, Sigmoid));
  }
  return call;
}

absl::StatusOr<Run> Forward(const Load& load, Device& device) {
  ATTND_ASSIGN_OR_RETURN(const ScanCall call, RandomCall(load, device));
  return [call, &device] { return device.backend().Scan(call); };
}

// Sessions, each of which reads one state slot and writes another, scattered over a pool.
absl::StatusOr<Run> Stepped(const Load& load, Device& device) {
  ATTND_ASSIGN_OR_RETURN(ScanCall call, RandomCall(load, device));
  const int64_t slot_bytes = StateBytes(load.op, load.geometry);
  std::vector<float*> slots(2 * call.sequences.size());
  ATTND_ASSIGN_OR_RETURN(std::byte * pool,
                         Random(device, std::ssize(slots) * slot_bytes, DType::kFloat32, Same));
  for (size_t n = 0; n < slots.size(); ++n) {
    slots[n] = reinterpret_cast<float*>(pool + n * slot_bytes);
  }
  std::shuffle(slots.begin(), slots.end(), std::mt19937(0));
  for (size_t n = 0; n < call.sequences.size(); ++n) {
    call.sequences[n].initial_state = slots[2 * n];
    call.sequences[n].final_state = slots[2 * n + 1];
  }
  return [call, &device] { return device.backend().Scan(call); };
}

absl::StatusOr<Run> Backward(const Load& load, Device& device) {
  const ScanGeometry& g = load.geometry;
  const int64_t tokens = int64_t{load.batch} * load.tokens;
  ScanBackwardCall call;
  ATTND_ASSIGN_OR_RETURN(call.forward, RandomCall(load, device));
  ScanGradients& d = call.gradients;
  ATTND_ASSIGN_OR_RETURN(d.d_out, Random(device, tokens * g.v_bytes(), g.dtype, Same));
  ATTND_ASSIGN_OR_RETURN(d.d_q, device.Allocate(tokens * g.q_bytes()));
  ATTND_ASSIGN_OR_RETURN(d.d_k, device.Allocate(tokens * g.k_bytes()));
  ATTND_ASSIGN_OR_RETURN(d.d_v, device.Allocate(tokens * g.v_bytes()));
  if (call.forward.tensors.g != nullptr) {
    ATTND_ASSIGN_OR_RETURN(d.d_g, device.Allocate(tokens * g.g_bytes()));
  }
  if (call.forward.tensors.beta != nullptr) {
    ATTND_ASSIGN_OR_RETURN(d.d_beta, device.Allocate(tokens * g.beta_bytes()));
  }
  ATTND_ASSIGN_OR_RETURN(const int64_t bytes, device.backend().WorkspaceBytes(call));
  ATTND_ASSIGN_OR_RETURN(call.workspace, device.Allocate(bytes));
  return [call, &device] { return device.backend().Backward(call); };
}

ScanGeometry Heads(int32_t key_heads, int32_t value_heads, int32_t dim, Gate gate,
                   DType dtype = DType::kBFloat16) {
  return {dtype, key_heads, key_heads, value_heads, dim, dim, gate, DType::kFloat32, dtype};
}

}  // namespace

std::vector<Row> ScanRows() {
  const Operator linear{Linear{}};
  const Operator gated{GatedLinear{}};
  const Operator delta{DeltaRule{.normalize_qk = true}};
  const ScanGeometry qwen = Heads(16, 32, 128, Gate::kPerHead);
  const ScanGeometry per_channel = Heads(16, 16, 128, Gate::kPerChannel);
  const std::pair<std::string, Load> loads[] = {
      {"linear", {linear, Heads(16, 16, 64, Gate::kNone), 4, 8192}},
      {"linear-fp32", {linear, Heads(16, 16, 64, Gate::kNone, DType::kFloat32), 1, 8192}},
      {"gated-linear", {gated, Heads(16, 16, 128, Gate::kPerHead), 4, 8192}},
      {"gated-linear-channel", {gated, per_channel, 4, 8192}},
      {"linear-half", {linear, Heads(16, 16, 64, Gate::kNone, DType::kFloat16), 4, 8192}},
      {"linear-channel", {linear, per_channel, 4, 8192}},
      {"delta", {delta, qwen, 4, 8192}},
      {"delta-long", {delta, qwen, 1, 32'768}},
      {"delta-channel", {delta, per_channel, 4, 8192}}};
  std::vector<Row> rows = {{"delta-token", std::bind_front(Stepped, Load{delta, qwen, 256, 1})}};
  for (const auto& [name, load] : loads) {
    rows.push_back({name, std::bind_front(Forward, load)});
    rows.push_back({name + "-backward", std::bind_front(Backward, load)});
  }
  return rows;
}

}  // namespace attnd::bench
