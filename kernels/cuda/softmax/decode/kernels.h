// The decode kernels, as the host sees them. `pages` is the host's copy of the work's page table.

#ifndef ATTND_KERNELS_CUDA_SOFTMAX_DECODE_KERNELS_H_
#define ATTND_KERNELS_CUDA_SOFTMAX_DECODE_KERNELS_H_

#include <cuda_runtime_api.h>

#include <cstdint>

#include "kernels/cuda/chain.h"
#include "kernels/cuda/softmax/decode/shapes.h"

namespace attnd::cuda {

// The work has a tiling from decode::ChooseTiling. No Merge follows if decode::MergesItself.
cudaError_t AttendDecode(const softmax::Work& work, const uint32_t* pages,
                         hopper::Counters* counters, Chain& chain);
// The work has a tiling from decode::ChooseLatentTiling.
cudaError_t AttendLatent(const softmax::Work& work, const uint32_t* pages, Chain& chain);

}  // namespace attnd::cuda

#endif  // ATTND_KERNELS_CUDA_SOFTMAX_DECODE_KERNELS_H_
