// Softmax attention on Hopper, for bf16 and fp16 at dims 64, 128 and 256. For each step of keys:
//
//   S = Q K'      P = exp(factor (S - max))      O = decay O + P V
//
// The kernel is persistent, with one thread block on each multiprocessor. A tile is one to three
// slices of 64 rows, and a step is one or two blocks of 64 keys; shapes.h has the table.
//
//   warp 0         the loader     looks up blocks, and brings keys and values by TMA
//   warp 1         the scheduler  claims tiles, and brings their queries
//   warps 4 and up the consumers  a warpgroup for each slice: wgmma, softmax, and the output
//
// They meet only at rings of barriers in shared memory, so loads run ahead across tiles. The
// operator is run-time data: the loader asks its policy for blocks, and consumers for the masks at
// the edges.

#include "kernels/cuda/kernels.h"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/softmax/hopper/consumer.cuh"
#include "kernels/cuda/softmax/hopper/producers.cuh"

namespace attnd::cuda {
namespace hopper {
namespace {

// Two or three consumers need registers that the producers' warpgroup gives up.
template <typename C>
constexpr int kProducerRegisters = C::kSlices == 2 ? 40 : 32;
template <typename C>
constexpr int kConsumerRegisters = C::kSlices == 2 ? 232 : 160;

template <typename C>
__global__ void __launch_bounds__(C::kThreads, 1)
    AttendKernel(const __grid_constant__ Parameters parameters) {
  extern __shared__ Panel memory[];
  Shared<C>& shared = *static_cast<Shared<C>*>(ptx::KeepInRegister(memory));
  if (threadIdx.x == 0) {
    ptx::PrefetchMap(parameters.maps.q);
    ptx::PrefetchMap(parameters.maps.k);
    ptx::PrefetchMap(parameters.maps.v);
    shared.InitBarriers();
    ptx::FenceAsyncProxy();
  }
  __syncthreads();
  AwaitEarlierKernels();

  const int warp = ptx::WarpIndex();
  if (warp < ptx::kWarpgroupWarps) {
    if constexpr (C::kSlices > 1) ptx::ShrinkRegisters<kProducerRegisters<C>>();
    if (warp == 0) Loader<C>(parameters, shared).Run();
    if (warp == 1 && ptx::ElectOne()) Schedule(parameters, shared);
  } else {
    if constexpr (C::kSlices > 1) ptx::GrowRegisters<kConsumerRegisters<C>>();
    Consumer<C>(parameters.work, shared, warp / ptx::kWarpgroupWarps - 1).Run();
  }
}

template <typename C>
cudaError_t LaunchConfig(const Parameters& parameters, Chain& chain) {
  static_assert(sizeof(Shared<C>) <= 227 << 10, "This shape does not fit in shared memory.");
  const softmax::Work& work = parameters.work;
  const Grid grid{dim3(std::min(work.tile_count, work.tiling.workers)), C::kThreads,
                  sizeof(Shared<C>)};
  return Launch(chain, AttendKernel<C>, grid, parameters);
}

template <typename T, int kDim>
cudaError_t LaunchDim(const Parameters& parameters, Chain& chain) {
  const softmax::Work& work = parameters.work;
  switch (FormOf(work.geometry, work.pattern, work.most_queries)) {
    case Form::kWide:
      return LaunchConfig<Config<T, kDim, Form::kWide>>(parameters, chain);
    case Form::kPaired:  // At dim 256 the two shapes are the same.
      return LaunchConfig<Config<T, kDim, kDim == 256 ? Form::kWide : Form::kPaired>>(parameters,
                                                                                      chain);
    case Form::kSparse:
      return LaunchConfig<Config<T, kDim, Form::kSparse>>(parameters, chain);
    case Form::kDecode:
      return LaunchConfig<Config<T, kDim, Form::kDecode>>(parameters, chain);
  }
  return cudaErrorInvalidValue;
}

}  // namespace
}  // namespace hopper

cudaError_t AttendHopper(const softmax::Work& work, int32_t* tiles_claimed, Chain& chain) {
  hopper::Parameters parameters{.work = work, .tiles_claimed = tiles_claimed};
  if (const cudaError_t error = hopper::MakeTensorMaps(work, parameters.maps)) return error;
  return WithTunedShape(work.geometry.dtype, work.geometry.key_dim, [&]<typename T>(T, auto dim) {
    return hopper::LaunchDim<T, dim()>(parameters, chain);
  });
}

}  // namespace attnd::cuda
