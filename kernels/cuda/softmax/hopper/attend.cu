// Softmax attention on Hopper, for bf16 and fp16 at dims up to 256. For each step of keys:
//
//   S = Q K'      P = exp(factor (S - max))      O = decay O + P V
//
// The kernel is persistent, with one or two thread blocks on each multiprocessor. A tile is one to
// three slices of 64 rows, and a step is one or two blocks of 64 keys; shapes.h has the table.
//
//   warp 0         the loader     looks up blocks, and brings keys and values by TMA
//   warp 1         the scheduler  claims tiles, and brings their queries
//   warp 2         the writer     in decode, stores a step's new keys and values in their pages
//   warps 4 and up the consumers  a warpgroup for each slice: wgmma, softmax, and the output
//   the last four  the wideners   in one form, turn the blocks of int8 pages into bfloat16
//
// They meet only at rings of barriers in shared memory, so loads run ahead across tiles. The
// operator is run-time data: the loader asks its policy for blocks, and consumers for the masks at
// the edges.

#include "kernels/cuda/kernels.h"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/softmax/hopper/consumer.cuh"
#include "kernels/cuda/softmax/hopper/producers.cuh"
#include "kernels/cuda/softmax/hopper/widening.cuh"

namespace attnd::cuda {
namespace hopper {
namespace {

// Consumers need registers that the producers' warpgroup gives up, unless there is but one of each.
template <typename C>
constexpr int kRegistersAtStart = (64 << 10) / (C::kResident * C::kThreads) / 8 * 8;
template <typename C>
constexpr bool kTradesRegisters = kRegistersAtStart<C> < 256;
template <typename C>
constexpr int kProducerRegisters = (C::kSlices * C::kResident) <= 2 ? 40 : 32;
constexpr int kWidenerRegisters = 72;
template <typename C>
constexpr int kConsumerRegisters = (kRegistersAtStart<C> * C::kThreads / ptx::kWarpgroupThreads -
                                    kProducerRegisters<C> - C::kHasWideners * kWidenerRegisters) /
                                   C::kSlices / 8 * 8;

template <typename C>
__global__ void __launch_bounds__(C::kThreads, C::kResident)
    AttendKernel(const __grid_constant__ Parameters parameters,
                 const __grid_constant__ FewPages<C::kDecodes> few) {
  extern __shared__ Panel memory[];
  Shared<C>& shared = *static_cast<Shared<C>*>(ptx::KeepInRegister(memory));
  if constexpr (C::kDecodes) PrefetchTables(parameters.work);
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
    if constexpr (kTradesRegisters<C>) ptx::ShrinkRegisters<kProducerRegisters<C>>();
    softmax::KeyStore store = parameters.work.store;
    if (C::kDecodes && store.page_count <= few.kMost) store.pages = few.pages;
    if (warp == 0) Loader<C>(parameters, store, shared).Run();
    if (warp == 1 && ptx::ElectOne()) Schedule(parameters, shared);
    if constexpr (C::kDecodes) {
      if (warp == 2) StoreNewKeys(parameters.work, store, shared);
    }
  } else if (C::kHasWideners && warp >= (1 + C::kSlices) * ptx::kWarpgroupWarps) {
    if constexpr (C::kHasWideners) {
      ptx::ShrinkRegisters<kWidenerRegisters>();
      WidenAll(shared);
    }
  } else {
    if constexpr (kTradesRegisters<C>) ptx::GrowRegisters<kConsumerRegisters<C>>();
    Consumer<C>(parameters, shared, warp / ptx::kWarpgroupWarps - 1).Run();
  }
}

template <typename C>
cudaError_t LaunchConfig(const Parameters& parameters, const uint32_t* pages, Chain& chain) {
  static_assert(sizeof(Shared<C>) <= (228 / C::kResident - 1) << 10,
                "This shape does not fit in shared memory.");
  const softmax::Work& work = parameters.work;
  const Grid grid{dim3(std::min(work.tile_count, work.tiling.workers * C::kResident)), C::kThreads,
                  sizeof(Shared<C>)};
  FewPages<C::kDecodes> few{};
  if (work.store.page_count <= few.kMost) std::copy_n(pages, work.store.page_count, few.pages);
  return Launch(chain, AttendKernel<C>, grid, parameters, few);
}

template <typename T, Form kForm>
cudaError_t LaunchForm(const Parameters& parameters, const uint32_t* pages, Chain& chain) {
  const int dim = DimsOf(parameters.work.geometry, kForm).key;
  if (dim == 64) return LaunchConfig<Config<T, 64, 64, kForm>>(parameters, pages, chain);
  if (dim == 128) return LaunchConfig<Config<T, 128, 128, kForm>>(parameters, pages, chain);
  // Beyond dim 128 the wide and paired shapes are the same.
  constexpr Form kBeyond = HasExactDims(kForm) ? Form::kWide : kForm;
  if constexpr (HasExactDims(kForm)) {
    if (dim == 96) return LaunchConfig<Config<T, 96, 96, kForm>>(parameters, pages, chain);
    if (dim == 192) return LaunchConfig<Config<T, 192, 128, kBeyond>>(parameters, pages, chain);
  }
  return LaunchConfig<Config<T, 256, 256, kBeyond>>(parameters, pages, chain);
}

template <Form kForm>
cudaError_t LaunchInt8(const Parameters& parameters, const uint32_t* pages, Chain& chain) {
  using T = __nv_bfloat16;
  const int dim = DimsOf(parameters.work.geometry, kForm).key;
  if (dim == 64) return LaunchConfig<Config<T, 64, 64, kForm, true>>(parameters, pages, chain);
  if (dim == 128) return LaunchConfig<Config<T, 128, 128, kForm, true>>(parameters, pages, chain);
  return LaunchConfig<Config<T, 256, 256, kForm, true>>(parameters, pages, chain);
}

template <typename T>
cudaError_t LaunchType(const Parameters& parameters, const uint32_t* pages, Chain& chain) {
  switch (static_cast<Form>(parameters.work.tiling.form)) {
    case Form::kWide:
      return LaunchForm<T, Form::kWide>(parameters, pages, chain);
    case Form::kPaired:
      return LaunchForm<T, Form::kPaired>(parameters, pages, chain);
    case Form::kSparse:
      return LaunchForm<T, Form::kSparse>(parameters, pages, chain);
    case Form::kDecode:
      return LaunchForm<T, Form::kDecode>(parameters, pages, chain);
    case Form::kModified:
      return parameters.work.geometry.larger_dim() <= 64
                 ? LaunchConfig<Config<T, 64, 64, Form::kModified>>(parameters, pages, chain)
                 : LaunchConfig<Config<T, 128, 128, Form::kModified>>(parameters, pages, chain);
  }
  return cudaErrorInvalidValue;
}

}  // namespace
}  // namespace hopper

cudaError_t AttendHopper(const softmax::Work& work, const uint32_t* pages,
                         hopper::Counters* counters, Chain& chain) {
  hopper::Parameters parameters{
      .work = work, .counters = counters, .merges = hopper::MergesItself(work)};
  if (const cudaError_t error = hopper::MakeTensorMaps(work, parameters.maps)) return error;
  if (work.geometry.is_int8()) {
    using enum hopper::Form;
    return work.tiling.form == static_cast<uint8_t>(kPaired)
               ? hopper::LaunchInt8<kPaired>(parameters, pages, chain)
               : hopper::LaunchInt8<kSparse>(parameters, pages, chain);
  }
  return WithTunedElement(work.geometry.dtype, [&]<typename T>(T) {
    return hopper::LaunchType<T>(parameters, pages, chain);
  });
}

}  // namespace attnd::cuda
