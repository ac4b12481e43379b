// The gradients of a chunk's q, k, g and beta, once both scans have run. Chunks are independent.
//
// In job.h's terms, queries read S and U with the gradient dO, and under the delta rule keys read
// them with the gradient -dV. So the two are alike as readers, and for each of them
//
//   E[i, j] = scale[i] exp(G[i] - G[j]) gradient[i].U[j],  for j < i
//   as a reader   dx = carry gradient S' + (E k_write) K
//   as a writer   dk = k_write (exp(G[63] - G) U dS' + the sum over readers of E' X)
//
// G[i]'s gradient is x.dx as a reader, less k.dk as a writer. A query's own key adds the same to
// both, and would drown a steep gate's gradient in rounding, so that pair is kept out of E.
//
// In GradientBlock a thread block takes a chunk of one head, and a warp 16 of its tokens. It has
// what does not depend on the kind of gate: E before its decay, and the products with S and dS,
// which are made for 64 channels at a time. Loads are not overlapped; other thread blocks fill the
// gaps. fused_gradients.cu is a faster kernel for the commonest calls on Hopper.

#ifndef ATTND_KERNELS_CUDA_RECURRENT_CHUNKED_GRADIENT_BLOCK_CUH_
#define ATTND_KERNELS_CUDA_RECURRENT_CHUNKED_GRADIENT_BLOCK_CUH_

#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/recurrent/chunked/factors.cuh"
#include "kernels/cuda/recurrent/chunked/tile.cuh"

namespace attnd::cuda::chunked {

enum Reader : uint8_t { kQuery, kKey, kReaders };

// From a whole team: starts to load 64 columns of the readers' gradients, and of U.
template <typename Values>
__device__ void StartValues(const Job& job, const Chunk& chunk, int column, Values& to) {
  const recurrent::Work& work = job.work;
  const Matrix written =
      work.rule.delta ? chunk.ValueRecord(job.records.written) : chunk.LikeValues(work.tensors.v);
  to.written.StartLoad(written.From(0, column));
  to.gradients[kQuery].StartLoad(chunk.LikeValues(work.gradients.d_out).From(0, column));
  if (!work.rule.delta) return;
  to.gradients[kKey].StartLoad(chunk.LikeValues(work.gradients.d_v).From(0, column));
}

// From one warp: writes the gradient of a gate per head, which is the sum of d_decay(token) from
// the last token backwards. G[63] also gets back what passes through the next state, from the
// tokens and from S: each lane has a share of those two sums.
template <typename F>
__device__ void StoreGateSums(const recurrent::Work& work, const Chunk& chunk,
                              const Factors& factors, float carried, float overlap, F d_decay) {
  float sum = ptx::SumAcross(carried + overlap * ptx::Exp2(factors.decay[kChunkTokens - 1]));
#pragma unroll
  for (int last = kChunkTokens - 1; last > 0; last -= ptx::kWarpThreads) {
    const int token = last - ptx::LaneIndex();
    sum += ptx::SumUpToLane(d_decay(token));
    if (token < chunk.tokens()) {
      StoreFloat(work.geometry.g_dtype, work.gradients.d_g, chunk.IndexOf(token), sum);
    }
    sum = __shfl_sync(ptx::kAllLanes, sum, ptx::kWarpThreads - 1);
  }
}

template <typename T, typename Extra>
struct GradientShared {
  // 64 columns of values.
  struct Values {
    Tile<T> gradients[kReaders];  // dO and dV.
    Tile<T> written;
    StateTile<T> state;
    StateTile<T> d_state;
  };

  union {
    Values values;
    Extra extra;  // The gate's own, while the values are not needed.
  };
  Tile<T> readers[kReaders];  // 64 channels of Q and K.
  Triangle pairs[kReaders];   // E
  Factors factors;
  float self[kChunkTokens];   // What E's diagonal would be for queries.
  float overlaps[kTileSize];  // For each channel, the sum of S dS.
};

template <typename T, typename Extra>
class GradientBlock {
 protected:
  using Shared = GradientShared<T, Extra>;

  // A warp's rows of gradient S' for each reader and of U dS', over 64 channels.
  struct Products {
    Block read[kReaders][kBlocks];
    Block written[kBlocks];
  };

  __device__ GradientBlock(const Job& job, Shared& shared)
      : job_(job),
        work_(job.work),
        shared_(shared),
        factors_(shared.factors),
        chunk_(Chunk::Find(job, blockIdx.x)),
        warp_(ptx::WarpIndex()) {}

  __device__ bool Has(int reader) const { return reader == kQuery || work_.rule.delta; }

