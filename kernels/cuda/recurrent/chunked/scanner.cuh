// The team of a scan that holds the state. For each chunk in turn, in job.h's terms:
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

 public:
  __device__ Scanner(const Pipeline<C>& pipeline, int warp)
      : pipeline_(pipeline),
        job_(pipeline.job()),
        rule_(job_.work.rule),
        warp_(warp),
        state_(job_.work, pipeline.first_column(), warp) {}

  __device__ void Run() {
    state_.Load(pipeline_.first_state());
    if (pipeline_.reversed()) {
      ForEachChunk(job_.records.d_states, [&](const Stage<C>& in) { StepBack(in); });
    } else {
      ForEachChunk(job_.records.states, [&](const Stage<C>& in) { Step(in); });
    }
    state_.Store(pipeline_.last_state(), pipeline_.overflow());
    if constexpr (kIsHalf) ReportRange();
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

  template <typename F>
  __device__ void ForEachChunk(std::byte* record, F step) {
#pragma unroll 1
    for (Turn turn; turn.chunk < pipeline_.chunks(); pipeline_.Advance(turn)) {
      if (record != nullptr) state_.Record(pipeline_.ChunkAt(turn).StateRecord(record));
      Pipeline<C>::Await(kPaired, turn);
      step(pipeline_.StageAt(turn));
      Pipeline<C>::Announce(kScanned, turn);
      WatchRange();
    }
  }

  __device__ void Step(const Stage<C>& in) {
    const Factors& factors = in.factors();
    const bool answers = job_.work.tensors.q != nullptr;
    Tokens written;
    if (rule_.delta) {
      Tokens errors;
      state_.Read(in.reading_keys(), factors.k_carry, errors);
#pragma unroll
      for (int t = 0; t < kBlocks; ++t) {
        errors[t] = Unpack(ValuesAt(in, t)) - errors[t];
        written[t] = {};
      }
      AddLower(in.inverse(), errors, written);
      if (!answers) SetValues(in, written);
    } else {
      GetValues(in, written);
    }

    if (answers) {
      Tokens out;
      state_.Read(in.queries(), factors.q_carry, out);
      AddLower(in.pairs(), written, out);
      if (rule_.normalises()) {
#pragma unroll
        for (int t = 0; t < kBlocks; ++t) out[t] = out[t] * ByColumn(factors.normaliser, t);
      }
      SetValues(in, out);
    }
    state_.Decay(in);
    state_.Write(in.written_keys(), factors.k_tail, written);
  }

  __device__ void StepBack(const Stage<C>& in) {
    const Factors& factors = in.factors();
    Tokens d_written;
    state_.Read(in.written_keys(), factors.k_tail, d_written);
    Tokens d_out;
    GetValues(in, d_out);
    AddUpper(in.pairs(), d_out, d_written);
    state_.Decay(in);
    state_.Write(in.queries(), factors.q_carry, d_out);
    if (!rule_.delta) return SetValues(in, d_written);

    Tokens d_v = {};
    AddUpper(in.inverse(), d_written, d_v);
    SetValues(in, d_v);
#pragma unroll
    for (int t = 0; t < kBlocks; ++t) d_v[t] = Constant(-1) * d_v[t];
    state_.Write(in.reading_keys(), factors.k_carry, d_v);
  }

  // sum += (m values)', and the same with m'.
  __device__ static void AddLower(const Triangle& m, const Tokens& values, Tokens& sum) {
#pragma unroll
    for (int j = 0; j < kBlocks; ++j) {
      const Left<T> packed = Pack<T>(values[j]);
#pragma unroll
      for (int i = j; i < kBlocks; ++i) AddProduct(sum[i], packed, Get<T>(m, i, j));
    }
  }
  __device__ static void AddUpper(const Triangle& m, const Tokens& values, Tokens& sum) {
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) {
      const Left<T> packed = Pack<T>(values[i]);
#pragma unroll
      for (int j = 0; j <= i; ++j) AddProduct(sum[j], packed, GetTransposed<T>(m, i, j));
    }
  }

  __device__ Left<T> ValuesAt(const Stage<C>& in, int t) const {
    return in.values().TransposedLeftAt(t, warp_);
  }
  __device__ void GetValues(const Stage<C>& in, Tokens& values) const {
#pragma unroll
    for (int t = 0; t < kBlocks; ++t) values[t] = Unpack(ValuesAt(in, t));
  }
  __device__ void SetValues(const Stage<C>& in, const Tokens& values) const {
#pragma unroll
    for (int t = 0; t < kBlocks; ++t) {
      in.values().template SetTransposed<C::kHopper>(t, warp_, Pack<T>(values[t]));
    }
  }

  const Pipeline<C>& pipeline_;
  const Job& job_;
  const recurrent::Rule& rule_;
  const int warp_;
  State<C> state_;
  bool in_range_ = false;
};

}  // namespace attnd::cuda::chunked

#endif  // ATTND_KERNELS_CUDA_RECURRENT_CHUNKED_SCANNER_CUH_
