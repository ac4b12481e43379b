// Online softmax on the CPU, in fp32. A thread takes a tile of up to three slices of 64 rows. It
// loads each block of keys once, and for each slice that sees it computes
//
//   S' = K Q'      P' = exp(factor (S' - max))      O' = decay O' + V' P'
//
// Everything is transposed, so that a vector's lanes are rows of the slice: the softmax then needs
// no reduction across lanes, and K and V are used as they lie.
//
// For moba a thread takes many more rows, and goes through the chunks with those that picked each.
// A row's sums are put aside between its chunks.

#include "kernels/cpu/attend.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <numeric>
#include <vector>

#include "kernels/convert.h"
#include "kernels/cpu/block_math.h"
#include "kernels/cpu/modifiers.h"
#include "kernels/cpu/pickers.h"
#include "kernels/plan/softmax/int8.h"

namespace attnd::cpu {
namespace {

namespace int8 = softmax::int8;
using softmax::KeyMask;
using softmax::kSliceRows;

// A number for each row of a slice. A vector that straddled cache lines would cost two loads.
struct alignas(64) Lanes : std::array<float, kSliceRows> {};

// A block of keys and values, as floats. Slots that hold no key are not read, and become zeros.
class Block {
 public:
  explicit Block(const Geometry& g)
      : k_(size_t{kPageTokens} * g.key_dim),
        v_(size_t{kPageTokens} * RoundUp(g.value_dim, kProductRows)) {}

  void Load(const softmax::Work& work, const softmax::Sequence& sequence, int32_t kv_head,
            int32_t first_key, KeyMask filled) {
    const Geometry& g = work.geometry;
    count_ = static_cast<int32_t>(RoundUp(std::bit_width(filled), kProductRows));
    const softmax::KeyStore& store = work.store;
    Load(store.Keys(g, sequence, kv_head, first_key),
         store.Scales(g, sequence, kv_head, first_key, /*of_values=*/false), filled, g.dtype,
         g.key_dim, k_);
    Load(store.Values(g, sequence, kv_head, first_key),
         store.Scales(g, sequence, kv_head, first_key, /*of_values=*/true), filled, g.dtype,
         g.value_dim, v_);
  }

  int32_t count() const { return count_; }  // The slots that a product need take.
  const float* k() const { return k_.data(); }
  const float* v() const { return v_.data(); }

 private:
  // A head's rows lie too far apart for the processor to fetch them ahead by itself.
  void Load(softmax::Rows from, const uint16_t* scales, KeyMask filled, DType dtype, int32_t dim,
            std::vector<float>& to) const {
    constexpr int32_t kAhead = 4;
    constexpr int32_t kLineBytes = 64;
    const size_t stride = to.size() / kPageTokens;
    for (int32_t key = 0; key < count_; ++key) {
      for (int32_t at = 0; at < dim * SizeOf(dtype) && (filled >> key >> kAhead) != 0;
           at += kLineBytes) {
        __builtin_prefetch(from[key + kAhead] + at);
      }
      if ((filled >> key & 1) == 0) {
        std::fill_n(&to[key * stride], dim, 0.F);
      } else if (scales == nullptr) {
        ToFloats(dtype, from[key], dim, &to[key * stride]);
      } else {
        std::transform(from[key], from[key] + dim, &to[key * stride],
                       [scale = scales[key]](std::byte x) { return int8::Decode(x, scale); });
      }
    }
  }

  std::vector<float> k_;  // [keys, key_dim]
  std::vector<float> v_;  // [keys, value_dim], padded to whole products
  int32_t count_ = 0;
};

// Up to 64 queries, and their results over the keys so far.
class Slice {
 public:
  explicit Slice(const softmax::Work& work)
      : work_(work), g_(work.geometry), q_(g_.key_dim), out_(RoundUp(g_.value_dim, kProductRows)) {}

  int32_t rows() const { return rows_; }
  const softmax::Row& place(int32_t row) const { return places_[row]; }

  template <typename PlaceOf>
  void Begin(const softmax::Sequence& sequence, int32_t rows, PlaceOf place_of) {
    rows_ = rows;
    std::fill(q_.begin(), q_.end(), Lanes{});
    std::fill(out_.begin(), out_.end(), Lanes{});
    max_.fill(-INFINITY);
    sum_.fill(0);
    for (int32_t row = 0; row < rows_; ++row) {
      places_[row] = place_of(row);
      const softmax::Rows query = work_.Queries(sequence, places_[row].head, places_[row].query);
      ToFloats(g_.dtype, query.first, g_.key_dim, line_.data());
      if (g_.is_int8()) int8::Rotate(line_.data(), g_.key_dim, int8::Direction::kForth);
      for (int32_t d = 0; d < g_.key_dim; ++d) q_[d][row] = line_[d];
    }
  }

