// The part of Plan that looks at the whole batch. Nothing here changes a forward result's bits, so
// a split that finds no memory is simply not made.

#include <algorithm>
#include <functional>
#include <vector>

#include "kernels/plan/softmax/plan.h"

namespace attnd::softmax {
namespace {

// Decode is bound by device memory, which this share of the workers can keep busy.
constexpr double kBusyShare = 0.75;

// A backward launch is split if its longest tile is this much over a worker's even share. Its parts
// are then a fraction of that share, but long enough to repay their partial results.
constexpr double kUnevenness = 1.15;
constexpr int64_t kPartsInShare = 4;
constexpr int64_t kLeastKeyPartSteps = 16;

}  // namespace

void Plan::Balance() {
  if (work_.tiling.folds) BalanceDecode();
  if (work_.tiling.splits_key_tiles && !work_.pattern.listed()) BalanceKeyTiles();
}

bool Plan::Reserve(const Footprint& more) {
  Footprint grown = footprint_;
  grown += more;
  if (grown.tables > limit_.tables || grown.scratch > limit_.scratch) return false;
  footprint_ = grown;
  return true;
}

// The longest tiles start first. One worker folds all of a tile's parts, unless the others would
// run out of work long before it ended. Such a tile's parts are shared out, and come last.
void Plan::BalanceDecode() {
  const std::vector<Tile>& tiles = tables_.tiles;
  const auto blocks_of = [&](uint32_t entry) { return tiles[entry].runs.size(); };
  std::vector<uint64_t> by_length(tiles.size());  // Blocks, and then the entry's complement.
  int64_t left = 0;
  for (uint32_t entry = 0; entry < by_length.size(); ++entry) {
    by_length[entry] = static_cast<uint64_t>(blocks_of(entry)) << 32 | ~entry;
    left += int64_t{blocks_of(entry)} * head_tiles_;
  }
  if (!std::is_sorted(by_length.begin(), by_length.end(), std::greater<>())) {
    std::sort(by_length.begin(), by_length.end(), std::greater<>());
  }

  const int32_t workers = work_.tiling.workers;
  int64_t left_at_wave = left;  // As the current wave began.
  int32_t in_wave = 0;
  std::vector<std::pair<uint32_t, Split>> shared_out;
  for (const uint64_t key : by_length) {
    const auto entry = ~static_cast<uint32_t>(key);
    const Tile& tile = tiles[entry];
    if (tile.part_steps > 0 && kBusyShare * workers * blocks_of(entry) > left_at_wave) {
      const int32_t parts =
          CeilDiv(blocks_of(entry), tile.part_steps * work_.tiling.blocks_per_step);
      const Split split{head_tiles_, head_tiles_, parts, tile.part_steps};
      if (Reserve(SplitFootprint(tables_.sequences[tile.sequence], split))) {
        shared_out.emplace_back(entry, split);
        continue;
      }
    }
    Tables::AddIds(entry, 0, head_tiles_, tables_.order);
    left -= int64_t{blocks_of(entry)} * head_tiles_;
    if (in_wave += head_tiles_; in_wave >= workers) {
      in_wave %= workers;
      left_at_wave = left + int64_t{blocks_of(entry)} * in_wave;
    }
  }

  const auto whole = std::ssize(tables_.order);
  for (const auto& [entry, split] : shared_out) {
    Tables::AddIds(entry, 0, head_tiles_, tables_.order);
    SplitLastTiles(split);
  }
  // A very long sequence's parts may be longer than the whole of the others.
  if (whole == 0 || shared_out.empty()) return;
  const int32_t part_blocks = shared_out[0].second.part_steps * work_.tiling.blocks_per_step;
  const auto parts = tables_.order.begin() + whole;
  const auto shorter = std::partition_point(tables_.order.begin(), parts, [&](TileId id) {
    return blocks_of(id.entry()) >= part_blocks;
  });
  std::rotate(shorter, parts, tables_.order.end());
}

// A call with few keys has too few tiles for the workers, so each is split along its slices.
void Plan::BalanceKeyTiles() {
  const Geometry& g = work_.geometry;
  std::vector<KeyTile>& tiles = tables_.key_tiles;
  int64_t total = 0;
  int32_t longest = 0;
  for (const KeyTile& tile : tiles) {
    total += int64_t{tile.slices.size()} * g.kv_heads;
    longest = std::max(longest, tile.slices.size());
  }
  const int64_t share = CeilDiv(total, work_.tiling.workers);
  const int64_t part_slices =
      std::max(CeilDiv(share, kPartsInShare), CeilDiv(kLeastKeyPartSteps, g.group()));
  if (longest <= kUnevenness * share || longest <= part_slices) return;

  // Of each entry's first part.
  std::vector<size_t> new_entries(tiles.size());
  for (size_t entry = 0; entry < new_entries.size(); ++entry) {
    KeyTile tile = tiles[new_entries[entry] = entry];
    const BlockRun slices = tile.slices;
    const int64_t parts = CeilDiv(slices.size(), part_slices);
    const Footprint more{.tables = parts * (BytesOf<KeyTile>(1) + BytesOf<TileId>(g.kv_heads)),
                         .scratch = parts * g.kv_heads * KeyPartial::TileBytes(work_)};
    if (parts <= 1 || !Reserve(more)) continue;
    new_entries[entry] = tiles.size();
    tile.parts = static_cast<int32_t>(parts);
    tile.partial_offset = TakeScratch(more.scratch);
    for (; tile.part < parts; ++tile.part) {
      tile.slices = {
          static_cast<int32_t>(slices.start + slices.size() * int64_t{tile.part} / parts),
          static_cast<int32_t>(slices.start + slices.size() * int64_t{tile.part + 1} / parts)};
      tiles.push_back(tile);
    }
    Tables::AddIds(new_entries[entry], 0, g.kv_heads, tables_.merges);
  }

  std::vector<TileId> order;
  for (const TileId id : tables_.order) {
    const size_t entry = new_entries[id.entry()];
    for (int32_t part = 0; part < tiles[entry].parts; ++part) {
      order.emplace_back(entry + part, id.offset());
    }
  }
  // Tiles that run together then read the same slices, and those that are too short to split end.
  const auto turn_of = [&](TileId id) {
    const KeyTile& tile = tiles[id.entry()];
    return tile.parts == 1 ? INT32_MAX : tile.part;
  };
  std::stable_sort(order.begin(), order.end(),
                   [&](TileId a, TileId b) { return turn_of(a) < turn_of(b); });
  tables_.order = std::move(order);
}

}  // namespace attnd::softmax
