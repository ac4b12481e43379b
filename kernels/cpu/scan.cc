// Walks each head through its chunks. Backward, it walks them twice: forward to save the state
// before each, and then in reverse. scan_math.cc has the maths.

#include "kernels/cpu/scan.h"

#include <algorithm>
#include <array>
#include <functional>
#include <numeric>

#include "kernels/convert.h"
#include "kernels/cpu/scan_head.h"
#include "kernels/plan/recurrent/checkpoints.h"

namespace attnd::cpu {
namespace {

using recurrent::kLeastNormaliser;
using recurrent::Problem;
using recurrent::Work;
using Row = std::array<float, kMaxScanDim>;

void StoreRow(const float* from, int32_t dim, DType dtype, std::byte* tensor, int64_t row) {
  FromFloats(from, dim, dtype, tensor + row * SizeOf(dtype) * dim);
}

class ForwardRunner {
 public:
  ForwardRunner(const Problem& problem, const ScanSizes& sizes)
      : work_(problem.common),
        head_(problem, sizes),
        state_(Zeros(sizes.state_floats())),
        read_(Zeros(sizes.chunk_tokens * sizes.columns)) {}

  void Run(int64_t index) {
    head_.MoveTo(index);
    const recurrent::Sequence& sequence = head_.sequence();
    const bool reads = work_.tensors.q != nullptr;
    head_.LoadState(sequence.initial_state, state_.get());
    for (int32_t number = 0; number < sequence.chunks(); ++number) {
      const Chunk chunk = head_.Load(number, reads);
      Advance(chunk, state_.get(), reads ? read_.get() : nullptr);
      if (reads) StoreOut(chunk);
    }
    head_.StoreState(state_.get(), sequence.final_state);
  }

 private:
  void StoreOut(const Chunk& chunk) {
    const ScanGeometry& g = work_.geometry;
    for (int32_t i = 0; i < chunk.tokens; ++i) {
      float* read = &read_[i * chunk.columns];
      const float factor = work_.rule.OutFactor(read[work_.state_columns() - 1]);
      for (int32_t c = 0; c < g.value_dim; ++c) read[c] *= factor;
      StoreRow(read, g.value_dim, g.dtype, work_.tensors.out, head_.RowAt(i));
    }
  }

  const Work& work_;
  ScanHead head_;
  const Buffer state_, read_;
};

// Writes d_q or d_k. Where several value heads read one of its heads, their shares wait in the
// workspace, to be summed in order.
class FeatureGradient {
 public:
  FeatureGradient(const Work& work, int32_t heads, const std::byte* raw, std::byte* gradient,
                  float* shares)
      : work_(work),
        g_(work.geometry),
        heads_(heads),
        group_(g_.value_heads / heads),
        raw_(raw),
        gradient_(gradient),
        shares_(shares) {}

  static int64_t ShareFloats(const Problem& problem, int32_t heads) {
    const ScanGeometry& g = problem.common.geometry;
    return heads == g.value_heads ? 0 : int64_t{problem.tokens} * g.value_heads * g.key_dim;
  }

  // `row` is among the rows of v. The padded `share` is spoiled.
  void Take(int64_t row, float* share) const {
    if (group_ == 1) return Finish(row, share);
    std::copy_n(share, g_.key_dim, shares_ + row * g_.key_dim);
  }

  // Every thread calls this, once all shares are in.
  void SumShares(int32_t tokens) const {
    if (group_ == 1) return;
#pragma omp for
    for (int64_t row = 0; row < int64_t{tokens} * heads_; ++row) {
      Row sum{};
      for (int32_t member = 0; member < group_; ++member) {
        const float* share = shares_ + (row * group_ + member) * g_.key_dim;
        std::transform(share, share + g_.key_dim, sum.begin(), sum.begin(), std::plus());
      }
      Finish(row, sum.data());
    }
  }

