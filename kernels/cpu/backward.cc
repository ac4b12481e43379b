// Softmax gradients on the CPU, in fp32. A thread takes a tile of keys, and for each slice of
// queries and each block that it sees computes
//
//   S = Q K'      dP = d_out V'      P, dS
//   d_v' += d_out' P      d_k' += Q' dS      d_q += dS K
//
// A vector's lanes are keys, so only the tile's own tensors are transposed, and only once. The last
// product has dims for lanes, 64 at a time, and its result is added to the slice's sums under a
// lock.

#include "kernels/cpu/backward.h"

#include <algorithm>
#include <array>
#include <mutex>
#include <numeric>
#include <utility>
#include <vector>

#include "kernels/convert.h"
#include "kernels/cpu/block_math.h"
#include "kernels/cpu/modifiers.h"
#include "kernels/cpu/pickers.h"
#include "kernels/plan/softmax/bias_tiles.h"

namespace attnd::cpu {
namespace {

using softmax::BackwardWork;
using softmax::KeyMask;
using softmax::kSliceRows;
using softmax::SliceVisit;

constexpr int64_t kLanes = kPageTokens;

using Line = std::array<float, kMaxDim>;
// Each guards the sums of some slices and heads.
using Locks = std::array<std::mutex, 61>;

void Prepare(const BackwardWork& work, int32_t slice, int32_t head) {
  const softmax::Work& forward = work.forward;
  const Geometry& g = forward.geometry;
  const softmax::Sequence& sequence = forward.sequences[work.slices[slice].sequence];
  const int32_t first = work.slices[slice].first_query;
  const int32_t rows = BackwardWork::QueriesFrom(sequence, first);
  Line out;
  Line d_out;
  for (int32_t row = 0; row < rows; ++row) {
    const int64_t index = forward.IndexOf(sequence, {head, first + row, true});
    const int64_t offset = index * g.Bytes(1, g.value_dim);
    ToFloats(g.dtype, forward.out + offset, g.value_dim, out.data());
    ToFloats(g.dtype, work.gradients.d_out + offset, g.value_dim, d_out.data());
    work.StatisticsOf(slice, head)
        .Set(row, forward.lse[index],
             std::transform_reduce(out.begin(), out.begin() + g.value_dim, d_out.begin(), 0.F),
             work.gradients.d_lse == nullptr ? 0 : work.gradients.d_lse[index]);
  }
  for (int32_t copy = 0; copy < work.copies; ++copy) {
    std::fill_n(work.QuerySum(sequence, head, first) + work.CopyOffset(copy), rows * g.key_dim,
                0.F);
  }
}

void Finish(const BackwardWork& work, int32_t slice, int32_t head) {
  const Geometry& g = work.forward.geometry;
  const softmax::Sequence& sequence = work.forward.sequences[work.slices[slice].sequence];
  const int32_t first = work.slices[slice].first_query;
  for (int32_t row = 0; row < BackwardWork::QueriesFrom(sequence, first); ++row) {
    float* sum = work.QuerySum(sequence, head, first + row);
    for (int32_t copy = 1; copy < work.copies; ++copy) {
      std::transform(sum, sum + g.key_dim, sum + work.CopyOffset(copy), sum, std::plus<>());
    }
    std::for_each_n(sum, g.key_dim, [scale = work.scale()](float& x) { x *= scale; });
    const int64_t index = work.forward.IndexOf(sequence, {head, first + row, true});
    FromFloats(sum, g.key_dim, g.dtype, work.gradients.d_q + index * g.Bytes(1, g.key_dim));
  }
}

class KeyTileRunner {
 public:
  KeyTileRunner(const BackwardWork& work, Locks& locks)
      : work_(work),
        g_(work.forward.geometry),
        locks_(locks),
        key_dim_(RoundUp(g_.key_dim, kProductRows)),
        value_dim_(RoundUp(g_.value_dim, kProductRows)),
        q_(kLanes * key_dim_),
        d_out_(kLanes * value_dim_),
        d_q_(kLanes * RoundUp(key_dim_, kLanes)),
        weights_(kLanes * kSliceRows),
        d_scores_(kLanes * kSliceRows),
        blocks_(work.forward.tiling.key_blocks) {
    for (Block& block : blocks_) {
      block.k_panels.resize(d_q_.size());
      block.k.resize(q_.size());
      block.d_k.resize(q_.size());
      block.v.resize(d_out_.size());
      block.d_v.resize(d_out_.size());
    }
    ones_.fill(1);
  }

