#ifndef ATTND_KERNELS_CPU_SELECT_H_
#define ATTND_KERNELS_CPU_SELECT_H_

#include "kernels/plan/softmax/work.h"

namespace attnd::cpu {

// Writes the block map, or the picks, of each sequence of a launch that `selects`.
void Select(const softmax::Work& work);

}  // namespace attnd::cpu

#endif  // ATTND_KERNELS_CPU_SELECT_H_
