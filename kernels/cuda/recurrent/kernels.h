// The kernels of scans, as the host sees them. Each function queues its work on the chain's stream,
// and all the pointers in its arguments are to device memory.

#ifndef ATTND_KERNELS_CUDA_RECURRENT_KERNELS_H_
#define ATTND_KERNELS_CUDA_RECURRENT_KERNELS_H_

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>

#include "kernels/cuda/chain.h"
#include "kernels/plan/recurrent/work.h"

namespace attnd::cuda {

// A work has from one to this many sequences, so that a grid can give each head of each of them
// several thread blocks.
inline constexpr int32_t kMostScanSequences = 1 << 16;

cudaError_t ScanPlain(const recurrent::Work& work, Chain& chain);
// Every sequence has one token.
cudaError_t ScanToken(const recurrent::Work& work, Chain& chain);

// The workspace of a whole call to the plain backward kernel, and what its layout depends on.
struct PlainScanRoom {
  int32_t tokens = 0;
  int32_t sequences = 0;
  int32_t multiprocessors = 0;
  std::byte* workspace = nullptr;
};

int64_t PlainScanWorkspaceBytes(const recurrent::Work& work, const PlainScanRoom& room);
// The first and the last of these run once for the call, and read no sequences.
cudaError_t BeginBackwardPlain(const recurrent::Work& work, const PlainScanRoom& room,
                               Chain& chain);
cudaError_t BackwardPlain(const recurrent::Work& work, const PlainScanRoom& room, Chain& chain);
cudaError_t FinishBackwardPlain(const recurrent::Work& work, const PlainScanRoom& room,
                                Chain& chain);

}  // namespace attnd::cuda

#endif  // ATTND_KERNELS_CUDA_RECURRENT_KERNELS_H_
