// What the warps of the Hopper backward kernel share: its parameters and shared memory.

#ifndef ATTND_KERNELS_CUDA_SOFTMAX_HOPPER_BACKWARD_SHARED_CUH_
#define ATTND_KERNELS_CUDA_SOFTMAX_HOPPER_BACKWARD_SHARED_CUH_

#include "kernels/cuda/softmax/backward_kernels.h"
#include "kernels/cuda/softmax/hopper/shared.cuh"
#include "kernels/softmax/backward_work.h"

namespace attnd::cuda::hopper::backward {

inline constexpr int kBlocks = kBackwardKeyBlocks;  // Each has a warpgroup.
inline constexpr int kComputingWarps = kBlocks * ptx::kWarpgroupWarps;

struct Parameters {
  TensorMaps maps;
  CUtensorMap d_out;
  softmax::BackwardWork work;
  BackwardCounters* counters;
};

// A tile, from the scheduler to everyone else.
struct Job {
  softmax::KeyTile tile;
  softmax::Sequence sequence;
  bool none_left;
};

// A step, from the loader to everyone else. A tile that nobody sees has one, with no rows.
struct alignas(16) Step {
  float* sums;  // Of the slice's first query.
  softmax::SliceVisit visit;
  uint32_t head : 16;
  uint32_t rows : 8;
  uint32_t owner : 1;  // The warpgroup that computes the step's d_q. Its block is seen.
  uint32_t is_last : 1;
};

// All that one step needs.
template <int kDim>
struct Stage {
  struct Inputs {
    Panel q[kDim / kPanelDims];
    Panel d_out[kDim / kPanelDims];
  };
  // The result takes the place of the inputs.
  union {
    Inputs in;
    float d_q[softmax::kSliceRows][kDim];
  };
  Panel d_scores[kBlocks];  // [queries, keys]
};

template <int kDim>
struct Shared {
  static constexpr int kPanels = kDim / kPanelDims;
  static constexpr int kStages = kDim == 64 ? 5 : 3;

  Panel k[kBlocks][kPanels];
  Panel v[kBlocks][kPanels];
  Stage<kDim> stages[kStages];
  Panel outgoing[kBlocks];  // dK and dV pass through here, to leave in whole lines.
  softmax::Statistics statistics[kStages];
  Step steps[kStages];
  JobQueue<Job> jobs;

  ptx::Ring<1> key_ring;
  ptx::Ring<kStages> step_ring;
  // Between a stage's being full and its being empty, each of these passes once.
  ptx::Barrier scored[kStages];  // Its d_scores are written.
  ptx::Barrier spent[kStages];   // Its inputs are no longer read.
  ptx::Barrier summed[kStages];  // Its d_q is written.

  __device__ void InitBarriers() {
    jobs.Init(kComputingWarps + 2);
    key_ring.Init(kComputingWarps);
    step_ring.Init(kComputingWarps + 1);
    for (int stage = 0; stage < kStages; ++stage) {
      scored[stage].Init(kComputingWarps);
      spent[stage].Init(kComputingWarps);
      summed[stage].Init(ptx::kWarpgroupWarps);
    }
  }
};

}  // namespace attnd::cuda::hopper::backward

#endif  // ATTND_KERNELS_CUDA_SOFTMAX_HOPPER_BACKWARD_SHARED_CUH_
