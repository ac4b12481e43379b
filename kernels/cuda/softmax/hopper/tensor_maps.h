// Describes a launch's tensors to TMA, in boxes of 64 dims by at most 64 rows.

#ifndef ATTND_KERNELS_CUDA_SOFTMAX_HOPPER_TENSOR_MAPS_H_
#define ATTND_KERNELS_CUDA_SOFTMAX_HOPPER_TENSOR_MAPS_H_

#include <cuda.h>
#include <cuda_runtime_api.h>

#include "kernels/plan/softmax/backward_work.h"

namespace attnd::cuda::hopper {

inline constexpr int kPanelDims = 64;

struct TensorMaps {
  CUtensorMap q;  // [tokens, heads, dim]. A box is a slice's tokens of its packed heads.
  // [tokens, heads, dim] too, or the pool as [64 tokens, places, dim]. A block of keys may start at
  // any multiple of kPageAlignment, so there is a place for each, and they overlap.
  CUtensorMap k;
  CUtensorMap v;
};

cudaError_t MakeTensorMaps(const softmax::Work& work, TensorMaps& maps);

cudaError_t MakeTensorMaps(const softmax::BackwardWork& work, TensorMaps& maps, CUtensorMap& d_out);

}  // namespace attnd::cuda::hopper

#endif  // ATTND_KERNELS_CUDA_SOFTMAX_HOPPER_TENSOR_MAPS_H_
