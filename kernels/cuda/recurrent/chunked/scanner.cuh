// A team of a scan that holds the state. For each chunk in turn, in job.h's terms:
//
//   U = N (V - k_carry K S)      O = q_carry Q S + P U      S <- exp(G[63]) S + (k_tail K)' U
//
// or in reverse, from a sequence's last chunk to its first:
//
//   dV = N' (k_tail K dS + P' dO)      dS <- exp(G[63]) dS + (q_carry Q)' dO - (k_carry K)' dV
//
// Without the delta rule there is no N and no k_carry. The chunk's result takes the place of its
// values in the stage. In a backward pass both scans also record the state that each chunk meets.

#ifndef ATTND_KERNELS_CUDA_RECURRENT_CHUNKED_SCANNER_CUH_
#define ATTND_KERNELS_CUDA_RECURRENT_CHUNKED_SCANNER_CUH_

#include "kernels/cuda/recurrent/chunked/pipeline.cuh"
#include "kernels/cuda/recurrent/chunked/state.cuh"

namespace attnd::cuda::chunked {

template <typename C>
class Scanner {
  using T = typename C::Element;
  using Packed = Left<T>[kBlocks];

 public:
  __device__ Scanner(const Pipeline<C>& pipeline, int team, int warp)
      : pipeline_(pipeline),
        job_(pipeline.job()),
        rule_(job_.work.rule),
        team_(team),
        warp_(warp),
        state_(job_.work, pipeline.first_column() + team * kTileSize, warp) {}

  __device__ void Run() {
    state_.Load(pipeline_.first_state());
    if (kIsHalf && pipeline_.reversed()) state_.Multiply(GradientScale<T>(rule_));
    if (rule_.delta) {
      Scan<true>();
    } else {
      Scan<false>();
    }
    if (kIsHalf && pipeline_.is_last_segment()) ReportRange();
    if (kIsHalf && pipeline_.reversed()) state_.Multiply(GradientUnscale<T>(rule_));
    state_.Store(pipeline_.last_state(), pipeline_.overflow());
  }

 private:
  static constexpr bool kIsHalf = std::is_same_v<T, __half>;

  __device__ void WatchRange() {
    if (kIsHalf && !in_range_) {
      in_range_ = __any_sync(ptx::kAllLanes, state_.Scale() >= recurrent::kLeastScale);
    }
  }

  __device__ void ReportRange() const {
    const bool reversed = pipeline_.reversed();
    const bool last = pipeline_.last_state() == nullptr ||
                      __any_sync(ptx::kAllLanes, state_.Scale() >= recurrent::kLeastScale);
    int32_t flags = 0;
    if (in_range_) flags |= reversed ? recurrent::kGradientInRange : recurrent::kStateInRange;
    if (last) flags |= reversed ? recurrent::kLastGradientInRange : recurrent::kLastStateInRange;
    if (ptx::LaneIndex() == 0) atomicOr(pipeline_.overflow(), flags);
  }

  // A product can't stay in the background past a branch that may have started it. So each kind of
  // step has a loop of its own.
  template <bool kDelta>
  __device__ __forceinline__ void Scan() {
    const int chunks = pipeline_.chunks();
    Turn turn;
    if (pipeline_.reversed()) {
      TakeSteps(turn, chunks, [&](const Stage<C>& in) { StepBack<kDelta>(in, turn); });
    } else if constexpr (C::kOverlaps) {
      TakeSteps(turn, min(chunks, pipeline_.first_answered()),
                [&](const Stage<C>& in) { Step<kDelta>(in, turn, false); });
      TakeSteps(turn, chunks, [&](const Stage<C>& in) { Step<kDelta>(in, turn, true); });
    } else {
      TakeSteps(turn, chunks,
                [&](const Stage<C>& in) { Step<kDelta>(in, turn, pipeline_.Answers(turn)); });
    }
  }

  template <typename F>
  __device__ __forceinline__ void TakeSteps(Turn& turn, int end, F step) {
#pragma unroll 1
    for (; turn.chunk < end; pipeline_.Advance(turn)) {
      state_.Begin();
      pipeline_.Await(kPaired, turn, team_);
      step(pipeline_.StageAt(turn));
      state_.AwaitWrite();
      pipeline_.Announce(kScanned, turn);
      WatchRange();
    }
  }