 private:
  void Finish(int64_t row, float* sum) const {
    if (work_.rule.features != recurrent::Features::kIdentity) {
      Row raw;
      ToFloats(g_.dtype, raw_ + row * SizeOf(g_.dtype) * g_.key_dim, g_.key_dim, raw.data());
      std::fill(raw.begin() + g_.key_dim, raw.begin() + RoundUp(g_.key_dim, kRowGranule), 0.F);
      ChainFeatures(work_.rule.features, g_.key_dim, raw.data(), sum);
    }
    StoreRow(sum, g_.key_dim, g_.dtype, gradient_, row);
  }

  const Work& work_;
  const ScanGeometry& g_;
  const int32_t heads_;
  const int32_t group_;
  const std::byte* const raw_;
  std::byte* const gradient_;
  float* const shares_;
};

// Offsets in floats. The workspace opens with the checkpoints, [count, value_heads, padded state].
struct WorkspaceLayout {
  WorkspaceLayout(const Problem& problem, const ScanSizes& sizes) {
    const ScanGeometry& g = problem.common.geometry;
    q_shares = recurrent::CheckpointCount(problem.tokens) * g.value_heads * sizes.state_floats();
    k_shares = q_shares + FeatureGradient::ShareFloats(problem, g.query_heads);
    end = k_shares + FeatureGradient::ShareFloats(problem, g.key_heads);
  }

  int64_t q_shares;
  int64_t k_shares;
  int64_t end;
};

class BackwardRunner {
 public:
  BackwardRunner(const Problem& problem, const ScanSizes& sizes, float* checkpoints,
                 const FeatureGradient& of_q, const FeatureGradient& of_k)
      : work_(problem.common),
        g_(work_.geometry),
        state_floats_(sizes.state_floats()),
        checkpoints_(checkpoints),
        of_q_(of_q),
        of_k_(of_k),
        head_(problem, sizes),
        state_(Zeros(state_floats_)),
        d_state_(Zeros(state_floats_)),
        spare_state_(Zeros(state_floats_)),
        history_(Zeros((sizes.chunk_tokens + 1) * kStripColumns * sizes.rows)),
        read_(Zeros(sizes.chunk_tokens * sizes.columns)),
        d_read_(Zeros(sizes.chunk_tokens * sizes.columns)),
        d_q_(Zeros(sizes.chunk_tokens * sizes.rows)),
        d_k_(Zeros(sizes.chunk_tokens * sizes.rows)),
        d_g_(Zeros(sizes.chunk_tokens * sizes.rows)),
        d_v_(Zeros(sizes.chunk_tokens * sizes.columns)),
        d_beta_(Zeros(sizes.chunk_tokens)) {}

  void Run(int64_t index) {
    head_.MoveTo(index);
    const recurrent::Sequence& sequence = head_.sequence();
    head_.LoadState(sequence.initial_state, state_.get());
    for (int32_t number = 1; number < sequence.chunks(); ++number) {
      std::copy_n(StateBefore(number - 1), state_floats_, StateBefore(number));
      Advance(head_.Load(number - 1, false), StateBefore(number), nullptr);
    }

    head_.LoadState(OwnShare(work_.gradients.d_state), d_state_.get());
    for (int32_t number = sequence.chunks() - 1; number >= 0; --number) {
      const Chunk chunk = head_.Load(number, true);
      LoadReadGradient(chunk, StateBefore(number));
      Retreat(chunk, StateBefore(number), d_state_.get(), history_.get(),
              {d_read_.get(), d_q_.get(), d_k_.get(), d_g_.get(), d_v_.get(), d_beta_.get()});
      for (int32_t i = 0; i < chunk.tokens; ++i) StoreGradients(chunk, i);
    }
    head_.StoreState(d_state_.get(), OwnShare(work_.gradients.d_initial_state));
  }

 private:
  float* StateBefore(int32_t chunk) const {
    if (chunk == 0) return state_.get();
    const int64_t checkpoint = recurrent::CheckpointBefore(head_.sequence(), chunk);
    return checkpoints_ + (checkpoint * g_.value_heads + head_.head()) * state_floats_;
  }

