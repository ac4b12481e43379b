#include "kernels/softmax/plan.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "kernels/softmax/block_runs.h"
#include "kernels/softmax/key_tiles.h"
#include "kernels/softmax/moba_view.h"

namespace attnd::softmax {
namespace {

constexpr int64_t kScratchAlignment = 128;
constexpr int64_t kTables = 7;

// Heads whose keys and values take this much are worked on together, so that they stay in L2.
constexpr int64_t kCachedBytes = int64_t{16} << 20;

// What starting and finishing a tile costs, in steps, and what merging its parts does.
constexpr int32_t kTileOverheadSteps = 3;
constexpr int32_t kPartsMergedInStep = 8;
constexpr int32_t kMostParts = 132;

// Sizes that are far beyond any limit stop growing here, before they can overflow.
int64_t ScratchBytes(int64_t rows, int64_t row_bytes) {
  constexpr int64_t kHuge = int64_t{1} << 56;
  if (row_bytes > 0 && rows > kHuge / row_bytes) return kHuge;
  return RoundUp(rows * row_bytes, kScratchAlignment);
}

// Roughly, of the keys.
double KeptShare(const Selection& selection, const Sequence& sequence) {
  if (selection.selector == Selector::kHierarchical) return selection.keep_ratio;
  if (selection.top_k == 0) return selection.threshold;
  return static_cast<double>(selection.top_k) / selection.KeyCells(sequence);
}

template <typename T>
int64_t BytesOf(int64_t count) {
  return count * static_cast<int64_t>(sizeof(T));
}

}  // namespace

Plan::Plan(const Problem& problem, PolicyKind policy, const Tiling& tiling, const Footprint& limit)
    : work_(problem.common),
      policy_table_(problem.policy_table),
      query_cell_sizes_(problem.query_cell_sizes),
      limit_(limit) {
  work_.pattern.kind = policy;
  work_.selects &= work_.pattern.listed();
  work_.tiling = tiling;
  footprint_ = EmptyFootprint();
}

absl::Status Plan::Admit(const Member& member) const {
  const Footprint need = Grown(EmptyFootprint(), member, SplitOf(member));
  if (need.scratch <= limit_.scratch && need.tables <= limit_.tables) return absl::OkStatus();
  const std::string what = absl::StrCat("A sequence of ", member.sequence.queries, " queries and ",
                                        member.sequence.keys, " keys needs ");
  if (need.scratch > limit_.scratch) {
    return absl::ResourceExhaustedError(
        absl::StrCat(what, need.scratch, " bytes of scratch memory, and there are ", limit_.scratch,
                     ". Send fewer heads or queries in a call, or raise --scratch-bytes."));
  }
  return absl::ResourceExhaustedError(
      absl::StrCat(what, need.tables, " bytes of tables, over the limit of ", limit_.tables,
                   ". Send fewer heads or queries in a call."));
}

bool Plan::Add(const Member& member) {
  const Split split = SplitOf(member);
  const Footprint grown = Grown(footprint_, member, split);
  if (grown.scratch > limit_.scratch || grown.tables > limit_.tables ||
      sequences_.size() == kMostSequencesInLaunch) {
    return false;
  }
  footprint_ = grown;

  Sequence& sequence = sequences_.emplace_back(member.sequence);
  if (work_.store.paged) sequence.first_key = static_cast<int32_t>(pages_.size());
  pages_.insert(pages_.end(), member.pages.begin(), member.pages.end());
  if (!work_.pattern.listed()) sequence.pattern_offset = std::ssize(ranges_);
  ranges_.insert(ranges_.end(), member.ranges.begin(), member.ranges.end());
  if (work_.selects) {
    sequence.pattern_offset = TakeScratch(MapBytes(sequence));
    sequence.selection_offset = TakeScratch(SelectionBytes(sequence));
  }
  if (backward()) {
    AddKeyTiles(member);
  } else if (!work_.tiling.gathers) {
    AddTiles(member, split);
  }
  return true;
}

void Plan::Clear() {
  footprint_ = EmptyFootprint();
  scratch_taken_ = 0;
  sequences_.clear();
  tiles_.clear();
  merges_.clear();
  slices_.clear();
  key_tiles_.clear();
  pages_.clear();
  ranges_.clear();
}

Work Plan::Bind(Place place, std::byte* scratch) const {
  Work work = work_;
  work.scratch = scratch;
  work.sequences = Put(place, sequences_);
  work.sequence_count = static_cast<int32_t>(sequences_.size());
  work.tiles = Put(place, tiles_);
  work.tile_count = static_cast<int32_t>(tiles_.size());
  work.merges = Put(place, merges_);
  work.merge_count = static_cast<int32_t>(merges_.size());
  work.store.pages = Put(place, pages_);
  work.pattern.ranges.ranges = Put(place, ranges_);
  work.pattern.map.cell_sizes = work.pattern.grid.head_sizes = Put(place, policy_table_);
  work.selection.query_cell_sizes = Put(place, query_cell_sizes_);
  if (work.selects) {
    work.pattern.map.map = reinterpret_cast<const uint8_t*>(scratch);
    work.pattern.picks.picks = scratch;
  }
  for (const Sequence& sequence : sequences_) {
    work.most_queries = std::max(work.most_queries, sequence.queries);
    work.most_keys = std::max(work.most_keys, sequence.keys);
  }
  return work;
}

BackwardWork Plan::BindBackward(Place place, std::byte* scratch) const {
  return {.forward = Bind(place, scratch),
          .slices = Put(place, slices_),
          .slice_count = static_cast<int32_t>(slices_.size()),
          .tiles = Put(place, key_tiles_),
          .tile_count = static_cast<int32_t>(key_tiles_.size())};
}

BlockRuns Plan::RunsAt(const Member& member, int32_t first_query) const {
  return RunsOf(work_.pattern, member, first_query,
                std::min(work_.tiling.tile_tokens(), member.sequence.queries - first_query));
}

// The steps in one of the sequence's last tiles. The host never sees a map, so that is a guess.
int32_t Plan::TypicalSteps(const Member& member) const {
  const Tiling& tiling = work_.tiling;
  const int32_t blocks = RunsAt(member, 0).size();
  if (!work_.pattern.listed()) return blocks / tiling.blocks_per_step;
  constexpr double kTypicalDensity = 0.125;
  const double density =
      work_.selects ? KeptShare(work_.selection, member.sequence) : kTypicalDensity;
  const int32_t cells = CeilDiv(tiling.tile_tokens(), work_.pattern.cell_tokens());
  const double share = std::min(1.0, density * cells);
  return static_cast<int32_t>(share * blocks) / tiling.blocks_per_step;
}

// Tiles run in waves of `workers`. Splits those of a last, partial wave so that it ends soonest.
Plan::Split Plan::SplitOf(const Member& member) const {
  if (backward() || work_.tiling.gathers) return {};
  const Tiling& tiling = work_.tiling;
  const int64_t tiles = int64_t{work_.geometry.query_heads / tiling.packed_heads} *
                        CeilDiv(member.sequence.queries, tiling.tile_tokens());
  const int64_t tail = tiles % tiling.workers;
  if (tail == 0) return {.tiles = tiles};

  const int32_t steps = TypicalSteps(member);
  int32_t best_parts = 1;
  int64_t best_time = steps;  // The overhead that this leaves out stands for the merge.
  for (int32_t parts = 2; parts <= std::min(kMostParts, CeilDiv(steps, tiling.steps_in_part));
       ++parts) {
    const int64_t time =
        CeilDiv(tail * parts, tiling.workers) * (CeilDiv(steps, parts) + kTileOverheadSteps) +
        parts / kPartsMergedInStep;
    if (time < best_time) {
      best_time = time;
      best_parts = parts;
    }
  }
  return {.tiles = tiles, .tail = best_parts == 1 ? 0 : tail, .parts = best_parts};
}

Footprint Plan::EmptyFootprint() const {
  return {.tables = kTables * kTableAlignment +
                    BytesOf<int32_t>(std::ssize(policy_table_) + std::ssize(query_cell_sizes_))};
}

Footprint Plan::Grown(Footprint footprint, const Member& member, const Split& split) const {
  const Sequence& sequence = member.sequence;
  // From the lengths, since the pages of a step that is being admitted may not be there yet.
  const int32_t pages = work_.store.paged ? CeilDiv(sequence.keys + sequence.jump, kPageTokens) : 0;
  footprint.tables += BytesOf<Sequence>(1) + BytesOf<int32_t>(split.tail) +
                      BytesOf<Tile>(split.tiles + split.tail * (split.parts - 1)) +
                      BytesOf<int64_t>(pages) + BytesOf<KeyRange>(std::ssize(member.ranges));
  if (backward()) {
    footprint.tables += KeyTiles::TableBytes(work_, sequence);
    if (work_.pattern.listed() && footprint.tables <= limit_.tables) {
      footprint.scratch += KeyListBytes(KeyTiles(work_, member).ListWords());
    }
  } else {
    footprint.scratch += ScratchBytes(split.tiles, ListBytes(member)) +
                         split.tail * PartialBytes(sequence, split.parts);
  }
  if (work_.selects) footprint.scratch += MapBytes(sequence) + SelectionBytes(sequence);
  return footprint;
}

int64_t Plan::SelectionBytes(const Sequence& sequence) const {
  const Selection& selection = work_.selection;
  if (selection.selector == Selector::kVideoSparse) {
    int64_t bytes = 0;
    for (int array = 0; array < kForwardArrays; ++array) {
      const Matrix shape = MeansView{work_, sequence}.Shape(static_cast<Array>(array));
      bytes += ScratchBytes(shape.rows, BytesOf<float>(shape.stride()));
    }
    return bytes;
  }
  const int64_t means =
      ScratchBytes(selection.MeanFloats(work_.geometry, sequence, work_.store.paged), 4);
  if (selection.selector == Selector::kMoba) {
    const MobaView view{work_, sequence};
    const int64_t picking = means + ScratchBytes(view.bays(), BytesOf<float>(view.BayFloats()));
    if (!work_.tiling.gathers) return picking;
    // A row more than the ranks need holds the counter.
    return picking +
           ScratchBytes(int64_t{work_.geometry.query_heads} * view.chunks() + 1,
                        BytesOf<int32_t>(view.groups() + 1)) +
           ScratchBytes(view.heads_in_round(), BytesOf<float>(view.HeadSumFloats()));
  }
  return means + ScratchBytes(selection.MapRows(work_.geometry, sequence),
                              BytesOf<float>(selection.ScoresPerRow(sequence)));
}

int64_t Plan::MapBytes(const Sequence& sequence) const {
  const int32_t cells = work_.selection.KeyCells(sequence);
  if (policy() == PolicyKind::kPicks) {
    return ScratchBytes(MobaView{work_, sequence}.tasks(), BytesOf<PickPolicy::Word>(cells));
  }
  return ScratchBytes(work_.selection.MapRows(work_.geometry, sequence), cells);
}

// Room for the longest list that one of the sequence's tiles could have.
int64_t Plan::ListBytes(const Member& member) const {
  if (!work_.pattern.listed()) return 0;
  const Sequence& sequence = member.sequence;
  int32_t most = 0;
  for (int32_t query = 0; query < sequence.queries && most < sequence.key_blocks();
       query += work_.tiling.tile_tokens()) {
    most = std::max(most, RunsAt(member, query).size());
  }
  return ScratchBytes(1 + most, sizeof(Visit));
}

int64_t Plan::PartialBytes(const Sequence& sequence, int32_t parts) const {
  const int64_t rows = work_.RealRows(sequence, Tile{});
  return ScratchBytes(rows * parts, BytesOf<float>(Partial::Floats(work_.geometry.value_dim)));
}

int64_t Plan::TakeScratch(int64_t bytes) {
  scratch_taken_ += bytes;
  return scratch_taken_ - bytes;
}

// Goes through the heads a cacheful at a time. Within those the last queries come first, since
// under a causal mask theirs are the longest tiles, and a launch should end on short ones.
void Plan::AddTiles(const Member& member, const Split& split) {
  const Geometry& g = work_.geometry;
  const Sequence& sequence = member.sequence;
  const int32_t tile_tokens = work_.tiling.tile_tokens();
  const int64_t head_bytes = std::max(sequence.keys, 1) * g.Bytes(1, g.key_dim + g.value_dim);
  const auto cached_heads = static_cast<int32_t>(
      g.group() * std::clamp<int64_t>(kCachedBytes / head_bytes, 1, g.kv_heads));

  const int64_t list_bytes = ListBytes(member);
  const size_t first_split = tiles_.size() + split.tiles - split.tail;
  Tile tile{.sequence = static_cast<int32_t>(sequences_.size() - 1)};
  for (int32_t first_head = 0; first_head < g.query_heads; first_head += cached_heads) {
    const int32_t end_head = std::min(first_head + cached_heads, g.query_heads);
    for (tile.first_query = (sequence.queries - 1) / tile_tokens * tile_tokens;
         tile.first_query >= 0; tile.first_query -= tile_tokens) {
      tile.runs = RunsAt(member, tile.first_query);
      for (tile.head = first_head; tile.head < end_head; tile.head += work_.tiling.packed_heads) {
        tile.list_offset = TakeScratch(list_bytes);
        tiles_.push_back(tile);
      }
    }
  }

  // Part by part, so that tiles which run together read the same keys.
  for (size_t index = first_split; index < tiles_.size(); ++index) {
    tiles_[index].parts = static_cast<int16_t>(split.parts);
    tiles_[index].partial_offset = TakeScratch(PartialBytes(sequence, split.parts));
    merges_.push_back(static_cast<int32_t>(index));
  }
  for (int32_t part = 1; part < split.parts; ++part) {
    for (int64_t index = 0; index < split.tail; ++index) {
      tile = tiles_[first_split + index];
      tile.part = static_cast<int16_t>(part);
      tiles_.push_back(tile);
    }
  }
}

int64_t Plan::KeyListBytes(int64_t words) const {
  return ScratchBytes(work_.geometry.query_heads, BytesOf<SliceVisit>(words));
}

void Plan::AddKeyTiles(const Member& member) {
  const KeyTiles tiles(work_, member);
  tiles.Append(static_cast<int32_t>(sequences_.size() - 1),
               TakeScratch(KeyListBytes(tiles.ListWords())), slices_, key_tiles_);
}

}  // namespace attnd::softmax