  // `visible` has the keys that each row sees, or is empty if they see all 64.
  void Step(const Block& block, absl::Span<const KeyMask> visible, std::vector<Lanes>& scores,
            const BlockModifiers& modifiers) {
    Multiply({.a = block.k(),
              .a_row_stride = g_.key_dim,
              .a_depth_stride = 1,
              .b = q_[0].data(),
              .c = scores[0].data(),
              .rows = block.count(),
              .depth = g_.key_dim,
              .columns = rows_});
    if (work_.logits.reshaped) Reshape(work_.logits, rows_, scores[0].data());
    const auto scores_of = [&](int32_t row) { return BlockRow{&scores[0][row], kSliceRows}; };
    for (int32_t row = 0; row < rows_ && work_.modifiers.adds(); ++row) {
      modifiers.AddTerms(places_[row].head, places_[row].query, scores_of(row));
    }
    for (size_t row = 0; row < visible.size(); ++row) {
      for (KeyMask unseen = ~visible[row]; unseen != 0; unseen &= unseen - 1) {
        scores[std::countr_zero(unseen)][row] = -INFINITY;
      }
    }
    Lanes decay{};
    Weigh(work_.logits.factor, rows_, scores[0].data(), max_.data(), sum_.data(), decay.data());
    for (int32_t row = 0; row < rows_ && work_.modifiers.dropout.drops(); ++row) {
      modifiers.Drop(places_[row].head, places_[row].query, scores_of(row));
    }
    Multiply({.a = block.v(),
              .a_row_stride = 1,
              .a_depth_stride = std::ssize(out_),
              .b = scores[0].data(),
              .c = out_[0].data(),
              .decay = decay.data(),
              .rows = static_cast<int32_t>(out_.size()),
              .depth = block.count(),
              .columns = rows_});
  }

  // `saved` is an output, and then its max and its sum.
  void Swap(int32_t row, float* saved) {
    for (int32_t d = 0; d < g_.value_dim; ++d) std::swap(saved[d], out_[d][row]);
    std::swap(saved[g_.value_dim], max_[row]);
    std::swap(saved[g_.value_dim + 1], sum_[row]);
  }

  void Finish(const softmax::Sequence& sequence) {
    for (int32_t row = 0; row < rows_; ++row) {
      const bool empty = sum_[row] == 0;
      for (int32_t d = 0; d < g_.value_dim; ++d) line_[d] = empty ? 0 : out_[d][row] / sum_[row];
      if (g_.is_int8()) int8::Rotate(line_.data(), g_.value_dim, int8::Direction::kBack);
      const int64_t index = work_.IndexOf(sequence, places_[row]);
      FromFloats(line_.data(), g_.value_dim, g_.dtype,
                 work_.out + index * g_.Bytes(1, g_.value_dim));
      if (work_.lse != nullptr) {
        work_.lse[index] = max_[row] * work_.logits.factor + std::log(sum_[row]);
      }
    }
  }

 private:
  Lanes max_{};
  Lanes sum_{};
  const softmax::Work& work_;
  const Geometry& g_;
  std::vector<Lanes> q_;    // [key_dim, rows]
  std::vector<Lanes> out_;  // [value_dim, rows]
  int32_t rows_ = 0;
  std::array<softmax::Row, kSliceRows> places_{};
  std::array<float, kMaxDim> line_{};
};

class TileRunner {
 public:
  explicit TileRunner(const softmax::Work& work)
      : work_(work),
        block_(work.geometry),
        room_(std::min(work.tiling.slices, softmax::kMaxSlices), Slice(work)),
        scores_(kPageTokens) {}

  void Run(const softmax::Tile& tile) {
    tile_ = &tile;
    sequence_ = &work_.sequences[tile.sequence];
    if (work_.tiling.slices == kGatheredSlices) return RunGathered();
    Begin(work_.RealRows(*sequence_, tile), work_.tiling.slice_tokens() * work_.tiling.packed_heads,
          [&](int32_t slice, int32_t row) {
            return work_.RowOf(*sequence_, tile, slice * kSliceRows + row);
          });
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
    for (Slice& slice : slices_) slice.Finish(*sequence_);
  }

