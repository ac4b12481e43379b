// 64 columns of one head's state, or of its gradient, in the registers of four warps.
//
// They are held transposed, 16 to a warp, so that the state is the left operand of every product
// that reads it and the sum of every product that writes it, and no warp needs another's part.
// Blocks over a chunk's tokens are transposed too: tokens are their columns.
//
// The two long products are wgmma on Hopper and mma.sync elsewhere, which lay out their registers
// alike. With wgmma the four warps share their reads of shared memory.

#ifndef ATTND_KERNELS_CUDA_RECURRENT_CHUNKED_STATE_CUH_
#define ATTND_KERNELS_CUDA_RECURRENT_CHUNKED_STATE_CUH_

#include "kernels/cuda/ptx/wgmma.cuh"
#include "kernels/cuda/recurrent/chunked/stage.cuh"

namespace attnd::cuda::chunked {

template <typename C>
class State {
  using T = typename C::Element;

 public:
  __device__ State(const recurrent::Work& work, int first_column, int warp)
      : work_(work), first_column_(first_column), warp_(warp) {}

  // From the head's [key_dim, columns], or null for zeros.
  __device__ void Load(const float* from) {
#pragma unroll
    for (int d = 0; d < C::kKeyBlocks; ++d) blocks_[d] = {};
    if (from == nullptr) return;
    ForEachElement([&](float& x, int at, bool real) {
      const float loaded = __ldcg(from + (real ? at : 0));
      x = real ? loaded : 0;
    });
  }

  __device__ void Store(float* to, int32_t* overflow) {
    if (to == nullptr) return;
    float zero = 0;  // Unless an element is not finite.
    ForEachElement([&](float x, int at, bool real) {
      if (real) __stcg(to + at, x);
      zero = fmaf(x, 0, zero);
    });
    if (zero != 0 && overflow != nullptr) *overflow = recurrent::kOverflowed;
  }

  __device__ void Multiply(float factor) {
#pragma unroll
    for (int d = 0; d < C::kKeyBlocks; ++d) blocks_[d] = blocks_[d] * Constant(factor);
  }

  // The greatest magnitude among this thread's elements.
  __device__ float Scale() const {
    float scales[Block::kElements] = {};
#pragma unroll
    for (int i = 0; i < C::kKeyBlocks * Block::kElements; ++i) {
      float& scale = scales[i % Block::kElements];
      scale = fmaxf(scale, fabsf(blocks_[i / Block::kElements].x[i % Block::kElements]));
    }
#pragma unroll
    for (int e = 1; e < Block::kElements; ++e) scales[0] = fmaxf(scales[0], scales[e]);
    return scales[0];
  }

  // Begins a chunk. Its reads, and its record, come before its decay and its writes.
  __device__ void Begin() {
    if constexpr (C::kOverlaps) {
#pragma unroll
      for (int d = 0; d < C::kKeyBlocks; ++d) packed_[d] = Pack<T>(blocks_[d]);
      PinAll(packed_);
    }
  }

  // Leaves the state, in 16 bits, for the gradients of a chunk.
  __device__ void Record(const Chunk& chunk, std::byte* record) {
    if (record == nullptr || first_column_ >= work_.geometry.value_dim) return;
    if constexpr (C::kKeyDim > 128) PinAll(blocks_);
    auto* tiles = reinterpret_cast<StateTile<T>*>(chunk.StateRecord(record, first_column_, 0));
#pragma unroll
    for (int d = 0; d < C::kKeyBlocks; ++d) tiles[d / kBlocks].Set(warp_, d % kBlocks, PackedAt(d));
  }

