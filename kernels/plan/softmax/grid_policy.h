#ifndef ATTND_KERNELS_PLAN_SOFTMAX_GRID_POLICY_H_
#define ATTND_KERNELS_PLAN_SOFTMAX_GRID_POLICY_H_

#include <algorithm>
#include <cstdint>

#include "kernels/plan/softmax/key_mask.h"
#include "kernels/plan/softmax/sequence.h"

namespace attnd::softmax {

// Every `stride`th coordinate of [start, end), on one axis.
struct Span {
  int32_t start = 0;
  int32_t end = 1;
  int32_t stride = 1;

  ATTND_HOST_DEVICE bool Holds(int32_t x) const {
    return x >= start && x < end && (stride == 1 || (x - start) % stride == 0);
  }
};

// A window of `size` coordinates, `dilation` apart, on an axis of `length`. At a border it is cut
// off, or if it `shifts`, moved inward.
struct AxisWindow {
  int32_t length = 1;
  int32_t size = 1;
  int32_t dilation = 1;
  bool shifts = false;

  ATTND_HOST_DEVICE Span Around(int32_t x) const {
    const int32_t phase = x % dilation;
    const int32_t count = (length - 1 - phase) / dilation + 1;
    int32_t first = x / dilation - size / 2;
    if (shifts) first = std::min(std::max(first, 0), count - size);
    const int32_t last = std::min(first + size, count) - 1;
    return {std::max(first, 0) * dilation + phase, last * dilation + phase + 1, dilation};
  }

  // Holds the window of every coordinate from `first` to `last`.
  ATTND_HOST_DEVICE Span Hull(int32_t first, int32_t last) const {
    int32_t start = first - size / 2 * dilation;
    int32_t end = last + (size - 1) / 2 * dilation + 1;
    if (shifts) {
      start = std::min(start, length - size * dilation);
      end = std::max(end, size * dilation);
    }
    return {std::max(start, 0), std::min(end, length)};
  }

  // Lies in the window of every coordinate from `first` to `last`.
  ATTND_HOST_DEVICE Span Common(int32_t first, int32_t last) const {
    if (dilation > 1) return {0, 0};
    return {Around(last).start, Around(first).end};
  }
};

inline constexpr int kGridAxes = 3;

// neighborhood and sliding_tile: tokens are cells of a grid in raster order, and a query sees a box
// of cells around its own. There are no more queries than keys.
struct GridPolicy {
  // Outermost first, after axes of length 1 if the grid has fewer. A last length of zero stands for
  // the sequence's.
  AxisWindow axes[kGridAxes];
  KeyMask comb = kAllKeys;              // A bit at each multiple of the last axis's dilation.
  int32_t cell_tokens = 1;              // More than 1 only without dilation.
  const int32_t* head_sizes = nullptr;  // Null, or the windows' sizes: [heads, kGridAxes].

  // Tokens from `text_start` on are outside the grid: as queries they see every key, and as keys
  // they are seen by all, up to `text_end`. The rest is padding.
  int32_t text_start = kMaxTokens;
  int32_t text_end = kMaxTokens;

  struct Box {
    Span spans[kGridAxes];
  };

  ATTND_HOST_DEVICE KeyMask Visible(const Sequence& sequence, int32_t head, int32_t query,
                                    int32_t block) const {
    const int32_t token = sequence.keys - sequence.queries + query;
    if (token >= text_start) return Filled(sequence, block);
    const auto around = [](const AxisWindow& axis, int32_t x, int32_t) { return axis.Around(x); };
    return KeysOf(sequence, BoxOf(sequence, head, token, token, around), block);
  }

  ATTND_HOST_DEVICE KeyMask Filled(const Sequence& sequence, int32_t block) const {
    return KeysBefore(std::min(sequence.keys, text_end), block);
  }

