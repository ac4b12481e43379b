#include "tests/kernels/oracle.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

namespace attnd::kernel_test {
namespace {

using Keys = std::vector<int>;

std::vector<int> Top(const std::vector<double>& scores, int count) {
  std::vector<int> order(scores.size());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](int a, int b) { return scores[a] > scores[b]; });
  order.resize(std::min<size_t>(order.size(), count));
  std::erase_if(order, [&](int i) { return scores[i] == -INFINITY; });
  return order;
}

double Dot(const float* a, const float* b, int size) {
  return std::transform_reduce(a, a + size, b, 0.0, std::plus<>(), std::multiplies<double>());
}

void AddScaled(double factor, const float* from, int size, double* to) {
  for (int d = 0; d < size; ++d) to[d] += factor * from[d];
}

// The tokens of a sequence that a block's mean is over.
Keys Filled(int block, int size, int tokens, const std::vector<int32_t>& sizes = {}) {
  Keys filled(std::min(sizes.empty() ? size : sizes[block], tokens - block * size));
  std::iota(filled.begin(), filled.end(), block * size);
  return filled;
}

// Gradients, before they are rounded.
struct Sums {
  std::vector<double> d_q;
  std::vector<double> d_k;
  std::vector<double> d_v;
  std::vector<double> d_bias;
};

// One head of one sequence.
struct Head {
  const Attention& a;
  int sequence;
  int64_t first_query;
  int64_t first_key;
  int head;
  const Geometry& g = a.call.geometry;
  int queries = a.call.sequences[sequence].queries;
  int keys = a.call.sequences[sequence].keys;
  double scale = a.call.op.scale.value_or(1 / std::sqrt(g.key_dim));
  double cap =
      std::holds_alternative<Dense>(a.call.op.kind) ? std::get<Dense>(a.call.op.kind).softcap : 0;

  int64_t Row(int i) const { return (first_query + i) * g.query_heads + head; }
  int64_t KeyRow(int j) const { return (first_key + j) * g.kv_heads + head / g.group(); }
  const float* Q(int i) const { return &a.q[Row(i) * g.key_dim]; }
  const float* K(int j) const { return &a.k[KeyRow(j) * g.key_dim]; }
  const float* V(int j) const { return &a.v[KeyRow(j) * g.value_dim]; }

  Keys Seen(const Dense& op, int i) const {
    const int end = op.causal ? keys - queries + i + 1 : keys;
    const int ranges = a.call.ranges_per_query;
    Keys seen;
    for (int j = 0; j < end; ++j) {
      bool allowed = ranges == 0;
      for (int r = 0; r < ranges; ++r) {
        const KeyRange range = a.call.key_ranges[(first_query + i) * ranges + r];
        allowed |= j >= range.start && j < range.end;
      }
      const Window& window = op.window;
      if (allowed && (window.tokens == 0 || j >= end - window.tokens || j < window.sink_tokens)) {
        seen.push_back(j);
      }
    }
    return seen;
  }

  Keys Seen(const BlockSparse& op, int i) const {
    const int size = op.block_size;
    const int map = (a.call.block_map_is_shared ? 0 : sequence) * g.query_heads + head;
    const int row = (map * CeilDiv(queries, size) + i / size) * CeilDiv(keys, size);
    Keys seen;
    for (int j = 0; j < keys; ++j) {
      const bool real = a.call.block_sizes.empty() || j % size < a.call.block_sizes[j / size];
      if (real && a.block_map[row + j / size] != 0) seen.push_back(j);
    }
    return seen;
  }

