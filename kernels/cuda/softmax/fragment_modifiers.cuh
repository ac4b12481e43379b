// A call's Modifiers on a tensor core's accumulators, laid out as in online_softmax.cuh. These are
// the one hook of all the tuned kernels, which have an instantiation with it and one without. Their
// results have the bits of modifiers.cuh's.

#ifndef ATTND_KERNELS_CUDA_SOFTMAX_FRAGMENT_MODIFIERS_CUH_
#define ATTND_KERNELS_CUDA_SOFTMAX_FRAGMENT_MODIFIERS_CUH_

#include "kernels/cuda/element.cuh"
#include "kernels/cuda/softmax/online_softmax.cuh"

namespace attnd::cuda {

// The column of a thread's element i is its first column plus this.
__device__ constexpr int ColumnOfElement(int i) { return i / 4 * 8 + i % 2; }
__device__ inline int FirstColumn() { return ptx::LaneIndex() % kQuadLanes * 2; }

// scores = gain * scores + bias. place_of(B, i) is the address of element i's bias, as that type.
// Past an edge it is that of a neighbour, since loads with a condition would wait for each other.
template <int kCount, typename F>
__device__ void AddBiasFrom(const softmax::Work& work, F place_of, float* scores) {
  const Bias& bias = work.modifiers.bias;
  if (!bias.present || bias.keys == 0) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) scores[i] = __fmul_rn(scores[i], work.logits.gain);
    return;
  }
  OnElement(bias.dtype, [&]<typename B>(B type) {
    B loaded[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) loaded[i] = __ldg(place_of(type, i));
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      scores[i] = fmaf(scores[i], work.logits.gain, static_cast<float>(loaded[i]));
    }
  });
}

// For a forward kernel, whose thread has two queries. A fragment's `first_key` is a multiple of its
// width, which is at most a block's.
class QueryModifiers {
 public:
  __device__ void Begin(const softmax::Work& work, const softmax::Sequence& sequence,
                        const softmax::Row (&rows)[2]) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int query = min(rows[row].query, sequence.queries - 1);
      terms_[row] = work.TermsOf(sequence, rows[row].head, query);
      draws_[row] = work.modifiers.dropout.OfQuery(sequence.index, rows[row].head, query) *
                    Dropout::KeyJump(FirstColumn());
    }
  }

  __device__ const std::byte* BiasRow(int row) const { return terms_[row].bias; }

  // Turns reshaped scores into logits, in these two steps.
  template <int kCount>
  __device__ void AddTerms(const softmax::Work& work, int first_key, float* scores) const {
    if (!work.modifiers.adds()) return;
    AddBias<kCount>(work, first_key, scores);
    AddPenalty<kCount>(work, first_key, scores);
  }

  template <int kCount>
  __device__ void AddBias(const softmax::Work& work, int first_key, float* scores) const {
    const auto place_of = [&]<typename B>(B, int i) {
      const uint32_t last = work.modifiers.bias.keys - 1;
      const auto* row = reinterpret_cast<const B*>(terms_[RowOfElement(i)].bias);
      const uint32_t key = first_key + FirstColumn() + ColumnOfElement(i);
      if (i == 0 || i == 2) ptx::Prefetch(row + min(key + 2 * kPageTokens, last));
      return row + min(key, last);
    };
    AddBiasFrom<kCount>(work, place_of, scores);
  }

  template <int kCount>
  __device__ void AddPenalty(const softmax::Work& work, int first_key, float* scores) const {
    if (!work.modifiers.alibi.present) return;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const softmax::RowTerms& terms = terms_[RowOfElement(i)];
      const auto ahead = static_cast<float>(terms.position - first_key - FirstColumn());
      scores[i] = fmaf(-terms.slope, fabsf(ahead - ColumnOfElement(i)), scores[i]);
    }
  }

  // Zeroes weights, once they are in their rows' sums. Rescale makes up for that at the end.
  template <int kCount>
  __device__ void Drop(const softmax::Work& work, int first_key, float* weights) const {
    const Dropout& dropout = work.modifiers.dropout;
    if (!dropout.drops()) return;
    const DrawPair keys = dropout.OfKey(first_key);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (!dropout.Keeps(draws_[RowOfElement(i)] * keys, Dropout::KeyJump(ColumnOfElement(i)))) {
        weights[i] = 0;
      }
    }
  }

  template <int kCount>
  __device__ static void Rescale(const softmax::Work& work, float (&out)[kCount]) {
#pragma unroll
    for (float& x : out) x *= work.modifiers.dropout.gain();
  }

 private:
  softmax::RowTerms terms_[2];
  DrawPair draws_[2];
};

