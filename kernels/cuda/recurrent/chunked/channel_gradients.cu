// gradient_block.cuh's gradients with a gate per channel. E has no decay in it here: as in
// prepare_channels.cu, the decay of each pair is split, and goes into the operand on one side and
// the product on the other. Channels go 16 at a time.

#include "kernels/cuda/recurrent/chunked/channel_decay.cuh"
#include "kernels/cuda/recurrent/chunked/gradient_block.cuh"

namespace attnd::cuda::chunked {
namespace {

template <typename T>
struct ChannelShared {
  // For each token and channel: G's gradient, and what of it passes through the next state.
  // Columns are permuted against bank conflicts.
  float d_decay[kChunkTokens][kTileSize];
  float carried[kChunkTokens][kTileSize];
  __device__ static int Place(int token, int channel) { return channel ^ token % 8 * 8; }

  // Each warp's block, for the others: its readers decayed from its start, and its keys to its end.
  Right<T> readers[kReaders][kBlocks][ptx::kWarpThreads];
  Right<T> keys[kBlocks][ptx::kWarpThreads];
  float decays[kChunkTokens];
};

template <typename T>
class ChannelGradients : GradientBlock<T, ChannelShared<T>> {
  using Base = GradientBlock<T, ChannelShared<T>>;
  using Base::chunk_, Base::factors_, Base::shared_, Base::warp_, Base::work_;
  using typename Base::Products, typename Base::Strip;

 public:
  using typename Base::Shared;
  static constexpr int kResident = 2;

  __device__ ChannelGradients(const Job& job, Shared& shared) : Base(job, shared) {}

  __device__ void Run() {
    this->FindPairs();
#pragma unroll 1
    for (int channel = 0; channel < work_.geometry.key_dim; channel += kTileSize) {
      Products products;
      this->MultiplyStates(channel, products);
      Block gates = LoadGates(work_, chunk_, warp_, channel / kBlockSize);
#pragma unroll 1
      for (int d = 0; d < kBlocks; ++d) {
        const Segments decay(gates);
        gates = LoadGates(work_, chunk_, warp_, channel / kBlockSize + d + 1);
        Solve(channel, d, decay, products);
        Advance(products.read[kQuery]);
        Advance(products.read[kKey]);
        Advance(products.written);
      }
      StoreGateGradient(channel);
    }
    this->StoreBetaGradient();
  }

 private:
  // Registers can't be indexed in a loop, so the next block moves to the front.
  __device__ static void Advance(Block (&blocks)[kBlocks]) {
#pragma unroll
    for (int d = 1; d < kBlocks; ++d) blocks[d - 1] = blocks[d];
  }

  __device__ void Solve(int channel, int d, Segments decay, const Products& products) {
    Strip strip{.q = Unpack(shared_.readers[kQuery].LeftAt(warp_, d)),
                .k = Unpack(shared_.readers[kKey].LeftAt(warp_, d))};
    AddOwnPairs(decay, strip);

    ChannelShared<T>& shown = shared_.extra;
    const int lane = ptx::LaneIndex();
    shown.readers[kQuery][warp_][lane] = Times(Pack<T>(strip.q * decay.since_start));
    shown.readers[kKey][warp_][lane] = Times(Pack<T>(strip.k * decay.since_start));
    shown.keys[warp_][lane] = Times(Pack<T>(strip.k * decay.until_end));
    StoreFirstRow(decay.whole, shown.decays, warp_);
    __syncthreads();

    // The state, and then each block on the way to this one, decays over the blocks after it.
    Block read[kReaders] = {products.read[kQuery][0], products.read[kKey][0]};
#pragma unroll 1
    for (int j = 0; j < warp_; ++j) {
#pragma unroll
      for (int reader = 0; reader < kReaders; ++reader) {
        if (!this->Has(reader)) break;
        read[reader] = read[reader] * ByColumn(shown.decays, j);
        AddProduct(read[reader], Pack<T>(this->ReadPairs(reader, warp_, j)), shown.keys[j][lane]);
      }
    }
    Block written = products.written[0];
    Block carried = written;
#pragma unroll 1
    for (int i = kBlocks - 1; i > warp_; --i) {
      written = written * ByColumn(shown.decays, i);
      carried = carried * ByColumn(shown.decays, i);
#pragma unroll
      for (int reader = 0; reader < kReaders; ++reader) {
        if (!this->Has(reader)) break;
        AddProduct(written, this->WrittenPairs(reader, i, warp_), shown.readers[reader][i][lane]);
      }
    }
    strip.d_query = strip.d_query + decay.since_start * read[kQuery];
    strip.d_key = strip.d_key + decay.since_start * read[kKey];
    strip.d_writer = strip.d_writer + decay.until_end * written;

    Show(this->DecayGradient(strip), d, shown.d_decay);
    Show(ByRow(factors_.k_write, warp_) * strip.k * decay.until_end * carried, d, shown.carried);
    this->StoreStrip(channel + d * kBlockSize, strip);
    __syncthreads();
  }

