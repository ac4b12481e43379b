// Prepares a chunk that has a gate per channel: its factors, P, N, and q and k with their decays
// multiplied in. The scan then treats it as a chunk without a gate, but for the state's own decay.
//
// A thread block takes a chunk of one head, a warp has 16 of its tokens, and they go through the
// channels 16 at a time. Pairs within a warp's tokens take a product for each level of
// channel_decay.cuh. For the others, warps show each other their keys, decayed to their block's
// end.

#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/recurrent/chunked/channel_decay.cuh"
#include "kernels/cuda/recurrent/chunked/factors.cuh"
#include "kernels/cuda/recurrent/chunked/invert.cuh"
#include "kernels/cuda/recurrent/chunked/linear.cuh"

namespace attnd::cuda::chunked {
namespace {

template <typename T>
struct Shared {
  struct alignas(16) {
    Right<T> keys[kBlocks][ptx::kWarpThreads];
    float decays[kChunkTokens];  // Over each warp's tokens, for each of the 16 channels.
  } shown[2];
  Factors factors;
  SquaredLengths squares;
  Triangle overlaps;
};

// A warp's rows of products with the keys, for its queries or for its own keys.
struct PairRows {
  Block own = {};                   // Against its own tokens, the diagonal aside.
  Block earlier[kBlocks - 1] = {};  // Against each earlier warp's, from the nearest.
  RowSums squares;
};

template <typename T>
class Preparer {
 public:
  __device__ Preparer(const Job& job, Shared<T>& shared)
      : job_(job),
        shared_(shared),
        chunk_(Chunk::Find(job, blockIdx.x)),
        queries_(chunk_.LikeQueries(job.work.tensors.q)),
        keys_(chunk_.LikeKeys(job.work.tensors.k)),
        warp_(ptx::WarpIndex()) {
    if (job.work.tensors.q == nullptr) queries_.rows = 0;
  }

  __device__ void Run() {
    Strip next = LoadStrip(0);
#pragma unroll 1
    for (int j = 0; j * kBlockSize < keys_.columns; ++j) {
      Strip strip = next;
      next = LoadStrip(j + 1);
      if (job_.work.rule.normalises()) ApplyFeatures(strip);
      Add(strip, j);
    }

    const TokenGates gates(job_.work, chunk_);
    Factors& factors = shared_.factors;
    const int first = warp_ * kBlockSize;
    q_.squares.ForEach([&](int row, float sum) { shared_.squares.q[first + row] = sum; });
    k_.squares.ForEach([&](int row, float sum) { shared_.squares.k[first + row] = sum; });
    __syncthreads();
    if (warp_ == 0) {
      FillFactors(job_, gates, shared_.squares, factors);
      CopyFactors(factors, job_.records.factors[chunk_.entry()]);
    }
    __syncthreads();

    q_.own = Block::Of(
        [&](int e) { return Block::RowOf(e) == Block::ColumnOf(e) ? self_.x[e] : q_.own.x[e]; });
    PutRows<T>(q_, ByRow(factors.q_scale, warp_), job_.records.pairs[chunk_.entry()]);
    if (!job_.work.rule.delta) return;
    PutRows<__half>(k_, Constant(-1) * ByRow(factors.k_scale, warp_), shared_.overlaps);
    __syncthreads();
    if (warp_ == 0) InvertOverlaps();
  }

 private:
  struct Strip {
    Left<T> q;
    Left<T> k;
    Block gates;
  };

  __device__ Left<T> LoadBlock(const Matrix& matrix, int j) const {
    Left<T> block;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      block.r[i] = matrix.Load<uint32_t>(warp_ * kBlockSize + Block::RowOf(2 * i),
                                         j * kBlockSize + Block::ColumnOf(2 * i));
    }
    return block;
  }

  __device__ Strip LoadStrip(int j) const {
    return {LoadBlock(queries_, j), LoadBlock(keys_, j), LoadGates(job_.work, chunk_, warp_, j)};
  }

  // Tokens past the chunk's last stay zeros.
  __device__ void ApplyFeatures(Strip& strip) const {
    const Left<T> q = EluPlusOne(strip.q);
    const Left<T> k = EluPlusOne(strip.k);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (warp_ * kBlockSize + Block::RowOf(2 * i) >= keys_.rows) continue;
      strip.q.r[i] = q.r[i];
      strip.k.r[i] = k.r[i];
    }
  }

