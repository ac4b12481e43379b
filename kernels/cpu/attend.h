#ifndef ATTND_KERNELS_CPU_ATTEND_H_
#define ATTND_KERNELS_CPU_ATTEND_H_

#include "kernels/plan/softmax/work.h"

namespace attnd::cpu {

// A tile whose picks are worth gathering has this many slices. It is long, so that enough of its
// queries pick each chunk to fill the vectors.
inline constexpr int32_t kGatheredSlices = 32;

// Computes every tile, on all threads. Other tiles have up to kMaxSlices, and none is split.
void Attend(const softmax::Work& work);

}  // namespace attnd::cpu

#endif  // ATTND_KERNELS_CPU_ATTEND_H_