  ATTND_HOST_DEVICE Coverage Cover(const Sequence& sequence, int32_t head, int32_t first_query,
                                   int32_t queries, int32_t block) const {
    const int32_t first = sequence.keys - sequence.queries + first_query;
    const int32_t last = first + queries - 1;
    if (last >= text_start) {
      const KeyMask filled = Filled(sequence, block);
      return {.some = filled != 0, .whole = first >= text_start && filled == kAllKeys};
    }
    if (KeysOf(sequence, HullOf(sequence, head, first, last), block) == 0) return {};
    const auto common = [](const AxisWindow& axis, int32_t a, int32_t b) {
      return axis.Common(a, b);
    };
    return {
        .some = true,
        .whole = KeysOf(sequence, BoxOf(sequence, head, first, last, common), block) == kAllKeys};
  }

  // Holds every key that these queries see, in any head.
  ATTND_HOST_DEVICE KeyRange Reach(const Sequence& sequence, int32_t first_query,
                                   int32_t queries) const {
    if (text_start < kMaxTokens) return {0, text_end};
    const int32_t first = sequence.keys - sequence.queries + first_query;
    const Box box = HullOf(sequence, 0, first, first + queries - 1);
    int32_t first_cell = 0;
    int32_t last_cell = 0;
    for (int axis = 0; axis < kGridAxes; ++axis) {
      first_cell = first_cell * Length(sequence, axis) + box.spans[axis].start;
      last_cell = last_cell * Length(sequence, axis) + box.spans[axis].end - 1;
    }
    return {first_cell * cell_tokens, (last_cell + 1) * cell_tokens};
  }

  ATTND_HOST_DEVICE int32_t Length(const Sequence& sequence, int axis) const {
    return axes[axis].length == 0 ? sequence.keys : axes[axis].length;
  }

  // Calls span_of(window, least, greatest) with each axis's coordinates among some tokens.
  template <typename SpanOf>
  ATTND_HOST_DEVICE Box BoxOf(const Sequence& sequence, int32_t head, int32_t first_token,
                              int32_t last_token, SpanOf span_of) const {
    int32_t first = first_token / cell_tokens;
    int32_t last = last_token / cell_tokens;
    Box box;
    for (int axis = kGridAxes - 1; axis >= 0; --axis) {
      AxisWindow window = axes[axis];
      window.length = Length(sequence, axis);
      if (window.length == 1) continue;
      if (head_sizes != nullptr) window.size = head_sizes[head * kGridAxes + axis];
      const bool wraps = first / window.length != last / window.length;
      box.spans[axis] = span_of(window, wraps ? 0 : first % window.length,
                                wraps ? window.length - 1 : last % window.length);
      first /= window.length;
      last /= window.length;
    }
    return box;
  }

  ATTND_HOST_DEVICE Box HullOf(const Sequence& sequence, int32_t head, int32_t first_token,
                               int32_t last_token) const {
    return BoxOf(sequence, head, first_token, last_token,
                 [](const AxisWindow& axis, int32_t a, int32_t b) { return axis.Hull(a, b); });
  }

  // The block's keys that are in the box or the text, a row of the grid at a time.
  ATTND_HOST_DEVICE KeyMask KeysOf(const Sequence& sequence, const Box& box, int32_t block) const {
    const int32_t first_key = block * kPageTokens;
    const int32_t end = std::min(first_key + kPageTokens, std::min(sequence.keys, text_start));
    const int32_t row_tokens = Length(sequence, 2) * cell_tokens;
    const Span& columns = box.spans[2];
    KeyMask keys = KeysIn({text_start, text_end}, block);
    ATTND_NO_UNROLL
    for (int32_t row = first_key / row_tokens; row * row_tokens < end; ++row) {
      if (!box.spans[0].Holds(row / axes[1].length) || !box.spans[1].Holds(row % axes[1].length)) {
        continue;
      }
      const int32_t start = row * row_tokens + columns.start * cell_tokens;
      KeyMask run = KeysIn({start, row * row_tokens + columns.end * cell_tokens}, block);
      if (columns.stride > 1) {
        const int32_t offset =
            ((start - first_key) % columns.stride + columns.stride) % columns.stride;
        run &= offset < kPageTokens ? comb << offset : 0;
      }
      keys |= run;
    }
    return keys;
  }
};

}  // namespace attnd::softmax

#endif  // ATTND_KERNELS_PLAN_SOFTMAX_GRID_POLICY_H_
