// The backward main loop in true fp32, without tensor cores: any float type, any dims, any GPU. It
// also checks the tuned kernels at sizes that the CPU can't reach.
//
// A thread block takes 16 keys of a tile, and up to 512 columns of the gradients. For each slice of
// 64 queries that sees them:
//
//   P and dS      a thread has one query and four keys; both come through shared memory in strips
//   d_k and d_v   a thread has every 256th column of all 16 keys, and reads from global memory
//   d_q           it adds to the same columns of each query's sum

#include "kernels/cuda/element.cuh"
#include "kernels/cuda/softmax/backward_kernels.h"
#include "kernels/cuda/softmax/modifiers.cuh"
#include "kernels/cuda/softmax/rounds.cuh"

namespace attnd::cuda {
namespace {

using softmax::kSliceRows;
using softmax::Rows;

constexpr int kThreads = 256;
constexpr int kKeys = 16;
constexpr int kDimsAtOnce = 32;
constexpr int kKeysPerThread = kKeys * kSliceRows / kThreads;
constexpr int kColumns = 512;
constexpr int kColumnsPerThread = kColumns / kThreads;

struct alignas(16) Shared {
  float weights[kSliceRows][kKeys];
  float d_scores[kSliceRows][kKeys];
  float keys[kKeys][kDimsAtOnce];
  float queries[kSliceRows][kDimsAtOnce + 1];  // Padded against bank conflicts.
};

template <typename T>
class PlainKeys {
 public:
  __device__ PlainKeys(const softmax::BackwardWork& work, Shared& shared)
      : work_(work),
        g_(work.forward.geometry),
        shared_(shared),
        tile_(work.TileAt(blockIdx.x)),
        sequence_(work.forward.sequences[tile_.sequence]),
        first_key_(tile_.first_block * kPageTokens + blockIdx.y * kKeys) {}

  __device__ void Run() {
    if (first_key_ >= sequence_.keys || !work_.IsInRound(first_key_ / kKeys)) return;
    filled_ = OwnKeys(work_.forward.pattern.Filled(sequence_, block()));
    for (int member = 0; member < g_.group(); ++member) {
      const int count = work_.VisitCount(tile_, member);
      for (int index = 0; index < count; ++index) {
        const softmax::SliceVisit visit = work_.VisitAt(tile_, member, index);
        if (visit.Sees(block() - tile_.first_block)) {
          Step(tile_.kv_head * g_.group() + member, visit);
        }
      }
    }
    Write(d_k_, work_.scale(), g_.key_dim, work_.gradients.d_k);
    Write(d_v_, 1, g_.value_dim, work_.gradients.d_v);
  }

 private:
  using Sums = float[kColumnsPerThread][kKeys];

  __device__ static int ColumnAt(int index) {
    return blockIdx.z * kColumns + index * kThreads + threadIdx.x;
  }
  __device__ int block() const { return first_key_ / kPageTokens; }
  __device__ uint32_t OwnKeys(softmax::KeyMask mask) const {
    return static_cast<uint32_t>(mask >> first_key_ % kPageTokens);
  }
  __device__ float KeyElement(Rows keys, int key, int d) const {
    return (filled_ >> key & 1) != 0 ? LoadElement<T>(keys[key], d) : 0;
  }

  __device__ void Step(int head, softmax::SliceVisit visit) {
    const softmax::Work& forward = work_.forward;
    const int first_query = visit.first_query();
    const int rows = work_.QueriesFrom(sequence_, first_query);
    const Rows q = forward.Queries(sequence_, head, first_query);
    const Rows d_out = work_.OutGradients(sequence_, head, first_query);
    const Rows k = forward.store.Keys(g_, sequence_, tile_.kv_head, first_key_);
    const Rows v = forward.store.Values(g_, sequence_, tile_.kv_head, first_key_);

    float products[kKeysPerThread] = {};
    float d_weights[kKeysPerThread] = {};
    Multiply(q, rows, k, g_.key_dim, products);
    Multiply(d_out, rows, v, g_.value_dim, d_weights);
    Weigh(head, visit, products, d_weights);
    __syncthreads();
    AddRows(shared_.weights, d_out, rows, g_.value_dim, d_v_);
    AddRows(shared_.d_scores, q, rows, g_.key_dim, d_k_);
    AddToQueries(
        k, rows,
        work_.QuerySum(sequence_, head, first_query) + work_.CopyOffset(first_key_ / kKeys));
  }

  // The dot products of this thread's query and keys.
  __device__ void Multiply(Rows queries, int rows, Rows keys, int dim,
                           float (&sums)[kKeysPerThread]) {
    const int row = threadIdx.x % kSliceRows;
    const int first_key = threadIdx.x / kSliceRows * kKeysPerThread;
    for (int first = 0; first < dim; first += kDimsAtOnce) {
      __syncthreads();
      const int d = threadIdx.x % kDimsAtOnce;
      const bool real = first + d < dim;
#pragma unroll 4
      for (int i = threadIdx.x / kDimsAtOnce; i < kSliceRows; i += kThreads / kDimsAtOnce) {
        shared_.queries[i][d] = real && i < rows ? LoadElement<T>(queries[i], first + d) : 0;
        if (i < kKeys) shared_.keys[i][d] = real ? KeyElement(keys, i, first + d) : 0;
      }
      __syncthreads();
#pragma unroll 8
      for (int i = 0; i < kDimsAtOnce; ++i) {
#pragma unroll
        for (int j = 0; j < kKeysPerThread; ++j) {
          sums[j] += shared_.queries[row][i] * shared_.keys[first_key + j][i];
        }
      }
    }
  }

