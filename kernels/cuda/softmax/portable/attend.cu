// Softmax attention with mma.sync and cp.async, for bf16 and fp16 at dims up to 256. For each
// block of 64 keys:
//
//   S = Q K'      P = exp(factor (S - max))      O = decay O + P V
//
// A thread block takes one tile, of one or two slices; shapes.h chooses. Its four warps each
// compute a quarter of the rows, and all of them load. Shared memory holds the queries and one
// block: the values arrive while S is computed, and the next keys while O is.
//
// The operator is run-time data. Its blocks are looked up many at a time, a thread to each, and at
// an edge each lane asks the policy about one row.

#include "kernels/cuda/kernels.h"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/softmax/epilogue.cuh"
#include "kernels/cuda/softmax/fragment_modifiers.cuh"
#include "kernels/cuda/softmax/online_softmax.cuh"
#include "kernels/cuda/softmax/portable/matrix.cuh"
#include "kernels/cuda/softmax/portable/shapes.h"
#include "kernels/cuda/softmax/portable/widening.cuh"

namespace attnd::cuda {
namespace portable {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * ptx::kWarpThreads;
constexpr int kStepsLookedUp = 48;

struct alignas(16) Step {
  const std::byte* keys;
  const std::byte* values;
  softmax::KeyMask filled;
  softmax::Visit visit;
};

template <int kDim, int kSlices>
struct Shared {
  Matrix<kSlices * softmax::kSliceRows, kDim> q;
  Matrix<kPageTokens, kDim> k;
  Matrix<kPageTokens, kDim> v;
  Step steps[kStepsLookedUp];
  // These would take up registers.
  softmax::Tile tile;
  softmax::Sequence sequence;
  softmax::BlockRun visits;  // Those yet to be looked up.
  int32_t kv_head;
  int32_t key_stride;
  int32_t value_stride;
  softmax::Row rows[kSlices * softmax::kSliceRows];
};

// Rows are padded to kDim columns in shared memory, of which the products take the first kUsed.
template <typename T, int kDim, bool kExact, int kSlices, int kUsed, bool kModifies, bool kInt8>
class Attender {
 public:
  __device__ Attender(const softmax::Work& work, Shared<kDim, kSlices>& shared)
      : work_(work), shared_(shared), first_row_(ptx::WarpIndex() * kWarpRows) {}

  __device__ void Run() {
    FetchQueries();
    if constexpr (kInt8) ptx::CommitCopies();
    Clear(out_);
    if constexpr (kModifies) {
      modifiers_.Begin(work_, shared_.sequence, {RowAt(RowIn(0, 0)), RowAt(RowIn(0, 1))});
    }
    while (const int count = LookUp()) {
      FetchKeys(shared_.steps[0]);
#pragma unroll 1
      for (int index = 0; index < count; ++index) Attend(index, count);
    }
    ptx::WaitCopies();
    if constexpr (kModifies) QueryModifiers::Rescale(work_, out_[0]);
    Finish();
  }

 private:
  static constexpr int kBands = kSlices;
  static constexpr int kWarpRows = kBands * kSide;
  static_assert(!kModifies || kBands == 1, "The registers hold the modifiers of one band.");

  __device__ int key_dim() const { return Dims<kDim, kExact>::Key(work_.geometry); }
  __device__ int value_dim() const { return Dims<kDim, kExact>::Value(work_.geometry); }

  __device__ const softmax::Row& RowAt(int row) const { return shared_.rows[first_row_ + row]; }

  // Which of the warp's rows is one of this thread's two in a band.
  __device__ static int RowIn(int band, int row) { return band * kSide + PlaceOfSum(2 * row).row; }

  __device__ void FetchQueries() {
    constexpr int kRowCopies = kDim / kCopyElements;
    const int column = ptx::LaneIndex() % kRowCopies * kCopyElements;
    const std::byte* first = work_.Queries(shared_.sequence, 0, 0).first;
    const Strides& strides = work_.q_strides;
#pragma unroll 1
    for (int row = ptx::LaneIndex() / kRowCopies; row < kWarpRows;
         row += ptx::kWarpThreads / kRowCopies) {
      const std::byte* query =
          first + RowAt(row).query * int64_t{strides.token} + RowAt(row).head * strides.head;
      const int row_bytes = key_dim() * sizeof(T);
      ptx::CopyFromRow(shared_.q.Address(first_row_, column, {row, 0}), query, column * sizeof(T),
                       row_bytes, RowAt(row).real);
    }
  }