  void Run(const softmax::KeyTile& tile) {
    if (!work_.IsInRound(work_.PlaceOf(tile))) return;
    tile_ = tile;
    sequence_ = &work_.forward.sequences[tile.sequence];
    const int32_t blocks =
        std::min(work_.forward.tiling.key_blocks, sequence_->key_blocks() - tile.first_block);
    for (int32_t block = 0; block < blocks; ++block) LoadKeys(block);
    for (int32_t member = 0; member < g_.group(); ++member) Visit(member);
    for (int32_t block = 0; block < blocks; ++block) {
      Write(block, blocks_[block].d_k, g_.key_dim, work_.scale(), work_.gradients.d_k);
      Write(block, blocks_[block].d_v, g_.value_dim, 1, work_.gradients.d_v);
    }
  }

  // Works out the totals of the slice's rows again, if any has an lse that IsHuge.
  void RefineHugeRows(int32_t index, int32_t head) {
    const softmax::Work& forward = work_.forward;
    const softmax::Slice& slice = work_.slices[index];
    sequence_ = &forward.sequences[slice.sequence];
    rows_ = BackwardWork::QueriesFrom(*sequence_, slice.first_query);
    std::array<float, kSliceRows> lse{};
    for (int32_t row = 0; row < rows_; ++row) {
      lse[row] = forward.lse[forward.IndexOf(*sequence_, {head, slice.first_query + row, true})];
    }
    const auto is_huge = [&](float x) { return softmax::IsHuge(x, g_.dtype); };
    if (std::none_of(lse.begin(), lse.end(), is_huge)) return;

    const auto totals = TotalsOf(slice, head);
    for (int32_t row = 0; row < rows_; ++row) {
      if (is_huge(lse[row]) && totals[row].Explains(lse[row], forward.logits.factor)) {
        work_.StatisticsOf(index, head).Refine(row, totals[row]);
      }
    }
  }

  void AddBiasGradient(const softmax::BiasTile& tile) {
    const softmax::Work& forward = work_.forward;
    std::vector<float> sums;
    tile.ForEachShare([&](int32_t index, int32_t head) {
      const softmax::Slice& slice = work_.slices[index];
      sequence_ = &forward.sequences[slice.sequence];
      tile_ = {.kv_head = head / g_.group(),
               .first_block = tile.block(),
               .first_slice = index - slice.first_query / kSliceRows};
      LoadKeys(0);
      TakeSlice(slice.first_query);
      LoadQueries(head);
      for (int32_t row = 0; row < rows_; ++row) {
        visible_[row] = forward.pattern.Visible(*sequence_, head, queries_[row], tile.block());
      }
      Differentiate(head, 0, /*of_logits=*/true);
      sums.resize(d_scores_.size());
      for (int64_t i = 0; i < rows_ * kLanes; ++i) {
        sums[tile.sums_rows() ? i % kLanes : i] += d_scores_[i];
      }
    });
    const DType dtype = forward.modifiers.bias.dtype;
    for (int32_t row = 0; row < tile.rows() && !sums.empty(); ++row) {
      std::byte* to = work_.gradients.d_bias + tile.RowAt(row) * SizeOf(dtype);
      ToFloats(dtype, to, tile.keys(), line_.data());
      for (int32_t key = 0; key < tile.keys(); ++key) line_[key] += sums[row * kLanes + key];
      FromFloats(line_.data(), tile.keys(), dtype, to);
    }
  }

 private:
  struct Block {
    std::vector<float> k_panels;  // [key_dim / 64, keys, 64]
    std::vector<float> k;         // These four are [dim, keys].
    std::vector<float> v;
    std::vector<float> d_k;
    std::vector<float> d_v;
  };

  // Where a row's dim d lies in k_panels and d_q_.
  static int64_t InPanels(int32_t row, int32_t d) {
    return (d / kLanes * kSliceRows + row) * kLanes + d % kLanes;
  }

  int32_t FirstKey(int32_t block) const { return (tile_.first_block + block) * kPageTokens; }

