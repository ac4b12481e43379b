#include "kernels/plan/softmax/key_tiles.h"

#include <algorithm>

#include "kernels/plan/softmax/block_runs.h"

namespace attnd::softmax {
namespace {

int32_t TilesInHead(const Work& work, const Sequence& sequence) {
  return CeilDiv(sequence.key_blocks(), work.tiling.key_blocks);
}

BlockRun Covering(BlockRun a, BlockRun b) {
  if (b.size() <= 0) return a;
  if (a.size() <= 0) return b;
  return {std::min(a.start, b.start), std::max(a.end, b.end)};
}

}  // namespace

KeyTiles::KeyTiles(const Work& work, const Member& member)
    : work_(work), seen_by_(TilesInHead(work, member.sequence)) {
  const Sequence& sequence = member.sequence;
  runs_.reserve(CeilDiv(sequence.queries, kSliceRows));
  for (int32_t query = 0; query < sequence.queries; query += kSliceRows) {
    runs_.push_back(
        RunsOf(work.pattern, member, query, BackwardWork::QueriesFrom(sequence, query)));
  }
  Reach(&BlockRuns::first);
  Reach(&BlockRuns::second);
}

int64_t KeyTiles::TableBytes(const Work& work, const Sequence& sequence) {
  return int64_t{sizeof(Slice)} * CeilDiv(sequence.queries, kSliceRows) +
         (BytesOf<KeyTile>(1) + BytesOf<TileId>(work.geometry.kv_heads)) *
             TilesInHead(work, sequence);
}

int64_t KeyTiles::ListWords() const {
  if (!work_.pattern.listed() || work_.tiling.gathers) return 0;
  int64_t words = 0;
  for (const BlockRun slices : seen_by_) words += 1 + slices.size();
  return words;
}

// A tile may be seen from the first slice whose run ends in or after it, to the last whose run
// starts in or before it. That is exact where runs move forward with the queries, as windows do.
void KeyTiles::Reach(BlockRun BlockRuns::*which) {
  const auto slices = static_cast<int32_t>(runs_.size());
  const int32_t blocks = work_.tiling.key_blocks;
  Runs reach(seen_by_.size(), {slices, 0});
  for (int32_t slice = 0; slice < slices; ++slice) {
    const BlockRun run = runs_[slice].*which;
    if (run.size() == 0) continue;
    int32_t& first = reach[(run.end - 1) / blocks].start;
    first = std::min(first, slice);
    reach[run.start / blocks].end = slice + 1;
  }
  for (size_t next = 1, back = reach.size() - 1; next < reach.size(); ++next, --back) {
    reach[next].end = std::max(reach[next].end, reach[next - 1].end);
    reach[back - 1].start = std::min(reach[back - 1].start, reach[back].start);
  }
  std::transform(seen_by_.begin(), seen_by_.end(), reach.begin(), seen_by_.begin(), Covering);
}

// Under a causal mask the first keys have the longest tiles. Listed policies tend to have theirs at
// both ends: sinks, and the latest frames or the text.
int32_t KeyTiles::InTurn(int32_t turn) const {
  if (!work_.pattern.listed()) return turn;
  return turn % 2 == 0 ? turn / 2 : static_cast<int32_t>(seen_by_.size()) - 1 - turn / 2;
}

// A round's longest tiles come first, and it takes a wave and a half for the others to even them
// out. But that many heads' queries and sums may be far more than L2 holds, which costs more.
int32_t KeyTiles::Rounds() const {
  constexpr int64_t kMostRoundBytes = int64_t{80} << 20;
  const Geometry& g = work_.geometry;
  const auto rounds_of = [&](int32_t tiles) {
    return static_cast<int32_t>(
        std::clamp<int64_t>(std::ssize(seen_by_) * g.kv_heads / std::max(tiles, 1), 1, g.kv_heads));
  };
  const int64_t bytes = std::ssize(runs_) * kSliceRows *
                        (g.q_bytes() + g.out_bytes() + BytesOf<float>(g.query_heads * g.key_dim));
  const int32_t even = rounds_of(work_.tiling.workers * 3 / 2);
  return bytes / even <= kMostRoundBytes ? even : rounds_of(work_.tiling.workers / 2);
}

// Goes through the heads in rounds of a few, so that their queries and sums stay in L2.
void KeyTiles::Append(int32_t sequence, int64_t list_offset, Tables& tables) const {
  const auto first_slice = static_cast<int32_t>(tables.slices.size());
  for (int32_t slice = 0; slice < std::ssize(runs_); ++slice) {
    tables.slices.emplace_back() = {sequence, slice * kSliceRows, runs_[slice]};
  }

  const Geometry& g = work_.geometry;
  const int64_t word_bytes = work_.pattern.listed() ? BytesOf<SliceVisit>(g.query_heads) : 0;
  const size_t first_entry = tables.key_tiles.size();
  for (int32_t turn = 0; turn < std::ssize(seen_by_); ++turn) {
    const BlockRun slices = seen_by_[InTurn(turn)];
    tables.key_tiles.emplace_back() = {.sequence = sequence,
                                       .first_block = InTurn(turn) * work_.tiling.key_blocks,
                                       .first_slice = first_slice,
                                       .slices = slices,
                                       .list_offset = list_offset};
    list_offset += word_bytes * (1 + slices.size());
  }

  const int32_t rounds = Rounds();
  for (int32_t round = 0; round < rounds; ++round) {
    const int32_t first_head = g.kv_heads * round / rounds;
    const int32_t end_head = g.kv_heads * (round + 1) / rounds;
    for (size_t entry = first_entry; entry < tables.key_tiles.size(); ++entry) {
      Tables::AddIds(entry, first_head, end_head, tables.order);
    }
  }
}

}  // namespace attnd::softmax
