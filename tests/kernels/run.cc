#include "tests/kernels/run.h"

#include <algorithm>
#include <random>

#include "tests/kernels/arena.h"

namespace attnd::kernel_test {
namespace {

PackedTensors WithQueries(const Attention& a, Arena& arena) {
  const Geometry& g = a.call.geometry;
  const int64_t rows = std::ssize(a.q) / g.key_dim;
  return {.q = arena.Put(a.q, g.dtype),
          .out = arena.Nans(rows * g.Bytes(1, g.value_dim)),
          .lse = HasLse(a.call.op) ? reinterpret_cast<float*>(arena.Nans(rows * 4)) : nullptr};
}

Modifiers ModifiersOf(const Attention& a, Arena& arena) {
  Modifiers modifiers = a.call.modifiers;
  modifiers.bias.data = arena.Put(a.bias, modifiers.bias.dtype);
  modifiers.alibi.slopes = reinterpret_cast<float*>(arena.Put(a.alibi_slopes, DType::kFloat32));
  return modifiers;
}

Result Read(const Attention& a, const PackedTensors& tensors, Arena& arena) {
  const Geometry& g = a.call.geometry;
  const int64_t rows = std::ssize(a.q) / g.key_dim;
  return {arena.Get(tensors.out, rows * g.value_dim, g.dtype),
          arena.Get(tensors.lse, HasLse(a.call.op) ? rows : 0, DType::kFloat32)};
}

// Gives the step each sequence's `new_tokens` keys and values that end at its `length`.
void AddNewTokens(const Attention& a, Arena& arena, StepCall& step) {
  const Geometry& g = step.geometry;
  const auto gather = [&](const std::vector<float>& tensor, int64_t width) {
    std::vector<float> tokens;
    auto first = tensor.begin();
    for (size_t n = 0; n < step.sequences.size(); ++n) {
      const auto end = first + step.sequences[n].length * width;
      tokens.insert(tokens.end(), end - step.sequences[n].new_tokens * width, end);
      first += a.call.sequences[n].keys * width;
    }
    return arena.Put(tokens, g.dtype);
  };
  step.tensors.k = gather(a.k, g.kv_heads * g.key_dim);
  step.tensors.v = gather(a.v, g.kv_heads * g.value_dim);
}

// Queues the forward call, and returns it.
ForwardCall Forward(Backend& backend, const Attention& attention, Arena& arena) {
  ForwardCall call = attention.call;
  ExpectOk(backend.Admit(call));
  call.tensors = WithQueries(attention, arena);
  call.tensors.k = arena.Put(attention.k, call.geometry.dtype);
  call.tensors.v = arena.Put(attention.v, call.geometry.dtype);
  call.block_map = reinterpret_cast<const uint8_t*>(arena.Put(attention.block_map));
  if (call.has_gate) call.gate = arena.Put(attention.gate, call.geometry.dtype);
  call.modifiers = ModifiersOf(attention, arena);
  ExpectOk(backend.Forward(call));
  return call;
}

}  // namespace

Result RunForward(Backend& backend, const Attention& attention) {
  Arena arena(backend);
  return Read(attention, Forward(backend, attention, arena).tensors, arena);
}

Result RunBackward(Backend& backend, const Attention& attention) {
  Arena arena(backend);
  const DType dtype = attention.call.geometry.dtype;
  const auto room_for = [&](const std::vector<float>& tensor) {
    return arena.Nans(std::ssize(tensor) * SizeOf(dtype));
  };
  BackwardCall call{.forward = Forward(backend, attention, arena),
                    .gradients = {.d_out = arena.Put(attention.d_out, dtype),
                                  .d_q = room_for(attention.q),
                                  .d_k = room_for(attention.k),
                                  .d_v = room_for(attention.v)}};
  if (!attention.d_lse.empty()) {
    call.gradients.d_lse = reinterpret_cast<float*>(arena.Put(attention.d_lse, DType::kFloat32));
  }
  if (call.forward.has_gate) call.gradients.d_gate = room_for(attention.gate);
  const Bias& bias = call.forward.modifiers.bias;
  if (bias.present) call.gradients.d_bias = arena.Nans(bias.bytes());
  call.workspace = arena.Nans(backend.WorkspaceBytes(call).value());
  ExpectOk(backend.Backward(call));

  Result result = Read(attention, call.forward.tensors, arena);
  result.gradients = {arena.Get(call.gradients.d_q, std::ssize(attention.q), dtype),
                      arena.Get(call.gradients.d_k, std::ssize(attention.k), dtype),
                      arena.Get(call.gradients.d_v, std::ssize(attention.v), dtype),
                      arena.Get(call.gradients.d_gate, std::ssize(attention.gate), dtype),
                      arena.Get(call.gradients.d_bias, std::ssize(attention.bias), bias.dtype)};
  return result;
}

Result RunPaged(Backend& backend, const Attention& attention, const std::vector<float>& sink_k) {
  const ForwardCall& call = attention.call;
  const int64_t page_bytes = PageBytes(call.op, call.geometry);
  std::vector<int64_t> free_pages = {0};  // One stays unused.
  for (const SequenceLengths lengths : call.sequences) {
    for (int32_t key = 0; key < lengths.keys; key += kPageTokens) {
      free_pages.push_back(std::ssize(free_pages) * page_bytes);
    }
  }
  Arena arena(backend);
  const int64_t pool_bytes = std::ssize(free_pages) * page_bytes;
  const auto pool = absl::MakeSpan(arena.Nans(pool_bytes), pool_bytes);
  std::shuffle(free_pages.begin(), free_pages.end(), std::mt19937(3));

  StepCall history{.op = call.op, .geometry = call.geometry, .pool = pool};
  StepCall step = history;
  std::vector<std::vector<int64_t>> held(call.sequences.size());
  const int32_t granule = StepGranule(call.op);
  const int32_t sink_pages = CeilDiv(WindowOf(call.op).sink_tokens, kPageTokens);
  size_t taken = 0;
  for (size_t n = 0; n < call.sequences.size(); ++n) {
    const auto [queries, keys] = call.sequences[n];
    const int32_t past = keys - std::min(keys, queries) / granule * granule;
    const auto pages = absl::MakeSpan(free_pages).subspan(taken, CeilDiv(keys, kPageTokens));
    taken += pages.size();
    history.sequences.push_back(
        {.new_tokens = past, .length = past, .pages = pages.first(CeilDiv(past, kPageTokens))});

    const auto needed = std::min<int32_t>(past, FirstKeyInWindow(call.op, queries, keys));
    const int32_t dropped = std::max(0, needed / kPageTokens - sink_pages);
    for (int32_t page = 0; page < std::ssize(pages); ++page) {
      if (page < sink_pages || page >= sink_pages + dropped) held[n].push_back(pages[page]);
    }
    step.sequences.push_back({.queries = queries,
                              .new_tokens = keys - past,
                              .length = keys,
                              .pages = held[n],
                              .dropped_pages = dropped});
  }

  AddNewTokens(attention, arena, history);
  ExpectOk(backend.Step(history));
  step.modifiers = ModifiersOf(attention, arena);
  ExpectOk(backend.Admit(step));
  step.tensors = WithQueries(attention, arena);
  AddNewTokens(attention, arena, step);
  if (!sink_k.empty()) step.sink_k = arena.Put(sink_k, call.geometry.dtype);
  ExpectOk(backend.Step(step));
  return Read(attention, step.tensors, arena);
}

}  // namespace attnd::kernel_test