  Keys Seen(const Hierarchical& op, int i) const {
    Keys held = Seen(Dense{.window = op.window}, i);
    const int count = static_cast<int>(held.size());
    if (count == queries) return held;

    const int size = op.block_size;
    const int first = i / size * size;
    const int last = std::min(first + size, queries);
    std::vector<double> query(g.key_dim);
    for (int row = first; row < last; ++row) {
      for (int d = 0; d < g.key_dim; ++d) query[d] += double{Q(row)[d]} / (last - first);
    }
    std::vector<double> scores(CeilDiv(count, size));
    for (int j = 0; j < count; ++j) {
      scores[j / size] += std::inner_product(query.begin(), query.end(), K(held[j]), 0.0) /
                          std::min(size, count - j / size * size);
    }

    const int past = (count - queries) / op.frame_tokens;
    const int per_frame = op.frame_tokens / size;
    if (past > op.keep_frames) {
      std::vector<double> frames(past);
      for (int b = 0; b < past * per_frame; ++b) frames[b / per_frame] += scores[b] / per_frame;
      std::fill_n(frames.begin(), op.sink_frames, INFINITY);
      std::fill_n(frames.rbegin(), op.near_frames, INFINITY);
      const std::vector<int> kept = Top(frames, op.keep_frames);
      for (int b = 0; b < past * per_frame; ++b) {
        if (std::count(kept.begin(), kept.end(), b / per_frame) == 0) scores[b] = -INFINITY;
      }
    }
    Keys seen;
    for (const int b : Top(scores, std::max(1, static_cast<int>(op.keep_ratio * scores.size())))) {
      for (int j = b * size; j < std::min(count, (b + 1) * size); ++j) seen.push_back(held[j]);
    }
    return seen;
  }

  // The mean of some queries, times the mean of some keys.
  double MeanScore(const Keys& rows, const Keys& columns) const {
    std::vector<double> query(g.key_dim);
    std::vector<double> key(g.key_dim);
    for (const int i : rows) AddScaled(1.0 / rows.size(), Q(i), g.key_dim, query.data());
    for (const int j : columns) AddScaled(1.0 / columns.size(), K(j), g.key_dim, key.data());
    return std::inner_product(query.begin(), query.end(), key.begin(), 0.0);
  }

  Keys Seen(const VideoSparse& op, int i) const {
    const int size = op.block_size;
    const auto block = [&](int b) { return Filled(b, size, keys, a.call.block_sizes); };
    std::vector<double> scores(CeilDiv(keys, size));
    for (int b = 0; b < std::ssize(scores); ++b) {
      scores[b] = MeanScore(Filled(i / size, size, queries, a.call.query_block_sizes), block(b));
    }
    Keys seen;
    for (const int b : Top(scores, op.top_k)) {
      for (const int j : block(b)) seen.push_back(j);
    }
    return seen;
  }

  Keys Seen(const Moba& op, int i) const {
    if (keys == 0) return {};
    const int size = op.chunk_tokens;
    const int chunks = CeilDiv(keys, size);
    const int token = keys - queries + i;
    std::vector<double> scores(chunks);
    for (int c = 0; c < chunks; ++c) scores[c] = MeanScore({i}, Filled(c, size, keys));

    std::vector<bool> picked(chunks);
    if (token >= 0) picked[token / size] = true;
    if (op.top_k > 0) {
      if (token >= 0) scores[token / size] = INFINITY;
      for (const int c : Top(scores, op.top_k)) picked[c] = true;
    } else {
      const double least = *std::min_element(scores.begin(), scores.end());
      for (double& score : scores) score -= least;
      double held = token < 0 ? 0 : std::exchange(scores[token / size], 0);
      // The total is summed in the order of picking, so that the last share makes it exactly.
      const std::vector<int> order = Top(scores, chunks);
      double total = held;
      for (const int c : order) total += scores[c];
      for (const int c : order) {
        if (c == order[0] || held / std::max(total, 1e-30) < op.threshold) picked[c] = true;
        held += scores[c];
      }
    }
    Keys seen;
    for (int j = 0; j < keys; ++j) {
      if (picked[j / size]) seen.push_back(j);
    }
    return seen;
  }

