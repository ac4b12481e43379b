// The kernels behind Select, in kernels.h, that follow the steps on means.

#ifndef ATTND_KERNELS_CUDA_SELECT_SELECTORS_H_
#define ATTND_KERNELS_CUDA_SELECT_SELECTORS_H_

#include "kernels/cuda/chain.h"
#include "kernels/plan/softmax/work.h"

namespace attnd::cuda {

cudaError_t SelectFrames(const softmax::Work& work, Chain& chain);
cudaError_t PickChunks(const softmax::Work& work, Chain& chain);

}  // namespace attnd::cuda

#endif  // ATTND_KERNELS_CUDA_SELECT_SELECTORS_H_
