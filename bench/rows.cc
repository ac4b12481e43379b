#include "bench/rows.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <map>
#include <memory>
#include <random>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "kernels/status_macros.h"

namespace attnd::bench {
namespace {

struct Load {
  Operator op;
  Geometry geometry;
  int32_t batch = 1;
  SequenceLengths lengths;
  bool has_bias = false;  // The same for each sequence.
  bool has_alibi = false;
  bool wants_d_bias = false;
};

absl::StatusOr<PackedTensors> RandomTensors(Device& device, const Geometry& g, int64_t queries,
                                            int64_t keys) {
  PackedTensors tensors;
  ATTND_ASSIGN_OR_RETURN(tensors.q, device.Normal(queries * g.q_bytes(), g.dtype));
  ATTND_ASSIGN_OR_RETURN(tensors.k, device.Normal(keys * g.k_bytes(), g.dtype));
  ATTND_ASSIGN_OR_RETURN(tensors.v, device.Normal(keys * g.v_bytes(), g.dtype));
  ATTND_ASSIGN_OR_RETURN(tensors.out, device.Allocate(queries * g.out_bytes()));
  return tensors;
}

absl::StatusOr<std::byte*> RandomMap(Device& device, const Load& load) {
  constexpr int kBlocksInRow = 64;
  const int64_t blocks = load.lengths.keys / kPageTokens;
  std::vector<std::byte> map(load.geometry.query_heads * blocks * blocks);
  std::mt19937 random(0);
  for (auto row = map.begin(); row != map.end(); row += blocks) {
    std::fill_n(row, kBlocksInRow, std::byte{1});
    std::shuffle(row, row + blocks, random);
  }
  return device.Upload(map);
}

absl::StatusOr<Modifiers> ModifiersOf(const Load& load, Device& device) {
  const Geometry& g = load.geometry;
  Modifiers modifiers{.dropout = Dropout(load.op.dropout, /*seed=*/0)};
  if (Bias& bias = modifiers.bias; load.has_bias) {
    bias = {true, g.dtype, 1, g.query_heads, load.lengths.queries, load.lengths.keys};
    ATTND_ASSIGN_OR_RETURN(bias.data, device.Normal(bias.bytes(), g.dtype));
  }
  if (load.has_alibi) {
    std::vector<float> slopes(g.query_heads);
    for (int head = 0; float& slope : slopes) {
      slope = static_cast<float>(std::exp2(-8.0 * ++head / g.query_heads));
    }
    ATTND_ASSIGN_OR_RETURN(const std::byte* placed,
                           device.Upload({reinterpret_cast<std::byte*>(slopes.data()),
                                          slopes.size() * sizeof(float)}));
    modifiers.alibi = {.present = true, .slopes = reinterpret_cast<const float*>(placed)};
  }
  return modifiers;
}

absl::StatusOr<ForwardCall> RandomCall(const Load& load, Device& device) {
  ForwardCall call{
      .op = load.op, .geometry = load.geometry, .sequences = std::vector(load.batch, load.lengths)};
  ATTND_ASSIGN_OR_RETURN(call.tensors,
                         RandomTensors(device, load.geometry, load.batch * load.lengths.queries,
                                       load.batch * load.lengths.keys));
  ATTND_ASSIGN_OR_RETURN(call.modifiers, ModifiersOf(load, device));
  if (std::holds_alternative<BlockSparse>(load.op.kind)) {
    ATTND_ASSIGN_OR_RETURN(const std::byte* map, RandomMap(device, load));
    call.block_map = reinterpret_cast<const uint8_t*>(map);
  }
  if (std::holds_alternative<VideoSparse>(load.op.kind)) {
    call.has_gate = true;
    ATTND_ASSIGN_OR_RETURN(
        call.gate, device.Normal(load.batch * load.lengths.queries * load.geometry.out_bytes()));
  }
  return call;
}

absl::StatusOr<Run> Stateless(const Load& load, Device& device) {
  ATTND_ASSIGN_OR_RETURN(const ForwardCall call, RandomCall(load, device));
  return [call, &device] { return device.backend().Forward(call); };
}

// From the forward call's results. A run includes any selection.
absl::StatusOr<Run> Backward(const Load& load, Device& device) {
  const Geometry& g = load.geometry;
  const int64_t queries = load.batch * load.lengths.queries;
  const int64_t keys = load.batch * load.lengths.keys;
  BackwardCall call;
  ATTND_ASSIGN_OR_RETURN(call.forward, RandomCall(load, device));
  ATTND_ASSIGN_OR_RETURN(std::byte * lse, device.Allocate(queries * g.lse_bytes()));
  if (HasLse(load.op)) call.forward.tensors.lse = reinterpret_cast<float*>(lse);
  ATTND_RETURN_IF_ERROR(device.backend().Forward(call.forward));

  ATTND_ASSIGN_OR_RETURN(call.gradients.d_out, device.Normal(queries * g.out_bytes(), g.dtype));
  ATTND_ASSIGN_OR_RETURN(call.gradients.d_q, device.Allocate(queries * g.q_bytes()));
  ATTND_ASSIGN_OR_RETURN(call.gradients.d_k, device.Allocate(keys * g.k_bytes()));
  ATTND_ASSIGN_OR_RETURN(call.gradients.d_v, device.Allocate(keys * g.v_bytes()));
  if (call.forward.has_gate) {
    ATTND_ASSIGN_OR_RETURN(call.gradients.d_gate, device.Allocate(queries * g.out_bytes()));
  }
  if (load.wants_d_bias) {
    ATTND_ASSIGN_OR_RETURN(call.gradients.d_bias,
                           device.Allocate(call.forward.modifiers.bias.bytes()));
  }
  ATTND_ASSIGN_OR_RETURN(const int64_t workspace_bytes, device.backend().WorkspaceBytes(call));
  ATTND_ASSIGN_OR_RETURN(call.workspace, device.Allocate(workspace_bytes));
  return [call, &device] { return device.backend().Backward(call); };
}

// Sessions whose pages are scattered over the pool. A run that `stores` replaces their last step,
// so it writes that step's keys and values as well as attending.
absl::StatusOr<Run> InSessions(const Load& load, Device& device, bool stores) {
  const Geometry& g = load.geometry;
  const auto [queries, keys] = load.lengths;
  const int64_t page_bytes = PageBytes(load.op, g);
  const int64_t pages_each = CeilDiv(keys, kPageTokens);
  const auto pages = std::make_shared<std::vector<int64_t>>();
  for (int64_t page = 0; page < load.batch * pages_each; ++page)
    pages->push_back(page * page_bytes);
  std::shuffle(pages->begin(), pages->end(), std::mt19937(0));

  const int64_t pool_bytes = std::ssize(*pages) * page_bytes;
  ATTND_ASSIGN_OR_RETURN(std::byte * pool, device.Allocate(pool_bytes));
  StepCall call{.op = load.op, .geometry = g, .pool = absl::MakeSpan(pool, pool_bytes)};
  for (int n = 0; n < load.batch; ++n) {
    call.sequences.push_back({.new_tokens = keys,
                              .length = keys,
                              .pages = absl::MakeSpan(*pages).subspan(n * pages_each, pages_each)});
  }
  ATTND_ASSIGN_OR_RETURN(call.tensors,
                         RandomTensors(device, g, load.batch * queries, load.batch * keys));
  ATTND_RETURN_IF_ERROR(device.backend().Step(call));

  for (PagedSequence& sequence : call.sequences) {
    sequence.queries = queries;
    sequence.new_tokens = stores ? queries : 0;
  }
  ATTND_ASSIGN_OR_RETURN(call.tensors,
                         RandomTensors(device, g, load.batch * queries, load.batch * queries));
  return [call, pages, &device] { return device.backend().Step(call); };
}

absl::StatusOr<Run> Stepped(const Load& load, Device& device) {
  return InSessions(load, device, true);
}
absl::StatusOr<Run> Attended(const Load& load, Device& device) {
  return InSessions(load, device, false);
}

Geometry InInt8(Geometry geometry) {
  geometry.format = PageFormat::kInt8;
  return geometry;
}

Geometry DeepSeek(int32_t heads) {
  return {DType::kBFloat16, heads, 1, 576, 512, PageFormat::kLatent};
}

Operator LightForcing(int32_t block_size) {
  return {Hierarchical{
      .keep_ratio = 0.12, .block_size = block_size, .sink_frames = 1, .near_frames = 2}};
}

// A bias, ALiBi, dropout and determinism.
void AddModifiedRows(std::vector<Row>& rows) {
  const auto add = [&](const std::string& name, const Load& load, bool forward = true) {
    if (forward) rows.push_back({name, std::bind_front(Stateless, load)});
    rows.push_back({name + "-backward", std::bind_front(Backward, load)});
  };
  const Dense causal{.causal = true};
  for (const int32_t dim : {128, 64}) {
    const Geometry g{DType::kBFloat16, 32, 8, dim, dim};
    const SequenceLengths lengths{8192, 8192};
    const std::string suffix = dim == 128 ? "" : "-64";
    add("bias" + suffix, {{causal}, g, 2, lengths, /*has_bias=*/true});
    add("alibi" + suffix, {{causal}, g, 2, lengths, /*has_bias=*/false, /*has_alibi=*/true});
    add("dropout" + suffix, {{.kind = causal, .dropout = 0.1}, g, 2, lengths});
    add("deterministic" + suffix, {{.kind = causal, .deterministic = true}, g, 2, lengths},
        /*forward=*/false);
  }
  add("learned-bias", {.op = {Dense{}},
                       .geometry = {DType::kBFloat16, 12, 12, 64, 64},
                       .batch = 32,
                       .lengths = {512, 512},
                       .has_bias = true,
                       .wants_d_bias = true});
}

}  // namespace

std::vector<Row> Rows() {
  constexpr Geometry kWan{DType::kBFloat16, 12, 12, 128, 128};
  constexpr Geometry kLlama{DType::kBFloat16, 32, 8, 128, 128};
  constexpr Geometry kFastVideo{DType::kBFloat16, 16, 16, 128, 128};
  constexpr Geometry kLiger{DType::kBFloat16, 16, 16, 64, 64};
  constexpr SequenceLengths kLastChunk{4608, 32'256};
  constexpr SequenceLengths kClip{29'120, 29'120};  // 77 frames of 448 by 832 pixels.
  const Operator causal{Dense{.causal = true}};
  // Sized for the CPU.
  const Load cpu_dense{{Dense{}}, {DType::kFloat32, 4, 4, 128, 128}, 1, {1024, 4096}};
  const Load cpu_causal{causal, {DType::kFloat32, 8, 2, 64, 64}, 1, {2048, 2048}};
  const auto row = [](const std::string& name, auto prepare, const Load& load) {
    return Row{name, std::bind_front(prepare, load)};
  };
  std::vector<Row> rows = {
      row("hierarchical-64", Stepped, {LightForcing(64), kWan, 1, kLastChunk}),
      row("hierarchical-128", Stepped, {LightForcing(128), kWan, 1, kLastChunk}),
      row("dense", Stateless, {{Dense{}}, kWan, 1, kLastChunk}),
      row("dense-step", Stepped, {{Dense{}}, kWan, 1, kLastChunk}),
      row("dense-causal", Stateless, {causal, kLlama, 2, {8192, 8192}}),
      row("decode-batch", Stepped, {causal, kLlama, 64, {1, 4096}}),
      row("decode-one", Stepped, {causal, kLlama, 1, {1, 4096}}),
      row("decode-long", Stepped, {causal, kLlama, 1, {1, 131'072}}),
      row("decode-batch-int8", Stepped, {causal, InInt8(kLlama), 64, {1, 4096}}),
      row("decode-long-int8", Stepped, {causal, InInt8(kLlama), 1, {1, 131'072}}),
      row("dense-step-int8", Stepped, {{Dense{}}, InInt8(kWan), 1, kLastChunk}),
      row("hierarchical-64-int8", Stepped, {LightForcing(64), InInt8(kWan), 1, kLastChunk}),
      row("hierarchical-128-int8", Stepped, {LightForcing(128), InInt8(kWan), 1, kLastChunk}),
      row("decode-latent-16", Stepped, {causal, DeepSeek(16), 64, {1, 4096}}),
      row("decode-latent-128", Stepped, {causal, DeepSeek(128), 64, {1, 4096}}),
      row("neighborhood", Stateless, {{Neighborhood{}}, kLiger, 4, {4096, 4096}}),
      row("block-sparse", Stateless, {{BlockSparse{}}, kFastVideo, 1, {49'152, 49'152}}),
      row("dense-fp32", Stateless, cpu_dense),
      row("dense-fp32-backward", Backward, cpu_dense),
      row("dense-causal-fp32", Stateless, cpu_causal),
      row("dense-causal-fp32-backward", Backward, cpu_causal),
      row("video-sparse", Stateless, {{VideoSparse{64}}, kFastVideo, 1, {49'152, 49'152}}),
      row("video-sparse-backward", Backward, {{VideoSparse{64}}, kFastVideo, 1, {49'152, 49'152}}),
      row("moba", Stateless, {{Moba{1040, 6}}, kWan, 1, kClip}),
      row("moba-backward", Backward, {{Moba{1040, 6}}, kWan, 1, kClip}),
      row("moba-threshold", Stateless, {{Moba{208}}, kWan, 1, kClip}),
      row("moba-threshold-backward", Backward, {{Moba{208}}, kWan, 1, kClip}),
      row("hierarchical-64-backward", Backward, {LightForcing(64), kWan, 1, kLastChunk}),
      row("hierarchical-128-backward", Backward, {LightForcing(128), kWan, 1, kLastChunk}),
      row("dense-backward", Backward, {{Dense{}}, kWan, 1, kLastChunk}),
      row("dense-causal-backward", Backward, {causal, kLlama, 2, {8192, 8192}}),
      row("neighborhood-backward", Backward, {{Neighborhood{}}, kLiger, 4, {4096, 4096}}),
      row("block-sparse-backward", Backward, {{BlockSparse{}}, kFastVideo, 1, {49'152, 49'152}})};
  for (const int32_t dim : {64, 96, 192, 256}) {
    const Load load{
        causal, {DType::kBFloat16, 32, 8, dim, dim == 192 ? 128 : dim}, 2, {8192, 8192}};
    const std::string name = "dense-causal-" + std::to_string(dim);
    rows.push_back(row(name, Stateless, load));
    rows.push_back(row(name + "-backward", Backward, load));
  }
  AddModifiedRows(rows);
  return rows;
}

std::optional<Row> RowOfShape(const std::string& name) {
  const std::map<std::string, decltype(&Stateless)> passes = {
      {"forward", Stateless}, {"backward", Backward}, {"attend", Attended}};
  const std::map<std::string, bool> masks = {{"causal", true}, {"full", false}};
  const std::map<std::string, DType> types = {
      {"bfloat16", DType::kBFloat16}, {"float16", DType::kFloat16}, {"float32", DType::kFloat32}};
  Load load;
  Geometry& g = load.geometry;
  const std::array sizes = {&load.batch,    &load.lengths.queries, &load.lengths.keys,
                            &g.query_heads, &g.kv_heads,           &g.key_dim,
                            &g.value_dim};
  const std::vector<std::string> words = absl::StrSplit(name, ':');
  if (words.size() != 3 + sizes.size() || !passes.contains(words[0]) || !masks.contains(words[1]) ||
      !types.contains(words[2])) {
    return std::nullopt;
  }
  for (size_t i = 0; i < sizes.size(); ++i) {
    if (!absl::SimpleAtoi(words[3 + i], sizes[i]) || *sizes[i] < 1) return std::nullopt;
  }
  if (g.query_heads % g.kv_heads != 0 || std::max(g.key_dim, g.value_dim) > kMaxDim)
    return std::nullopt;
  load.op = {Dense{.causal = masks.at(words[1])}};
  g.dtype = types.at(words[2]);
  return Row{name, std::bind_front(passes.at(words[0]), load)};
}

}  // namespace attnd::bench