  // Whether coordinate j is in the window around i.
  static bool Near(int i, int j, int length, int size, int dilation, bool shift) {
    int centre = i / dilation;
    if (shift) {
      const int last = (length - 1 - i % dilation) / dilation;
      centre = std::min(std::max(centre, size / 2), last - (size - 1) / 2);
    }
    const int offset = j / dilation - centre;
    return i % dilation == j % dilation && offset >= -(size / 2) && offset <= (size - 1) / 2;
  }

  static bool NearOnGrid(const Neighborhood& op, int i, int j) {
    for (size_t axis = op.grid.size(); axis-- > 0;) {
      const int length = op.grid[axis];
      if (!Near(i % length, j % length, length, op.size.empty() ? 7 : op.size[axis],
                op.dilation.empty() ? 1 : op.dilation[axis], op.shift_borders)) {
        return false;
      }
      i /= length;
      j /= length;
    }
    return true;
  }

  Keys Seen(Neighborhood op, int i) const {
    if (op.grid.empty()) op.grid = {keys};
    Keys seen;
    for (int j = 0; j < keys; ++j) {
      if (NearOnGrid(op, keys - queries + i, j)) seen.push_back(j);
    }
    return seen;
  }

  Keys Seen(const SlidingTile& op, int i) const {
    const Neighborhood tiles{.grid = op.grid,
                             .size = op.windows[op.windows.size() == 1 ? 0 : head],
                             .shift_borders = true};
    const int video =
        std::accumulate(op.grid.begin(), op.grid.end(), op.tile_tokens, std::multiplies<>());
    const int token = keys - queries + i;
    Keys seen;
    for (int j = 0; j < video + op.text_tokens; ++j) {
      if (token >= video || j >= video ||
          NearOnGrid(tiles, token / op.tile_tokens, j / op.tile_tokens)) {
        seen.push_back(j);
      }
    }
    return seen;
  }

  // The operators that take no softmax over keys.
  template <typename Other>
  Keys Seen(const Other& /*op*/, int /*i*/) const {
    return {};
  }

  int64_t BiasAt(int i, int j) const {
    const Bias& bias = a.call.modifiers.bias;
    const int64_t plane = sequence % bias.sequences * bias.heads + head % bias.heads;
    return (plane * bias.queries + i % bias.queries) * bias.keys + j;
  }

  double Score(int i, int j) const {
    const double score = scale * Dot(Q(i), K(j), g.key_dim);
    return cap == 0 ? score : cap * std::tanh(score / cap);
  }

  double Logit(int i, int j) const {
    double logit = Score(i, j) + (a.bias.empty() ? 0 : a.bias[BiasAt(i, j)]);
    if (const auto& slopes = a.alibi_slopes; !slopes.empty()) {
      logit -= double{slopes[(sequence * g.query_heads + head) % slopes.size()]} *
               std::abs(keys - queries + i - j);
    }
    return logit;
  }

  // The draws are the generator's own, which dropout_test.cc checks.
  double Kept(int i, int j) const {
    const Dropout& dropout = a.call.modifiers.dropout;
    if (a.call.op.dropout == 0) return 1;
    const bool kept = dropout.Keeps(dropout.OfQuery(sequence, head, i), dropout.OfKey(j));
    return kept ? 1 / (1 - a.call.op.dropout) : 0;
  }

  void Attend(int i, Keys seen, Result& result, Sums& sums) const {
    if (!a.bias.empty())
      std::erase_if(seen, [&](int j) { return a.bias[BiasAt(i, j)] == -INFINITY; });
    std::vector<double> logits;
    double max = -INFINITY;
    for (const int j : seen) {
      logits.push_back(Logit(i, j));
      max = std::max(max, logits.back());
    }
    double sum = 0;
    std::vector<double> out(g.value_dim);
    for (size_t n = 0; n < seen.size(); ++n) {
      const double weight = std::exp(logits[n] - max);
      sum += weight;
      AddScaled(weight * Kept(i, seen[n]), V(seen[n]), g.value_dim, out.data());
    }
    for (int d = 0; d < g.value_dim; ++d) {
      result.out[Row(i) * g.value_dim + d] = seen.empty() ? 0 : static_cast<float>(out[d] / sum);
    }
    result.lse[Row(i)] = static_cast<float>(max + std::log(sum));
    if (!a.d_out.empty()) Differentiate(i, seen, logits, max, sum, sums);
  }

