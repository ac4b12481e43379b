#include "kernels/operator.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "kernels/check/refuse.h"
#include "kernels/status_macros.h"
#include "kernels/types/geometry.h"

namespace attnd {
namespace {

// Kernels hold real parameters, and their ratios, in fp32.
constexpr double kLargestReal = 1e18;

const char* NameOf(const Dense& /*op*/) { return "dense"; }
const char* NameOf(const BlockSparse& /*op*/) { return "block_sparse"; }
const char* NameOf(const Hierarchical& /*op*/) { return "hierarchical"; }
const char* NameOf(const Neighborhood& /*op*/) { return "neighborhood"; }
const char* NameOf(const SlidingTile& /*op*/) { return "sliding_tile"; }
const char* NameOf(const VideoSparse& /*op*/) { return "video_sparse"; }
const char* NameOf(const Moba& /*op*/) { return "moba"; }
const char* NameOf(const Linear& /*op*/) { return "linear"; }
const char* NameOf(const GatedLinear& /*op*/) { return "gated_linear"; }
const char* NameOf(const DeltaRule& /*op*/) { return "delta_rule"; }

absl::Status CheckCount(const std::string& field, int32_t value, int32_t least) {
  if (value >= least && value <= kMaxTokens) return absl::OkStatus();
  return Refuse(field, " is ", value, ", but must be from ", least, " to ", kMaxTokens, ".");
}

absl::Status CheckMultiple(const char* field, int32_t value, const char* unit_name, int32_t unit) {
  if (value % unit == 0) return absl::OkStatus();
  return Refuse(field, " is ", value, ", but must be a multiple of ", unit_name, ", ", unit, ".");
}

absl::Status CheckWindow(const std::string& kind, const Window& window) {
  ATTND_RETURN_IF_ERROR(CheckCount(kind + ".window", window.tokens, 0));
  return CheckCount(kind + ".sink_tokens", window.sink_tokens, 0);
}

absl::Status CheckBlocksArePages(const Hierarchical& op, const char* when) {
  if (op.block_size % kPageTokens == 0) return absl::OkStatus();
  return Refuse("hierarchical.block_size is ", op.block_size, ", but must be a multiple of ",
                kPageTokens, " ", when, ".");
}

absl::Status Check(const Dense& op) {
  if (op.softcap != 0 && !(op.softcap >= 1 / kLargestReal && op.softcap <= kLargestReal)) {
    return Refuse("dense.softcap is ", op.softcap, ", but must be 0 for none, or from ",
                  1 / kLargestReal, " to ", kLargestReal, ".");
  }
  return CheckWindow("dense", op.window);
}

absl::Status Check(const BlockSparse& op) {
  return CheckCount("block_sparse.block_size", op.block_size, 1);
}

absl::Status Check(const Hierarchical& op) {
  if (!(op.keep_ratio >= 0 && op.keep_ratio <= 1)) {
    return Refuse("hierarchical.keep_ratio is ", op.keep_ratio, ", but must be from 0 to 1.");
  }
  ATTND_RETURN_IF_ERROR(CheckCount("hierarchical.block_size", op.block_size, 1));
  ATTND_RETURN_IF_ERROR(CheckCount("hierarchical.frame_tokens", op.frame_tokens, 1));
  ATTND_RETURN_IF_ERROR(CheckCount("hierarchical.keep_frames", op.keep_frames, 0));
  ATTND_RETURN_IF_ERROR(CheckCount("hierarchical.sink_frames", op.sink_frames, 0));
  ATTND_RETURN_IF_ERROR(CheckCount("hierarchical.near_frames", op.near_frames, 0));
  ATTND_RETURN_IF_ERROR(CheckWindow("hierarchical", op.window));
  if (op.sink_frames + op.near_frames > op.keep_frames) {
    return Refuse("hierarchical.keep_frames is ", op.keep_frames, ", too few for the ",
                  op.sink_frames, " sink_frames and ", op.near_frames,
                  " near_frames that it includes.");
  }
  ATTND_RETURN_IF_ERROR(
      CheckMultiple("hierarchical.frame_tokens", op.frame_tokens, "block_size", op.block_size));
  ATTND_RETURN_IF_ERROR(
      CheckMultiple("hierarchical.window", op.window.tokens, "frame_tokens", op.frame_tokens));
  ATTND_RETURN_IF_ERROR(CheckMultiple("hierarchical.sink_tokens", op.window.sink_tokens,
                                      "frame_tokens", op.frame_tokens));
  return op.window.sink_tokens == 0 ? absl::OkStatus()
                                    : CheckBlocksArePages(op, "with sink_tokens");
}

// Stops growing once it is past any limit.
int64_t Product(const std::vector<int32_t>& values, int64_t product = 1) {
  for (const int32_t value : values) product = std::min<int64_t>(product * value, INT32_MAX);
  return product;
}

absl::Status CheckAxes(const std::string& field, const std::vector<int32_t>& values, size_t axes) {
  if (values.size() != axes) {
    return Refuse(field, " has ", values.size(), " values, but the grid has ", axes, " axes.");
  }
  for (const int32_t value : values) ATTND_RETURN_IF_ERROR(CheckCount(field, value, 1));
  return absl::OkStatus();
}

absl::Status CheckGrid(const std::string& field, const std::vector<int32_t>& grid) {
  if (grid.empty() || grid.size() > 3) {
    return Refuse(field, " has ", grid.size(), " axes, but must have 1 to 3.");
  }
  return CheckAxes(field, grid, grid.size());
}

// The size and the dilation of a neighborhood's window on one axis.
std::pair<int64_t, int64_t> AxisOf(const Neighborhood& op, size_t axis) {
  return {op.size.empty() ? Neighborhood::kDefaultSize : op.size[axis],
          op.dilation.empty() ? 1 : op.dilation[axis]};
}

absl::Status Check(const Neighborhood& op) {
  const size_t axes = std::max<size_t>(op.grid.size(), 1);
  if (!op.grid.empty()) ATTND_RETURN_IF_ERROR(CheckGrid("neighborhood.grid", op.grid));
  if (!op.size.empty()) ATTND_RETURN_IF_ERROR(CheckAxes("neighborhood.size", op.size, axes));
  if (!op.dilation.empty()) {
    ATTND_RETURN_IF_ERROR(CheckAxes("neighborhood.dilation", op.dilation, axes));
  }
  for (size_t axis = 0; axis < axes; ++axis) {
    if (const auto [size, dilation] = AxisOf(op, axis); size * dilation > kMaxTokens) {
      return Refuse("neighborhood.size times dilation is ", size * dilation, ", over the limit of ",
                    kMaxTokens, ".");
    }
  }
  return absl::OkStatus();
}

absl::Status Check(const SlidingTile& op) {
  ATTND_RETURN_IF_ERROR(CheckCount("sliding_tile.tile_tokens", op.tile_tokens, 1));
  ATTND_RETURN_IF_ERROR(CheckCount("sliding_tile.text_tokens", op.text_tokens, 0));
  ATTND_RETURN_IF_ERROR(CheckGrid("sliding_tile.grid", op.grid));
  if (op.windows.empty()) return Refuse("sliding_tile.windows is missing.");
  if (Product(op.grid, op.tile_tokens) + op.text_tokens >= kMaxTokens) {
    return Refuse("sliding_tile's grid and text must have fewer than ", kMaxTokens, " tokens.");
  }
  for (const std::vector<int32_t>& window : op.windows) {
    ATTND_RETURN_IF_ERROR(CheckAxes("sliding_tile.windows.size", window, op.grid.size()));
  }
  return absl::OkStatus();
}

absl::Status Check(const VideoSparse& op) {
  ATTND_RETURN_IF_ERROR(CheckCount("video_sparse.top_k", op.top_k, 1));
  return CheckCount("video_sparse.block_size", op.block_size, 1);
}

absl::Status Check(const Moba& op) {
  ATTND_RETURN_IF_ERROR(CheckCount("moba.chunk_tokens", op.chunk_tokens, 1));
  ATTND_RETURN_IF_ERROR(CheckCount("moba.top_k", op.top_k, 0));
  if (op.threshold >= 0 && op.threshold <= 1) return absl::OkStatus();
  return Refuse("moba.threshold is ", op.threshold, ", but must be from 0 to 1.");
}

absl::Status Check(const Linear& /*op*/) { return absl::OkStatus(); }
absl::Status Check(const GatedLinear& /*op*/) { return absl::OkStatus(); }
absl::Status Check(const DeltaRule& /*op*/) { return absl::OkStatus(); }

}  // namespace

std::string KindName(const Operator& op) {
  return std::visit([](const auto& kind) { return NameOf(kind); }, op.kind);
}

bool IsRecurrent(const Operator& op) {
  return std::holds_alternative<Linear>(op.kind) || std::holds_alternative<GatedLinear>(op.kind) ||
         std::holds_alternative<DeltaRule>(op.kind);
}

bool HasLse(const Operator& op) {
  return !IsRecurrent(op) && !std::holds_alternative<VideoSparse>(op.kind);
}

bool TakesModifiers(const Operator& op) {
  return std::holds_alternative<Dense>(op.kind) || std::holds_alternative<Neighborhood>(op.kind) ||
         std::holds_alternative<SlidingTile>(op.kind) ||
         std::holds_alternative<BlockSparse>(op.kind);
}

Window WindowOf(const Operator& op) {
  if (const auto* dense = std::get_if<Dense>(&op.kind)) return dense->window;
  if (const auto* frames = std::get_if<Hierarchical>(&op.kind)) return frames->window;
  return {};
}

int64_t FirstKeyInWindow(const Operator& op, int64_t queries, int64_t keys) {
  if (const auto* near = std::get_if<Neighborhood>(&op.kind)) {
    if (!near->grid.empty()) return 0;
    const auto [size, dilation] = AxisOf(*near, 0);
    const int64_t first = keys - queries - size / 2 * dilation;
    return std::max<int64_t>(0,
                             near->shift_borders ? std::min(first, keys - size * dilation) : first);
  }
  const int64_t window = WindowOf(op).tokens;
  if (window == 0) return 0;
  const auto* dense = std::get_if<Dense>(&op.kind);
  const bool slides = dense != nullptr && dense->causal && queries > 0;
  return std::max<int64_t>(0, (slides ? keys - queries + 1 : keys) - window);
}

absl::Status CheckOperator(const Operator& op) {
  if (op.scale && !(std::abs(*op.scale) <= kLargestReal)) {
    return Refuse("scale is ", *op.scale, ", but must be finite and at most ", kLargestReal,
                  " in size.");
  }
  if (!(op.dropout >= 0 && op.dropout <= 1)) {
    return Refuse("dropout is ", op.dropout, ", but must be from 0 to 1.");
  }
  if (op.dropout != 0 && !TakesModifiers(op)) {
    return Refuse("dropout is for ", kKindsWithModifiers, ", not ", KindName(op), ".");
  }
  return std::visit([](const auto& kind) { return Check(kind); }, op.kind);
}

absl::Status CheckSessionOperator(const Operator& op) {
  ATTND_RETURN_IF_ERROR(CheckOperator(op));
  if (op.dropout != 0) {
    return Refuse("dropout is ", op.dropout,
                  ", but a session has no gradients and so no dropout. Set it to 0.");
  }
  if (const auto* frames = std::get_if<Hierarchical>(&op.kind)) {
    return CheckBlocksArePages(*frames, "in a session");
  }
  if (const auto* near = std::get_if<Neighborhood>(&op.kind)) {
    if (near->grid.empty()) return absl::OkStatus();
    return Refuse(
        "neighborhood.grid is set, but a session has one axis, which grows. Leave it out.");
  }
  if (std::holds_alternative<Dense>(op.kind) || IsRecurrent(op)) return absl::OkStatus();
  return Refuse("A session's layers are dense, neighborhood, hierarchical or recurrent, not ",
                KindName(op), ". Use Forward for that.");
}

absl::Status CheckSequence(const Operator& op, int32_t query_heads, int32_t queries, int32_t keys) {
  const auto* near = std::get_if<Neighborhood>(&op.kind);
  const auto* tiles = std::get_if<SlidingTile>(&op.kind);
  if (near == nullptr && tiles == nullptr) return absl::OkStatus();
  if (queries > keys) {
    return Refuse(KindName(op), " places each query among the keys, but a sequence has ", queries,
                  " queries and ", keys, " keys.");
  }
  if (keys == 0) return absl::OkStatus();
  if (near != nullptr) {
    if (near->grid.empty() || Product(near->grid) == keys) return absl::OkStatus();
    return Refuse("neighborhood.grid has ", Product(near->grid), " tokens, but a sequence has ",
                  keys, " keys.");
  }
  if (const int64_t video = Product(tiles->grid, tiles->tile_tokens);
      keys < video + tiles->text_tokens) {
    return Refuse("sliding_tile has ", video, " tokens of video and ", tiles->text_tokens,
                  " of text, but a sequence has only ", keys, " keys.");
  }
  if (const auto windows = std::ssize(tiles->windows); windows != 1 && windows != query_heads) {
    return Refuse("sliding_tile has ", windows,
                  " windows, but needs one for all heads, or one for each of q's ", query_heads,
                  ".");
  }
  return absl::OkStatus();
}

int32_t StepGranule(const Operator& op) {
  const auto* frames = std::get_if<Hierarchical>(&op.kind);
  return frames == nullptr ? 1 : frames->frame_tokens;
}

}  // namespace attnd
