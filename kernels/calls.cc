#include "kernels/calls.h"

namespace attnd {

int32_t StateColumns(const Operator& op, const ScanGeometry& geometry) {
  return geometry.value_dim + (std::holds_alternative<Linear>(op.kind) ? 1 : 0);
}

int64_t StateBytes(const Operator& op, const ScanGeometry& geometry) {
  return int64_t{4} * geometry.value_heads * geometry.key_dim * StateColumns(op, geometry);
}

int32_t SinkPages(const Operator& op) { return CeilDiv(WindowOf(op).sink_tokens, kPageTokens); }

int64_t PageBytes(const Operator& op, const Geometry& geometry) {
  const bool keeps_means = std::holds_alternative<Hierarchical>(op.kind);
  return RoundUp(geometry.PageMean(keeps_means ? geometry.kv_heads : 0), kPageAlignment);
}

}  // namespace attnd