  void Differentiate(int i, const Keys& seen, const std::vector<double>& logits, double max,
                     double sum, Sums& sums) const {
    const float* d_out = &a.d_out[Row(i) * g.value_dim];
    const double d_lse = a.d_lse.empty() ? 0 : a.d_lse[Row(i)];
    std::vector<double> weights(seen.size());
    std::vector<double> d_weights(seen.size());
    double mean = 0;
    for (size_t n = 0; n < seen.size(); ++n) {
      weights[n] = std::exp(logits[n] - max) / sum;
      d_weights[n] = Kept(i, seen[n]) * Dot(d_out, V(seen[n]), g.value_dim);
      mean += weights[n] * d_weights[n];
    }
    for (size_t n = 0; n < seen.size(); ++n) {
      const int j = seen[n];
      const double slope = scale * (cap == 0 ? 1 : 1 - std::pow(Score(i, j) / cap, 2));
      const double d_logit = weights[n] * (d_weights[n] - mean + d_lse);
      const double d_product = slope * d_logit;
      if (!a.bias.empty()) sums.d_bias[BiasAt(i, j)] += d_logit;
      AddScaled(d_product, K(j), g.key_dim, &sums.d_q[Row(i) * g.key_dim]);
      AddScaled(d_product, Q(i), g.key_dim, &sums.d_k[KeyRow(j) * g.key_dim]);
      AddScaled(weights[n] * Kept(i, j), d_out, g.value_dim, &sums.d_v[KeyRow(j) * g.value_dim]);
    }
  }
};

// One sequence's blocks of a packed tensor: the tokens that each is made from, and their weight.
struct Blocks {
  std::vector<Keys> tokens;
  int64_t first;
  bool mean;

  // Calls f(index in the blocks, index in the tensor, weight) for each element.
  template <typename F>
  void ForEach(int64_t width, F f) const {
    for (int64_t b = 0; b < std::ssize(tokens); ++b) {
      for (const int token : tokens[b]) {
        for (int64_t d = 0; d < width; ++d) {
          f(b * width + d, (first + token) * width + d, mean ? 1.0 / tokens[b].size() : 1);
        }
      }
    }
  }
};

