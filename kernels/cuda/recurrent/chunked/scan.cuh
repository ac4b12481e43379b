// The chunked scan, forward or in reverse. A thread block takes 64 columns of one head's state
// through all the chunks of a sequence, and the state never leaves its registers.
//
// Only what needs the state has to wait for the chunk before. So the work is shared among teams of
// four warps, and each chunk passes through them in a stage of shared memory:
//
//   the movers    load its inputs, apply `linear`'s features, and later store its result
//   the pairers   work out P                                                 pairer.cuh
//   the scanners  read and update the state                                  scanner.cuh
//
// At a key dim of 256 there are registers for only two teams, and the movers also pair.

#ifndef ATTND_KERNELS_CUDA_RECURRENT_CHUNKED_SCAN_CUH_
#define ATTND_KERNELS_CUDA_RECURRENT_CHUNKED_SCAN_CUH_

#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/recurrent/chunked/pairer.cuh"
#include "kernels/cuda/recurrent/chunked/scanner.cuh"

namespace attnd::cuda::chunked {

template <typename T, int kPaddedKeyDim, bool kOnHopper>
struct ScanConfig {
  using Element = T;
  static constexpr bool kHopper = kOnHopper;
  static constexpr int kKeyDim = kPaddedKeyDim;
  static constexpr int kKeyBlocks = kKeyDim / kBlockSize;
  static constexpr int kTeams = kKeyDim <= 128 ? 3 : 2;
};

template <typename C>
__device__ void StoreResult(const Pipeline<C>& pipeline, Turn turn) {
  const Job& job = pipeline.job();
  const Chunk chunk = pipeline.ChunkAt(turn);
  std::byte* tensor = pipeline.reversed() ? job.work.gradients.d_v : job.work.tensors.out;
  const bool records = job.backward() && !pipeline.reversed();
  if ((records ? job.records.written : tensor) == nullptr) return;
  const Matrix to = records ? chunk.ValueRecord(job.records.written) : chunk.LikeValues(tensor);
  pipeline.StageAt(turn).values().Store(to.From(0, pipeline.first_column()), pipeline.overflow());
}

// Calls loaded(turn) as each chunk arrives.
template <typename C, typename F>
__device__ void Move(const Pipeline<C>& pipeline, F loaded) {
  const recurrent::Work& work = pipeline.job().work;
  const std::byte* values = pipeline.reversed() ? work.gradients.d_out : work.tensors.v;
  // With stages to spare, a chunk is waited for only once the next one is on its way.
  const int lag = pipeline.stages() > 2 ? 1 : 0;
  Turn arriving;
#pragma unroll 1
  for (Turn turn; turn.chunk < pipeline.chunks() + pipeline.stages(); pipeline.Advance(turn)) {
    if (const Turn old{turn.chunk - pipeline.stages(), turn.stage}; old.chunk >= 0) {
      Pipeline<C>::Await(kScanned, old);
      StoreResult(pipeline, old);
    }
    if (turn.chunk < pipeline.chunks()) {
      pipeline.StageAt(turn).Start(pipeline.ChunkAt(turn), values, pipeline.first_column());
    }
    ptx::CommitCopies();
    if (turn.chunk < lag || arriving.chunk == pipeline.chunks()) continue;
    lag == 1 ? ptx::WaitCopies<1>() : ptx::WaitCopies<0>();
    pipeline.StageAt(arriving).ApplyFeatures(pipeline.ChunkAt(arriving));
    if constexpr (C::kHopper) ptx::FenceAsyncProxy();
    loaded(arriving);
    pipeline.Advance(arriving);
  }
}

template <typename C>
__global__ void __launch_bounds__(C::kTeams* kThreads, 1)
    ScanKernel(const __grid_constant__ Job job, const __grid_constant__ Layout layout,
               Direction direction) {
  extern __shared__ __align__(1024) std::byte memory[];
  const Pipeline<C> pipeline(job, layout, direction,
                             static_cast<std::byte*>(ptx::KeepInRegister(memory)));
  const int team = ptx::WarpIndex() / kBlocks;
  const int warp = ptx::WarpIndex() % kBlocks;
  AwaitEarlierKernels();
  if (team == 0) return Scanner<C>(pipeline, warp).Run();
  if (team == 2) return Move(pipeline, [](Turn turn) { Pipeline<C>::Announce(kLoaded, turn); });

  const Pairer<C> pairer(pipeline, warp);
  pairer.Begin();
  if constexpr (C::kTeams == 3) {
#pragma unroll 1
    for (Turn turn; turn.chunk < pipeline.chunks(); pipeline.Advance(turn)) {
      Pipeline<C>::Await(kLoaded, turn);
      pairer.Step(turn);
    }
  } else {
    Move(pipeline, [&](Turn turn) {
      Pipeline<C>::SyncPairers();
      pairer.Step(turn);
    });
  }
  pairer.End();
}

template <typename C>
cudaError_t LaunchScanConfig(const Job& job, Direction direction, Chain& chain) {
  const ScanGeometry& g = job.work.geometry;
  const Layout layout = LayoutOf(g, job.work.rule, job.shared_bytes);
  const Grid grid{dim3(job.work.sequence_count * g.value_heads * CeilDiv(g.value_dim, kTileSize)),
                  C::kTeams * kThreads, static_cast<size_t>(layout.bytes)};
  return Launch(chain, ScanKernel<C>, grid, job, layout, direction);
}

template <bool kHopper>
cudaError_t LaunchScan(const Job& job, Direction direction, Chain& chain) {
  const ScanGeometry& g = job.work.geometry;
  return WithTunedShape(g.dtype, g.key_dim, [&]<typename T>(T, auto dim) {
    return LaunchScanConfig<ScanConfig<T, dim(), kHopper>>(job, direction, chain);
  });
}

}  // namespace attnd::cuda::chunked

#endif  // ATTND_KERNELS_CUDA_RECURRENT_CHUNKED_SCAN_CUH_