  // Starts read = (rows S)'.
  __device__ void StartRead(const Tile<T>& rows, Tokens& read) {
    // Packing more of the state at once would not fit in the registers.
    constexpr int kAtOnce = C::kOverlaps ? C::kKeyBlocks : C::kHopper ? kBlocks : 1;
    if constexpr (C::kKeyDim > 128) PinAll(blocks_);  // Or an earlier packing would be kept.
#pragma unroll
    for (int first = 0; first < C::kKeyBlocks; first += kAtOnce) {
      Left<T> packed[kAtOnce];
#pragma unroll
      for (int d = 0; d < kAtOnce; ++d) packed[d] = PackedAt(first + d);
      if constexpr (C::kHopper) {
        if constexpr (!C::kOverlaps) PinAll(packed);
        ptx::BeginProducts();
#pragma unroll
        for (int d = 0; d < kAtOnce; ++d) {
          ptx::AddProduct<T, kTileSize, false>(
              read[0].x, packed[d].r, ptx::SharedMatrix(&rows) + rows.ColumnOffset(first + d),
              first + d > 0);
        }
        EndProducts(read);
      } else {
#pragma unroll
        for (int t = 0; t < kBlocks; ++t) {
          if (first == 0) read[t] = {};
          AddProduct(read[t], packed[0], rows.RightAt(t, first));
        }
      }
    }
  }

  // Starts S += (factors rows)' values, where values(t) is a block of them.
  template <typename F>
  __device__ void StartWrite(const Tile<T>& rows, const float* factors, F values) {
    Left<T> weighed[kBlocks];
#pragma unroll
    for (int t = 0; t < kBlocks; ++t) weighed[t] = Pack<T>(values(t) * ByColumn(factors, t));
    if constexpr (C::kHopper) {
      constexpr int kColumns = std::min(C::kKeyDim, 128);
      const ptx::SharedMatrix matrix(&rows, sizeof(rows));
      PinAll(weighed);
      PinAll(blocks_);
      ptx::BeginProducts();
#pragma unroll
      for (int t = 0; t < kBlocks; ++t) {
#pragma unroll
        for (int d = 0; d < C::kKeyBlocks; d += kColumns / kBlockSize) {
          ptx::AddProduct<T, kColumns>(blocks_[d].x, weighed[t].r,
                                       matrix + (rows.RowOffset(t) + rows.ColumnOffset(d)));
        }
      }
      EndProducts(blocks_);
    } else {
#pragma unroll
      for (int t = 0; t < kBlocks; ++t) {
#pragma unroll
        for (int d = 0; d < C::kKeyBlocks; ++d) {
          AddProduct(blocks_[d], weighed[t], rows.TransposedRightAt(t, d));
        }
      }
    }
  }

  // Waits for the product that gives `sums`, which kLater others have been started after.
  template <int kLater = 0, typename Sums>
  __device__ static void Await(Sums& sums) {
    if constexpr (C::kOverlaps) {
      ptx::WaitCommitted<kLater>();
      PinAll(sums);
    }
  }
  __device__ void AwaitWrite() { Await(blocks_); }

  __device__ void Decay(const Stage<C>& in) {
    if (work_.geometry.gate == Gate::kPerChannel) {
#pragma unroll
      for (int d = 0; d < C::kKeyBlocks; ++d) blocks_[d] = blocks_[d] * ByColumn(in.decays(), d);
    } else if (work_.geometry.gate == Gate::kPerHead) {
      Multiply(in.decay());
    }
  }

 private:
  __device__ Left<T> PackedAt(int d) const {
    return C::kOverlaps ? packed_[d] : Pack<T>(blocks_[d]);
  }

  template <typename Sums>
  __device__ static void EndProducts(Sums& sums) {
    ptx::CommitProducts();
    if constexpr (!C::kOverlaps) {
      ptx::WaitCommitted<0>();
      PinAll(sums);
    }
  }

  // Calls f(element, its index in the head's state, whether the state has it).
  template <typename F>
  __device__ void ForEachElement(F f) {
#pragma unroll
    for (int d = 0; d < C::kKeyBlocks; ++d) {
      if (d * kBlockSize >= work_.geometry.key_dim) break;
#pragma unroll
      for (int e = 0; e < Block::kElements; ++e) {
        const int channel = d * kBlockSize + Block::ColumnOf(e);
        const int column = first_column_ + warp_ * kBlockSize + Block::RowOf(e);
        f(blocks_[d].x[e], channel * work_.state_columns() + column,
          column < work_.geometry.value_dim);
      }
    }
  }

  const recurrent::Work& work_;
  const int first_column_;
  const int warp_;
  Block blocks_[C::kKeyBlocks];
  Left<T> packed_[C::kKeyBlocks];  // As the chunk began, if products overlap.
};

}  // namespace attnd::cuda::chunked

#endif  // ATTND_KERNELS_CUDA_RECURRENT_CHUNKED_STATE_CUH_
