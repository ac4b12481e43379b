#include "kernels/operator.h"

#include <algorithm>
#include <cmath>

#include "kernels/geometry.h"
#include "kernels/refuse.h"
#include "kernels/status_macros.h"

namespace attnd {
namespace {

// Kernels hold real parameters, and their ratios, in fp32.
constexpr double kLargestReal = 1e18;

const char* NameOf(const Dense& /*op*/) { return "dense"; }
const char* NameOf(const BlockSparse& /*op*/) { return "block_sparse"; }
const char* NameOf(const Hierarchical& /*op*/) { return "hierarchical"; }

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

}  // namespace

std::string KindName(const Operator& op) {
  return std::visit([](const auto& kind) { return NameOf(kind); }, op.kind);
}

Window WindowOf(const Operator& op) {
  if (const auto* dense = std::get_if<Dense>(&op.kind)) return dense->window;
  if (const auto* frames = std::get_if<Hierarchical>(&op.kind)) return frames->window;
  return {};
}

int64_t FirstKeyInWindow(const Operator& op, int64_t queries, int64_t keys) {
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
  return std::visit([](const auto& kind) { return Check(kind); }, op.kind);
}

absl::Status CheckSessionOperator(const Operator& op) {
  ATTND_RETURN_IF_ERROR(CheckOperator(op));
  if (const auto* frames = std::get_if<Hierarchical>(&op.kind)) {
    return CheckBlocksArePages(*frames, "in a session");
  }
  if (std::holds_alternative<Dense>(op.kind)) return absl::OkStatus();
  return Refuse("A session's layers are dense or hierarchical, not ", KindName(op),
                ". Use Forward for that.");
}

int32_t StepGranule(const Operator& op) {
  const auto* frames = std::get_if<Hierarchical>(&op.kind);
  return frames == nullptr ? 1 : frames->frame_tokens;
}

}  // namespace attnd
