// Narrow neighborhoods on one axis, for bf16 and fp16 at dims 64, 128 and 256.
//
//   P = exp(scale Q K' - lse)          O = P V
//   delta = rowsum(dO * O) - d_lse     dS = P * (dO V' - delta)
//   dQ = scale dS K                    dK = scale dS' Q              dV = P' dO
//
// Both passes are bound by device memory. A thread block loads one head of a strip, with the halo
// that its windows reach, in one go; the several blocks on a multiprocessor cover each other's
// waits. A warp then computes 16 positions and 64 columns, against 16 neighbours at a time.
//
// The backward pass computes P twice, by query for dQ and by key for dK and dV. So a gradient is
// summed in one warp's registers and written once.

#include "kernels/cuda/kernels.h"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/softmax/band/panel.cuh"
#include "kernels/cuda/softmax/huge_rows.cuh"

namespace attnd::cuda {
namespace band {
namespace {

__device__ bool Holds(KeyRange range, int position) {
  return position >= range.start && position < range.end;
}

__device__ int LastOf(const Work& work, const Strip& strip) {
  return min(strip.start + work.strip_positions(), strip.length) - 1;
}

template <typename T>
__global__ void __launch_bounds__(kThreads, 6) ForwardKernel(const __grid_constant__ Work work) {
  extern __shared__ __align__(128) std::byte memory[];
  const Geometry& g = work.geometry;
  const Strip strip = work.strips[blockIdx.y];
  const int last = LastOf(work, strip);
  const KeyRange halo = work.KeysOf(strip, strip.start, last);
  const Line query_line(work, strip.query_token, g.query_heads, blockIdx.x);
  const Line key_line(work, strip.key_token, g.kv_heads, blockIdx.x / g.group());

  uint32_t free = ptx::SharedAddress(memory);
  const Panel q(work, {strip.start, last + 1}, work.strip_positions(), free);
  const Panel k(work, halo, work.most_keys(), free);
  const Panel v(work, halo, work.most_keys(), free);
  AwaitEarlierKernels();
  q.Fetch(work.tensors.q, query_line);
  k.Fetch(work.tensors.k, key_line);
  v.Fetch(work.tensors.v, key_line);
  ptx::CommitCopies();

  const Share share(work, strip);
  const int queries[2] = {share.first + PlaceOfSum(0).row, share.first + PlaceOfSum(2).row};
  const KeyRange seen[2] = {work.KeysOf(strip, queries[0], queries[0]),
                            work.KeysOf(strip, queries[1], queries[1])};
  const KeyRange keys = work.KeysOf(strip, share.first, share.last);
  ptx::WaitCopies();
  __syncthreads();
  if (share.last < share.first) return;

  OnlineSoftmax softmax;
  Results out = {};
#pragma unroll 1
  for (int key = keys.start; key < keys.end; key += kSide) {
    Square scores;
    q.Multiply<T>(scores, share.first, k, key);
#pragma unroll
    for (int i = 0; i < kSquareSums; ++i) {
      if (!Holds(seen[RowOfElement(i)], key + PlaceOfSum(i).column)) scores[i] = -INFINITY;
    }
    softmax.Weigh(scores, out, work.scale);
    v.AddWeighted<T>(out, scores, key, share.column);
  }

#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const RowScale scale = softmax.ScaleOf(row);
    share.Write<T>(work.tensors.out, query_line, g.key_dim, out, row, scale.Normaliser());
    if (work.tensors.lse != nullptr && queries[row] <= share.last &&
        share.column + PlaceOfSum(0).column == 0) {
      work.tensors.lse[query_line[queries[row]]] = scale.Lse(work.scale);
    }
  }
}

// For a warp: mends the notes of those of the 16 queries from `first` whose lse IsHuge. They may
// see keys beyond the strip's halo. `notes` starts at `first`.
template <typename T>
__device__ __noinline__ void RefineHugeRows(const Work& work, const Strip strip, int head,
                                            int first, int end, QueryNote* notes) {
  const Geometry& g = work.geometry;
  const auto square = [&](const std::byte* tensor, const Line& line, int from, int to) {
    return SquareRows{{tensor + line[from] * work.row_bytes(), line.stride * work.row_bytes()},
                      static_cast<uint32_t>(softmax::KeysBefore(to - from, 0))};
  };
  const Line query_line(work, strip.query_token, g.query_heads, head);
  const Line key_line(work, strip.key_token, g.kv_heads, head / g.group());
  HugeRows<T> rows({.factor = work.scale}, square(work.tensors.q, query_line, first, end),
                   g.key_dim,
                   /*on_tensor_cores=*/true);
  const KeyRange keys = work.KeysOf(strip, first, min(first + kSide, end) - 1);
#pragma unroll 1
  for (int key = keys.start; key < keys.end; key += kSide) {
    const auto visible_to = [&](int query) -> uint32_t {
      if (query >= end) return 0;
      const KeyRange seen = work.KeysOf(strip, query, query);
      return static_cast<uint16_t>(softmax::KeysIn({seen.start - key, seen.end - key}, 0));
    };
    rows.Add(square(work.tensors.k, key_line, key, keys.end),
             {visible_to(first + PlaceOfSum(0).row), visible_to(first + PlaceOfSum(2).row)});
  }
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const softmax::RowTotal total = rows.Total(row);
    if (first + PlaceOfSum(2 * row).row >= end || PlaceOfSum(0).column != 0) continue;
    QueryNote& note = notes[PlaceOfSum(2 * row).row];
    if (softmax::IsHuge(note.lse, g.dtype) && total.Explains(note.lse, work.scale)) {
      note.lse = logf(total.sum);
      note.shift = total.max;
    }
  }
}

// One key head of a strip, and in turn each query head of its group.
template <typename T>
class Backward {
 public:
  __device__ Backward(const Work& work, const Strip& strip, QueryNote* notes, uint32_t free)
      : work_(work),
        strip_(strip),
        share_(work, strip),
        keys_(work.KeysOf(strip, strip.start, LastOf(work, strip))),
        queries_(work.QueriesOf(strip, strip.start, LastOf(work, strip))),
        notes_(notes),
        k_(work, keys_, work.most_keys(), free),
        v_(work, keys_, work.most_keys(), free),
        q_(work, queries_, work.most_queries(), free),
        out_(work, queries_, work.most_queries(), free),
        d_out_(work, queries_, work.most_queries(), free) {}

