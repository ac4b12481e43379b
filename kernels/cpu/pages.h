#ifndef ATTND_KERNELS_CPU_PAGES_H_
#define ATTND_KERNELS_CPU_PAGES_H_

#include <cstdint>

#include "kernels/plan/softmax/problem.h"

namespace attnd::cpu {

// Writes the mean of some queries or keys to `mean`, which holds geometry.mean_dim() floats.
void Mean(const Geometry& geometry, softmax::Rows rows, int32_t count, float* mean);

void WritePages(const softmax::Writes& writes);

}  // namespace attnd::cpu

#endif  // ATTND_KERNELS_CPU_PAGES_H_