  // Each row's factor, with the sign of its gradient.
  __device__ Block Signed(int reader, const float* for_query, const float* for_key) const {
    return reader == kQuery ? ByRow(for_query, warp_) : Constant(-1) * ByRow(for_key, warp_);
  }

  __device__ void FindPairs() {
    auto& values = shared_.values;
    StartCopy(&shared_.factors, &job_.records.factors[chunk_.entry()], sizeof(Factors));
    Block products[kReaders][kBlocks] = {};  // From the diagonal leftwards.
#pragma unroll 1
    for (int column = 0; column < work_.geometry.value_dim; column += kTileSize) {
      __syncthreads();
      StartValues(job_, chunk_, column, values);
      FinishCopies();
      __syncthreads();
#pragma unroll
      for (int reader = 0; reader < kReaders; ++reader) {
        if (!Has(reader)) break;
#pragma unroll
        for (int c = 0; c < kBlocks; ++c) {
          const Left<T> gradient = values.gradients[reader].LeftAt(warp_, c);
#pragma unroll
          for (int gap = 0; gap < kBlocks; ++gap) {
            if (gap > warp_) break;
            AddProduct(products[reader][gap], gradient, values.written.RightAt(warp_ - gap, c));
          }
        }
      }
    }

#pragma unroll
    for (int reader = 0; reader < kReaders; ++reader) {
      if (!Has(reader)) break;
#pragma unroll
      for (int gap = 0; gap < kBlocks; ++gap) {
        if (gap > warp_) break;
        const Block scaled = (products[reader][gap] + ByRow(factors_.normaliser, warp_)) *
                             Signed(reader, factors_.q_scale, factors_.k_scale) *
                             DecayBetween(factors_, warp_, warp_ - gap);
        if (reader == kQuery && gap == 0) StoreDiagonal(scaled, shared_.self, warp_);
        Put(shared_.pairs[reader], warp_, warp_ - gap,
            Pack<T>(gap == 0 ? StrictlyLower(scaled) : scaled));
      }
    }
  }

  // Also brings these channels of Q and K. Once it returns, the values are no longer needed.
  __device__ void MultiplyStates(int channel, Products& products) {
    const Records& records = job_.records;
    auto& values = shared_.values;
    const int channels = work_.geometry.key_dim - channel;
    Block overlaps = StartWithNormaliser(channel, products);
#pragma unroll 1
    for (int column = 0; column < work_.geometry.value_dim; column += kTileSize) {
      __syncthreads();
      // One tile of values is still there from FindPairs.
      if (channel > 0 || work_.geometry.value_dim > kTileSize)
        StartValues(job_, chunk_, column, values);
      StartCopy(&values.state, chunk_.StateRecord(records.states, column, channel), kTileBytes);
      StartCopy(&values.d_state, chunk_.StateRecord(records.d_states, column, channel), kTileBytes);
      if (column == 0) {
        shared_.readers[kQuery].StartLoad(chunk_.LikeQueries(work_.tensors.q).From(0, channel));
        shared_.readers[kKey].StartLoad(chunk_.LikeKeys(work_.tensors.k).From(0, channel));
      }
      FinishCopies();
      if (column == 0 && work_.rule.normalises()) {
#pragma unroll 1
        for (Tile<T>& tile : shared_.readers) tile.EluPlusOne(chunk_.tokens(), channels);
      }
      __syncthreads();
#pragma unroll 1
      for (int c = 0; c < kBlocks; ++c) {
        const Left<T> d_out = values.gradients[kQuery].LeftAt(warp_, c);
        const Left<T> d_v = Has(kKey) ? values.gradients[kKey].LeftAt(warp_, c) : Left<T>{};
        const Left<T> written = values.written.LeftAt(warp_, c);
#pragma unroll
        for (int d = 0; d < kBlocks; ++d) {
          const Right<T> state = values.state.TransposedRightAt(c, d);
          AddProduct(products.read[kQuery][d], d_out, state);
          if (Has(kKey)) AddProduct(products.read[kKey][d], d_v, state);
          AddProduct(products.written[d], written, values.d_state.TransposedRightAt(c, d));
        }
        AddProduct(overlaps, AsLeft(values.state.TransposedRightAt(c, warp_)),
                   values.d_state.TransposedRightAt(c, warp_));
      }
    }
    StoreDiagonal(overlaps, shared_.overlaps, warp_);
#pragma unroll
    for (int reader = 0; reader < kReaders; ++reader) {
      const Block carry = Signed(reader, factors_.q_carry, factors_.k_carry);
#pragma unroll
      for (int d = 0; d < kBlocks; ++d) products.read[reader][d] = products.read[reader][d] * carry;
    }
    __syncthreads();
  }