  __device__ void Run(int kv_head) {
    const Geometry& g = work_.geometry;
    const Line key_line(work_, strip_.key_token, g.kv_heads, kv_head);
    k_.Fetch(work_.tensors.k, key_line);
    v_.Fetch(work_.tensors.v, key_line);

    Results d_k = {};
    Results d_v = {};
#pragma unroll 1
    for (int head = kv_head * g.group(); head < (kv_head + 1) * g.group(); ++head) {
      const Line query_line(work_, strip_.query_token, g.query_heads, head);
      __syncthreads();
      LoadQueries(query_line, head);
      if (share_.last < share_.first) continue;
      if (share_.last >= strip_.first_query) WriteQueryGradients(query_line);
      AddKeyGradients(d_k, d_v);
    }
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      share_.Write<T>(work_.gradients.d_k, key_line, g.key_dim, d_k, row, work_.scale);
      share_.Write<T>(work_.gradients.d_v, key_line, g.key_dim, d_v, row, 1);
    }
  }

 private:
  __device__ void LoadQueries(const Line& line, int head) {
    q_.Fetch(work_.tensors.q, line);
    out_.Fetch(work_.tensors.out, line);
    d_out_.Fetch(work_.gradients.d_out, line);
    ptx::CommitCopies();
#pragma unroll 1
    for (int query = queries_.start + threadIdx.x; query < queries_.end; query += kThreads) {
      const float* d_lse = work_.gradients.d_lse;
      const KeyRange keys = work_.KeysOf(strip_, query, query);
      notes_[query - queries_.start] = {
          .lse = work_.tensors.lse[line[query]],
          .delta = d_lse == nullptr ? 0 : -d_lse[line[query]],
          .shift = 0,
          .first_key = static_cast<int16_t>(keys.start - strip_.start),
          .end_key = static_cast<int16_t>(keys.end - strip_.start)};
    }
    ptx::WaitCopies();
    __syncthreads();

    // rowsum(dO * O) is the diagonal of dO O'.
#pragma unroll 1
    for (int first = queries_.start + ptx::WarpIndex() * kSide; first < queries_.end;
         first += kWarps * kSide) {
      QueryNote* notes = &notes_[first - queries_.start];
      const float lse = notes[min(ptx::LaneIndex() % kSide, queries_.end - 1 - first)].lse;
      if (__any_sync(ptx::kAllLanes, softmax::IsHuge(lse, work_.geometry.dtype))) [[unlikely]] {
        RefineHugeRows<T>(work_, strip_, head, first, queries_.end, notes);
      }
      Square square;
      d_out_.Multiply<T>(square, first, out_, first);
#pragma unroll
      for (int i = 0; i < kSquareSums; ++i) {
        const int query = first + PlaceOfSum(i).row;
        if (PlaceOfSum(i).row == PlaceOfSum(i).column && query < queries_.end) {
          notes_[query - queries_.start].delta += square[i];
        }
      }
    }
    __syncthreads();
  }

