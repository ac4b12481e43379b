#include "kernels/plan/softmax/problem.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace attnd::softmax {
namespace {

Logits LogitsOf(const Operator& op, const Geometry& geometry, bool adds_terms) {
  const double scale = op.scale.value_or(1 / std::sqrt(geometry.key_dim));
  if (const auto* dense = std::get_if<Dense>(&op.kind); dense != nullptr && dense->softcap != 0) {
    const auto cap = static_cast<float>(dense->softcap);
    return {.factor = adds_terms ? 1 : cap,
            .reshaped = true,
            .capped = true,
            .inner = static_cast<float>(scale / dense->softcap),
            .gain = adds_terms ? cap : 1};
  }
  const auto factor = static_cast<float>(scale);
  if (adds_terms) return {.gain = factor};
  if (factor > 0 && std::isnormal(factor)) return {.factor = factor};
  return {.reshaped = true, .inner = factor};
}

// Each of these sets up an operator's policy and its selection.
void Configure(const Dense& op, Work& work) {
  work.pattern.kind = PolicyKind::kRanges;
  work.pattern.ranges = {
      .causal = op.causal, .window = op.window.tokens, .sink_tokens = op.window.sink_tokens};
}

void Configure(const BlockSparse& op, Work& work) {
  work.pattern.kind = PolicyKind::kMap;
  work.pattern.map.cell_tokens = op.block_size;
}

void Configure(const Hierarchical& op, Work& work) {
  Configure(BlockSparse{op.block_size}, work);
  work.selects = true;
  work.selection = {.selector = Selector::kHierarchical,
                    .cell_tokens = op.block_size,
                    .unit_tokens = work.store.paged ? kPageTokens : op.block_size,
                    .keep_ratio = op.keep_ratio,
                    .frame_tokens = op.frame_tokens,
                    .keep_frames = op.keep_frames,
                    .sink_frames = op.sink_frames,
                    .near_frames = op.near_frames};
}

void Configure(const VideoSparse& op, Work& work) {
  Configure(BlockSparse{op.block_size}, work);
  work.selects = true;
  work.selection = {.selector = Selector::kVideoSparse,
                    .cell_tokens = op.block_size,
                    .unit_tokens = op.block_size,
                    .top_k = op.top_k};
}

void Configure(const Moba& op, Work& work) {
  work.pattern.kind = PolicyKind::kPicks;
  work.pattern.picks.chunk_tokens = op.chunk_tokens;
  work.selects = true;
  work.selection = {.selector = Selector::kMoba,
                    .cell_tokens = op.chunk_tokens,
                    .unit_tokens = op.chunk_tokens,
                    .top_k = op.top_k,
                    .threshold = op.threshold};
}

// The value for one of GridPolicy's axes, from a list that has only the last of them, or none.
int32_t OnAxis(const std::vector<int32_t>& values, int axis, int32_t otherwise) {
  const auto index = axis - (kGridAxes - std::ssize(values));
  return index < 0 ? otherwise : values[index];
}

void Configure(const Neighborhood& op, Work& work) {
  work.pattern.kind = PolicyKind::kGrid;
  GridPolicy& grid = work.pattern.grid;
  for (int axis = 0; axis < kGridAxes; ++axis) {
    grid.axes[axis] = {.length = OnAxis(op.grid, axis, axis == kGridAxes - 1 ? 0 : 1),
                       .size = OnAxis(op.size, axis, Neighborhood::kDefaultSize),
                       .dilation = OnAxis(op.dilation, axis, 1),
                       .shifts = op.shift_borders};
  }
  grid.comb = 0;
  for (int32_t key = 0; key < kPageTokens; key += grid.axes[kGridAxes - 1].dilation) {
    grid.comb |= KeyMask{1} << key;
  }
}

void Configure(const SlidingTile& op, Work& work) {
  work.pattern.kind = PolicyKind::kGrid;
  GridPolicy& grid = work.pattern.grid;
  grid.cell_tokens = grid.text_start = op.tile_tokens;
  for (int axis = 0; axis < kGridAxes; ++axis) {
    grid.axes[axis] = {.length = OnAxis(op.grid, axis, 1), .shifts = true};
    grid.text_start *= grid.axes[axis].length;
  }
  grid.text_end = grid.text_start + op.text_tokens;
}

std::vector<int32_t> PolicyTableOf(const ForwardCall& call) {
  const auto* tiles = std::get_if<SlidingTile>(&call.op.kind);
  if (tiles == nullptr) return call.block_sizes;
  std::vector<int32_t> sizes;
  for (int32_t head = 0; head < call.geometry.query_heads; ++head) {
    const std::vector<int32_t>& window = tiles->windows[head % tiles->windows.size()];
    for (int axis = 0; axis < kGridAxes; ++axis) sizes.push_back(OnAxis(window, axis, 1));
  }
  return sizes;
}

InputStrides StridesOf(const Geometry& g, const InputStrides& given) {
  return {.q = given.q.OrPacked(g.query_heads, g.Bytes(1, g.key_dim)),
          .k = given.k.OrPacked(g.kv_heads, g.Bytes(1, g.key_dim)),
          .v = given.v.OrPacked(g.kv_heads, g.Bytes(1, g.value_dim))};
}

template <typename Call>
Work CommonWork(const Call& call, const KeyStore& store) {
  Work work{.geometry = call.geometry,
            .logits = LogitsOf(call.op, call.geometry, call.modifiers.adds()),
            .q = call.tensors.q,
            .out = call.tensors.out,
            .lse = call.tensors.lse,
            .store = store,
            .modifiers = call.modifiers,
            .deterministic = call.op.deterministic};
  const InputStrides strides = StridesOf(call.geometry, call.tensors.strides);
  work.q_strides = strides.q;
  work.store.k_strides = strides.k;
  work.store.v_strides = strides.v;
  std::visit(
      [&](const auto& kind) {
        // The recurrent operators have no policy, and are never part of a softmax call.
        if constexpr (requires { Configure(kind, work); }) Configure(kind, work);
      },
      call.op.kind);
  return work;
}

// Gives a member that has queries its policy and its place among them.
void Enrol(const Operator& op, Member& member, Problem& problem) {
  Sequence& sequence = member.sequence;
  sequence.first_query = problem.common.total_queries;
  problem.common.total_queries += sequence.queries;

  member.policy = problem.common.pattern.kind;
  if (const auto* frames = std::get_if<Hierarchical>(&op.kind)) {
    // The keys between the sinks and the window don't exist for this operator.
    const int32_t held = frames->window.tokens + frames->window.sink_tokens;
    if (frames->window.tokens != 0 && sequence.keys > held) {
      sequence.jump += sequence.keys - held;
      sequence.settled_keys = std::max(0, sequence.settled_keys - (sequence.keys - held));
      sequence.keys = held;
    }
    if (sequence.keys == sequence.queries) member.policy = PolicyKind::kRanges;
  }
  if (sequence.keys == 0) member.policy = PolicyKind::kRanges;
}

// Adds the writes that put `tokens` tokens of the source at the sequence's `position`.
void AddWrites(const PagedSequence& sequence, int32_t sink_pages, int32_t position, int32_t tokens,
               int32_t first_token, std::vector<PageWrite>& writes) {
  for (int32_t done = 0; done < tokens;) {
    const int32_t page = (position + done) / kPageTokens;
    const int32_t slot = (position + done) % kPageTokens;
    const int32_t count = std::min(kPageTokens - slot, tokens - done);
    writes.push_back(
        {.page = sequence.pages[page < sink_pages ? page : page - sequence.dropped_pages],
         .first_token = first_token + done,
         .first_slot = static_cast<int16_t>(slot),
         .tokens = static_cast<int16_t>(count)});
    done += count;
  }
}

}  // namespace

