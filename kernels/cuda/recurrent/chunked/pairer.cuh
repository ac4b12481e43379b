// The team of a scan that works out each chunk's P, 16 rows to a warp. For `linear` it also scans
// the normaliser's column of the state, which every thread block of a head keeps in full.

#ifndef ATTND_KERNELS_CUDA_RECURRENT_CHUNKED_PAIRER_CUH_
#define ATTND_KERNELS_CUDA_RECURRENT_CHUNKED_PAIRER_CUH_

#include "kernels/cuda/recurrent/chunked/factors.cuh"
#include "kernels/cuda/recurrent/chunked/pipeline.cuh"

namespace attnd::cuda::chunked {

template <typename C>
class Pairer {
  using T = typename C::Element;

 public:
  __device__ Pairer(const Pipeline<C>& pipeline, int warp)
      : pipeline_(pipeline), job_(pipeline.job()), warp_(warp), sums_(pipeline.sums()) {}

  __device__ void Begin() const {
    if (!job_.work.rule.normalises()) return;
    const float* state = pipeline_.first_state();
    const float scale = pipeline_.reversed() ? GradientScale<T>(job_.work.rule) : 1;
#pragma unroll 1
    for (int d = TeamThread(); d < C::kKeyDim; d += kThreads) {
      sums_[d] = d < job_.work.geometry.key_dim && state != nullptr ? state[SumAt(d)] * scale : 0;
    }
  }

  // The team has met at a barrier since the chunk was loaded.
  __device__ void Step(Turn turn) const {
    const Stage<C> in = pipeline_.StageAt(turn);
    const bool answers = pipeline_.Answers(turn);
    RowSums totals;
    if (answers && !job_.per_channel()) totals = Pair(in);
    if (job_.work.rule.normalises()) {
      const Chunk chunk = pipeline_.ChunkAt(turn);
      if (answers && job_.per_channel()) [[unlikely]]
        totals = TakePreparedPairs(in);
      if (job_.backward()) RecordSums(chunk);
      if (answers && !pipeline_.reversed()) Normalise(chunk, in, totals);
      Pipeline<C>::SyncPairers();
      UpdateSums(in);
    }
    in.ForEachScanner([&](int scanner) { pipeline_.Announce(kPaired, turn, scanner); });
  }

  __device__ void End() const {
    float* state = pipeline_.last_state();
    if (!job_.work.rule.normalises() || state == nullptr) return;
    Pipeline<C>::SyncPairers();
    const float scale = pipeline_.reversed() ? GradientUnscale<T>(job_.work.rule) : 1;
    ForEachSum([&](int d) { state[SumAt(d)] = sums_[d] * scale; });
  }

 private:
  // This warp's rows of Q K'. Those right of the diagonal block may be left out.
  __device__ void Multiply(const Stage<C>& in, Tokens& products) const {
    if constexpr (C::kHopper) {
      const ptx::SharedMatrix q(&in.queries());
      const ptx::SharedMatrix k(&in.written_keys());
      ptx::BeginProducts();
#pragma unroll
      for (int d = 0; d < C::kKeyBlocks; ++d) {
        const uint32_t offset = Tile<T>::ColumnOffset(d);
        ptx::Multiply<T, kTileSize>(products[0].x, q + offset, k + offset, d > 0);
      }
      ptx::WaitProducts();
      PinAll(products);
    } else {
#pragma unroll
      for (int j = 0; j < kBlocks; ++j) products[j] = {};
#pragma unroll
      for (int d = 0; d < C::kKeyBlocks; ++d) {
        const Left<T> q = in.queries().LeftAt(warp_, d);
#pragma unroll
        for (int j = 0; j < kBlocks; ++j) {
          if (j <= warp_) AddProduct(products[j], q, in.written_keys().RightAt(j, d));
        }
      }
    }
  }

