// The shared memory of the portable backward loop, and how each step's queries get there.
//
// They are the slices that see the tile. If it gathers, for moba, the loop instead goes through the
// chunks that have keys in the tile, and a step's queries are some of those that picked the chunk.

#ifndef ATTND_KERNELS_CUDA_SOFTMAX_PORTABLE_QUERY_FEED_CUH_
#define ATTND_KERNELS_CUDA_SOFTMAX_PORTABLE_QUERY_FEED_CUH_

#include "kernels/cuda/select/pickers.cuh"
#include "kernels/cuda/softmax/portable/matrix.cuh"
#include "kernels/cuda/softmax/portable/shapes.h"
#include "kernels/plan/softmax/backward_work.h"

namespace attnd::cuda::portable::backward {

using softmax::BackwardWork;
using softmax::SliceVisit;

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * ptx::kWarpThreads;
constexpr int kVisitsLookedUp = 128;
constexpr int kPickersLookedUp = 512;

// A query head, and where the sequence's first query is in each of its tensors.
struct alignas(16) Head {
  const std::byte* q;
  const std::byte* d_out;
  float* sums;
  int32_t index;
};

template <int kDim>
struct Shared {
  static constexpr int kBlocks = BackwardKeyBlocks(kDim);
  static constexpr int kQueries = 32 * kBlocks;  // In a step.

  Matrix<kPageTokens, kDim> k[kBlocks];
  Matrix<kQueries, kDim> q[2];
  Matrix<kQueries, kDim> d_out;
  Matrix<kPageTokens, kQueries> d_s[kBlocks];
  softmax::Statistics statistics;
  struct Pickers {
    int32_t queries[kPickersLookedUp];
    int32_t count;
    SliceVisit visit;
    softmax::KeyMask visible[kBlocks];
  };
  union {
    struct {
      softmax::KeyMask visible[kBlocks][kQueries];  // Where the step is not whole.
      SliceVisit visits[kVisitsLookedUp];
    };
    Pickers pickers;
  };
  // These would take up registers.
  softmax::KeyTile tile;
  softmax::Sequence sequence;
  Head head;
  int32_t member;       // The head of the group to look up next,
  int32_t visits_done;  // and how many of its visits, or of a chunk's pickers, have been.
  int32_t chunks_done;
  bool has_shifts;
};

// The whole thread block calls each of its methods but Picker and the dims.
template <int kDim, bool kGathers, bool kExact>
class QueryFeed {
 protected:
  static constexpr int kBlocks = Shared<kDim>::kBlocks;
  static constexpr int kQueries = Shared<kDim>::kQueries;
  static constexpr int kStepsInSlice = softmax::kSliceRows / kQueries;

  struct Step {
    int number;
    SliceVisit visit;

    __device__ int first_row() const {
      return kGathers ? 0 : (number & (kStepsInSlice - 1)) * kQueries;
    }
    __device__ int first_query() const { return visit.first_query() + first_row(); }
  };

  __device__ QueryFeed(const BackwardWork& work, Shared<kDim>& shared)
      : work_(work), shared_(shared) {}

  __device__ int key_dim() const { return Dims<kDim, kExact>::Key(work_.forward.geometry); }
  __device__ int value_dim() const { return Dims<kDim, kExact>::Value(work_.forward.geometry); }
  __device__ int sum_dim() const { return kExact ? kDim : work_.sum_dim; }

  // Fills `visits` with the next of one head, and returns how many there are.
  __device__ int LookUp() {
    const int member = shared_.member;
    const int first = shared_.visits_done;
    const int left = work_.VisitCount(shared_.tile, member) - first;
    const int count = min(kVisitsLookedUp, left);
    if (threadIdx.x < count) {
      shared_.visits[threadIdx.x] = work_.VisitAt(shared_.tile, member, first + threadIdx.x);
    } else if (threadIdx.x == kThreads - 1) {
      SetHead(HeadOf(member));
    }
    __syncthreads();
    if (threadIdx.x == 0) {
      shared_.member = count == left ? member + 1 : member;
      shared_.visits_done = count == left ? 0 : first + count;
    }
    return count;
  }

  // The same for `pickers`, with the next of one head and chunk.
  __device__ int LookUpPickers() {
    const softmax::PickPolicy& policy = work_.forward.pattern.picks;
    const softmax::MobaView view{work_.forward, shared_.sequence};
    const int head = HeadOf(shared_.member);
    const int first_block = shared_.tile.first_block;
    const int chunk = first_block * kPageTokens / policy.chunk_tokens + shared_.chunks_done;
    const int first = shared_.visits_done;
    const int left = view.Pickers(head, chunk) - first;
    const int count = min(kPickersLookedUp, left);
    const KeyRange keys = policy.KeysOf(view.sequence, chunk);
    ListPickers(view, head, chunk, first, kPickersLookedUp, shared_.pickers.queries);
    if (threadIdx.x == kThreads - 1) {
      SetHead(head);
      shared_.pickers.count = count;
      shared_.pickers.visit = SliceVisit(0);
      for (int i = 0; i < kBlocks; ++i) {
        const softmax::KeyMask seen = softmax::KeysIn(keys, first_block + i);
        shared_.pickers.visible[i] = seen;
        shared_.pickers.visit.Add(i, {seen != 0, seen == softmax::kAllKeys});
      }
    }
    __syncthreads();
    if (threadIdx.x == 0) {
      const bool last = keys.end >= min((first_block + kBlocks) * kPageTokens, view.sequence.keys);
      shared_.visits_done = count == left ? 0 : first + count;
      if (count == left) shared_.chunks_done = last ? 0 : shared_.chunks_done + 1;
      if (count == left && last) ++shared_.member;
    }
    return count;
  }