// Adds video_sparse's other branch for one sequence: dense attention among the blocks' means.
void AddCoarse(const Attention& a, SequenceLengths first, SequenceLengths own, Result& result) {
  const Geometry& g = a.call.geometry;
  const int size = std::get<VideoSparse>(a.call.op.kind).block_size;
  Blocks queries{{}, first.queries, true};
  Blocks outputs{{}, first.queries, false};
  Blocks keys{{}, first.keys, true};
  for (int b = 0; b * size < own.queries; ++b) {
    queries.tokens.push_back(Filled(b, size, own.queries, a.call.query_block_sizes));
    outputs.tokens.push_back(Filled(b, size, own.queries));
  }
  for (int b = 0; b * size < own.keys; ++b) {
    keys.tokens.push_back(Filled(b, size, own.keys, a.call.block_sizes));
  }

  const auto gate = [&](int64_t i) { return a.gate.empty() ? 1 : a.gate[i]; };
  const auto pool = [](const Blocks& blocks, int64_t width, auto element) {
    std::vector<double> sums(blocks.tokens.size() * width);
    blocks.ForEach(width, [&](int64_t b, int64_t i, double w) { sums[b] += w * element(i); });
    return std::vector<float>(sums.begin(), sums.end());
  };
  const auto spread = [](const Blocks& blocks, int64_t width, const std::vector<float>& from,
                         std::vector<float>& to) {
    blocks.ForEach(width, [&](int64_t b, int64_t i, double w) { to[i] += w * from[b]; });
  };
  const int64_t q_width = g.query_heads * g.key_dim;
  const int64_t k_width = g.kv_heads * g.key_dim;
  const int64_t v_width = g.kv_heads * g.value_dim;
  const int64_t out_width = g.query_heads * g.value_dim;
  const SequenceLengths lengths{static_cast<int32_t>(queries.tokens.size()),
                                static_cast<int32_t>(keys.tokens.size())};
  Attention means;
  means.call.op.scale = a.call.op.scale;
  means.call.geometry = g;
  means.call.sequences = {lengths};
  means.q = pool(queries, q_width, [&](int64_t i) { return a.q[i]; });
  means.k = pool(keys, k_width, [&](int64_t i) { return a.k[i]; });
  means.v = pool(keys, v_width, [&](int64_t i) { return a.v[i]; });
  if (!a.d_out.empty()) {
    means.d_out = pool(outputs, out_width, [&](int64_t i) { return a.d_out[i] * gate(i); });
  }

  const Result coarse = Oracle(means);
  Gradients& gradients = result.gradients;
  outputs.ForEach(out_width, [&](int64_t b, int64_t i, double /*w*/) {
    result.out[i] += coarse.out[b] * gate(i);
    if (!gradients.d_gate.empty()) gradients.d_gate[i] = coarse.out[b] * a.d_out[i];
  });
  if (means.d_out.empty()) return;
  spread(queries, q_width, coarse.gradients.d_q, gradients.d_q);
  spread(keys, k_width, coarse.gradients.d_k, gradients.d_k);
  spread(keys, v_width, coarse.gradients.d_v, gradients.d_v);
}

}  // namespace

Result Oracle(const Attention& attention) {
  const ForwardCall& call = attention.call;
  const size_t rows = attention.q.size() / call.geometry.key_dim;
  Result result{std::vector<float>(rows * call.geometry.value_dim), std::vector<float>(rows)};
  const auto* frames = std::get_if<Hierarchical>(&call.op.kind);
  const auto* video = std::get_if<VideoSparse>(&call.op.kind);
  const int queries_alike = frames != nullptr  ? frames->block_size
                            : video != nullptr ? video->block_size
                                               : 1;
  Sums sums{std::vector<double>(attention.q.size()), std::vector<double>(attention.k.size()),
            std::vector<double>(attention.v.size()), std::vector<double>(attention.bias.size())};

  int64_t first_query = 0;
  int64_t first_key = 0;
  for (int n = 0; n < std::ssize(call.sequences); ++n) {
    for (int h = 0; h < call.geometry.query_heads; ++h) {
      const Head head{attention, n, first_query, first_key, h};
      Keys seen;
      for (int i = 0; i < head.queries; ++i) {
        if (i % queries_alike == 0) {
          seen = std::visit([&](const auto& op) { return head.Seen(op, i); }, call.op.kind);
        }
        head.Attend(i, seen, result, sums);
      }
    }
    first_query += call.sequences[n].queries;
    first_key += call.sequences[n].keys;
  }
  if (!attention.d_out.empty()) {
    result.gradients = {{sums.d_q.begin(), sums.d_q.end()},
                        {sums.d_k.begin(), sums.d_k.end()},
                        {sums.d_v.begin(), sums.d_v.end()},
                        std::vector<float>(attention.gate.size()),
                        {sums.d_bias.begin(), sums.d_bias.end()}};
  }
  if (video != nullptr) {
    result.lse.clear();
    SequenceLengths first;
    for (const SequenceLengths own : call.sequences) {
      AddCoarse(attention, first, own, result);
      first = {first.queries + own.queries, first.keys + own.keys};
    }
  }
  return result;
}

}  // namespace attnd::kernel_test
