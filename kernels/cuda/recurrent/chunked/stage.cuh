// One chunk's inputs to a scan, in shared memory.

#ifndef ATTND_KERNELS_CUDA_RECURRENT_CHUNKED_STAGE_CUH_
#define ATTND_KERNELS_CUDA_RECURRENT_CHUNKED_STAGE_CUH_

#include "kernels/cuda/recurrent/chunked/layout.h"
#include "kernels/cuda/recurrent/chunked/tile.cuh"

namespace attnd::cuda::chunked {

template <typename C>
class Stage {
  using T = typename C::Element;

 public:
  __device__ Stage(const Job& job, const Layout& layout, std::byte* memory)
      : job_(job), layout_(layout), memory_(memory) {}

  // From a whole team. Values are the columns from `first_column` on of a tensor like v.
  __device__ void Start(const Chunk& chunk, const std::byte* tensor, int first_column,
                        bool answers) const {
    const recurrent::Work& work = job_.work;
    const Records& records = job_.records;
    const bool scaled = job_.per_channel();
    StartCopy(&factors(), &records.factors[chunk.entry()], sizeof(Factors));
    ForEachScanner([&](int scanner) {
      values(scanner).StartLoad(
          chunk.LikeValues(tensor).From(0, first_column + scanner * kTileSize));
    });
    StartRows(written_keys(),
              scaled ? chunk.KeyRecord(records.k_tail) : chunk.LikeKeys(work.tensors.k));
    if (answers) {
      StartRows(queries(),
                scaled ? chunk.KeyRecord(records.q_carry) : chunk.LikeQueries(work.tensors.q));
    }
    if (work.rule.delta) StartCopy(&inverse(), &records.inverses[chunk.entry()], sizeof(Triangle));
    if (!scaled) return;
    if (work.rule.delta) StartRows(reading_keys(), chunk.KeyRecord(records.k_carry));
    if (answers) StartCopy(&pairs(), &records.pairs[chunk.entry()], sizeof(Triangle));
    if (const int d = 4 * TeamThread(); d < C::kKeyDim) {
      ptx::CopyAsyncOrZero(ptx::SharedAddress(decays() + d),
                           chunk.ChannelRecord(records.decays) + d, d < work.geometry.key_dim);
    }
  }

  // From the same team, once each thread's own copies have arrived. Records have theirs already.
  __device__ void ApplyFeatures(const Chunk& chunk, bool answers) const {
    if (!job_.work.rule.normalises() || job_.per_channel()) return;
#pragma unroll 1
    for (int i = answers ? 0 : kKeyTiles; i < 2 * kKeyTiles; ++i) {
      (&queries())[i].EluPlusOne(chunk.tokens(),
                                 job_.work.geometry.key_dim - i % kKeyTiles * kTileSize);
    }
  }

  template <typename F>
  __device__ void ForEachScanner(F f) const {
    f(0);
    if (C::kScanners > 1 && layout_.scanners > 1) f(1);
  }

  __device__ Factors& factors() const { return At<Factors>(0); }
  __device__ Tile<T>& queries() const { return At<Tile<T>>(sizeof(Factors)); }
  __device__ Tile<T>& values(int scanner) const { return (&queries())[2 * kKeyTiles + scanner]; }
  // The keys as they write to the state and as they read it. Only a gate per channel parts them.
  __device__ Tile<T>& written_keys() const { return (&queries())[kKeyTiles]; }
  __device__ Tile<T>& reading_keys() const { return At<Tile<T>>(layout_.reading_keys); }
  __device__ Triangle& inverse() const { return At<Triangle>(layout_.inverse); }
  __device__ Triangle& pairs() const { return At<Triangle>(layout_.pairs); }

  // The state's decay over the chunk, for a gate per head and for one per channel.
  __device__ float decay() const { return ptx::Exp2(factors().decay[kChunkTokens - 1]); }
  __device__ float* decays() const { return &At<float>(layout_.decays); }

 private:
  static constexpr int kKeyTiles = C::kKeyDim / kTileSize;
  static_assert(sizeof(Tile<T>) == kTileBytes, "LayoutOf counts on this size.");

  template <typename Part>
  __device__ Part& At(int offset) const {
    return *reinterpret_cast<Part*>(memory_ + offset);
  }

  __device__ static void StartRows(Tile<T>& first, const Matrix& from) {
#pragma unroll
    for (int i = 0; i < kKeyTiles; ++i) (&first)[i].StartLoad(from.From(0, i * kTileSize));
  }

  const Job& job_;
  const Layout& layout_;
  std::byte* memory_;
};

}  // namespace attnd::cuda::chunked

#endif  // ATTND_KERNELS_CUDA_RECURRENT_CHUNKED_STAGE_CUH_
