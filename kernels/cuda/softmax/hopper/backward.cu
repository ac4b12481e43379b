// The backward main loop on Hopper, for bf16 and fp16 at dims up to 256.
// kernels/plan/softmax/backward_work.h has its duties. For each step, and each block that it sees:
//
//   S' = K Q'      dP' = V dO'      dV += P' dO      dK += dS' Q      and then, once, dQ = dS K
//
// The kernel is persistent, with one thread block on each multiprocessor. A tile is two blocks of
// 64 keys, whose dK and dV stay in registers, and a step is a slice of 64 queries in one head.
//
//   warp 0         the loader     looks up slices, and brings Q, dO and their statistics by TMA
//   warp 1         the scheduler  claims tiles, and brings their K and V
//   warp 2         the adder      adds each step's dQ to the sums in L2, by TMA
//   warp 3                        a second adder, if tiles take turns at the sums
//   warps 4 to 11  the consumers  a warpgroup for each block
//
// The warpgroups take turns at dQ, which keeps them out of step: one's products run during the
// other's exponentials. A slice that sees both blocks is loaded and added once. One that sees a
// single block is that warpgroup's alone, and the other goes on to its own next step.
//
// At dim 192 there is no room for the adder, and the consumers add dQ themselves. At dim 256 a
// tile is one block: see backward_wide_consumer.cuh.

#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/softmax/hopper/backward_consumer.cuh"
#include "kernels/cuda/softmax/hopper/backward_producers.cuh"
#include "kernels/cuda/softmax/hopper/backward_wide_consumer.cuh"

namespace attnd::cuda {
namespace hopper::backward {
namespace {

constexpr int kThreads = (kConsumers + 1) * ptx::kWarpgroupThreads;
// At dim 192 the consumers need all that there are, and the producers spill a few.
template <typename Shared>
constexpr int kProducerRegisters = Shared::kKeyDim == 192 ? 24 : 40;
template <typename Shared>
constexpr int kConsumerRegisters = Shared::kKeyDim == 192 ? 240 : 232;

template <typename T, typename Shared>
__global__ void __launch_bounds__(kThreads, 1)
    BackwardKernel(const __grid_constant__ Parameters parameters) {
  extern __shared__ Panel memory[];
  Shared& shared = *static_cast<Shared*>(ptx::KeepInRegister(memory));
  const int adders = !Shared::kHasAdder ? 0 : parameters.work.turns == nullptr ? 1 : 2;
  if (threadIdx.x == 0) {
    ptx::PrefetchMap(parameters.maps.q);
    ptx::PrefetchMap(parameters.maps.k);
    ptx::PrefetchMap(parameters.maps.v);
    ptx::PrefetchMap(parameters.d_out);
    shared.InitBarriers(adders);
    ptx::FenceAsyncProxy();
  }
  __syncthreads();
  AwaitEarlierKernels();

  const int warp = ptx::WarpIndex();
  if (warp < ptx::kWarpgroupWarps) {
    ptx::ShrinkRegisters<kProducerRegisters<Shared>>();
    if (warp == 0) Loader<Shared>(parameters, shared).Run();
    if (warp == 1 && ptx::ElectOne()) Schedule(parameters, shared);
    if constexpr (Shared::kHasAdder) {
      if (warp >= 2 && warp < 2 + adders) AddToSums(parameters.work, shared, warp - 2);
    }
  } else {
    ptx::GrowRegisters<kConsumerRegisters<Shared>>();
    const int consumer = warp / ptx::kWarpgroupWarps - 1;
    if constexpr (Shared::kBlocks == kConsumers) {
      Consumer<T, Shared>(parameters.work, shared, consumer).Run();
    } else if (consumer == 0) {
      WideConsumer<T, Shared, true>(parameters.work, shared).Run();
    } else {
      WideConsumer<T, Shared, false>(parameters.work, shared).Run();
    }
  }
}

template <typename T, typename Shared>
cudaError_t LaunchShape(const Parameters& parameters, Chain& chain) {
  static_assert(sizeof(Shared) <= 227 << 10, "The stages do not fit in shared memory.");
  const softmax::BackwardWork& work = parameters.work;
  const Grid grid{dim3(std::min(work.forward.tile_count, work.forward.tiling.workers)), kThreads,
                  sizeof(Shared)};
  return Launch(chain, BackwardKernel<T, Shared>, grid, parameters);
}

template <typename T>
cudaError_t LaunchType(const Parameters& parameters, Chain& chain) {
  const int dim = BackwardDims(parameters.work.forward).key;
  if (parameters.work.forward.modifiers.any()) {
    return dim == 64 ? LaunchShape<T, Shared<64, 64, true>>(parameters, chain)
                     : LaunchShape<T, Shared<128, 128, true>>(parameters, chain);
  }
  if (dim == 64) return LaunchShape<T, Shared<64, 64>>(parameters, chain);
  if (dim == 96) return LaunchShape<T, Shared<96, 96>>(parameters, chain);
  if (dim == 128) return LaunchShape<T, Shared<128, 128>>(parameters, chain);
  if (dim == 192) return LaunchShape<T, Shared<192, 128>>(parameters, chain);
  return LaunchShape<T, Shared<256, 256>>(parameters, chain);
}

}  // namespace
}  // namespace hopper::backward

cudaError_t BackwardHopper(const softmax::BackwardWork& work, BackwardCounters* counters,
                           Chain& chain) {
  hopper::backward::Parameters parameters{.work = work, .counters = counters};
  if (const cudaError_t error = hopper::MakeTensorMaps(work, parameters.maps, parameters.d_out)) {
    return error;
  }
  return WithTunedElement(work.forward.geometry.dtype, [&]<typename T>(T) {
    return hopper::backward::LaunchType<T>(parameters, chain);
  });
}

}  // namespace attnd::cuda