  // Fills `steps`, and returns how many there are.
  __device__ int LookUp() {
    __syncthreads();
    const int first = shared_.visits.start;
    const int count = min(kStepsLookedUp, shared_.visits.size());
    if (threadIdx.x < count) {
      const softmax::Sequence& sequence = shared_.sequence;
      const Geometry& g = work_.geometry;
      const softmax::Visit visit = work_.VisitAt(shared_.tile, first + threadIdx.x);
      const int head = shared_.kv_head;
      const int key = visit.block() * kPageTokens;
      const softmax::Rows keys = work_.store.Keys(g, sequence, head, key);
      const softmax::Rows values = work_.store.Values(g, sequence, head, key);
      shared_.steps[threadIdx.x] = {keys.first, values.first,
                                    work_.pattern.Filled(sequence, visit.block()), visit};
      if (threadIdx.x == 0) {
        shared_.key_stride = static_cast<int32_t>(keys.stride);
        shared_.value_stride = static_cast<int32_t>(values.stride);
      }
    }
    __syncthreads();
    if (threadIdx.x == 0) shared_.visits.start = first + count;
    return count;
  }

  __device__ void FetchKeys(const Step& step) {
    if constexpr (kInt8) {
      const Geometry& g = work_.geometry;
      const std::byte* page = step.keys - g.PageKeys(shared_.kv_head);
      return FetchWidened<kThreads>(shared_.k, step.keys, page + g.PageKeyScales(shared_.kv_head),
                                    step.filled, key_dim());
    }
    shared_.k.template Fetch<kThreads>({step.keys, shared_.key_stride}, step.filled, key_dim());
    ptx::CommitCopies();
  }

  // Slots that hold no key become zeros, since a weight of zero does not stop a NaN.
  __device__ void FetchValues(const Step& step) {
    if constexpr (kInt8) {
      const Geometry& g = work_.geometry;
      const std::byte* page = step.keys - g.PageKeys(shared_.kv_head);
      return FetchWidened<kThreads>(shared_.v, step.values,
                                    page + g.PageValueScales(shared_.kv_head), step.filled,
                                    value_dim());
    }
    shared_.v.template Fetch<kThreads>({step.values, shared_.value_stride}, step.filled,
                                       value_dim());
    ptx::CommitCopies();
  }

  // Each barrier says both that one buffer is full and that the other is free.
  __device__ void Attend(int index, int count) {
    const Step& step = shared_.steps[index];
    ptx::WaitCopies();
    __syncthreads();
    FetchValues(step);

    const bool whole = step.visit.WholeFor(0) && step.visit.WholeFor(kSlices - 1);
    softmax::KeyMask visible = 0;
    if (!whole) [[unlikely]]
      visible = Visible(step.visit.block());
    float scores[kBands][kBlockScores];
    MultiplyRows<T>(scores, shared_.q, first_row_, shared_.k, 0, kUsed);

    ptx::WaitCopies();
    __syncthreads();
    if (index + 1 < count) FetchKeys(shared_.steps[index + 1]);

    const int first_key = step.visit.block() * kPageTokens;
    if (kModifies || !whole || work_.logits.reshaped) [[unlikely]]
      Adjust(scores, first_key, whole, visible);
#pragma unroll
    for (int band = 0; band < kBands; ++band) {
      softmax_[band].Weigh(scores[band], out_[band], work_.logits.factor);
    }
    if constexpr (kModifies) modifiers_.template Drop<kBlockScores>(work_, first_key, scores[0]);
    AddWeightedRows<T>(out_, scores, shared_.v, 0, 0);
  }

  __device__ softmax::KeyMask Visible(int block) const {
    const softmax::Row own = RowAt(ptx::LaneIndex() % kWarpRows);
    return own.real ? work_.pattern.Visible(shared_.sequence, own.head, own.query, block) : 0;
  }

