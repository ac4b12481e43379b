#include "kernels/plan/softmax/plan.h"

#include <algorithm>
#include <utility>

#include "absl/container/inlined_vector.h"
#include "absl/strings/str_cat.h"
#include "kernels/plan/softmax/block_runs.h"
#include "kernels/plan/softmax/key_tiles.h"
#include "kernels/plan/softmax/moba_view.h"

namespace attnd::softmax {
namespace {

constexpr int64_t kScratchAlignment = 128;
constexpr int64_t kTables = 10;
// A TileId could not name the entries of more.
constexpr int64_t kMostTableBytes = int64_t{sizeof(KeyTile)} << (32 - TileId::kOffsetBits);

// Heads whose keys and values take this much are worked on together, so that they stay in L2.
constexpr int64_t kCachedBytes = int64_t{16} << 20;

// What starting and finishing a tile costs, in steps, and what merging its parts does.
constexpr int32_t kTileOverheadSteps = 3;
constexpr int32_t kPartsMergedInStep = 8;
// A shorter part is not worth its overhead.
constexpr int32_t kLeastPartSteps = 8;
// A split that saves a lone sequence less than one part in this many costs a batch more.
constexpr int32_t kLeastGain = 20;
// With this many keys for each row, a decode part's result is small beside what it reads.
constexpr int32_t kKeysForPartialRow = 32;

// The memory of the last plan on this thread. Fresh memory would cost more than filling it.
Tables& SpareTables() {
  thread_local Tables spare;
  return spare;
}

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

}  // namespace

Plan::Plan(const Problem& problem, PolicyKind policy, const Tiling& tiling, const Footprint& limit)
    : work_(problem.common),
      policy_table_(problem.policy_table),
      query_cell_sizes_(problem.query_cell_sizes),
      limit_{.tables = std::min(limit.tables, kMostTableBytes), .scratch = limit.scratch},
      head_tiles_(work_.geometry.query_heads / tiling.packed_heads),
      tile_tokens_(tiling.tile_tokens()),
      tables_(std::move(SpareTables())) {
  work_.pattern.kind = policy;
  work_.selects &= work_.pattern.listed();
  work_.SetTiling(tiling);
  Clear();
}

Plan::~Plan() {
  if (tables_.sequences.capacity() > 0) SpareTables() = std::move(tables_);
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
  Footprint grown = Grown(footprint_, member, split);
  if (!tables_.sequences
           .empty()) {  // Rotated tokens keep their places, with gaps for other plans'.
    const Sequence& last = tables_.sequences.back();
    grown.scratch += RotatedBytes(member.sequence.first_query - last.first_query - last.queries);
  }
  if (grown.scratch > limit_.scratch || grown.tables > limit_.tables ||
      tables_.sequences.size() == kMostSequencesInLaunch) {
    return false;
  }
  footprint_ = grown;

  Sequence& sequence = tables_.sequences.emplace_back(member.sequence);
  if (work_.store.paged) sequence.first_key = static_cast<int32_t>(tables_.pages.size());
  Tables::AddPages(member.pages, tables_.pages);
  if (!work_.pattern.listed()) sequence.pattern_offset = std::ssize(tables_.ranges);
  tables_.ranges.insert(tables_.ranges.end(), member.ranges.begin(), member.ranges.end());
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
  work_.most_parts = 1;
  tables_.Clear();
}

Work Plan::Bind(Place place, std::byte* scratch) const {
  Work work = work_;
  work.scratch = scratch;
  work.sequences = Put(place, tables_.sequences);
  work.sequence_count = static_cast<int32_t>(tables_.sequences.size());
  work.tiles = Put(place, tables_.tiles);
  work.order = Put(place, tables_.order);
  work.tile_count = static_cast<int32_t>(tables_.order.size());
  work.merges = Put(place, tables_.merges);
  work.merge_count = static_cast<int32_t>(tables_.merges.size());
  work.store.pages = Put(place, tables_.pages);
  work.store.page_count = static_cast<int32_t>(tables_.pages.size());
  work.pattern.ranges.ranges = Put(place, tables_.ranges);
  work.pattern.map.cell_sizes = work.pattern.grid.head_sizes = Put(place, policy_table_);
  work.selection.query_cell_sizes = Put(place, query_cell_sizes_);
  if (work.selects) {
    work.pattern.map.map = reinterpret_cast<const uint8_t*>(scratch);
    work.pattern.picks.picks = scratch;
  }
  for (const Sequence& sequence : tables_.sequences) {
    work.most_queries = std::max(work.most_queries, sequence.queries);
    work.most_keys = std::max(work.most_keys, sequence.keys);
  }
  return work;
}

BackwardWork Plan::BindBackward(Place place, std::byte* scratch) const {
  return {.forward = Bind(place, scratch),
          .slices = Put(place, tables_.slices),
          .slice_count = static_cast<int32_t>(tables_.slices.size()),
          .tiles = Put(place, tables_.key_tiles)};
}

BlockRuns Plan::RunsAt(const Member& member, int32_t first_query) const {
  return RunsOf(work_.pattern, member, first_query,
                std::min(tile_tokens_, member.sequence.queries - first_query));
}

// The steps in one of the sequence's last tiles. The host never sees a map, so that is a guess.
int32_t Plan::TypicalSteps(const Member& member) const {
  const Tiling& tiling = work_.tiling;
  const int32_t blocks = RunsAt(member, 0).size();
  if (!work_.pattern.listed()) return blocks / tiling.blocks_per_step;
  constexpr double kTypicalDensity = 0.125;
  const double density =
      work_.selects ? KeptShare(work_.selection, member.sequence) : kTypicalDensity;
  const int32_t cells = CeilDiv(tile_tokens_, work_.pattern.cell_tokens());
  const double share = std::min(1.0, density * cells);
  return static_cast<int32_t>(share * blocks) / tiling.blocks_per_step;
}

// Enough parts for the sequence to fill one wave by itself, unless they would be too short.
Plan::Split Plan::DecodeSplitOf(const Member& member) const {
  const Tiling& tiling = work_.tiling;
  const int32_t blocks = RunsAt(member, 0).size();
  int32_t least = tiling.decode_part_steps;
  if (blocks <= least * tiling.blocks_per_step) return {.tiles = head_tiles_};
  if (!tiling.folds) {
    const int32_t rows = member.sequence.queries * tiling.packed_heads;
    least = std::max(least, rows * kKeysForPartialRow / (tiling.blocks_per_step * kPageTokens));
  }
  const int32_t steps = CeilDiv(blocks, tiling.blocks_per_step);
  const int32_t most_parts = std::clamp(tiling.workers / head_tiles_, 2, kMostParts);
  const int32_t part_steps = std::max(least, CeilDiv(steps, most_parts));
  if (steps <= part_steps) return {.tiles = head_tiles_};
  if (tiling.folds) return {.tiles = head_tiles_, .part_steps = part_steps};
  return {head_tiles_, head_tiles_, CeilDiv(steps, part_steps), part_steps};
}

// Tiles run in waves of `workers`. Splits those of a last, partial wave so that it ends soonest.
Plan::Split Plan::SplitOf(const Member& member) const {
  if (backward() || work_.tiling.gathers) return {};
  const Tiling& tiling = work_.tiling;
  if (tiling.decode_part_steps > 0) return DecodeSplitOf(member);
  const int64_t tiles = int64_t{head_tiles_} * CeilDiv(member.sequence.queries, tile_tokens_);
  const int64_t tail = tiles % tiling.workers;
  if (tail == 0) return {.tiles = tiles};

  const int32_t steps = TypicalSteps(member);
  int32_t best_parts = 1;
  int64_t best_time = steps;  // The overhead that this leaves out stands for the merge.
  const auto most_parts =
      std::min<int64_t>({kMostParts, CeilDiv(steps, kLeastPartSteps),
                         TileId::kMostOffsets / std::min<int64_t>(tail, head_tiles_)});
  for (int32_t parts = 2; parts <= most_parts; ++parts) {
    const int64_t time =
        CeilDiv(tail * parts, tiling.workers) * (CeilDiv(steps, parts) + kTileOverheadSteps) +
        parts / kPartsMergedInStep;
    if (time < best_time) {
      best_time = time;
      best_parts = parts;
    }
  }
  if ((steps - best_time) * kLeastGain <= CeilDiv(tiles, tiling.workers) * steps) {
    return {.tiles = tiles};
  }
  return {.tiles = tiles, .tail = tail, .parts = best_parts};
}

Footprint Plan::EmptyFootprint() const {
  return {.tables = kTables * kTableAlignment +
                    BytesOf<int32_t>(std::ssize(policy_table_) + std::ssize(query_cell_sizes_))};
}

Footprint Plan::Grown(Footprint footprint, const Member& member, const Split& split) const {
  const Sequence& sequence = member.sequence;
  // From the lengths, since the pages of a step that is being admitted may not be there yet.
  const int32_t pages = work_.store.paged ? CeilDiv(sequence.keys + sequence.jump, kPageTokens) : 0;
  footprint.tables += BytesOf<Sequence>(1) + BytesOf<uint32_t>(pages) +
                      BytesOf<KeyRange>(std::ssize(member.ranges));
  if (backward()) {
    footprint.tables += KeyTiles::TableBytes(work_, sequence);
    if (work_.pattern.listed() && footprint.tables <= limit_.tables) {
      footprint.scratch += KeyListBytes(KeyTiles(work_, member).ListWords());
    }
  } else {
    footprint.tables += BytesOf<Tile>(split.tiles / head_tiles_) + BytesOf<TileId>(split.tiles);
    if (work_.pattern.listed()) footprint.scratch += ScratchBytes(split.tiles, ListBytes(member));
    if (split.tail > 0) footprint += SplitFootprint(sequence, split);
  }
  if (work_.selects) footprint.scratch += MapBytes(sequence) + SelectionBytes(sequence);
  footprint.scratch += RotatedBytes(sequence.queries);
  if (work_.tiling.widens) {
    // Widened pages have a table of their own, and one page more pays for their alignment.
    footprint.scratch += ScratchBytes(std::max<int64_t>(pages, std::ssize(member.pages)) + 1,
                                      WidenedPageBytes(work_.geometry) + BytesOf<uint32_t>(1));
  }
  return footprint;
}

// What splitting adds.
Footprint Plan::SplitFootprint(const Sequence& sequence, const Split& split) const {
  const int64_t entries = std::min(split.tail, split.tiles / head_tiles_);
  return {.tables = BytesOf<Tile>(entries) + BytesOf<TileId>(split.tail * split.parts),
          .scratch = split.tail * PartialBytes(sequence, split.parts)};
}

// They lie at the end of the scratch memory, as two aligned arrays.
int64_t Plan::RotatedBytes(int32_t tokens) const {
  const int64_t bytes = tokens * RotatedTokenBytes(work_.geometry);
  return !work_.tiling.rotates && bytes > 0 ? bytes + 2 * kPageAlignment : 0;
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
    const int64_t picking =
        means + ScratchBytes(view.score_buffers(), BytesOf<float>(view.BufferFloats()));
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
       query += tile_tokens_) {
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
  std::vector<Tile>& tiles = tables_.tiles;
  const size_t first_entry = tiles.size();
  const auto list_bytes = static_cast<int32_t>(ListBytes(member));
  for (int32_t query = (sequence.queries - 1) / tile_tokens_ * tile_tokens_; query >= 0;
       query -= tile_tokens_) {
    Tile& tile = tiles.emplace_back();
    tile.sequence = static_cast<int32_t>(tables_.sequences.size() - 1);
    tile.first_query = query;
    tile.runs = RunsAt(member, query);
    tile.part_steps = split.part_steps;
    tile.list_bytes = list_bytes;
    tile.list_offset = TakeScratch(int64_t{list_bytes} * head_tiles_);
  }
  if (work_.tiling.folds) return;  // Balance orders these.

  const int64_t head_bytes = std::max(sequence.keys, 1) * g.Bytes(1, g.key_dim + g.value_dim);
  const auto cached = static_cast<int32_t>(
      head_tiles_ / g.kv_heads * std::clamp<int64_t>(kCachedBytes / head_bytes, 1, g.kv_heads));
  for (int32_t first = 0; first < head_tiles_; first += cached) {
    for (size_t entry = first_entry; entry < tables_.tiles.size(); ++entry) {
      Tables::AddIds(entry, first, std::min(first + cached, head_tiles_), tables_.order);
    }
  }
  SplitLastTiles(split);
}

// Of each entry, the tiles that are split are its last heads. They get a new entry.
void Plan::SplitLastTiles(const Split& split) {
  if (split.tail == 0) return;
  work_.most_parts = std::max(work_.most_parts, split.parts);
  std::vector<TileId>& order = tables_.order;
  const size_t first = order.size() - split.tail;
  absl::InlinedVector<std::pair<TileId, size_t>, 8>
      moved;  // A first split tile, and its new entry.
  for (size_t turn = first; turn < order.size(); ++turn) {
    const TileId id = order[turn];
    auto place = std::find_if(moved.rbegin(), moved.rend(),
                              [&](const auto& each) { return each.first.entry() == id.entry(); });
    if (place == moved.rend()) {
      moved.emplace_back(id, tables_.tiles.size());
      place = moved.rbegin();
      work_.tiles = tables_.tiles.data();
      Tile tile = work_.TileOf(id);
      tile.parts = static_cast<int16_t>(split.parts);
      tile.merge = static_cast<int32_t>(tables_.merges.size());
      tile.partial_bytes =
          static_cast<int32_t>(PartialBytes(tables_.sequences[tile.sequence], tile.parts));
      tile.partial_offset = TakeScratch(int64_t{tile.partial_bytes} * (head_tiles_ - id.offset()));
      tables_.tiles.push_back(tile);
    }
    order[turn] = TileId(place->second, (id.offset() - place->first.offset()) * split.parts);
    tables_.merges.push_back(order[turn]);
  }

  // Part by part, so that tiles which run together read the same keys.
  order.resize(first + split.tail * split.parts);
  for (size_t turn = first + split.tail; turn < order.size(); ++turn) {
    const TileId before = order[turn - split.tail];
    order[turn] = TileId(before.entry(), before.offset() + 1);
  }
}

int64_t Plan::KeyListBytes(int64_t words) const {
  return ScratchBytes(work_.geometry.query_heads, BytesOf<SliceVisit>(words));
}

void Plan::AddKeyTiles(const Member& member) {
  const KeyTiles tiles(work_, member);
  tiles.Append(static_cast<int32_t>(tables_.sequences.size() - 1),
               TakeScratch(KeyListBytes(tiles.ListWords())), tables_);
}

}  // namespace attnd::softmax