  // Slots that hold no key are not read, and become zeros.
  void LoadKeys(int32_t block) {
    const softmax::Work& forward = work_.forward;
    const KeyMask filled = forward.pattern.Filled(*sequence_, tile_.first_block + block);
    const softmax::Rows k = forward.store.Keys(g_, *sequence_, tile_.kv_head, FirstKey(block));
    const softmax::Rows v = forward.store.Values(g_, *sequence_, tile_.kv_head, FirstKey(block));
    Block& to = blocks_[block];
    for (auto* matrix : {&to.k_panels, &to.k, &to.v, &to.d_k, &to.d_v}) {
      std::fill(matrix->begin(), matrix->end(), 0.F);
    }
    for (int32_t key = 0; key < kPageTokens; ++key) {
      if ((filled >> key & 1) == 0) continue;
      ToFloats(g_.dtype, k[key], g_.key_dim, line_.data());
      for (int32_t d = 0; d < g_.key_dim; ++d) {
        to.k[d * kLanes + key] = to.k_panels[InPanels(key, d)] = line_[d];
      }
      ToFloats(g_.dtype, v[key], g_.value_dim, line_.data());
      for (int32_t d = 0; d < g_.value_dim; ++d) to.v[d * kLanes + key] = line_[d];
    }
  }

  std::array<softmax::RowTotal, kSliceRows> TotalsOf(const softmax::Slice& slice, int32_t head) {
    const softmax::Work& forward = work_.forward;
    const softmax::Rows q = forward.Queries(*sequence_, head, slice.first_query);
    for (int32_t row = 0; row < rows_; ++row) {
      ToFloats(g_.dtype, q[row], g_.key_dim, &q_[row * key_dim_]);
    }
    std::array<softmax::RowTotal, kSliceRows> totals;
    for (int32_t index = 0; index < slice.runs.size(); ++index) {
      tile_ = {.kv_head = head / g_.group(), .first_block = slice.runs[index].block()};
      LoadKeys(0);
      Score(q_, key_dim_, blocks_[0].k, weights_);
      if (forward.logits.reshaped) Reshape(forward.logits, kLanes, weights_.data());
      const BlockModifiers modifiers(forward, *sequence_, tile_.first_block);
      for (int32_t row = 0; row < rows_; ++row) {
        if (forward.modifiers.adds()) {
          modifiers.AddTerms(head, slice.first_query + row, {&weights_[row * kLanes]});
        }
        const KeyMask visible =
            forward.pattern.Visible(*sequence_, head, slice.first_query + row, tile_.first_block);
        for (int32_t key = 0; key < kPageTokens; ++key) {
          if ((visible >> key & 1) == 0) continue;
          totals[row].Add({weights_[row * kLanes + key], 1}, forward.logits.factor);
        }
      }
    }
    return totals;
  }

  void Visit(int32_t member) {
    const int32_t head = tile_.kv_head * g_.group() + member;
    if (!work_.forward.pattern.listed()) {
      for (int32_t index = 0; index < tile_.slices.size(); ++index) {
        Step(head, work_.VisitAt(tile_, member, index));
      }
      return;
    }
    if (work_.forward.pattern.kind == softmax::PolicyKind::kPicks &&
        work_.forward.pattern.picks.WorthGathering()) {
      return VisitPickers(head);
    }
    work_.forward.pattern.WithListedPolicy([&](const auto& policy) {
      for (int32_t slice = tile_.slices.start; slice < tile_.slices.end; ++slice) {
        Step(head, work_.Cover(policy, *sequence_, tile_, head, slice));
      }
    });
  }

  // For moba, a chunk at a time, with the queries that picked it in place of slices.
  void VisitPickers(int32_t head) {
    const softmax::PickPolicy& policy = work_.forward.pattern.picks;
    const int32_t end = std::min(FirstKey(work_.forward.tiling.key_blocks), sequence_->keys);
    const softmax::BlockRun groups{0, CeilDiv(sequence_->queries, kSliceRows)};
    for (int32_t chunk = FirstKey(0) / policy.chunk_tokens; chunk * policy.chunk_tokens < end;
         ++chunk) {
      const auto visible = [&](int32_t /*query*/, int32_t block) {
        return softmax::KeysIn(policy.KeysOf(*sequence_, chunk), block);
      };
      SliceVisit visit(0);
      for (int32_t block = 0; block < std::ssize(blocks_); ++block) {
        visit.Add(block, {.some = visible(0, tile_.first_block + block) != 0});
      }
      ForPickers(policy, *sequence_, head, chunk, groups, kSliceRows, queries_,
                 [&] { Step(head, visit, visible); });
    }
  }

  void Step(int32_t head, SliceVisit visit) {
    if (!visit.seen()) return;
    TakeSlice(visit.first_query());
    Step(head, visit, [&](int32_t query, int32_t block) {
      return work_.forward.pattern.Visible(*sequence_, head, query, block);
    });
  }