  // The pairs within this warp's tokens. It leaves `decay` joined into one segment.
  __device__ void AddOwnPairs(Segments& decay, Strip& strip) const {
#pragma unroll
    for (int level = 0; level < kLevels; ++level) {
      const Right<T> keys = Times(Pack<T>(strip.k * decay.until_end));
      Block written{};
#pragma unroll
      for (int reader = 0; reader < kReaders; ++reader) {
        if (!this->Has(reader)) break;
        const Block& x = reader == kQuery ? strip.q : strip.k;
        Block& d_x = reader == kQuery ? strip.d_query : strip.d_key;
        const Block pairs =
            PartedAt(level, Unpack(AsLeft(Get<T>(shared_.pairs[reader], warp_, warp_))));
        d_x = d_x +
              decay.since_start * Product(Pack<T>(pairs * ByColumn(factors_.k_write, warp_)), keys);
        AddProduct(written, Transposed(Pack<T>(pairs)), Times(Pack<T>(x * decay.since_start)));
      }
      strip.d_writer = strip.d_writer + decay.until_end * written;
      decay.Join(level);
    }
  }

  __device__ void Show(const Block& block, int d, float (&to)[kChunkTokens][kTileSize]) const {
#pragma unroll
    for (int e = 0; e < Block::kElements; e += 2) {
      const int token = warp_ * kBlockSize + Block::RowOf(e);
      const int place = ChannelShared<T>::Place(token, d * kBlockSize + Block::ColumnOf(e));
      reinterpret_cast<float2&>(to[token][place]) = {block.x[e], block.x[e + 1]};
    }
  }

  // A thread for each channel: G[63]'s own gradient, and then every G's from the last backwards.
  __device__ void StoreGateGradient(int first_channel) const {
    const ScanGeometry& g = work_.geometry;
    const ChannelShared<T>& terms = shared_.extra;
    const int channel = first_channel + threadIdx.x;
    if (threadIdx.x >= kTileSize || channel >= g.key_dim) return;
    float sum =
        shared_.overlaps[threadIdx.x] * chunk_.ChannelRecord(this->job_.records.decays)[channel];
#pragma unroll 8
    for (int token = 0; token < kChunkTokens; ++token) {
      sum += terms.carried[token][terms.Place(token, threadIdx.x)];
    }
#pragma unroll 8
    for (int token = kChunkTokens - 1; token >= 0; --token) {
      sum += terms.d_decay[token][terms.Place(token, threadIdx.x)];
      if (token < chunk_.tokens()) {
        StoreFloat(g.g_dtype, work_.gradients.d_g, chunk_.IndexOf(token) * g.key_dim + channel,
                   sum * GradientUnscale<T>(work_.rule));
      }
    }
  }
};

}  // namespace

cudaError_t ChunkChannelGradients(const Job& job, Chain& chain) {
  return LaunchGradients<ChannelGradients>(job, chain);
}

}  // namespace attnd::cuda::chunked
