// What the warps of the Hopper backward kernel share: its parameters and shared memory.

#ifndef ATTND_KERNELS_CUDA_SOFTMAX_HOPPER_BACKWARD_SHARED_CUH_
#define ATTND_KERNELS_CUDA_SOFTMAX_HOPPER_BACKWARD_SHARED_CUH_

#include "kernels/cuda/softmax/backward_kernels.h"
#include "kernels/cuda/softmax/hopper/shared.cuh"
#include "kernels/softmax/backward_work.h"

namespace attnd::cuda::hopper::backward {

inline constexpr int kConsumers = 2;
inline constexpr int kComputingWarps = kConsumers * ptx::kWarpgroupWarps;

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

template <int kKeyDim, int kValueDim>
struct Inputs {
  Panel q[CeilDiv(kKeyDim, kPanelDims)];
  Panel d_out[CeilDiv(kValueDim, kPanelDims)];
};

template <int kKeyDim, int kValueDim>
struct Keys {
  static constexpr int kBlocks = BackwardKeyBlocks(kKeyDim);

  Panel k[kBlocks][CeilDiv(kKeyDim, kPanelDims)];
  Panel v[kBlocks][CeilDiv(kValueDim, kPanelDims)];
};

// All that one step needs, at a dim up to 128.
template <int kDim>
struct Stage {
  // The result takes the place of the inputs.
  union {
    Inputs<kDim, kDim> in;
    float d_q[softmax::kSliceRows * kDim];  // Its rows are as long as the sums'.
  };
  Panel d_scores[kConsumers];  // [queries, keys]
};

template <int kDim>
struct Shared {
  static constexpr int kKeyDim = kDim;
  static constexpr bool kHasAdder = true;
  static constexpr int kStages = kDim == 64 ? 4 : 3;
  static constexpr int kKeyStages = kDim == 64 ? 2 : 1;

  Keys<kDim, kDim> keys[kKeyStages];
  Stage<kDim> stages[kStages];
  Panel outgoing[kConsumers];  // dK and dV pass through here, to leave in whole lines.
  softmax::Statistics statistics[kStages];
  Step steps[kStages];
  JobQueue<Job> jobs;

  ptx::Ring<kKeyStages> key_ring;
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

// The same beyond dim 128, where there is no room to pass d_q through.
template <int kPaddedKeyDim, int kPaddedValueDim>
struct WideShared {
  static constexpr int kKeyDim = kPaddedKeyDim;
  static constexpr int kValueDim = kPaddedValueDim;
  static constexpr bool kHasAdder = false;
  static constexpr int kStages = kKeyDim == 256 ? 2 : 3;
  static constexpr int kKeyStages = 1;

  Keys<kKeyDim, kValueDim> keys[kKeyStages];
  struct {
    Inputs<kKeyDim, kValueDim> in;
  } stages[kStages];
  Panel d_scores;  // [queries, keys]
  // From each thread of one warpgroup to its twin in the other.
  float4 weights[kPageTokens * softmax::kSliceRows / 4 / ptx::kWarpgroupThreads]
                [ptx::kWarpgroupThreads];
  softmax::Statistics statistics[kStages];
  Step steps[kStages];
  JobQueue<Job> jobs;

  ptx::Ring<kKeyStages> key_ring;
  ptx::Ring<kStages> step_ring;

  __device__ void InitBarriers() {
    jobs.Init(kComputingWarps + 1);
    key_ring.Init(kComputingWarps);
    step_ring.Init(kComputingWarps);
  }
};

}  // namespace attnd::cuda::hopper::backward

#endif  // ATTND_KERNELS_CUDA_SOFTMAX_HOPPER_BACKWARD_SHARED_CUH_
