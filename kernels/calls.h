// The work that a Backend takes: attention over plain tensors or pages, a scan, or their gradients.
//
// Pointers are to device memory, aligned to kTensorAlignment, and must stay valid until the work
// has run. Vectors and spans are host memory, which a backend has finished with when its method
// returns.

#ifndef ATTND_KERNELS_CALLS_H_
#define ATTND_KERNELS_CALLS_H_

#include <cstddef>
#include <cstdint>
#include <vector>

#include "absl/types/span.h"
#include "kernels/operator.h"
#include "kernels/types/geometry.h"
#include "kernels/types/modifiers.h"
#include "kernels/types/scan_geometry.h"

namespace attnd {

inline constexpr int64_t kTensorAlignment = 16;

struct SequenceLengths {
  int32_t queries = 0;
  int32_t keys = 0;
};

// A stateless call. CheckForward, in kernels/check.h, makes one from a caller's tensors.
struct ForwardCall {
  Operator op;
  Geometry geometry;
  std::vector<SequenceLengths> sequences;
  PackedTensors tensors;

  // dense: this many ranges for each query, 0 to 2, each within its sequence's keys.
  int32_t ranges_per_query = 0;
  std::vector<KeyRange> key_ranges;

  // block_sparse, whose sequences all have the same lengths: [heads, query blocks, key blocks] for
  // each sequence, or one such map for all.
  const uint8_t* block_map = nullptr;
  bool block_map_is_shared = false;
  // block_sparse and video_sparse, whose sequences then all have the same lengths. Empty if every
  // block is full.
  std::vector<int32_t> block_sizes;

  // video_sparse.
  std::vector<int32_t> query_block_sizes;  // As `block_sizes`.
  bool has_gate = false;
  const std::byte* gate = nullptr;  // Laid out as `out`.

  Modifiers modifiers;  // If the operator TakesModifiers.
};

// The gradients of a stateless softmax call. Every element of each is written.
struct BackwardCall {
  // If HasLse(op), `out` and `lse` hold this call's results, and are only read. If not, they are
  // not used.
  ForwardCall forward;
  PackedGradients gradients;
  std::byte* workspace = nullptr;  // Backend::WorkspaceBytes of it, aligned to kPageAlignment.
};

// One session's layer, as a step finds it once the pages for its new tokens are in place.
struct PagedSequence {
  int32_t queries = 0;     // Zero to store only.
  int32_t new_tokens = 0;  // Zero to attend only. They are the last of `length`.
  int32_t length = 0;

  // The pool offset of each page that is held, in token order, up to the page of the last token.
  // The `dropped_pages` that follow the first SinkPages(op) have left
  // the window and are not listed: the step must neither write nor see them. Slots that were never
  // written, or lie past `length`, may hold anything.
  absl::Span<const int64_t> pages;
  int32_t dropped_pages = 0;
};

// Writes each sequence's new keys and values to its pages, and then attends over the pages.
struct StepCall {
  Operator op;  // Passes CheckSessionOperator.
  Geometry geometry;
  absl::Span<std::byte> pool;  // Device memory from Backend::Allocate, whole.
  std::vector<PagedSequence> sequences;
  PackedTensors tensors;

  // Null, or new keys for the sinks of every sequence, which are no shorter than their sinks:
  // [sequences, sink_tokens, kv_heads, key_dim].
  const std::byte* sink_k = nullptr;

  Modifiers modifiers;  // If the operator TakesModifiers. A step has no dropout.
};

// A recurrent operator over some sequences: a stateless call, or a step of some sessions.
struct ScanCall {
  Operator op;
  ScanGeometry geometry;
  std::vector<ScanSequence> sequences;
  ScanTensors tensors;
};

// The gradients of a scan that has queries. Every element of each is written.
struct ScanBackwardCall {
  ScanCall forward;  // Its `out` and final states are not used.
  ScanGradients gradients;
  std::byte* workspace = nullptr;  // Backend::WorkspaceBytes of it, aligned to kPageAlignment.
};

// The columns of a head's state: `linear` has one more than its values, for the normaliser.
int32_t StateColumns(const Operator& op, const ScanGeometry& geometry);

// The size of one sequence's state: float32 [value_heads, key_dim, StateColumns].
int64_t StateBytes(const Operator& op, const ScanGeometry& geometry);

// The pages that hold the operator's sinks, and so are never dropped.
int32_t SinkPages(const Operator& op);

// The size of a page of a layer with this operator and geometry.
int64_t PageBytes(const Operator& op, const Geometry& geometry);

}  // namespace attnd

#endif  // ATTND_KERNELS_CALLS_H_
