// Online softmax on the CPU, in fp32. A thread takes a tile of up to 64 rows, and for each block of
// keys that it sees computes
//
//   S' = K Q'      P' = exp(factor (S' - max))      O' = decay O' + V' P'
//
// Everything is transposed, so that a vector's lanes are rows of the tile: the softmax then needs
// no reduction across lanes, and K and V are used as they lie.
//
// For moba a thread takes many more rows, and goes through the chunks with those that picked each.
// A row's sums are put aside between its chunks.

#include "kernels/cpu/attend.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <vector>

#include "kernels/convert.h"
#include "kernels/cpu/block_math.h"
#include "kernels/cpu/pickers.h"

namespace attnd::cpu {
namespace {

using softmax::KeyMask;
using softmax::kSliceRows;

class TileRunner {
 public:
  explicit TileRunner(const softmax::Work& work)
      : work_(work),
        g_(work.geometry),
        padded_value_dim_(RoundUp(g_.value_dim, kProductRows)),
        q_(size_t{kSliceRows} * g_.key_dim),
        k_(size_t{kPageTokens} * g_.key_dim),
        v_(size_t{kPageTokens} * padded_value_dim_),
        scores_(size_t{kPageTokens} * kSliceRows),
        out_(size_t{kSliceRows} * padded_value_dim_) {}

  void Run(const softmax::Tile& tile) {
    tile_ = &tile;
    sequence_ = &work_.sequences[tile.sequence];
    if (work_.tiling.slices == kGatheredSlices) return RunGathered();
    rows_ = work_.RealRows(*sequence_, tile);
    for (int32_t row = 0; row < rows_; ++row) places_[row] = work_.RowOf(*sequence_, tile, row);
    Begin();
    if (work_.pattern.listed()) {
      work_.pattern.WithListedPolicy([&](const auto& policy) {
        for (int32_t block = tile.runs.first.start; block < tile.runs.first.end; ++block) {
          const softmax::Visit visit = work_.Cover(policy, *sequence_, tile, block);
          if (visit.seen()) Step(visit);
        }
      });
    } else {
      for (int32_t index = 0; index < tile.runs.size(); ++index) Step(tile.runs[index]);
    }
    Finish();
  }

 private:
  void RunGathered() {
    const softmax::PickPolicy& policy = work_.pattern.picks;
    const int32_t first = tile_->first_query;
    const int32_t end = first + work_.RealRows(*sequence_, *tile_);
    const softmax::BlockRun groups{first / kSliceRows, CeilDiv(end, kSliceRows)};
    saved_.assign(size_t{1} * (end - first) * (g_.value_dim + 2), 0.F);
    for (int32_t query = first; query < end; ++query) Saved(query)[g_.value_dim] = -INFINITY;

    for (int32_t chunk = 0; chunk < work_.selection.KeyCells(*sequence_); ++chunk) {
      const KeyRange keys = policy.KeysOf(*sequence_, chunk);
      ForEachSliceOfPickers(policy, *sequence_, tile_->head, chunk, groups, pickers_, [&] {
        rows_ = static_cast<int32_t>(pickers_.size());
        for (int32_t row = 0; row < rows_; ++row) places_[row] = {tile_->head, pickers_[row], true};
        Begin();
        SwapWithSaved();
        for (int32_t key = keys.start; key < keys.end; key += kPageTokens) {
          const KeyMask filled = softmax::KeysBefore(keys.end - key, 0);
          Step(key, filled, filled == softmax::kAllKeys, [&](int32_t /*row*/) { return filled; });
        }
        SwapWithSaved();
      });
    }
    for (int32_t query = first; query < end; query += kSliceRows) {
      rows_ = std::min(kSliceRows, end - query);
      for (int32_t row = 0; row < rows_; ++row) places_[row] = {tile_->head, query + row, true};
      SwapWithSaved();
      Finish();
    }
  }

  // A query's output, and then its max and its sum.
  float* Saved(int32_t query) {
    return &saved_[size_t{1} * (query - tile_->first_query) * (g_.value_dim + 2)];
  }

  void SwapWithSaved() {
    for (int32_t row = 0; row < rows_; ++row) {
      float* saved = Saved(places_[row].query);
      for (int32_t d = 0; d < g_.value_dim; ++d) std::swap(saved[d], out_[d * kSliceRows + row]);
      std::swap(saved[g_.value_dim], max_[row]);
      std::swap(saved[g_.value_dim + 1], sum_[row]);
    }
  }

  void Begin() {
    std::fill(q_.begin(), q_.end(), 0.F);
    std::fill(out_.begin(), out_.end(), 0.F);
    max_.fill(-INFINITY);
    sum_.fill(0);
    for (int32_t row = 0; row < rows_; ++row) {
      const int64_t index = work_.IndexOf(*sequence_, places_[row]);
      ToFloats(g_.dtype, work_.q + index * g_.Bytes(1, g_.key_dim), g_.key_dim, line_.data());
      for (int32_t d = 0; d < g_.key_dim; ++d) q_[d * kSliceRows + row] = line_[d];
    }
  }