  void TakeSlice(int32_t first_query) {
    queries_.resize(BackwardWork::QueriesFrom(*sequence_, first_query));
    std::iota(queries_.begin(), queries_.end(), first_query);
  }

  void LoadQueries(int32_t head) {
    rows_ = static_cast<int32_t>(queries_.size());
    const softmax::Rows q = work_.forward.Queries(*sequence_, head, 0);
    const softmax::Rows d_out = work_.OutGradients(*sequence_, head, 0);
    for (int32_t row = 0; row < rows_; ++row) {
      const int32_t query = queries_[row];
      ToFloats(g_.dtype, q[query], g_.key_dim, &q_[row * key_dim_]);
      ToFloats(g_.dtype, d_out[query], g_.value_dim, &d_out_[row * value_dim_]);
      const auto& own = work_.StatisticsOf(tile_.first_slice + query / kSliceRows, head);
      statistics_.lse[row] = own.lse[query % kSliceRows];
      statistics_.shift[row] = own.shift[query % kSliceRows];
      statistics_.delta[row] = own.delta[query % kSliceRows];
    }
  }

  // Takes `queries_`. Where the visit is not whole, they see visible(query, block).
  template <typename Visible>
  void Step(int32_t head, SliceVisit visit, Visible visible) {
    LoadQueries(head);
    bool adds = false;
    for (int32_t block = 0; block < std::ssize(blocks_); ++block) {
      if (!visit.Sees(block)) continue;
      Block& keys = blocks_[block];
      for (int32_t row = 0; row < rows_; ++row) {
        visible_[row] = visit.SeesWhole(block) ? softmax::kAllKeys
                                               : visible(queries_[row], tile_.first_block + block);
      }
      Differentiate(head, block, /*of_logits=*/false);
      AddToKeys(d_out_, value_dim_, weights_, keys.d_v);
      AddToKeys(q_, key_dim_, d_scores_, keys.d_k);
      AddToQueries(keys, adds);
      adds = true;
    }
    AddToSums(head);
  }

  // Rows that only round up the count hold what an earlier slice left, and nothing reads theirs.
  void Score(const std::vector<float>& queries, int64_t dim, const std::vector<float>& keys,
             std::vector<float>& scores) const {
    Multiply({.a = queries.data(),
              .a_row_stride = dim,
              .a_depth_stride = 1,
              .b = keys.data(),
              .c = scores.data(),
              .rows = RoundUp(rows_, kProductRows),
              .depth = static_cast<int32_t>(dim),
              .columns = kLanes});
  }

  // Leaves the weights that d_v needs, and the gradients of the products less their scale, or else
  // those of the logits.
  void Differentiate(int32_t head, int32_t block, bool of_logits) {
    const softmax::Work& forward = work_.forward;
    softmax::Logits logits = forward.logits;
    Score(q_, key_dim_, blocks_[block].k, weights_);
    Score(d_out_, value_dim_, blocks_[block].v, d_scores_);
    if (logits.reshaped) Reshape(logits, kLanes, weights_.data());

    const BlockModifiers modifiers(forward, *sequence_, tile_.first_block + block);
    const auto drop = [&](std::vector<float>& matrix) {
      for (int32_t row = 0; row < rows_ && forward.modifiers.dropout.drops(); ++row) {
        modifiers.Drop(head, queries_[row], {&matrix[row * kLanes]});
      }
    };
    if (forward.modifiers.adds()) {
      if (std::exchange(logits.capped, false)) capped_ = weights_;
      for (int32_t row = 0; row < rows_; ++row) {
        modifiers.AddTerms(head, queries_[row], {&weights_[row * kLanes]});
      }
    }
    drop(d_scores_);
    WeighBackward(logits, statistics_, absl::MakeSpan(visible_).first(rows_), weights_.data(),
                  d_scores_.data());
    drop(weights_);
    for (size_t i = 0; i < capped_.size() && !of_logits; ++i) {
      d_scores_[i] *= 1 - capped_[i] * capped_[i];
    }
  }

  void AddToKeys(const std::vector<float>& queries, int64_t dim, const std::vector<float>& factors,
                 std::vector<float>& sums) const {
    Multiply({.a = queries.data(),
              .a_row_stride = 1,
              .a_depth_stride = dim,
              .b = factors.data(),
              .c = sums.data(),
              .decay = ones_.data(),
              .rows = static_cast<int32_t>(dim),
              .depth = rows_,
              .columns = kLanes});
  }