 private:
  template <typename PlaceOf>
  void Begin(int32_t rows, int32_t rows_in_slice, PlaceOf place_of) {
    slices_ = absl::MakeSpan(room_).first(CeilDiv(rows, rows_in_slice));
    for (int32_t i = 0; i < std::ssize(slices_); ++i) {
      slices_[i].Begin(*sequence_, std::min(rows_in_slice, rows - i * rows_in_slice),
                       [&](int32_t row) { return place_of(i, row); });
    }
  }

  void Load(int32_t first_key, KeyMask filled) {
    block_.Load(work_, *sequence_, tile_->head / work_.geometry.group(), first_key, filled);
  }

  void Step(softmax::Visit visit) {
    Load(visit.block() * kPageTokens, work_.pattern.Filled(*sequence_, visit.block()));
    const BlockModifiers modifiers(work_, *sequence_, visit.block());
    for (int32_t i = 0; i < std::ssize(slices_); ++i) {
      if (!visit.SeenBy(i)) continue;
      const int32_t masks = visit.WholeFor(i) ? 0 : slices_[i].rows();
      KeyMask any = 0;
      for (int32_t row = 0; row < masks; ++row) {
        const softmax::Row& place = slices_[i].place(row);
        visible_[row] = work_.pattern.Visible(*sequence_, place.head, place.query, visit.block());
        any |= visible_[row];
      }
      if (masks == 0 || any != 0)
        slices_[i].Step(block_, absl::MakeSpan(visible_).first(masks), scores_, modifiers);
    }
  }

  void RunGathered() {
    const int32_t dim = work_.geometry.value_dim;
    const int32_t first = tile_->first_query;
    const int32_t end = first + work_.RealRows(*sequence_, *tile_);
    saved_.assign(int64_t{end - first} * (dim + 2), 0.F);
    for (int32_t query = first; query < end; ++query) Saved(query)[dim] = -INFINITY;

    const softmax::PickPolicy& policy = work_.pattern.picks;
    const softmax::BlockRun groups{first / kSliceRows, CeilDiv(end, kSliceRows)};
    for (int32_t chunk = 0; chunk < work_.selection.KeyCells(*sequence_); ++chunk) {
      ForPickers(policy, *sequence_, tile_->head, chunk, groups, room_.size() * kSliceRows,
                 queries_, [&] { AttendChunk(policy.KeysOf(*sequence_, chunk)); });
    }
    for (int32_t query = first; query < end; query += kSliceRows) {
      queries_.resize(std::min(kSliceRows, end - query));
      std::iota(queries_.begin(), queries_.end(), query);
      Resume();
      slices_[0].Finish(*sequence_);
    }
  }

  void AttendChunk(KeyRange keys) {
    Resume();
    for (int32_t key = keys.start; key < keys.end; key += kPageTokens) {
      const KeyMask filled = softmax::KeysBefore(keys.end - key, 0);
      Load(key, filled);
      visible_.fill(filled);
      const BlockModifiers none(work_, *sequence_, 0);  // moba takes none.
      for (Slice& slice : slices_) {
        const int32_t masks = filled == softmax::kAllKeys ? 0 : slice.rows();
        slice.Step(block_, absl::MakeSpan(visible_).first(masks), scores_, none);
      }
    }
    SwapWithSaved();
  }

  // Takes up `queries_` where they were left.
  void Resume() {
    Begin(static_cast<int32_t>(queries_.size()), kSliceRows, [&](int32_t slice, int32_t row) {
      return softmax::Row{tile_->head, queries_[slice * kSliceRows + row], true};
    });
    SwapWithSaved();
  }

  void SwapWithSaved() {
    for (Slice& slice : slices_) {
      for (int32_t row = 0; row < slice.rows(); ++row)
        slice.Swap(row, Saved(slice.place(row).query));
    }
  }

  float* Saved(int32_t query) {
    return &saved_[int64_t{query - tile_->first_query} * (work_.geometry.value_dim + 2)];
  }

  const softmax::Work& work_;
  const softmax::Tile* tile_ = nullptr;
  const softmax::Sequence* sequence_ = nullptr;
  Block block_;
  std::vector<Slice> room_;
  absl::Span<Slice> slices_;   // Those in use.
  std::vector<Lanes> scores_;  // [keys, rows]
  std::array<KeyMask, kSliceRows> visible_{};
  std::vector<int32_t> queries_;  // These two are for gathering.
  std::vector<float> saved_;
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
    for (int32_t tile = 0; tile < work.tile_count; ++tile) runner.Run(work.TileAt(tile));
  }
}

}  // namespace attnd::cpu