  // Turns a score and a dO V' into P and dS.
  __device__ void Differentiate(int query, int key, float& p, float& d_s) const {
    const bool real = Holds(queries_, query);
    const QueryNote note = notes_[real ? query - queries_.start : 0];
    const bool seen = real && Holds({note.first_key, note.end_key}, key - strip_.start);
    const float weight = __expf(fminf((p - note.shift) * work_.scale - note.lse, 0));
    p = seen ? weight : 0;
    d_s = seen ? weight * (d_s - note.delta) : 0;
  }

  __device__ void WriteQueryGradients(const Line& line) const {
    const KeyRange keys = work_.KeysOf(strip_, share_.first, share_.last);
    Results d_q = {};
#pragma unroll 1
    for (int key = keys.start; key < keys.end; key += kSide) {
      Square p;
      Square d_s;
      q_.Multiply<T>(p, share_.first, k_, key);
      d_out_.Multiply<T>(d_s, share_.first, v_, key);
#pragma unroll
      for (int i = 0; i < kSquareSums; ++i) {
        Differentiate(share_.first + PlaceOfSum(i).row, key + PlaceOfSum(i).column, p[i], d_s[i]);
      }
      k_.AddWeighted<T>(d_q, d_s, key, share_.column);
    }
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      share_.Write<T>(work_.gradients.d_q, line, work_.geometry.key_dim, d_q, row, work_.scale,
                      strip_.first_query);
    }
  }

  __device__ void AddKeyGradients(Results& d_k, Results& d_v) const {
    const KeyRange queries = work_.QueriesOf(strip_, share_.first, share_.last);
#pragma unroll 1
    for (int query = queries.start; query < queries.end; query += kSide) {
      Square p;
      Square d_s;
      k_.Multiply<T>(p, share_.first, q_, query);
      v_.Multiply<T>(d_s, share_.first, d_out_, query);
#pragma unroll
      for (int i = 0; i < kSquareSums; ++i) {
        Differentiate(query + PlaceOfSum(i).column, share_.first + PlaceOfSum(i).row, p[i], d_s[i]);
      }
      d_out_.AddWeighted<T>(d_v, p, query, share_.column);
      q_.AddWeighted<T>(d_k, d_s, query, share_.column);
    }
  }

  const Work& work_;
  const Strip strip_;
  const Share share_;
  const KeyRange keys_;     // The strip, and what its queries see.
  const KeyRange queries_;  // Those that see its keys.
  QueryNote* const notes_;
  const Panel k_;
  const Panel v_;
  const Panel q_;
  const Panel out_;
  const Panel d_out_;
};

template <typename T>
__global__ void __launch_bounds__(kThreads, 3) BackwardKernel(const __grid_constant__ Work work) {
  extern __shared__ __align__(128) std::byte memory[];
  auto* notes = reinterpret_cast<QueryNote*>(memory + work.notes_offset());
  const Strip strip = work.strips[blockIdx.y];
  AwaitEarlierKernels();
  Backward<T>(work, strip, notes, ptx::SharedAddress(memory)).Run(blockIdx.x);
}

// Heads change fastest, so that blocks which run together read whole tokens.
Grid GridOf(const Work& work, int heads, size_t shared_bytes) {
  return {dim3(heads, work.strip_count), kThreads, shared_bytes};
}

}  // namespace
}  // namespace band

cudaError_t AttendBand(const band::Work& work, Chain& chain) {
  const bool half = work.geometry.dtype == DType::kFloat16;
  return Launch(chain, half ? band::ForwardKernel<__half> : band::ForwardKernel<__nv_bfloat16>,
                band::GridOf(work, work.geometry.query_heads, work.forward_bytes()), work);
}

cudaError_t BackwardBand(const band::Work& work, Chain& chain) {
  const bool half = work.geometry.dtype == DType::kFloat16;
  return Launch(chain, half ? band::BackwardKernel<__half> : band::BackwardKernel<__nv_bfloat16>,
                band::GridOf(work, work.geometry.kv_heads, work.backward_bytes()), work);
}

}  // namespace attnd::cuda