Problem ProblemOf(const ForwardCall& call) {
  Problem problem{.common = CommonWork(call, {.k = call.tensors.k, .v = call.tensors.v}),
                  .policy_table = PolicyTableOf(call),
                  .query_cell_sizes = call.query_block_sizes};
  Work& common = problem.common;
  common.pattern.ranges.ranges_per_query = call.ranges_per_query;
  common.pattern.map.map = call.block_map;
  common.selection.gate = call.gate;
  const bool own_maps = std::holds_alternative<BlockSparse>(call.op.kind) &&  //
                        !call.block_map_is_shared;
  const int32_t cell = common.pattern.map.cell_tokens;

  problem.members.reserve(call.sequences.size());
  const int32_t sink_keys = SinkPages(call.op) * kPageTokens;
  int32_t first_key = 0;
  int64_t map_offset = 0;
  for (int32_t index = 0; const auto [queries, keys] : call.sequences) {
    if (const int64_t per_query = call.ranges_per_query; queries > 0) {
      Member& member = problem.members.emplace_back();
      member.sequence = {.queries = queries,
                         .keys = keys,
                         .first_key = first_key,
                         .jump_at = sink_keys,
                         .index = index,
                         .pattern_offset = map_offset};
      member.ranges = absl::MakeSpan(call.key_ranges)
                          .subspan(common.total_queries * per_query, queries * per_query);
      Enrol(call.op, member, problem);
    }
    first_key += keys;
    ++index;
    if (own_maps) {
      map_offset +=
          int64_t{call.geometry.query_heads} * CeilDiv(queries, cell) * CeilDiv(keys, cell);
    }
  }
  common.store.k_bytes = first_key * call.geometry.k_bytes();
  common.store.v_bytes = first_key * call.geometry.v_bytes();
  return problem;
}

