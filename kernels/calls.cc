#include "kernels/calls.h"

namespace attnd {

int32_t SinkPages(const Operator& op) { return CeilDiv(WindowOf(op).sink_tokens, kPageTokens); }

int64_t PageBytes(const Operator& op, const Geometry& geometry) {
  const bool keeps_means = std::holds_alternative<Hierarchical>(op.kind);
  return RoundUp(geometry.PageMean(keeps_means ? geometry.kv_heads : 0), kPageAlignment);
}

}  // namespace attnd
