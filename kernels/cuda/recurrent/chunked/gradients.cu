// gradient_block.cuh's gradients with a gate per head or none, whose decay is in E and the factors.

#include "kernels/cuda/recurrent/chunked/gradient_block.cuh"

namespace attnd::cuda::chunked {
namespace {

// The parts of g's gradient, summed over channels.
struct GateTerms {
  float d_decay[kChunkTokens];
  float carried[kChunkTokens];
  float overlaps[kTileSize];
};

template <typename T>
class Gradients : GradientBlock<T, GateTerms> {
  using Base = GradientBlock<T, GateTerms>;
  using Base::chunk_, Base::factors_, Base::shared_, Base::warp_, Base::work_;
  using typename Base::Products;

 public:
  using typename Base::Shared;
  static constexpr int kResident = 3;

  __device__ Gradients(const Job& job, Shared& shared) : Base(job, shared) {}

  __device__ void Run() {
    this->FindPairs();
#pragma unroll 1
    for (int channel = 0; channel < work_.geometry.key_dim; channel += kTileSize) {
      Products products;
      this->MultiplyStates(channel, products);
      if (threadIdx.x < kTileSize) overlap_ += shared_.overlaps[threadIdx.x];
      CarryWritten(products);
      AddPairs(products);
      Store(channel, products);
    }
    this->StoreBetaGradient();
    if (work_.geometry.gate == Gate::kPerHead) StoreGateGradient();
  }

 private:
  __device__ Block ReaderAt(int reader, int d) const {
    return Unpack(shared_.readers[reader].LeftAt(warp_, d));
  }

  __device__ void CarryWritten(Products& products) {
    const Block tail = DecayToEnd(factors_, warp_);
#pragma unroll
    for (int d = 0; d < kBlocks; ++d) {
      products.written[d] = products.written[d] * tail;
      carried_.Add(ByRow(factors_.k_write, warp_) * ReaderAt(kKey, d) * products.written[d]);
    }
  }

  // A warp's tokens read the blocks up to its own, and are read by those from its own on.
  __device__ void AddPairs(Products& products) const {
#pragma unroll
    for (int reader = 0; reader < kReaders; ++reader) {
      if (!this->Has(reader)) break;
#pragma unroll 1
      for (int j = 0; j <= warp_; ++j) {
        const Left<T> pairs = Pack<T>(this->ReadPairs(reader, warp_, j));
#pragma unroll
        for (int d = 0; d < kBlocks; ++d) {
          AddProduct(products.read[reader][d], pairs,
                     shared_.readers[kKey].TransposedRightAt(j, d));
        }
      }
#pragma unroll 1
      for (int i = warp_; i < kBlocks; ++i) {
        const Left<T> pairs = this->WrittenPairs(reader, i, warp_);
#pragma unroll
        for (int d = 0; d < kBlocks; ++d) {
          AddProduct(products.written[d], pairs, shared_.readers[reader].TransposedRightAt(i, d));
        }
      }
    }
  }

  __device__ void Store(int channel, const Products& products) {
#pragma unroll
    for (int d = 0; d < kBlocks; ++d) {
      const typename Base::Strip strip{.q = ReaderAt(kQuery, d),
                                       .k = ReaderAt(kKey, d),
                                       .d_query = products.read[kQuery][d],
                                       .d_key = products.read[kKey][d],
                                       .d_writer = products.written[d]};
      d_decay_.Add(this->DecayGradient(strip));
      this->StoreStrip(channel + d * kBlockSize, strip);
    }
  }

  __device__ void StoreGateGradient() const {
    GateTerms& terms = shared_.extra;
    const int first = warp_ * kBlockSize;
    const float unscale = GradientUnscale<T>(work_.rule);
    d_decay_.ForEach([&](int row, float sum) { terms.d_decay[first + row] = sum * unscale; });
    carried_.ForEach([&](int row, float sum) { terms.carried[first + row] = sum * unscale; });
    if (threadIdx.x < kTileSize) terms.overlaps[threadIdx.x] = overlap_ * unscale;
    __syncthreads();
    if (warp_ != 0) return;
    const auto share = [](const float* x) {
      return x[ptx::LaneIndex()] + x[ptx::LaneIndex() + ptx::kWarpThreads];
    };
    StoreGateSums(work_, chunk_, factors_, share(terms.carried), share(terms.overlaps),
                  [&](int token) { return terms.d_decay[token]; });
  }

  RowSums d_decay_;    // G's gradient.
  RowSums carried_;    // What of it passes through the next state, which G[63] gets back.
  float overlap_ = 0;  // Some of the sum of S dS.
};

}  // namespace

cudaError_t ChunkGradients(const Job& job, Chain& chain) {
  return LaunchGradients<Gradients>(job, chain);
}

}  // namespace attnd::cuda::chunked
