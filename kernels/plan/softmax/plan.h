// Cuts sequences into tiles, orders them, and lays out their scratch memory.
//
// How a sequence is tiled, and in what parts its keys are summed, depends on that sequence and the
// Tiling alone, never on what else is in the plan. That is what makes results batch invariant. The
// batch decides only who sums the parts, and how a backward launch is split.

#ifndef ATTND_KERNELS_PLAN_SOFTMAX_PLAN_H_
#define ATTND_KERNELS_PLAN_SOFTMAX_PLAN_H_

#include <cstdint>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "kernels/plan/softmax/backward_work.h"
#include "kernels/plan/softmax/problem.h"
#include "kernels/plan/softmax/tables.h"
#include "kernels/plan/softmax/work.h"

namespace attnd::softmax {

// Bytes of the two kinds of memory that a launch needs.
struct Footprint {
  int64_t tables = 0;   // What the host writes: tiles, page tables and key ranges.
  int64_t scratch = 0;  // What kernels write: maps, lists and partial results.

  Footprint& operator+=(const Footprint& more) {
    tables += more.tables;
    scratch += more.scratch;
    return *this;
  }
};

// Plan::Bind puts tables at multiples of this.
inline constexpr int64_t kTableAlignment = 16;

// Selection kernels give each sequence a row of their grid.
inline constexpr size_t kMostSequencesInLaunch = 65535;

// A GPU's passes rotate the queries of int8 pages to bfloat16, and the results back. They do so in
// `out` if those fit there, and otherwise take this much scratch memory for each token.
inline int64_t RotatedTokenBytes(const Geometry& g) {
  if (!g.is_int8() || (SizeOf(g.dtype) == 2 && g.key_dim == g.value_dim)) return 0;
  return int64_t{2} * g.query_heads * (g.key_dim + g.value_dim);
}

// The geometry of int8 pages once a pass has widened them.
inline Geometry WidenedGeometry(Geometry g) {
  g.dtype = DType::kBFloat16;
  g.format = PageFormat::kExact;
  return g;
}

inline int64_t WidenedPageBytes(const Geometry& g) {
  return RoundUp(WidenedGeometry(g).PageValues(g.kv_heads), kPageAlignment);
}

// The tiles of some members of a problem, all with one policy. It must not outlive the problem.
class Plan {
 public:
  Plan(const Problem& problem, PolicyKind policy, const Tiling& tiling, const Footprint& limit);
  Plan(Plan&&) = default;
  Plan& operator=(Plan&&) = default;
  ~Plan();

  // ResourceExhausted if the member would not fit even in an empty plan.
  absl::Status Admit(const Member& member) const;

  // False, and no change, if the member does not fit beside those already here.
  bool Add(const Member& member);
  // After the last Add, and before Bind: shares the work out so that all the workers end together.
  void Balance();

  PolicyKind policy() const { return work_.pattern.kind; }
  const Tiling& tiling() const { return work_.tiling; }
  const Footprint& footprint() const { return footprint_; }
  size_t members() const { return tables_.sequences.size(); }
  void Clear();

  // `place` puts a table where the kernels can read it, and returns that address.
  using Place = absl::FunctionRef<const void*(const void* table, int64_t bytes)>;
  Work Bind(Place place, std::byte* scratch) const;
  // The same for a backward tiling, less the gradients and the workspace.
  BackwardWork BindBackward(Place place, std::byte* scratch) const;

 private:
  // The last `tail` of a sequence's tiles are each split into `parts`.
  struct Split {
    int64_t tiles = 0;
    int64_t tail = 0;
    int32_t parts = 1;
    int32_t part_steps = 0;  // As a Tile's.
  };

  bool backward() const { return work_.tiling.key_blocks > 0; }
  BlockRuns RunsAt(const Member& member, int32_t first_query) const;
  int32_t TypicalSteps(const Member& member) const;
  Split SplitOf(const Member& member) const;
  Split DecodeSplitOf(const Member& member) const;
  Footprint EmptyFootprint() const;
  Footprint Grown(Footprint footprint, const Member& member, const Split& split) const;
  Footprint SplitFootprint(const Sequence& sequence, const Split& split) const;
  int64_t RotatedBytes(int32_t tokens) const;
  int64_t SelectionBytes(const Sequence& sequence) const;
  int64_t MapBytes(const Sequence& sequence) const;
  int64_t ListBytes(const Member& member) const;
  int64_t PartialBytes(const Sequence& sequence, int32_t parts) const;
  int64_t TakeScratch(int64_t bytes);
  void AddTiles(const Member& member, const Split& split);
  void SplitLastTiles(const Split& split);
  bool Reserve(const Footprint& more);
  void BalanceDecode();
  void BalanceKeyTiles();
  int64_t KeyListBytes(int64_t words) const;
  void AddKeyTiles(const Member& member);

  Work work_;
  absl::Span<const int32_t> policy_table_;
  absl::Span<const int32_t> query_cell_sizes_;
  Footprint limit_;
  Footprint footprint_;
  int64_t scratch_taken_ = 0;
  int32_t head_tiles_;  // The tiles that the query heads are packed into.
  int32_t tile_tokens_;
  Tables tables_;
};

// Null for an empty table.
template <typename Table>
const typename Table::value_type* Put(Plan::Place place, const Table& table) {
  using T = typename Table::value_type;
  if (table.empty()) return nullptr;
  return static_cast<const T*>(place(table.data(), std::ssize(table) * int64_t{sizeof(T)}));
}

}  // namespace attnd::softmax

#endif  // ATTND_KERNELS_PLAN_SOFTMAX_PLAN_H_
