// What the warps of the Hopper backward kernel share: its parameters and shared memory.

#ifndef ATTND_KERNELS_CUDA_SOFTMAX_HOPPER_BACKWARD_SHARED_CUH_
#define ATTND_KERNELS_CUDA_SOFTMAX_HOPPER_BACKWARD_SHARED_CUH_

#include "kernels/cuda/softmax/backward_kernels.h"
#include "kernels/cuda/softmax/hopper/shared.cuh"
#include "kernels/plan/softmax/backward_work.h"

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

// A slice in one head.
struct HeadVisit {
  softmax::SliceVisit visit;
  int32_t head;
};

// A warpgroup's weights in fp32, each thread's in a column of its own.
using ParkedWeights =
    float4[kPageTokens * softmax::kSliceRows / 4 / ptx::kWarpgroupThreads][ptx::kWarpgroupThreads];

template <int kPaddedKeyDim, int kPaddedValueDim, bool kHasModifiers = false>
struct Shared {
  static constexpr bool kModifies = kHasModifiers;
  static constexpr int kKeyDim = kPaddedKeyDim;
  static constexpr int kValueDim = kPaddedValueDim;
  static constexpr int kBlocks = BackwardKeyBlocks({kKeyDim, kValueDim});
  static constexpr bool kHasAdder = HasAdder({kKeyDim, kValueDim});
  static constexpr int kSummingWarps = kComputingWarps / kBlocks;  // Those that give a step's d_q.
  static constexpr int kStages = kKeyDim == 64 ? 4 : kKeyDim <= 128 ? 3 : 2;
  static constexpr int kKeyStages = kKeyDim == 64 ? 2 : 1;
  using KeyPanels = Panel[CeilDiv(kKeyDim, kPanelDims)];
  using ValuePanels = Panel[CeilDiv(kValueDim, kPanelDims)];

  struct Keys {
    KeyPanels k[kBlocks];
    ValuePanels v[kBlocks];
  };

  struct Inputs {
    KeyPanels q;
    ValuePanels d_out;
  };

  // All that one step needs.
  struct Stage {
    // For the adder, the result takes the place of the inputs. Its rows are as long as the sums'.
    union {
      Inputs in;
      float d_q[kHasAdder ? softmax::kSliceRows * kKeyDim : 1];
    };
    Panel d_scores[kBlocks];  // [queries, keys]
  };

  Keys keys[kKeyStages];
  Stage stages[kStages];
  union {
    // Up to dim 128, dK and dV pass through here, to leave in whole lines.
    Panel outgoing[kConsumers];
    ParkedWeights weights[kHasAdder ? 1 : kBlocks];  // Beyond it, the registers don't hold these.
    KeyBias bias[kComputingWarps];  // Each warp's is in the same place as its rows of `outgoing`.
  };
  softmax::Statistics statistics[kStages];
  Step steps[kStages];
  HeadVisit next[kStages];  // With modifiers: what follows each step in its tile, if anything.
  JobQueue<Job> jobs;

  ptx::Ring<kKeyStages> key_ring;
  ptx::Ring<kStages> step_ring;
  // Between a stage's being full and its being empty, each of these that is used passes once.
  ptx::Barrier scored[kStages];  // Its d_scores are written.
  ptx::Barrier spent[kStages];   // Its inputs are no longer read.
  ptx::Barrier summed[kStages];  // Its d_q is written.

  __device__ void InitBarriers(int adders) {
    jobs.Init(kComputingWarps + 1 + adders);
    key_ring.Init(kComputingWarps);
    step_ring.Init(kComputingWarps + adders);
    for (int stage = 0; stage < kStages; ++stage) {
      scored[stage].Init(kComputingWarps);
      spent[stage].Init(kComputingWarps);
      summed[stage].Init(kSummingWarps);
    }
  }
};

}  // namespace attnd::cuda::hopper::backward

#endif  // ATTND_KERNELS_CUDA_SOFTMAX_HOPPER_BACKWARD_SHARED_CUH_
