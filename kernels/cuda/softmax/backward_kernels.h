// The passes of a softmax backward launch, as the host sees them.
// kernels/plan/softmax/backward_work.h says what each does, and kernels/cuda/kernels.h how they are
// called.

#ifndef ATTND_KERNELS_CUDA_SOFTMAX_BACKWARD_KERNELS_H_
#define ATTND_KERNELS_CUDA_SOFTMAX_BACKWARD_KERNELS_H_

#include <cuda_runtime_api.h>

#include <cstdint>

#include "kernels/cuda/chain.h"
#include "kernels/plan/softmax/backward_work.h"

namespace attnd::cuda {

// What the thread blocks of a launch share. It starts as zeros.
struct BackwardCounters {
  uint32_t tiles_claimed = 0;
  uint32_t lap = 0;  // How far they are through their lists on average, out of 2^32.
  int32_t has_shifts = 0;
  uint32_t tiles_begun = 0;  // If tiles take turns.
};

// Before the main loop, and after any selection. The second is for a listed pattern that has tiles.
cudaError_t PrepareBackward(const softmax::BackwardWork& work, bool on_tensor_cores, Chain& chain);
cudaError_t ListSlices(const softmax::BackwardWork& work, Chain& chain);

// The main loops, for work that has tiles.
cudaError_t BackwardHopper(const softmax::BackwardWork& work, BackwardCounters* counters,
                           Chain& chain);
cudaError_t BackwardFloat32(const softmax::BackwardWork& work, Chain& chain);
cudaError_t BackwardPlain(const softmax::BackwardWork& work, Chain& chain);
cudaError_t BackwardPortable(const softmax::BackwardWork& work, Chain& chain);

// After it. The first is for work with a d_bias, and the second for work with merges.
cudaError_t AddBiasGradient(const softmax::BackwardWork& work, bool on_tensor_cores, Chain& chain);
cudaError_t MergeKeyTiles(const softmax::BackwardWork& work, Chain& chain);
cudaError_t FinishBackward(const softmax::BackwardWork& work, Chain& chain);

}  // namespace attnd::cuda

#endif  // ATTND_KERNELS_CUDA_SOFTMAX_BACKWARD_KERNELS_H_