  // Block (i, j) of E k_write, and of E transposed.
  __device__ Block ReadPairs(int reader, int i, int j) const {
    return Unpack(AsLeft(Get<T>(shared_.pairs[reader], i, j))) * ByColumn(factors_.k_write, j);
  }
  __device__ Left<T> WrittenPairs(int reader, int i, int j) const {
    return AsLeft(GetTransposed<T>(shared_.pairs[reader], i, j));
  }

  // A block of q or k, and its gradients: as each reader, and as a writer before k_write.
  struct Strip {
    Block q;
    Block k;
    Block d_query;
    Block d_key;
    Block d_writer;
  };

  __device__ Block DecayGradient(const Strip& strip) const {
    return strip.q * strip.d_query +
           strip.k * (strip.d_key - ByRow(factors_.k_write, warp_) * strip.d_writer);
  }

  // Adds each query's own key, and writes the gradients of these 16 channels.
  __device__ void StoreStrip(int channel, const Strip& strip) {
    const Block self = ByRow(shared_.self, warp_);
    const Block k_write = ByRow(factors_.k_write, warp_);
    const Block d_writer = strip.d_writer + self * strip.q;
    const Records& records = job_.records;
    const Matrix d_q = records.d_q != nullptr ? chunk_.KeyRecord(records.d_q)
                                              : chunk_.LikeQueries(work_.gradients.d_q);
    const Matrix d_k = records.d_k != nullptr ? chunk_.KeyRecord(records.d_k)
                                              : chunk_.LikeKeys(work_.gradients.d_k);
    const Block unscale = Constant(GradientUnscale<T>(work_.rule));
    const Left<T> of_query = Pack<T>((strip.d_query + self * k_write * strip.k) * unscale);
    const Left<T> of_key = Pack<T>((strip.d_key + k_write * d_writer) * unscale);
    d_q.From(0, channel).Store(warp_, 0, of_query);
    d_k.From(0, channel).Store(warp_, 0, of_key);
    if (work_.overflows != nullptr) {
      CheckFinite(of_query, work_.overflows);
      CheckFinite(of_key, work_.overflows);
    }
    d_beta_.Add(strip.k * d_writer);
  }

  __device__ void StoreBetaGradient() const {
    if (!work_.rule.delta) return;
    d_beta_.ForEach([&](int row, float sum) {
      const int token = warp_ * kBlockSize + row;
      if (token >= chunk_.tokens()) return;
      StoreFloat(work_.geometry.beta_dtype, work_.gradients.d_beta, chunk_.IndexOf(token),
                 sum * factors_.k_scale[token]);
    });
  }

  const Job& job_;
  const recurrent::Work& work_;
  Shared& shared_;
  const Factors& factors_;
  const Chunk chunk_;
  const int warp_;

 private:
  // The products start as those of the normaliser's column, and so do the overlaps it returns.
  __device__ Block StartWithNormaliser(int channel, Products& products) const {
#pragma unroll
    for (int d = 0; d < kBlocks; ++d) {
      products.read[kQuery][d] = products.read[kKey][d] = products.written[d] = {};
    }
    Block overlaps{};
    if (!work_.rule.normalises()) return overlaps;
#pragma unroll
    for (int d = 0; d < kBlocks; ++d) {
      if (channel + d * kBlockSize >= work_.geometry.key_dim) continue;
      const Block sums = ByColumn(chunk_.ChannelRecord(job_.records.sums) + channel, d);
      products.read[kQuery][d] = ByRow(factors_.normaliser, warp_) * sums;
      products.written[d] = ByColumn(chunk_.ChannelRecord(job_.records.d_sums) + channel, d);
      if (d == warp_) overlaps = sums * products.written[d];
    }
    return overlaps;
  }

  RowSums d_beta_;
};

template <typename Gradients>
__global__ void __launch_bounds__(kThreads, Gradients::kResident)
    GradientsKernel(const __grid_constant__ Job job) {
  extern __shared__ __align__(128) std::byte memory[];
  AwaitEarlierKernels();
  Gradients(job, *static_cast<typename Gradients::Shared*>(ptx::KeepInRegister(memory))).Run();
}

template <template <typename> class Gradients>
cudaError_t LaunchGradients(const Job& job, Chain& chain) {
  return WithTunedElement(job.work.geometry.dtype, [&]<typename T>(T) {
    constexpr size_t kBytes = sizeof(typename Gradients<T>::Shared);
    static_assert(kBytes <= kPortableSharedBytes, "This does not fit on every GPU.");
    return Launch(chain, GradientsKernel<Gradients<T>>, Grid{dim3(job.entries()), kThreads, kBytes},
                  job);
  });
}

}  // namespace attnd::cuda::chunked

#endif  // ATTND_KERNELS_CUDA_RECURRENT_CHUNKED_GRADIENT_BLOCK_CUH_
