// The CUDA kernels, as the host sees them. Each function queues its work on the chain's stream, and
// all the pointers in its arguments are to device memory.

#ifndef ATTND_KERNELS_CUDA_KERNELS_H_
#define ATTND_KERNELS_CUDA_KERNELS_H_

#include <cuda_runtime_api.h>

#include <cstdint>
#include <vector>

#include "kernels/cuda/chain.h"
#include "kernels/cuda/softmax/band/work.h"
#include "kernels/plan/softmax/means.h"
#include "kernels/plan/softmax/page_write.h"
#include "kernels/plan/softmax/work.h"

namespace attnd::cuda {
namespace hopper {
struct Counters;
}

// No two of the writes may overlap.
cudaError_t WritePages(const softmax::WriteSource& source, const softmax::PageWrite* writes,
                       int count, Chain& chain);

// The passes of a softmax launch, in order. The first is for work that `selects`, the second for a
// listed pattern, and the last for work with merges.
cudaError_t Select(const softmax::Work& work, Chain& chain);
cudaError_t ListBlocks(const softmax::Work& work, Chain& chain);
cudaError_t AttendPlain(const softmax::Work& work, Chain& chain);
// The work has a tiling from hopper::ChooseTiling. `pages` is the host's copy of its page table. No
// Merge follows if hopper::MergesItself. Over int8 pages the logits of both must make up for
// hopper::kInt8Shrinkage.
cudaError_t AttendHopper(const softmax::Work& work, const uint32_t* pages,
                         hopper::Counters* counters, Chain& chain);
// The work has a tiling from portable::ChooseTiling.
cudaError_t AttendPortable(const softmax::Work& work, Chain& chain);
// The work has a tiling from float32::ChooseTiling.
cudaError_t AttendFloat32(const softmax::Work& work, Chain& chain);
cudaError_t Merge(const softmax::Work& work, Chain& chain);
// In place of all that follows Select, for a tiling that `gathers`.
cudaError_t AttendGathered(const softmax::Work& work, Chain& chain);

// Narrow neighborhoods, each pass in one kernel.
cudaError_t AttendBand(const band::Work& work, Chain& chain);
cudaError_t BackwardBand(const band::Work& work, Chain& chain);

// Takes the steps for each of the work's sequences.
cudaError_t TakeSteps(const softmax::Work& work, const std::vector<softmax::MeansStep>& steps,
                      Chain& chain);

}  // namespace attnd::cuda

#endif  // ATTND_KERNELS_CUDA_KERNELS_H_