  void AddToQueries(const Block& keys, bool adds) {
    for (int32_t d = 0; d < g_.key_dim; d += kLanes) {
      Multiply({.a = d_scores_.data(),
                .a_row_stride = kLanes,
                .a_depth_stride = 1,
                .b = &keys.k_panels[InPanels(0, d)],
                .c = &d_q_[InPanels(0, d)],
                .decay = adds ? ones_.data() : nullptr,
                .rows = RoundUp(rows_, kProductRows),
                .depth = kPageTokens,
                .columns = std::min<int32_t>(kLanes, g_.key_dim - d)});
    }
  }

  void AddToSums(int32_t head) {
    std::unique_lock<std::mutex> held;
    for (int32_t row = 0; row < rows_; ++row) {
      const int64_t slice = tile_.first_slice + queries_[row] / kSliceRows;
      if (std::mutex& lock = locks_[(slice * g_.query_heads + head) % locks_.size()];
          &lock != held.mutex()) {
        held = {};  // Two threads that each held one lock could wait for each other's.
        held = std::unique_lock(lock);
      }
      float* sum =
          work_.QuerySum(*sequence_, head, queries_[row]) + work_.CopyOffset(work_.PlaceOf(tile_));
      for (int32_t d = 0; d < g_.key_dim; d += kLanes) {
        const float* share = &d_q_[InPanels(row, d)];
        std::transform(share, share + std::min<int32_t>(kLanes, g_.key_dim - d), sum + d, sum + d,
                       std::plus<>());
      }
    }
  }

  void Write(int32_t block, const std::vector<float>& sums, int32_t dim, float scale,
             std::byte* to) {
    const int32_t first = FirstKey(block);
    for (int32_t key = 0; key < std::min(kPageTokens, sequence_->keys - first); ++key) {
      for (int32_t d = 0; d < dim; ++d) line_[d] = sums[d * kLanes + key] * scale;
      FromFloats(line_.data(), dim, g_.dtype,
                 to + work_.KeyIndex(*sequence_, tile_.kv_head, first + key) * g_.Bytes(1, dim));
    }
  }

  const BackwardWork& work_;
  const Geometry& g_;
  Locks& locks_;
  const int64_t key_dim_;  // These two are padded with zeros to whole products.
  const int64_t value_dim_;
  softmax::KeyTile tile_;
  const softmax::Sequence* sequence_ = nullptr;
  int32_t rows_ = 0;
  std::vector<int32_t> queries_;  // These three are for each row.
  softmax::Statistics statistics_{};
  std::array<KeyMask, kSliceRows> visible_{};

  std::vector<float> q_;         // [rows, key_dim]
  std::vector<float> d_out_;     // [rows, value_dim]
  std::vector<float> d_q_;       // [key_dim / 64, rows, 64]
  std::vector<float> weights_;   // [rows, keys]
  std::vector<float> d_scores_;  // [rows, keys]
  std::vector<float> capped_;    // [rows, keys]: tanh, if a softcap is followed by terms.
  std::vector<Block> blocks_;
  std::array<float, kLanes> ones_{};
  Line line_{};
};

}  // namespace

void Backward(const BackwardWork& work) {
  const int32_t heads = work.forward.geometry.query_heads;
  const int32_t rounds = work.Rounds(work.forward.tiling.key_blocks * kPageTokens);
  const int64_t bias_tiles = work.gradients.d_bias == nullptr ? 0 : softmax::BiasTile::Count(work);
  Locks locks;
#pragma omp parallel
  {
    BackwardWork own = work;
    KeyTileRunner runner(own, locks);
#pragma omp for collapse(2)
    for (int32_t slice = 0; slice < work.slice_count; ++slice) {
      for (int32_t head = 0; head < heads; ++head) {
        Prepare(work, slice, head);
        runner.RefineHugeRows(slice, head);
      }
    }
    for (; own.round < rounds; ++own.round) {
#pragma omp for schedule(dynamic)
      for (int32_t tile = 0; tile < work.forward.tile_count; ++tile) runner.Run(work.TileAt(tile));
    }
#pragma omp for schedule(dynamic) nowait
    for (int64_t tile = 0; tile < bias_tiles; ++tile) runner.AddBiasGradient({work, tile});
#pragma omp for collapse(2) nowait
    for (int32_t slice = 0; slice < work.slice_count; ++slice) {
      for (int32_t head = 0; head < heads; ++head) Finish(work, slice, head);
    }
  }
}

}  // namespace attnd::cpu
