// The two passes of a backward scan that need a token's whole row at once. A thread block takes a
// chunk of one head, and a few neighbouring lanes take a row, with 16 bytes each.

#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/recurrent/chunked/chunk.cuh"
#include "kernels/cuda/recurrent/chunked/linear.cuh"

namespace attnd::cuda::chunked {
namespace {

constexpr int kRowThreads = 256;

class RowLanes {
 public:
  __device__ explicit RowLanes(int dim) {
    while (lanes_ * kVectorElements < dim) lanes_ *= 2;
  }

  __device__ int column() const { return threadIdx.x % lanes_ * kVectorElements; }

  // Calls f(row) for this thread's rows, those past the chunk's last token included.
  template <typename F>
  __device__ void ForEachRow(F f) const {
#pragma unroll 2
    for (int row = threadIdx.x / lanes_; row < kChunkTokens; row += kRowThreads / lanes_) f(row);
  }

  // Eight elements of a row. A Block is only a way to hold them.
  template <typename T>
  __device__ Block Load(const Matrix& matrix, int row) const {
    return Unpack(matrix.Load<Left<T>>(row, column()));
  }

  __device__ float Sum(const Block& block) const {
    float sum = 0;
#pragma unroll
    for (int e = 0; e < Block::kElements; ++e) sum += block.x[e];
    for (int step = 1; step < lanes_; step *= 2) sum += __shfl_xor_sync(ptx::kAllLanes, sum, step);
    return sum;
  }

 private:
  int lanes_ = kRowThreads / kChunkTokens;
};

// `linear` divides O by its last column. Undoing that scales dO, which goes into the query's
// factors, and gives that column the gradient -dO.out before the same scaling.
template <typename T>
__global__ void __launch_bounds__(kRowThreads) DivideKernel(const __grid_constant__ Job job) {
  AwaitEarlierKernels();
  const Chunk chunk = Chunk::Find(job, blockIdx.x);
  const RowLanes lanes(job.work.geometry.value_dim);
  Factors& factors = job.records.factors[chunk.entry()];
  lanes.ForEachRow([&](int row) {
    const float along = lanes.Sum(lanes.Load<T>(chunk.ValueRecord(job.records.written), row) *
                                  lanes.Load<T>(chunk.LikeValues(job.work.gradients.d_out), row));
    if (lanes.column() != 0) return;
    const float normaliser = factors.normaliser[row];
    const float share =
        GradientScale<T>(job.work.rule) / fmaxf(normaliser, recurrent::kLeastNormaliser);
    factors.q_scale[row] *= share;
    factors.q_carry[row] *= share;
    factors.normaliser[row] = normaliser < recurrent::kLeastNormaliser ? 0 : -along;
  });
}

// Sums d_q, or d_k, over the value heads that share it, and takes it back through the features.
// The first head of each group does the work.
template <typename T>
__global__ void __launch_bounds__(kRowThreads) FeaturesKernel(const __grid_constant__ Job job) {
  AwaitEarlierKernels();
  const recurrent::Work& work = job.work;
  const ScanGeometry& g = work.geometry;
  const bool keys = blockIdx.y != 0;
  const int group = g.value_heads / (keys ? g.key_heads : g.query_heads);
  if (blockIdx.x % group != 0) return;

  const Chunk chunk = Chunk::Find(job, blockIdx.x);
  const Matrix inputs = keys ? chunk.LikeKeys(work.tensors.k) : chunk.LikeQueries(work.tensors.q);
  const Matrix result =
      keys ? chunk.LikeKeys(work.gradients.d_k) : chunk.LikeQueries(work.gradients.d_q);
  const Matrix first_share =
      group == 1 ? result : chunk.KeyRecord(keys ? job.records.d_k : job.records.d_q);
  const RowLanes lanes(g.key_dim);
  lanes.ForEachRow([&](int row) {
    const Block x = lanes.Load<T>(inputs, row);
    Block gradient{};
    Matrix share = first_share;
    for (int head = 0; head < group; ++head, share.first += kChunkTokens * share.stride) {
      gradient = gradient + lanes.Load<T>(share, row);
    }
    if (work.rule.features == recurrent::Features::kEluPlusOne) {
      gradient = gradient * Block::Of([&](int e) { return __expf(fminf(x.x[e], 0)); });
    } else if (work.rule.features == recurrent::Features::kUnitLength) {
      // It has been divided by the length already. What is left is to take out its part along x.
      const float along = lanes.Sum(x * gradient) / (lanes.Sum(x * x) + recurrent::kNormEpsilon);
      gradient = gradient - x * Constant(along);
    }
    if (result.Holds(row, lanes.column())) {
      *reinterpret_cast<Left<T>*>(result.At(row, lanes.column())) = Pack<T>(gradient);
    }
  });
}

}  // namespace

cudaError_t DivideGradients(const Job& job, Chain& chain) {
  return WithTunedElement(job.work.geometry.dtype, [&]<typename T>(T) {
    return Launch(chain, DivideKernel<T>, Grid{dim3(job.entries()), kRowThreads}, job);
  });
}

cudaError_t FeatureGradients(const Job& job, Chain& chain) {
  return WithTunedElement(job.work.geometry.dtype, [&]<typename T>(T) {
    return Launch(chain, FeaturesKernel<T>, Grid{dim3(job.entries(), 2), kRowThreads}, job);
  });
}

}  // namespace attnd::cuda::chunked