  __device__ RowSums Pair(const Stage<C>& in) const {
    Tokens products;
    Multiply(in, products);
    const Factors& factors = in.factors();
    RowSums totals;
#pragma unroll
    for (int j = 0; j < kBlocks; ++j) {
      if (j > warp_) break;
      Block pairs = products[j] * ByRow(factors.q_scale, warp_) * ByColumn(factors.k_write, j);
      if (job_.work.geometry.gate != Gate::kNone) pairs = pairs * DecayBetween(factors, warp_, j);
      if (j == warp_) pairs = Lower(pairs);
      Put(in.pairs(), warp_, j, Pack<T>(pairs));
      totals.Add(pairs);
    }
    return totals;
  }

  // With a gate per channel P comes ready. In reverse it lacks the division by the normaliser.
  __device__ RowSums TakePreparedPairs(const Stage<C>& in) const {
    RowSums totals;
#pragma unroll 1
    for (int j = 0; j <= warp_; ++j) {
      const Block pairs = Unpack(AsLeft(Get<T>(in.pairs(), warp_, j)));
      totals.Add(pairs);
      if (!pipeline_.reversed()) continue;
      __syncwarp();
      Put(in.pairs(), warp_, j, Pack<T>(pairs * ByRow(in.factors().q_scale, warp_)));
    }
    return totals;
  }

  // The normaliser's column of O. The stage gets what O must be multiplied by.
  __device__ void Normalise(const Chunk& chunk, const Stage<C>& in, RowSums totals) const {
    Block read{};
#pragma unroll
    for (int d = 0; d < C::kKeyBlocks; ++d) {
      read = read + Unpack(in.queries().LeftAt(warp_, d)) * ByColumn(sums_, d);
    }
    Factors& factors = in.factors();
    totals.Add(read * ByRow(factors.q_carry, warp_));
    totals.ForEach([&](int row, float total) {
      const int token = warp_ * kBlockSize + row;
      factors.normaliser[token] = InverseNormaliser<T>(token < chunk.tokens() ? total : 1);
      if (job_.backward() && pipeline_.first_column() == 0) {
        job_.records.factors[chunk.entry()].normaliser[token] = total;
      }
    });
  }

  // As State::Decay and State::Write. Each warp takes a quarter of the channels.
  __device__ void UpdateSums(const Stage<C>& in) const {
    const Factors& factors = in.factors();
    const bool reversed = pipeline_.reversed();
    const Tile<T>& rows = reversed ? in.queries() : in.written_keys();
    Left<T> weights[kBlocks];
#pragma unroll
    for (int t = 0; t < kBlocks; ++t) {
      weights[t] = Pack<T>(reversed ? ByColumn(factors.normaliser, t) * ByColumn(factors.q_carry, t)
                                    : ByColumn(factors.k_tail, t));
    }
#pragma unroll 1
    for (int d = warp_; d < C::kKeyBlocks; d += kBlocks) {
      Block sum = ByColumn(sums_, d) * Constant(in.decay());
      if (job_.per_channel()) [[unlikely]]
        sum = sum * ByColumn(in.decays(), d);
#pragma unroll
      for (int t = 0; t < kBlocks; ++t) AddProduct(sum, weights[t], rows.TransposedRightAt(t, d));
      __syncwarp();
      StoreFirstRow(sum, sums_, d);
    }
  }

  __device__ void RecordSums(const Chunk& chunk) const {
    float* to = chunk.ChannelRecord(pipeline_.reversed() ? job_.records.d_sums : job_.records.sums);
    ForEachSum([&](int d) { to[d] = sums_[d]; });
  }

  // In one of the head's thread blocks.
  template <typename F>
  __device__ void ForEachSum(F f) const {
    if (pipeline_.first_column() != 0) return;
#pragma unroll 1
    for (int d = TeamThread(); d < job_.work.geometry.key_dim; d += kThreads) f(d);
  }

  __device__ int SumAt(int d) const { return (d + 1) * job_.work.state_columns() - 1; }

  const Pipeline<C>& pipeline_;
  const Job& job_;
  const int warp_;
  float* const sums_;
};

}  // namespace attnd::cuda::chunked

#endif  // ATTND_KERNELS_CUDA_RECURRENT_CHUNKED_PAIRER_CUH_
