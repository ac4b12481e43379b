// Launches a backward main loop that is deterministic by rounds, as backward_work.h describes.

#ifndef ATTND_KERNELS_CUDA_SOFTMAX_ROUNDS_CUH_
#define ATTND_KERNELS_CUDA_SOFTMAX_ROUNDS_CUH_

#include "kernels/cuda/launch.cuh"
#include "kernels/plan/softmax/backward_work.h"

namespace attnd::cuda {

// Each thread block has so many `keys`, and returns at once unless they are IsInRound. Work that
// need not be deterministic is one round.
inline cudaError_t LaunchRounds(Chain& chain, void (*kernel)(softmax::BackwardWork),
                                const Grid& grid, softmax::BackwardWork work, int keys) {
  for (const int rounds = work.Rounds(keys); rounds > work.round; ++work.round) {
    if (const cudaError_t error = Launch(chain, kernel, grid, work)) return error;
  }
  return cudaSuccess;
}

}  // namespace attnd::cuda

#endif  // ATTND_KERNELS_CUDA_SOFTMAX_ROUNDS_CUH_
