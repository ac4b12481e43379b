// The chunked scan, forward or in reverse. A thread block takes 64 or 128 columns of one head's
// state through the chunks of a sequence, and the state never leaves its registers.
//
// Only what needs the state has to wait for the chunk before. So the work is shared among teams of
// four warps, and each chunk passes through them in a stage of shared memory:
//
//   the movers    load its inputs, apply `linear`'s features, and later store its result
//   the pairers   work out P                                                 pairer.cuh
//   the scanners  read and update the state, a team for each 64 columns      scanner.cuh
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
  // Whether products run in the background, which takes registers for a 16-bit copy of the state.
  static constexpr bool kOverlaps = kHopper && kKeyDim <= 128;
  static constexpr int kScanners = kOverlaps ? 2 : 1;  // At most; see ChooseLayout.
  static constexpr bool kMoversPair = kKeyDim > 128;
  static constexpr int kTeams = kScanners + (kMoversPair ? 1 : 2);
};

template <typename C>
__device__ void StoreResult(const Pipeline<C>& pipeline, Turn turn) {
  const Job& job = pipeline.job();
  const Chunk chunk = pipeline.ChunkAt(turn);
  std::byte* tensor = pipeline.reversed() ? job.work.gradients.d_v : job.work.tensors.out;
  const bool records = job.backward() && !pipeline.reversed();
  if (records ? job.records.written == nullptr : !pipeline.Answers(turn)) return;
  const Matrix to = records ? chunk.ValueRecord(job.records.written) : chunk.LikeValues(tensor);
  const Stage<C> stage = pipeline.StageAt(turn);
  stage.ForEachScanner([&](int scanner) {
    stage.values(scanner).Store(to.From(0, pipeline.first_column() + scanner * kTileSize),
                                pipeline.overflow());
  });
}

// Calls loaded(turn) as each chunk arrives.
template <typename C, typename F>
__device__ void Move(const Pipeline<C>& pipeline, F loaded) {
  const recurrent::Work& work = pipeline.job().work;
  const std::byte* values = pipeline.reversed() ? work.gradients.d_out : work.tensors.v;
  // A chunk is waited for right after its loads start, unless there are stages to spare. With three
  // the pairers need it before the next one's loads start, and with more it can wait until after.
  const int lag = pipeline.stages() > 2 ? 1 : 0;
  const int loading_phase = pipeline.stages() == 3 ? 1 : 0;
  Turn arriving;
#pragma unroll 1
  for (Turn turn; turn.chunk < pipeline.chunks() + pipeline.stages(); pipeline.Advance(turn)) {
    if (const Turn old{turn.chunk - pipeline.stages(), turn.stage}; old.chunk >= 0) {
      pipeline.Await(kScanned, old);
      StoreResult(pipeline, old);
    }
#pragma unroll 1
    for (int phase = 0; phase < 2; ++phase) {
      if (phase == loading_phase) {
        if (turn.chunk < pipeline.chunks()) {
          pipeline.StageAt(turn).Start(pipeline.ChunkAt(turn), values, pipeline.first_column(),
                                       pipeline.Answers(turn));
        }
        ptx::CommitCopies();
      } else if (turn.chunk >= lag && arriving.chunk < pipeline.chunks()) {
        pipeline.stages() > 3 ? ptx::WaitCopies<1>() : ptx::WaitCopies<0>();
        pipeline.StageAt(arriving).ApplyFeatures(pipeline.ChunkAt(arriving),
                                                 pipeline.Answers(arriving));
        if constexpr (C::kHopper) ptx::FenceAsyncProxy();
        loaded(arriving);
        pipeline.Advance(arriving);
      }
    }
  }
}

template <typename C>
__device__ void Pair(const Pipeline<C>& pipeline, int warp) {
  const Pairer<C> pairer(pipeline, warp);
  pairer.Begin();
  if constexpr (C::kMoversPair) {
    Move(pipeline, [&](Turn turn) {
      Pipeline<C>::SyncPairers();
      pairer.Step(turn);
    });
  } else {
#pragma unroll 1
    for (Turn turn; turn.chunk < pipeline.chunks(); pipeline.Advance(turn)) {
      pipeline.Await(kLoaded, turn);
      pairer.Step(turn);
    }
  }
  pairer.End();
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
  // Four teams start with 128 registers a thread, and scanners need more.
  if (team < C::kScanners) {
    if constexpr (C::kTeams == 4) ptx::GrowRegisters<192>();
    if (team < pipeline.scanners()) Scanner<C>(pipeline, team, warp).Run();
  } else if (C::kMoversPair || team == C::kScanners) {
    if constexpr (C::kTeams == 4) ptx::ShrinkRegisters<72>();
    Pair(pipeline, warp);
  } else {
    if constexpr (C::kTeams == 4) ptx::ShrinkRegisters<56>();
    Move(pipeline, [&](Turn turn) { pipeline.Announce(kLoaded, turn); });
  }
}

template <typename C>
cudaError_t LaunchScanConfig(const Job& job, Direction direction, Chain& chain) {
  const ScanGeometry& g = job.work.geometry;
  const Layout layout = ChooseLayout(job, C::kScanners);
  const Grid grid{dim3(job.work.sequence_count * g.value_heads *
                           CeilDiv(g.value_dim, layout.scanners * kTileSize),
                       job.cuts.count),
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