Problem ProblemOf(const StepCall& call) {
  const auto pool_bytes = static_cast<int64_t>(call.pool.size());
  Problem problem{.common = CommonWork(call, {.k = call.pool.data(),
                                              .v = call.pool.data(),
                                              .k_bytes = pool_bytes,
                                              .v_bytes = pool_bytes,
                                              .paged = true})};
  problem.members.reserve(call.sequences.size());
  const int32_t sink_keys = SinkPages(call.op) * kPageTokens;
  int32_t first_new_key = 0;
  for (const PagedSequence& sequence : call.sequences) {
    if (sequence.queries > 0) {
      Member& member = problem.members.emplace_back();
      member.sequence = {
          .queries = sequence.queries,
          .keys = sequence.length,
          .jump_at = sink_keys,
          .jump = -sequence.dropped_pages * kPageTokens,
          .settled_keys = call.sink_k == nullptr ? sequence.length - sequence.new_tokens : 0,
          .first_new_key = first_new_key,
          .index = static_cast<int32_t>(&sequence - call.sequences.data())};
      member.pages = sequence.pages;
      Enrol(call.op, member, problem);
    }
    first_new_key += sequence.new_tokens;
  }
  return problem;
}

bool SeesAllThatItStores(const StepCall& call) {
  const auto* dense = std::get_if<Dense>(&call.op.kind);
  return dense != nullptr && (dense->causal || dense->window.tokens == 0) &&
         call.sink_k == nullptr &&
         std::all_of(call.sequences.begin(), call.sequences.end(),
                     [](const PagedSequence& each) { return each.new_tokens <= each.queries; });
}

std::vector<Writes> WritesOf(const StepCall& call) {
  const InputStrides strides = StridesOf(call.geometry, call.tensors.strides);
  Writes tokens{.source = {.geometry = call.geometry,
                           .pool = call.pool.data(),
                           .k = call.tensors.k,
                           .v = call.geometry.is_latent() ? nullptr : call.tensors.v,
                           .keeps_means = std::holds_alternative<Hierarchical>(call.op.kind),
                           .k_strides = strides.k,
                           .v_strides = strides.v}};
  Writes sinks = tokens;
  tokens.pages.reserve(call.sequences.size());
  sinks.source.k = call.sink_k;
  sinks.source.k_strides = StridesOf(call.geometry, {}).k;
  sinks.source.v = nullptr;

  const int32_t sink_pages = SinkPages(call.op);
  const int32_t sink_tokens = call.sink_k == nullptr ? 0 : WindowOf(call.op).sink_tokens;
  int32_t first_token = 0;
  int32_t first_sink = 0;
  for (const PagedSequence& sequence : call.sequences) {
    AddWrites(sequence, sink_pages, sequence.length - sequence.new_tokens, sequence.new_tokens,
              first_token, tokens.pages);
    AddWrites(sequence, sink_pages, 0, sink_tokens, first_sink, sinks.pages);
    first_token += sequence.new_tokens;
    first_sink += sink_tokens;
  }

  std::vector<Writes> all;
  if (!tokens.pages.empty()) all.push_back(std::move(tokens));
  if (!sinks.pages.empty()) all.push_back(std::move(sinks));
  return all;
}

}  // namespace attnd::softmax