// For a backward kernel, whose scores are transposed: a thread has two keys, 8 apart.
class KeyModifiers {
 public:
  // A fragment's queries. The first is a multiple of their number, which is at most a slice's.
  struct Queries {
    const softmax::Sequence& sequence;
    int head;
    int first;
  };

  // `first_key` is that of the warp's 16.
  __device__ void Begin(const softmax::Work& work, int first_key) {
    key_ = first_key + ptx::LaneIndex() / kQuadLanes;
    draws_ = work.modifiers.dropout.OfKey(key_) * Dropout::QueryJump(FirstColumn());
  }

  // As in QueryModifiers.
  template <int kCount>
  __device__ void AddTerms(const softmax::Work& work, const Queries& queries,
                           float (&scores)[kCount]) const {
    if (!work.modifiers.adds()) return;
    AddBias(work, queries, scores);
    AddPenalty(work, queries, scores);
  }

  template <int kCount>
  __device__ void AddBias(const softmax::Work& work, const Queries& queries,
                          float (&scores)[kCount]) const {
    const Bias& bias = work.modifiers.bias;
    const int64_t first_row = bias.RowAt(queries.sequence.index, queries.head, 0);
    const uint32_t last = min(bias.queries, queries.sequence.queries) - 1;
    const auto place_of = [&]<typename B>(B, int i) {
      const auto at = [&](uint32_t query) {
        return reinterpret_cast<const B*>(bias.data) + first_row +
               min(key_ + KeyOf(i), bias.keys - 1) +
               uint64_t{min(query, last)} * static_cast<uint32_t>(bias.keys);
      };
      // Slices are walked from the last one down.
      if (i % 16 == 0)
        ptx::Prefetch(at(queries.first - softmax::kSliceRows + 2 * i + ptx::LaneIndex()));
      return at(queries.first + FirstColumn() + ColumnOfElement(i));
    };
    AddBiasFrom<kCount>(work, place_of, scores);
  }

  template <int kCount>
  __device__ void AddPenalty(const softmax::Work& work, const Queries& queries,
                             float (&scores)[kCount]) const {
    if (!work.modifiers.alibi.present) return;
    const softmax::RowTerms terms =
        work.TermsOf(queries.sequence, queries.head, queries.first + FirstColumn());
    const auto ahead = static_cast<float>(terms.position - key_);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      scores[i] = fmaf(-terms.slope, fabsf(ahead + (ColumnOfElement(i) - KeyOf(i))), scores[i]);
    }
  }

  // Calls f(i) with each element that dropout drops.
  template <int kCount, typename F>
  __device__ void ForEachDropped(const softmax::Work& work, const Queries& queries, F f) const {
    const Dropout& dropout = work.modifiers.dropout;
    if (!dropout.drops()) return;
    const DrawPair own =
        draws_ * dropout.OfQuery(queries.sequence.index, queries.head, queries.first);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const DrawPair jump = Dropout::QueryJump(ColumnOfElement(i)) * Dropout::KeyJump(KeyOf(i));
      if (!dropout.Keeps(own, jump)) f(i);
    }
  }

  // What dropout multiplies each of a fragment's weights, and their gradients, by.
  struct Factors {
    uint32_t dropped = 0;
    float gain;

    template <int kCount>
    __device__ void Apply(float (&elements)[kCount]) const {
#pragma unroll
      for (int i = 0; i < kCount; ++i) elements[i] *= (dropped >> i & 1) != 0 ? 0 : gain;
    }
  };

  template <int kCount>
  __device__ Factors FactorsOf(const softmax::Work& work, const Queries& queries) const {
    Factors factors{.gain = work.modifiers.dropout.gain()};
    ForEachDropped<kCount>(work, queries, [&](int i) { factors.dropped |= 1U << i; });
    return factors;
  }

 private:
  __device__ static constexpr int KeyOf(int i) { return 8 * RowOfElement(i); }

  int key_;
  DrawPair draws_;
};

}  // namespace attnd::cuda

#endif  // ATTND_KERNELS_CUDA_SOFTMAX_FRAGMENT_MODIFIERS_CUH_
