// Softmax attention in float32 on the tensor cores, at dims up to 256, on any GPU. For each step:
//
//   S = Q K'      P = exp(factor (S - max))      O = decay O + P V
//
// A thread block takes a tile of one slice, and each of its four warps 16 rows. A step is a block
// of keys, or less beyond dim 64. The values arrive while S is computed, and the next keys
// while O is.

#include "kernels/cuda/kernels.h"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/softmax/epilogue.cuh"
#include "kernels/cuda/softmax/float32/matrix.cuh"
#include "kernels/cuda/softmax/float32/shapes.h"
#include "kernels/cuda/softmax/fragment_modifiers.cuh"

namespace attnd::cuda {
namespace float32 {
namespace {

template <int kDim>
struct Shared {
  static constexpr int kKeys = kPageTokens * 64 / kDim;  // In a step.

  Matrix<softmax::kSliceRows, kDim> q;
  Matrix<kKeys, kDim> k;
  Matrix<kKeys, kDim> v;
  // These would take up registers.
  softmax::Tile tile;
  softmax::Sequence sequence;
};

template <int kDim, bool kModifies>
class Attender {
 public:
  __device__ Attender(const softmax::Work& work, Shared<kDim>& shared)
      : work_(work),
        g_(work.geometry),
        shared_(shared),
        first_row_(ptx::WarpIndex() * kSide),
        kv_head_(shared.tile.head / g_.group()) {}

  __device__ void Run() {
    shared_.q.Fetch(g_.key_dim, [&](int row) {
      const softmax::Row place = work_.RowOf(shared_.sequence, shared_.tile, row);
      return place.real ? work_.Queries(shared_.sequence, place.head, place.query).first : nullptr;
    });
    if constexpr (kModifies) modifiers_.Begin(work_, shared_.sequence, {RowAt(0), RowAt(1)});
    const softmax::BlockRun visits = work_.VisitsOf(shared_.tile);
    const int end = visits.end * kStepsInBlock;
    Step step = StepAt(visits.start * kStepsInBlock, end);
    Fetch(step, /*values=*/false);
#pragma unroll 1
    for (int index = visits.start * kStepsInBlock; index < end; ++index) {
      const Step next = StepAt(index + 1, end);
      Attend(step, next);
      step = next;
    }
    ptx::WaitCopies();
    if constexpr (kModifies) QueryModifiers::Rescale(work_, out_);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      WriteTileRow<float, true>(work_, shared_.sequence, shared_.tile, RowAt(row), out_, row,
                                softmax_.ScaleOf(row));
    }
  }

 private:
  static constexpr int kKeys = Shared<kDim>::kKeys;
  static constexpr int kStepsInBlock = kPageTokens / kKeys;
  using Scores = float[kKeys / 2];

  struct Step {
    softmax::Visit visit{0};  // Nobody sees one past the last.
    int first_slot = 0;

    __device__ int first_key() const { return visit.block() * kPageTokens + first_slot; }
  };

  __device__ Step StepAt(int index, int end) const {
    if (index >= end) return {};
    return {work_.VisitAt(shared_.tile, index / kStepsInBlock), index % kStepsInBlock * kKeys};
  }

  // One of this thread's two rows.
  __device__ softmax::Row RowAt(int row) const {
    return work_.RowOf(shared_.sequence, shared_.tile, first_row_ + PlaceOfSum(2 * row).row);
  }

  // Slots that hold no key become zeros, since a weight of zero does not stop a NaN.
  __device__ void Fetch(const Step& step, bool values) {
    if (step.visit.seen()) {
      const softmax::Sequence& sequence = shared_.sequence;
      const int key = step.visit.block() * kPageTokens;
      const softmax::Rows rows = values ? work_.store.Values(g_, sequence, kv_head_, key)
                                        : work_.store.Keys(g_, sequence, kv_head_, key);
      (values ? shared_.v : shared_.k)
          .Fetch({rows[step.first_slot], rows.stride},
                 work_.pattern.Filled(sequence, step.visit.block()) >> step.first_slot,
                 values ? g_.value_dim : g_.key_dim);
    }
    ptx::CommitCopies();
  }