  __device__ void Adjust(float (&scores)[kBands][kBlockScores], int first_key, bool whole,
                         softmax::KeyMask visible) const {
#pragma unroll
    for (int band = 0; band < kBands; ++band) {
      if (work_.logits.reshaped) Reshape(work_.logits, scores[band]);
      if constexpr (kModifies)
        modifiers_.template AddTerms<kBlockScores>(work_, first_key, scores[0]);
      if (whole) continue;
      ApplyMask(ThreadMaskOf(0, __shfl_sync(ptx::kAllLanes, visible, RowIn(band, 0))) |
                    ThreadMaskOf(1, __shfl_sync(ptx::kAllLanes, visible, RowIn(band, 1))),
                scores[band]);
    }
  }

  __device__ void Finish() const {
#pragma unroll
    for (int i = 0; i < 2 * kBands; ++i) {
      const int band = i / 2;
      WriteTileRow<T, !kExact>(work_, shared_.sequence, shared_.tile, RowAt(RowIn(band, i % 2)),
                               out_[band], i % 2, softmax_[band].ScaleOf(i % 2));
    }
  }

  const softmax::Work& work_;
  Shared<kDim, kSlices>& shared_;
  const int first_row_;

  OnlineSoftmax softmax_[kBands];
  QueryModifiers modifiers_;
  float out_[kBands][kUsed / 2];
};

template <typename T, int kDim, bool kExact, int kSlices, int kUsed, bool kModifies, bool kInt8>
__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    AttendKernel(const __grid_constant__ softmax::Work work) {
  extern __shared__ __align__(128) std::byte memory[];
  auto& shared = *reinterpret_cast<Shared<kDim, kSlices>*>(memory);
  const softmax::Tile tile = work.TileAt(blockIdx.x);
  const softmax::Sequence sequence = work.sequences[tile.sequence];
  if (threadIdx.x < kSlices * softmax::kSliceRows) {
    shared.rows[threadIdx.x] = work.RowOf(sequence, tile, threadIdx.x);
  }
  AwaitEarlierKernels();
  if (threadIdx.x == 0) {
    shared.tile = tile;
    shared.sequence = sequence;
    shared.kv_head = tile.head / work.geometry.group();
    shared.visits = work.VisitsOf(tile);
  }
  __syncthreads();
  Attender<T, kDim, kExact, kSlices, kUsed, kModifies, kInt8>(work, shared).Run();
}

template <typename T, int kDim, bool kExact, int kSlices, int kUsed = kDim, bool kModifies = false,
          bool kInt8 = false>
cudaError_t LaunchShape(const softmax::Work& work, Chain& chain) {
  static_assert(sizeof(Shared<kDim, kSlices>) <= kPortableSharedBytes, "Some GPUs have no more.");
  const Grid grid{dim3(work.tile_count), kThreads, sizeof(Shared<kDim, kSlices>)};
  return Launch(chain, AttendKernel<T, kDim, kExact, kSlices, kUsed, kModifies, kInt8>, grid, work);
}

}  // namespace
}  // namespace portable

cudaError_t AttendPortable(const softmax::Work& work, Chain& chain) {
  return portable::WithDims(work.geometry, [&]<typename T>(T, auto dim, auto exact) {
    if (work.geometry.is_int8()) {
      if (work.modifiers.any())
        return portable::LaunchShape<__nv_bfloat16, dim(), false, 1, dim(), true, true>(work,
                                                                                        chain);
      constexpr int kMostSlices = dim() == 256 ? 1 : 2;
      return (work.tiling.slices == 1
                  ? portable::LaunchShape<__nv_bfloat16, dim(), false, 1, dim(), false, true>
                  : portable::LaunchShape<__nv_bfloat16, dim(), false, kMostSlices, dim(), false,
                                          true>)(work, chain);
    }
    if (work.modifiers.any())
      return portable::LaunchShape<T, dim(), false, 1, dim(), true>(work, chain);
    if constexpr (dim() != 256 && !exact()) {
      constexpr int kUsed = dim() - 32;
      if (work.tiling.slices == 2 && work.geometry.larger_dim() <= kUsed) {
        return portable::LaunchShape<T, dim(), false, 2, kUsed>(work, chain);
      }
    }
    if constexpr (dim() != 256) {
      if (work.tiling.slices == 2) return portable::LaunchShape<T, dim(), exact(), 2>(work, chain);
    }
    // One slice has registers to spare.
    return portable::LaunchShape<T, dim(), false, 1>(work, chain);
  });
}

}  // namespace attnd::cuda