  // Slots that hold no key are not read, and become zeros.
  void LoadBlock(softmax::Rows from, KeyMask filled, int32_t dim, std::vector<float>& to) const {
    const size_t stride = to.size() / kPageTokens;
    for (int32_t key = 0; key < kPageTokens; ++key) {
      if ((filled >> key & 1) != 0) {
        ToFloats(g_.dtype, from[key], dim, &to[key * stride]);
      } else {
        std::fill_n(&to[key * stride], dim, 0.F);
      }
    }
  }

  void Step(softmax::Visit visit) {
    const int32_t block = visit.block();
    Step(block * kPageTokens, work_.pattern.Filled(*sequence_, block), visit.WholeFor(0),
         [&](int32_t row) {
           return work_.pattern.Visible(*sequence_, places_[row].head, places_[row].query, block);
         });
  }

  // Unless the step is `whole`, visible(row) says which of its keys a row sees.
  template <typename Visible>
  void Step(int32_t first_key, KeyMask filled, bool whole, Visible visible) {
    const int32_t head = tile_->head / g_.group();
    const auto keys = static_cast<int32_t>(RoundUp(std::bit_width(filled), kProductRows));
    LoadBlock(work_.store.Keys(g_, *sequence_, head, first_key), filled, g_.key_dim, k_);
    LoadBlock(work_.store.Values(g_, *sequence_, head, first_key), filled, g_.value_dim, v_);

    Multiply({.a = k_.data(),
              .a_row_stride = g_.key_dim,
              .a_depth_stride = 1,
              .b = q_.data(),
              .c = scores_.data(),
              .rows = keys,
              .depth = g_.key_dim,
              .columns = rows_});
    if (work_.logits.reshaped) Reshape(work_.logits, rows_, scores_.data());
    for (int32_t row = 0; row < rows_ && !whole; ++row) {
      for (KeyMask unseen = ~visible(row); unseen != 0; unseen &= unseen - 1) {
        scores_[std::countr_zero(unseen) * kSliceRows + row] = -INFINITY;
      }
    }
    Weigh(work_.logits.factor, rows_, scores_.data(), max_.data(), sum_.data(), decay_.data());
    Multiply({.a = v_.data(),
              .a_row_stride = 1,
              .a_depth_stride = padded_value_dim_,
              .b = scores_.data(),
              .c = out_.data(),
              .decay = decay_.data(),
              .rows = padded_value_dim_,
              .depth = keys,
              .columns = rows_});
  }

  void Finish() {
    for (int32_t row = 0; row < rows_; ++row) {
      const bool empty = sum_[row] == 0;
      for (int32_t d = 0; d < g_.value_dim; ++d) {
        line_[d] = empty ? 0 : out_[d * kSliceRows + row] / sum_[row];
      }
      const int64_t index = work_.IndexOf(*sequence_, places_[row]);
      FromFloats(line_.data(), g_.value_dim, g_.dtype,
                 work_.out + index * g_.Bytes(1, g_.value_dim));
      if (work_.lse != nullptr) {
        work_.lse[index] = max_[row] * work_.logits.factor + std::log(sum_[row]);
      }
    }
  }

  const softmax::Work& work_;
  const Geometry& g_;
  const int32_t padded_value_dim_;
  const softmax::Tile* tile_ = nullptr;
  const softmax::Sequence* sequence_ = nullptr;
  int32_t rows_ = 0;
  std::array<softmax::Row, kSliceRows> places_{};
  std::vector<int32_t> pickers_;
  std::vector<float> saved_;

  std::vector<float> q_;       // [key_dim, rows]
  std::vector<float> k_;       // [keys, key_dim]
  std::vector<float> v_;       // [keys, value_dim]
  std::vector<float> scores_;  // [keys, rows]
  std::vector<float> out_;     // [value_dim, rows]
  std::array<float, kSliceRows> max_{};
  std::array<float, kSliceRows> sum_{};
  std::array<float, kSliceRows> decay_{};
  std::array<float, kMaxDim> line_{};
};

}  // namespace

void Attend(const softmax::Work& work) {
  // Waking threads costs more than a short decode step does.
  constexpr int64_t kKeysWorthSharing = 4096;
  const bool share =
      int64_t{work.tile_count} * work.tiling.slices * work.most_keys > kKeysWorthSharing;
#pragma omp parallel if (share)
  {
    TileRunner runner(work);
#pragma omp for schedule(dynamic)
    for (int32_t tile = 0; tile < work.tile_count; ++tile) runner.Run(work.tiles[tile]);
  }
}

}  // namespace attnd::cpu