  __device__ void Weigh(int head, softmax::SliceVisit visit,
                        const float (&products)[kKeysPerThread],
                        const float (&d_weights)[kKeysPerThread]) {
    const softmax::Logits& logits = work_.forward.logits;
    const int row = threadIdx.x % kSliceRows;
    const int query = visit.first_query() + row;
    if (query >= sequence_.queries) return;
    const uint32_t visible =
        OwnKeys(work_.forward.pattern.Visible(sequence_, head, query, block()));
    const softmax::Statistics& statistics =
        work_.StatisticsOf(tile_.first_slice + visit.slice(), head);
    const softmax::RowTerms terms = work_.forward.TermsOf(sequence_, head, query);
#pragma unroll
    for (int j = 0; j < kKeysPerThread; ++j) {
      const int key = threadIdx.x / kSliceRows * kKeysPerThread + j;
      const bool seen = (visible >> key & 1) != 0;
      const float score = ReshapeExactly(logits, products[j]);
      const float logit = seen ? WithTerms(work_.forward, terms, first_key_ + key, score) : 0;
      const float kept = DropoutFactor(work_.forward, sequence_, head, query, first_key_ + key);
      const float shifted = __fsub_rn(logit, statistics.shift[row]);
      const float weight =
          exp2f(fminf(fmaf(shifted, logits.factor * softmax::kLog2E, -statistics.lse[row]), 0));
      const float slope = logits.capped ? 1 - score * score : 1;
      shared_.weights[row][key] = seen ? weight * kept : 0;
      shared_.d_scores[row][key] =
          seen ? weight * (d_weights[j] * kept - statistics.delta[row]) * slope : 0;
    }
  }

  // sums += factors' queries
  __device__ static void AddRows(const float (&factors)[kSliceRows][kKeys], Rows queries, int rows,
                                 int dim, Sums& sums) {
#pragma unroll
    for (int column = 0; column < kColumnsPerThread; ++column) {
      const int d = ColumnAt(column);
      if (d >= dim) continue;
#pragma unroll 4
      for (int row = 0; row < rows; ++row) {
        const float x = LoadElement<T>(queries[row], d);
#pragma unroll
        for (int key = 0; key < kKeys; ++key) sums[column][key] += factors[row][key] * x;
      }
    }
  }

  __device__ void AddToQueries(Rows keys, int rows, float* sums) const {
    for (int d = ColumnAt(0); d < min(g_.key_dim, ColumnAt(kColumnsPerThread)); d += kThreads) {
      float column[kKeys];
#pragma unroll
      for (int key = 0; key < kKeys; ++key) column[key] = KeyElement(keys, key, d);
#pragma unroll 2
      for (int row = 0; row < rows; ++row) {
        float sum = 0;
#pragma unroll
        for (int key = 0; key < kKeys; ++key) sum += shared_.d_scores[row][key] * column[key];
        if (sum != 0) atomicAdd(sums + row * work_.sum_dim + d, sum);
      }
    }
  }

  __device__ void Write(const Sums& sums, float scale, int dim, std::byte* to) const {
    const int64_t first = work_.KeyIndex(sequence_, tile_.kv_head, first_key_) * dim;
#pragma unroll
    for (int i = 0; i < kColumnsPerThread * kKeys; ++i) {
      const int key = i % kKeys;
      const int d = ColumnAt(i / kKeys);
      if (d < dim && first_key_ + key < sequence_.keys) {
        StoreElement<T>(to, first + key * g_.kv_heads * dim + d, sums[i / kKeys][key] * scale);
      }
    }
  }

  const softmax::BackwardWork& work_;
  const Geometry& g_;
  Shared& shared_;
  const softmax::KeyTile tile_;
  const softmax::Sequence sequence_;
  const int first_key_;
  uint32_t filled_ = 0;
  Sums d_k_ = {};
  Sums d_v_ = {};
};

template <typename T>
__global__ void __launch_bounds__(kThreads)
    BackwardPlainKernel(const __grid_constant__ softmax::BackwardWork work) {
  __shared__ Shared shared;
  AwaitEarlierKernels();
  PlainKeys<T>(work, shared).Run();
}

}  // namespace

cudaError_t BackwardPlain(const softmax::BackwardWork& work, Chain& chain) {
  const Grid grid{
      dim3(work.forward.tile_count, work.forward.tiling.key_blocks * kPageTokens / kKeys,
           CeilDiv(work.forward.geometry.larger_dim(), kColumns)),
      kThreads};
  return WithElement(work.forward.geometry.dtype, [&]<typename T>(T) {
    return LaunchRounds(chain, BackwardPlainKernel<T>, grid, work, kKeys);
  });
}

}  // namespace attnd::cuda