  // Where products run in the background, O's read starts before U is known and its sums end after
  // the write has started. Elsewhere that order would only take more registers.
  template <bool kDelta>
  __device__ __forceinline__ void Step(const Stage<C>& in, Turn turn, bool answers) {
    const Factors& factors = in.factors();
    Tokens recalled;
    Tokens out;
    if (kDelta) state_.StartRead(in.reading_keys(), recalled);
    if (C::kOverlaps && answers) state_.StartRead(in.queries(), out);
    state_.Record(pipeline_.ChunkAt(turn), job_.records.states);
    if (C::kOverlaps) state_.Decay(in);

    Packed values;
    Tokens written = {};
    GetValues(in, values);
    if constexpr (kDelta) {
      answers ? state_.template Await<1>(recalled) : state_.Await(recalled);
#pragma unroll
      for (int t = 0; t < kBlocks; ++t) {
        values[t] = Pack<T>(Unpack(values[t]) - recalled[t] * ByColumn(factors.k_carry, t));
      }
      if (answers) state_.Await(out);
      AddLower(in.inverse(), values, written);
      PackAll(written, values);
      if (!answers) SetValues(in, values);
    }
    const auto start_write = [&] {
      state_.StartWrite(in.written_keys(), factors.k_tail,
                        [&](int t) { return kDelta ? written[t] : Unpack(values[t]); });
    };

    if constexpr (C::kOverlaps) {
      start_write();
      if (!answers) return;
      if (!kDelta) state_.template Await<1>(out);
      Answer(in, values, out);
    } else {
      if (answers) {
        state_.StartRead(in.queries(), out);
        Answer(in, values, out);
      }
      state_.Decay(in);
      start_write();
    }
  }

  // `out` comes as Q S.
  __device__ __forceinline__ void Answer(const Stage<C>& in, const Packed& written,
                                         Tokens& out) const {
    Scale(in.factors().q_carry, out);
    AddLower(in.pairs(), written, out);
    if (rule_.normalises()) Scale(in.factors().normaliser, out);
    Packed packed;
    PackAll(out, packed);
    SetValues(in, packed);
  }

  template <bool kDelta>
  __device__ __forceinline__ void StepBack(const Stage<C>& in, Turn turn) {
    const Factors& factors = in.factors();
    Tokens d_written;
    state_.StartRead(in.written_keys(), d_written);
    state_.Record(pipeline_.ChunkAt(turn), job_.records.d_states);
    state_.Decay(in);
    Packed values;
    GetValues(in, values);
    state_.StartWrite(in.queries(), factors.q_carry, [&](int t) { return Unpack(values[t]); });

    state_.template Await<1>(d_written);
    Scale(factors.k_tail, d_written);
    AddUpper(in.pairs(), values, d_written);
    if constexpr (kIsHalf && !kDelta) {
#pragma unroll
      for (int t = 0; t < kBlocks; ++t)
        d_written[t] = d_written[t] * Constant(GradientUnscale<T>(rule_));
    }
    PackAll(d_written, values);
    if constexpr (kDelta) {
      Tokens d_v = {};
      AddUpper(in.inverse(), values, d_v);
      PackAll(d_v, values);
      state_.AwaitWrite();
      state_.StartWrite(in.reading_keys(), factors.k_carry,
                        [&](int t) { return Constant(-1) * d_v[t]; });
    }
    SetValues(in, values);
  }

  // sum += (m values)', and the same with m'.
  __device__ static void AddLower(const Triangle& m, const Packed& values, Tokens& sum) {
#pragma unroll
    for (int j = 0; j < kBlocks; ++j) {
#pragma unroll
      for (int i = j; i < kBlocks; ++i) AddProduct(sum[i], values[j], Get<T>(m, i, j));
    }
  }
  __device__ static void AddUpper(const Triangle& m, const Packed& values, Tokens& sum) {
#pragma unroll
    for (int i = kBlocks - 1; i >= 0; --i) {
#pragma unroll
      for (int j = 0; j <= i; ++j) AddProduct(sum[j], values[i], GetTransposed<T>(m, i, j));
    }
  }

  __device__ static void Scale(const float* factors, Tokens& values) {
#pragma unroll
    for (int t = 0; t < kBlocks; ++t) values[t] = values[t] * ByColumn(factors, t);
  }
  __device__ static void PackAll(const Tokens& values, Packed& packed) {
#pragma unroll
    for (int t = 0; t < kBlocks; ++t) packed[t] = Pack<T>(values[t]);
  }

  __device__ void GetValues(const Stage<C>& in, Packed& values) const {
#pragma unroll
    for (int t = 0; t < kBlocks; ++t) values[t] = in.values(team_).TransposedLeftAt(t, warp_);
  }
  __device__ void SetValues(const Stage<C>& in, const Packed& values) const {
#pragma unroll
    for (int t = 0; t < kBlocks; ++t) {
      in.values(team_).template SetTransposed<C::kHopper>(t, warp_, values[t]);
    }
  }

  const Pipeline<C>& pipeline_;
  const Job& job_;
  const recurrent::Rule& rule_;
  const int team_;
  const int warp_;
  State<C> state_;
  bool in_range_ = false;
};

}  // namespace attnd::cuda::chunked

#endif  // ATTND_KERNELS_CUDA_RECURRENT_CHUNKED_SCANNER_CUH_
