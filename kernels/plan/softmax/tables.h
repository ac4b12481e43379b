// The tables that a Plan fills for its kernels.

#ifndef ATTND_KERNELS_PLAN_SOFTMAX_TABLES_H_
#define ATTND_KERNELS_PLAN_SOFTMAX_TABLES_H_

#include <algorithm>
#include <cstdint>
#include <vector>

#include "absl/types/span.h"
#include "kernels/plan/softmax/backward_work.h"
#include "kernels/plan/softmax/work.h"

namespace attnd::softmax {

struct Tables {
  std::vector<Sequence> sequences;
  std::vector<Tile> tiles;
  std::vector<Slice> slices;
  std::vector<KeyTile> key_tiles;
  std::vector<TileId> order;
  std::vector<TileId> merges;
  std::vector<uint32_t> pages;
  std::vector<KeyRange> ranges;

  // Keeps their memory.
  void Clear() {
    [](auto&... table) { (table.clear(), ...); }(sequences, tiles, slices, key_tiles, order, merges,
                                                 pages, ranges);
  }

  static void AddPages(absl::Span<const int64_t> offsets, std::vector<uint32_t>& pages) {
    pages.resize(pages.size() + offsets.size());
    std::transform(offsets.begin(), offsets.end(), pages.end() - std::ssize(offsets),
                   [](uint64_t offset) { return offset / kPageAlignment; });
  }

  // Appends the entry's tiles at the offsets from `first` up to `end`.
  static void AddIds(size_t entry, int32_t first, int32_t end, std::vector<TileId>& ids) {
    ids.resize(ids.size() + end - first);
    std::generate(ids.end() - (end - first), ids.end(), [&] { return TileId(entry, first++); });
  }
};

template <typename T>
int64_t BytesOf(int64_t count) {
  return count * static_cast<int64_t>(sizeof(T));
}

}  // namespace attnd::softmax

#endif  // ATTND_KERNELS_PLAN_SOFTMAX_TABLES_H_