  template <typename Float>
  Float* OwnShare(Float* states) const {
    if (states == nullptr) return nullptr;
    return states + head_.sequence().index * work_.state_floats() * g_.value_heads;
  }

  // The gradient of S'q. With a normaliser that takes S'q itself.
  void LoadReadGradient(const Chunk& chunk, const float* state) {
    const int32_t dim = g_.value_dim;
    if (work_.rule.normalises()) {
      std::copy_n(state, state_floats_, spare_state_.get());
      Advance(chunk, spare_state_.get(), read_.get());
    }
    for (int32_t i = 0; i < chunk.tokens; ++i) {
      const float* read = &read_[i * chunk.columns];
      float* d_read = &d_read_[i * chunk.columns];
      ToFloats(g_.dtype, work_.gradients.d_out + head_.RowAt(i) * SizeOf(g_.dtype) * dim, dim,
               d_read);
      const float factor = work_.rule.OutFactor(read[work_.state_columns() - 1]);
      for (int32_t c = 0; c < dim; ++c) d_read[c] *= factor;
      if (!work_.rule.normalises()) continue;
      const bool clamped = read[dim] < kLeastNormaliser;
      d_read[dim] = clamped ? 0 : -factor * std::transform_reduce(read, read + dim, d_read, 0.F);
    }
  }

  void StoreGradients(const Chunk& chunk, int32_t i) {
    const ScanGradients& to = work_.gradients;
    const int64_t row = head_.RowAt(i);
    of_q_.Take(row, &d_q_[i * chunk.rows]);
    of_k_.Take(row, &d_k_[i * chunk.rows]);
    StoreRow(&d_v_[i * chunk.columns], g_.value_dim, g_.dtype, to.d_v, row);
    float* d_g = &d_g_[i * chunk.rows];
    if (g_.gate == Gate::kPerHead) *d_g = std::reduce(d_g, d_g + g_.key_dim);
    if (g_.gate != Gate::kNone) StoreRow(d_g, g_.gate_dim(), g_.g_dtype, to.d_g, row);
    if (work_.rule.delta) StoreRow(&d_beta_[i], 1, g_.beta_dtype, to.d_beta, row);
  }

  const Work& work_;
  const ScanGeometry& g_;
  const int64_t state_floats_;
  float* const checkpoints_;
  const FeatureGradient& of_q_;
  const FeatureGradient& of_k_;
  ScanHead head_;
  const Buffer state_, d_state_, spare_state_, history_;
  const Buffer read_, d_read_, d_q_, d_k_, d_g_, d_v_, d_beta_;
};

}  // namespace

void ScanForward(const Problem& problem) {
  const ScanSizes sizes(problem);
#pragma omp parallel if (sizes.worth_sharing)
  {
    ForwardRunner runner(problem, sizes);
#pragma omp for schedule(dynamic)
    for (int64_t index = 0; index < sizes.heads; ++index) runner.Run(index);
  }
}

int64_t ScanWorkspaceBytes(const Problem& problem) {
  return WorkspaceLayout(problem, ScanSizes(problem)).end * int64_t{sizeof(float)};
}

void ScanBackward(const Problem& problem, std::byte* workspace) {
  const Work& work = problem.common;
  const ScanSizes sizes(problem);
  const WorkspaceLayout layout(problem, sizes);
  auto* const floats = reinterpret_cast<float*>(workspace);
  const FeatureGradient of_q(work, work.geometry.query_heads, work.tensors.q, work.gradients.d_q,
                             floats + layout.q_shares);
  const FeatureGradient of_k(work, work.geometry.key_heads, work.tensors.k, work.gradients.d_k,
                             floats + layout.k_shares);
#pragma omp parallel if (sizes.worth_sharing)
  {
    BackwardRunner runner(problem, sizes, floats, of_q, of_k);
#pragma omp for schedule(dynamic)
    for (int64_t index = 0; index < sizes.heads; ++index) runner.Run(index);
    of_q.SumShares(problem.tokens);
    of_k.SumShares(problem.tokens);
  }
}

}  // namespace attnd::cpu
