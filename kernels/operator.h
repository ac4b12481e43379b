// The operators and their parameters. proto/attnd/v1/operator.proto says what each field means.

#ifndef ATTND_KERNELS_OPERATOR_H_
#define ATTND_KERNELS_OPERATOR_H_

#include <cstdint>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "absl/status/status.h"

namespace attnd {

// The latest `tokens` keys and the first `sink_tokens`, or every key if `tokens` is zero.
struct Window {
  int32_t tokens = 0;
  int32_t sink_tokens = 0;

  bool operator==(const Window&) const = default;
};

struct Dense {
  bool causal = false;
  Window window;
  double softcap = 0;

  bool operator==(const Dense&) const = default;
};

struct BlockSparse {
  int32_t block_size = 64;

  bool operator==(const BlockSparse&) const = default;
};

struct Hierarchical {
  double keep_ratio = 1;
  int32_t block_size = 64;
  int32_t frame_tokens = 1536;
  int32_t keep_frames = 6;
  int32_t sink_frames = 0;
  int32_t near_frames = 0;
  Window window;

  bool operator==(const Hierarchical&) const = default;
};

struct Neighborhood {
  static constexpr int32_t kDefaultSize = 7;

  std::vector<int32_t> grid;
  std::vector<int32_t> size;
  std::vector<int32_t> dilation;
  bool shift_borders = false;

  bool operator==(const Neighborhood&) const = default;
};

struct SlidingTile {
  int32_t tile_tokens = 0;
  std::vector<int32_t> grid;
  std::vector<std::vector<int32_t>> windows;
  int32_t text_tokens = 0;

  bool operator==(const SlidingTile&) const = default;
};

struct VideoSparse {
  int32_t top_k = 0;
  int32_t block_size = 64;

  bool operator==(const VideoSparse&) const = default;
};

struct Moba {
  int32_t chunk_tokens = 0;
  int32_t top_k = 0;  // Zero to pick by `threshold`.
  double threshold = 0.25;

  bool operator==(const Moba&) const = default;
};

struct Linear {
  bool operator==(const Linear&) const = default;
};

struct GatedLinear {
  bool operator==(const GatedLinear&) const = default;
};

struct DeltaRule {
  bool normalize_qk = false;

  bool operator==(const DeltaRule&) const = default;
};

struct Operator {
  std::variant<Dense, BlockSparse, Hierarchical, Neighborhood, SlidingTile, VideoSparse, Moba,
               Linear, GatedLinear, DeltaRule>
      kind;
  std::optional<double> scale;
  double dropout = 0;
  bool deterministic = false;

  bool operator==(const Operator&) const = default;
};

// "dense", "block_sparse" and so on.
std::string KindName(const Operator& op);

// Whether it updates a state, as opposed to taking a softmax over keys.
bool IsRecurrent(const Operator& op);

// Whether it has an `lse`, from which and `out` its backward pass starts.
bool HasLse(const Operator& op);

// Whether it takes a bias, ALiBi and dropout: a softmax operator that doesn't select its keys.
bool TakesModifiers(const Operator& op);
inline constexpr const char* kKindsWithModifiers =
    "dense, neighborhood, sliding_tile and block_sparse";

// The operator's window; an empty one if its kind has none.
Window WindowOf(const Operator& op);

// The earliest key, sinks aside, that the last `queries` of `keys` tokens can see.
int64_t FirstKeyInWindow(const Operator& op, int64_t queries, int64_t keys);

// InvalidArgument, naming the field, unless every parameter is in range.
absl::Status CheckOperator(const Operator& op);

// Also refuses an operator that a session's layer can't have.
absl::Status CheckSessionOperator(const Operator& op);

// InvalidArgument unless the operator, which passed its check, suits a sequence of this shape.
absl::Status CheckSequence(const Operator& op, int32_t query_heads, int32_t queries, int32_t keys);

// The number of tokens that a step which stores must be a multiple of.
int32_t StepGranule(const Operator& op);

}  // namespace attnd

#endif  // ATTND_KERNELS_OPERATOR_H_
