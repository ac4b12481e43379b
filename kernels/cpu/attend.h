#ifndef ATTND_KERNELS_CPU_ATTEND_H_
#define ATTND_KERNELS_CPU_ATTEND_H_

#include "kernels/softmax/work.h"

namespace attnd::cpu {

// Computes every tile, on all threads. Tiles are one slice, and not split.
void Attend(const softmax::Work& work);

}  // namespace attnd::cpu

#endif  // ATTND_KERNELS_CPU_ATTEND_H_