  __device__ void Add(const Strip& strip, int j) {
    const Records& records = job_.records;
    const bool delta = job_.work.rule.delta;
    const Block q = Unpack(strip.q);
    const Block k = Unpack(strip.k);
    q_.squares.Add(q * q);
    k_.squares.Add(k * k);
    AddProduct(self_, strip.q, AsRight(strip.k));

    Segments decay(strip.gates);
#pragma unroll
    for (int level = 0; level < kLevels; ++level) {
      const Right<T> keys = AsRight(Pack<T>(k * decay.until_end));
      q_.own = q_.own + PartedAt(level, Product(Pack<T>(q * decay.since_start), keys));
      if (delta) k_.own = k_.own + PartedAt(level, Product(Pack<T>(k * decay.since_start), keys));
      decay.Join(level);
    }

    auto& shown = shared_.shown[j % 2];
    shown.keys[warp_][ptx::LaneIndex()] = AsRight(Pack<T>(k * decay.until_end));
    StoreFirstRow(decay.whole, shown.decays, warp_);
    __syncthreads();
#pragma unroll
    for (int gap = 1; gap < kBlocks; ++gap) {
      if (gap <= warp_) {
        const Right<T> keys = shown.keys[warp_ - gap][ptx::LaneIndex()];
        AddProduct(q_.earlier[gap - 1], Pack<T>(q * decay.since_start), keys);
        if (delta) AddProduct(k_.earlier[gap - 1], Pack<T>(k * decay.since_start), keys);
        decay.since_start = decay.since_start * ByColumn(shown.decays, warp_ - gap);
      }
      if (warp_ + gap < kBlocks) {
        const Block later = ByColumn(shown.decays, warp_ + gap);
        decay.until_end = decay.until_end * later;
        decay.whole = decay.whole * later;
      }
    }

    chunk_.KeyRecord(records.q_carry).Store(warp_, j, Pack<T>(q * decay.since_start));
    chunk_.KeyRecord(records.k_tail).Store(warp_, j, Pack<T>(k * decay.until_end));
    if (delta) chunk_.KeyRecord(records.k_carry).Store(warp_, j, Pack<T>(k * decay.since_start));
    if (warp_ == 0) StoreFirstRow(decay.whole, chunk_.ChannelRecord(records.decays), j);
  }

  template <typename Element>
  __device__ void PutRows(const PairRows& rows, const Block& scale, Triangle& to) const {
#pragma unroll
    for (int gap = 0; gap < kBlocks; ++gap) {
      if (gap > warp_) break;
      const Block& block = gap == 0 ? rows.own : rows.earlier[max(gap - 1, 0)];
      Put(to, warp_, warp_ - gap,
          Pack<Element>(block * scale * ByColumn(shared_.factors.k_write, warp_ - gap)));
    }
  }

  __device__ void InvertOverlaps() const {
    Left<__half> negated[Triangle::kCount];
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) {
#pragma unroll
      for (int j = 0; j <= i; ++j) {
        negated[Triangle::IndexOf(i, j)] = AsLeft(Get<__half>(shared_.overlaps, i, j));
      }
    }
    Invert<T>(negated, job_.records.inverses[chunk_.entry()]);
  }

  const Job& job_;
  Shared<T>& shared_;
  const Chunk chunk_;
  Matrix queries_;
  const Matrix keys_;
  const int warp_;
  PairRows q_;
  PairRows k_;
  Block self_ = {};  // On its diagonal, each query's product with its own key.
};

template <typename T>
__global__ void __launch_bounds__(kThreads, 3)
    PrepareChannelsKernel(const __grid_constant__ Job job) {
  __shared__ Shared<T> shared;
  AwaitEarlierKernels();
  Preparer<T>(job, shared).Run();
}

}  // namespace

cudaError_t PrepareChannels(const Job& job, Chain& chain) {
  return WithTunedElement(job.work.geometry.dtype, [&]<typename T>(T) {
    return Launch(chain, PrepareChannelsKernel<T>, Grid{dim3(job.entries()), kThreads}, job);
  });
}

}  // namespace attnd::cuda::chunked