  // The query of a row of a step that gathers, or -1 past the last.
  __device__ int Picker(const Step& step, int row) const {
    const int place = step.number * kQueries + row;
    return place < shared_.pickers.count ? shared_.pickers.queries[place] : -1;
  }

  __device__ void Fetch(const Step& step) {
    const softmax::Sequence& sequence = shared_.sequence;
    const SliceVisit visit = step.visit;
    const Head head = shared_.head;
    const int64_t first = step.first_query();
    const softmax::KeyMask real = softmax::KeysBefore(sequence.queries - step.first_query(), 0);
    shared_.q[step.number & 1].template Fetch<kThreads>({head.q + first * q_stride(), q_stride()},
                                                        real, key_dim());
    shared_.d_out.template Fetch<kThreads>({head.d_out + first * d_out_stride(), d_out_stride()},
                                           real, value_dim());
    if (const int at = threadIdx.x * ptx::kCopyBytes; at < sizeof(softmax::Statistics)) {
      const auto& from = work_.StatisticsOf(shared_.tile.first_slice + visit.slice(), head.index);
      ptx::CopyAsync(ptx::SharedAddress(&shared_.statistics) + at,
                     reinterpret_cast<const std::byte*>(&from) + at);
    }

    const int i = threadIdx.x / kQueries;
    if (i < kBlocks && visit.Sees(i) && !visit.SeesWhole(i)) [[unlikely]] {
      const int query = step.first_query() + threadIdx.x % kQueries;
      shared_.visible[i][threadIdx.x % kQueries] =
          query < sequence.queries ? work_.forward.pattern.Visible(sequence, head.index, query,
                                                                   shared_.tile.first_block + i)
                                   : 0;
    }
  }

  // Rows past the last are zeros throughout, and so add nothing.
  __device__ void Gather(const Step& step) {
    constexpr int kRowCopies = kDim / kCopyElements;
    const Head head = shared_.head;
    const Place own{static_cast<int>(threadIdx.x / kRowCopies),
                    static_cast<int>(threadIdx.x % kRowCopies * kCopyElements)};
#pragma unroll
    for (int row = 0; row < kQueries; row += kThreads / kRowCopies) {
      const int query = Picker(step, row + own.row);
      const auto copy = [&](Matrix<kQueries, kDim>& to, const std::byte* from, int stride,
                            int dim) {
        ptx::CopyFromRow(to.Address(row, 0, own), from + int64_t{max(query, 0)} * stride,
                         2 * own.column, 2 * dim, query >= 0);
      };
      copy(shared_.q[step.number & 1], head.q, q_stride(), key_dim());
      copy(shared_.d_out, head.d_out, d_out_stride(), value_dim());
    }
    if (threadIdx.x >= kQueries) return;
    const int query = Picker(step, threadIdx.x);
    const int slice = max(query, 0) / softmax::kSliceRows;
    const int row = max(query, 0) % softmax::kSliceRows;
    const auto& from = work_.StatisticsOf(shared_.tile.first_slice + slice, head.index);
    softmax::Statistics& to = shared_.statistics;
    ptx::CopyWordAsyncOrZero(ptx::SharedAddress(&to.lse[threadIdx.x]), &from.lse[row], query >= 0);
    ptx::CopyWordAsyncOrZero(ptx::SharedAddress(&to.delta[threadIdx.x]), &from.delta[row],
                             query >= 0);
    if (!shared_.has_shifts) return;
    ptx::CopyWordAsyncOrZero(ptx::SharedAddress(&to.shift[threadIdx.x]), &from.shift[row],
                             query >= 0);
  }

  const BackwardWork& work_;
  Shared<kDim>& shared_;

 private:
  // The bytes from one token to the next.
  __device__ int q_stride() const { return work_.forward.q_strides.token; }
  __device__ int d_out_stride() const {
    return 2 * value_dim() * work_.forward.geometry.query_heads;
  }

  __device__ int HeadOf(int member) const {
    return shared_.tile.kv_head * work_.forward.geometry.group() + member;
  }

  __device__ void SetHead(int head) const {
    const softmax::Sequence& sequence = shared_.sequence;
    shared_.head = {
        .q = work_.forward.Queries(sequence, head, 0).first,
        .d_out = work_.OutGradients(sequence, head, 0).first,
        .sums = work_.QuerySum(sequence, head, 0) + work_.CopyOffset(work_.PlaceOf(shared_.tile)),
        .index = head};
  }
};

}  // namespace attnd::cuda::portable::backward

#endif  // ATTND_KERNELS_CUDA_SOFTMAX_PORTABLE_QUERY_FEED_CUH_
