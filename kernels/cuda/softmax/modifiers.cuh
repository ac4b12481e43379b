// A call's Modifiers on the GPU, one score at a time.

#ifndef ATTND_KERNELS_CUDA_SOFTMAX_MODIFIERS_CUH_
#define ATTND_KERNELS_CUDA_SOFTMAX_MODIFIERS_CUH_

#include "kernels/cuda/element.cuh"
#include "kernels/plan/softmax/work.h"

namespace attnd::cuda {

// Logits::Reshape, of which nothing is fused with what follows.
__device__ inline float ReshapeExactly(const softmax::Logits& logits, float product) {
  const float score = __fmul_rn(product, logits.inner);
  return logits.capped ? tanhf(score) : score;
}

// A reshaped score with its bias and its penalty. Every kernel adds them by these two operations.
__device__ inline float WithTerms(const softmax::Work& work, const softmax::RowTerms& terms,
                                  int key, float score) {
  const float bias =
      terms.bias == nullptr ? 0 : LoadFloat(work.modifiers.bias.dtype, terms.bias, key);
  return fmaf(-terms.slope, fabsf(static_cast<float>(terms.position - key)),
              fmaf(score, work.logits.gain, bias));
}

// What dropout multiplies a weight by.
__device__ inline float DropoutFactor(const softmax::Work& work, const softmax::Sequence& sequence,
                                      int head, int query, int key) {
  const Dropout& dropout = work.modifiers.dropout;
  if (!dropout.drops()) return 1;
  const bool kept = dropout.Keeps(dropout.OfQuery(sequence.index, head, query), dropout.OfKey(key));
  return kept ? dropout.gain() : 0;
}

}  // namespace attnd::cuda

#endif  // ATTND_KERNELS_CUDA_SOFTMAX_MODIFIERS_CUH_