  // Each barrier says both that one buffer is full and that the other is free.
  __device__ void Attend(const Step& step, const Step& next) {
    const bool works = work_.RowOf(shared_.sequence, shared_.tile, first_row_).real;
    ptx::WaitCopies();
    __syncthreads();
    Fetch(step, /*values=*/true);
    Scores scores;
    if (works) MultiplyRows(scores, shared_.q, first_row_, shared_.k, g_.key_dim);

    ptx::WaitCopies();
    __syncthreads();
    Fetch(next, /*values=*/false);
    if (!works) return;
    if (kModifies || !step.visit.WholeFor(0) || work_.logits.reshaped) [[unlikely]]
      Adjust(step, scores);
    softmax_.Weigh(scores, out_, work_.logits.factor);
    if constexpr (kModifies) modifiers_.template Drop<kKeys / 2>(work_, step.first_key(), scores);
    AddWeightedRows(out_, scores, shared_.v, 0, g_.value_dim);
  }

  __device__ void Adjust(const Step& step, Scores& scores) const {
    // Each lane asks the policy about one of its two rows.
    const softmax::Row own = RowAt(ptx::LaneIndex() % 2);
    const softmax::KeyMask asked =
        own.real ? work_.pattern.Visible(shared_.sequence, own.head, own.query, step.visit.block())
                 : 0;
    softmax::KeyMask visible[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      visible[row] = __shfl_sync(ptx::kAllLanes, asked, row, kQuadLanes) >>
                     (step.first_slot + PlaceOfSum(0).column);
    }
    if (work_.logits.reshaped) {
#pragma unroll
      for (float& score : scores) score = work_.logits.Reshape(score);
    }
    if constexpr (kModifies)
      modifiers_.template AddTerms<kKeys / 2>(work_, step.first_key(), scores);
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i) {
      if ((visible[RowOfElement(i)] >> (i / 4 * 8 + i % 2) & 1) == 0) scores[i] = -INFINITY;
    }
  }

  const softmax::Work& work_;
  const Geometry& g_;
  Shared<kDim>& shared_;
  const int first_row_;
  const int kv_head_;

  OnlineSoftmax softmax_;
  QueryModifiers modifiers_;
  float out_[kDim / 2] = {};
};

template <int kDim, bool kModifies>
__global__ void __launch_bounds__(kThreads, kDim == 256 ? 2 : 3)
    AttendKernel(const __grid_constant__ softmax::Work work) {
  extern __shared__ __align__(128) std::byte memory[];
  auto& shared = *reinterpret_cast<Shared<kDim>*>(memory);
  if (threadIdx.x == 0) {
    shared.tile = work.TileAt(blockIdx.x);
    shared.sequence = work.sequences[shared.tile.sequence];
  }
  AwaitEarlierKernels();
  __syncthreads();
  Attender<kDim, kModifies>(work, shared).Run();
}

template <int kDim>
cudaError_t LaunchDim(const softmax::Work& work, Chain& chain) {
  static_assert(sizeof(Shared<kDim>) <= kPortableSharedBytes, "Some GPUs have no more.");
  return Launch(chain, work.modifiers.any() ? AttendKernel<kDim, true> : AttendKernel<kDim, false>,
                Grid{dim3(work.tile_count), kThreads, sizeof(Shared<kDim>)}, work);
}

}  // namespace
}  // namespace float32

cudaError_t AttendFloat32(const softmax::Work& work, Chain& chain) {
  return float32::WithDim(work.geometry,
                          [&](auto dim) { return float32::LaunchDim<dim()>(work, chain); });
}

}  // namespace attnd::cuda
